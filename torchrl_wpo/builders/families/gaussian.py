"""``policy=gaussian``, and ``policy=auto``, which is categorical for discrete actions."""

from torch import Tensor
from torch import distributions as D

from torchrl_wpo.builders.families.record import Family, Parts, is_squashed
from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules.distributions import TanhDiagonalNormal
from torchrl_wpo.modules.heads import GaussianHead, SharedScaleHead

_INITIAL_LOG_SCALE = -0.5


def diagonal_normal(loc: Tensor, scale: Tensor) -> D.Distribution:
    return D.Independent(D.Normal(loc, scale, validate_args=False), 1, validate_args=False)


def _make(cfg: Policy, actions: ActionWriter, off_policy: bool) -> Parts:
    size = actions.size
    head = GaussianHead(size) if off_policy else SharedScaleHead(size, _INITIAL_LOG_SCALE)
    squashed = is_squashed(actions, off_policy)
    return Parts(head, ["loc", "scale"], TanhDiagonalNormal if squashed else diagonal_normal)


GAUSSIAN = Family(_make, gaussian=True, diagonal=True)
AUTO = Family(_make, gaussian=True, diagonal=True, discrete=True)
