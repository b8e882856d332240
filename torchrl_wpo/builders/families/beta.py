"""``policy=beta``: a Beta distribution for each bounded action."""

from torch import Tensor
from torch import distributions as D

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.families.record import Family, Parts
from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules.heads import BetaHead


def diagonal_beta(concentration1: Tensor, concentration0: Tensor) -> D.Distribution:
    beta = D.Beta(concentration1, concentration0, validate_args=False)
    return D.Independent(beta, 1, validate_args=False)


def _make(cfg: Policy, actions: ActionWriter, off_policy: bool) -> Parts:
    if not actions.bounded:
        raise RunError("policy=beta needs bounded actions: use policy=gaussian.")
    actions.start_at_zero()
    return Parts(BetaHead(actions.size), ["concentration1", "concentration0"], diagonal_beta)


BETA = Family(_make, width=1.0)
