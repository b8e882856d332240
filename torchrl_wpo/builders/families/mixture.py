"""``policy=mixture``: a mixture of diagonal Gaussians."""

from torch import Tensor

from torchrl_wpo.builders.families.record import Family, Parts, is_squashed
from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules import GaussianMixture, MixtureHead, TanhGaussianMixture


def _make(cfg: Policy, actions: ActionWriter, off_policy: bool) -> Parts:
    keys = {"num_components", "max_odds", "max_scale_ratio"}
    head = MixtureHead(actions.size, **cfg.model_dump(include=keys, exclude_none=True))

    def spread_the_means(bias: Tensor) -> None:  # equal components would never part
        count = head.num_components
        bias[count : count * (1 + actions.size)].uniform_(-0.5, 0.5)

    distribution = TanhGaussianMixture if is_squashed(actions, off_policy) else GaussianMixture
    return Parts(head, ["logits", "loc", "scale"], distribution, spread_the_means)


MIXTURE = Family(_make)
