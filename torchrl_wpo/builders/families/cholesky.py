"""``policy=cholesky``: a Gaussian with a full covariance."""

from torch.distributions import MultivariateNormal

from torchrl_wpo.builders.families.record import Family, Parts, is_squashed
from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules import CholeskyHead, TanhMultivariateNormal


def _make(cfg: Policy, actions: ActionWriter, off_policy: bool) -> Parts:
    options = cfg.model_dump(include={"max_condition", "limit"}, exclude_none=True)
    return Parts(
        CholeskyHead(actions.size, **options),
        ["loc", "scale_tril"],
        TanhMultivariateNormal if is_squashed(actions, off_policy) else MultivariateNormal,
    )


CHOLESKY = Family(_make, gaussian=True)
