"""``NPGLoss``'s step for a log-linear policy, by regression."""

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo.geometry.regression import compatible_fit
from torchrl_wpo.modules.log_linear import LogLinearPolicy
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.policy import Policy


class CompatibleRegression:
    """Fits a target on the features of the actor's :class:`LogLinearPolicy`.

    Args:
        actor: a categorical ``ProbabilisticActor``, in which only that policy has weights.
        kind: ``"npg"`` centres the features, and ``"q_npg"`` does not.
    """

    def __init__(self, actor: Any, kind: str) -> None:
        wrappers = (m for m in actor.modules() if isinstance(m, TensorDictModule))
        found = [m for m in wrappers if isinstance(m.module, LogLinearPolicy)]
        if len(found) != 1 or any(
            p.requires_grad and p is not found[0].module.weight for p in actor.parameters()
        ):
            raise TypeError(
                "regression needs an actor with one TensorDictModule(LogLinearPolicy(...)), "
                "and no other trainable weights."
            )
        self._wrapper = found[0]
        self._centred = kind == "npg"

    def __call__(
        self, states: TensorDictBase, policy: Policy, target: Tensor, weight: Tensor, ridge: float
    ) -> tuple[Tensor, Tensor]:
        """The flat solution and its mean squared error. The actor has run on ``states``."""
        ((key, family),) = policy.parts
        assert isinstance(family, CategoricalFamily)
        features = self._wrapper.module.features(*(states.get(k) for k in self._wrapper.in_keys))
        probs = policy.frozen[0].exp()
        action = family.indicator(states.get(key))
        mix = action.to(probs.dtype) - probs if self._centred else action
        rows = [x.reshape(-1, *x.shape[policy.ndim :]) for x in (features, mix, target, weight)]
        rows = list(map(ranks.gathered, rows))
        step, error = compatible_fit(rows[0], rows[1], rows[2], rows[3], ridge)
        return step.flatten().to(self._wrapper.module.weight.dtype), error
