"""``policy=low_rank``: a Gaussian whose covariance is a diagonal plus a few directions."""

from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.families.record import Family, Parts, is_squashed
from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules import LowRankHead, LowRankNormal, TanhLowRankNormal

_AUTO_RANK = 2


def _make(cfg: Policy, actions: ActionWriter, off_policy: bool) -> Parts:
    size = actions.dimensions
    rank = cfg.rank if isinstance(cfg.rank, int) else min(_AUTO_RANK, size)
    if rank > size:
        raise RunError(f"policy.rank={rank} is above the number of continuous actions, {size}.")

    def leave_the_saddle(bias: Tensor) -> None:  # a factor of zero has no gradient
        bias[2 * size :].uniform_(-0.2, 0.2)

    head = LowRankHead(size, rank, **cfg.model_dump(include={"max_condition"}, exclude_none=True))
    distribution = TanhLowRankNormal if is_squashed(actions, off_policy) else LowRankNormal
    return Parts(head, ["loc", "scale", "factor"], distribution, leave_the_saddle)


LOW_RANK = Family(_make, gaussian=True)
