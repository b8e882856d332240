"""The temperatures α of an entropy bonus that can be switched off and on."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.objectives import SACLoss

from torchrl_wpo import _private
from torchrl_wpo._checks import check_positive
from torchrl_wpo.geometry.shapes import total
from torchrl_wpo.objectives import entropy_targets as targets
from torchrl_wpo.objectives.actor_reader import ActorReader
from torchrl_wpo.objectives.policy import Draws, Policy
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.utils import as_list

_HIDDEN_KIND = (
    "The policy has both continuous and discrete parts, which need a temperature each. The loss "
    "could not see that when it was made: give it action_spec."
)


def _for_each_kind(name: str, value: Any, count: int, other: Any) -> list[Any]:
    """A setting for each temperature. If only one is given, the second takes ``other``."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value, other][:count]
    if len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} values, and the policy has {count} of the two kinds of part, "
            "continuous and discrete."
        )
    return list(value)


class OptionalEntropyLoss(SACLoss):
    """``SACLoss`` with ``entropy_bonus``, and with a temperature for each kind of part.

    While the bonus is off, α is 0 and no spec is needed. If the policy has both continuous and
    discrete parts, ``log_alpha`` and ``target_entropy`` hold two numbers, in that order. So does
    the last dimension of the log-probabilities that they meet.
    """

    alpha_init: Tensor
    log_alpha: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        entropy_bonus: bool,
        alpha_init: float | Sequence[float] = 1.0,
        target_entropy_weight: float = 0.3,
        **sac: Any,
    ) -> None:
        reader = ActorReader(actor_network, transport=True)
        super().__init__(actor_network, qvalue_network, **sac)
        self._reader, self.target_entropy_weight = reader, target_entropy_weight
        self._entropy_goal = (sac.get("target_entropy", "auto"), sac.get("action_spec"))
        self._kinds = sorted(set(self._discrete().values()))
        first = _for_each_kind("alpha_init", alpha_init, len(self._kinds), alpha_init)
        for alpha in first:
            check_positive(alpha_init=alpha)
        values = torch.tensor(first, dtype=torch.float64).squeeze(0)
        self.alpha_init, log_alpha = values.to(self.alpha_init), values.log().to(self.log_alpha)
        self.log_alpha = log_alpha if self.fixed_alpha else nn.Parameter(log_alpha)
        self._provisional, self._awaits_policy = True, False
        self.entropy_bonus = entropy_bonus
        self._set_in_keys()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "entropy_bonus":
            self._restart_target_entropy()
        if name == "target_entropy_weight" and "entropy_bonus" in vars(self):
            self._settle_target_entropy()

    @property
    def _action_keys(self) -> list[NestedKey]:
        keys = as_list(self.tensor_keys.action)
        return list(self._reader.discrete(keys[0])) if "_reader" in vars(self) else keys

    def _set_in_keys(self) -> None:
        """``SACLoss``'s own takes one key for the action."""
        keys, read = self.tensor_keys, self.actor_network.in_keys
        after = [("next", key) for key in (keys.reward, keys.done, keys.terminated, *read)]
        values = self.value_network.in_keys if "value_network" in vars(self) else ()
        critics = (*self.qvalue_network.in_keys, *values)
        self.in_keys = list({*self._action_keys, *after, *read, *critics})

    def _specs(self) -> list[tuple[Any, int]]:
        spec = self._entropy_goal[1]
        spec = getattr(self.actor_network, "spec", None) if spec is None else spec
        if len(self._action_keys) > 1 and not isinstance(spec, Composite):
            spec = None  # it cannot say how large each part is
        return [targets.leaf_spec(spec, key) for key in self._action_keys]

    def _discrete(self) -> dict[NestedKey, bool]:
        by_class = self._reader.discrete(self._action_keys[0])
        pairs = zip(by_class.items(), self._specs(), strict=True)
        return {key: known or targets.is_discrete_spec(spec) for (key, known), (spec, _) in pairs}

    def _goals(self) -> list[Any]:
        return _for_each_kind("target_entropy", self._entropy_goal[0], len(self._kinds), "auto")

    def _targets(self, sizes: Sequence[float], discrete: Sequence[bool]) -> Any:
        """The target entropies, with each ``"auto"`` worked out from the parts' sizes."""
        found = []
        self._largest_entropy = sum(x for x, own in zip(sizes, discrete, strict=True) if own)
        for kind, goal in zip(sorted(set(discrete)), self._goals(), strict=False):
            size = sum(x for x, own in zip(sizes, discrete, strict=True) if own == kind)
            found.append(
                size * (self.target_entropy_weight if kind else -1.0) if goal == "auto" else goal
            )
        return found if len(self._kinds) > 1 else found[0]

    def _restart_target_entropy(self) -> None:
        """A loss that began with no bonus works out its target when it gets one.

        Until then the target is only saved. It is 0 if there is no spec, or in an older state dict.
        """
        if self._provisional or self._awaits_policy:
            self._settle_target_entropy()
            self._provisional = not self.entropy_bonus

    def _settle_target_entropy(self) -> None:
        """Work it out now if possible. At the first call, it would break a compiled graph."""
        specs, discrete = self._specs(), list(self._discrete().values())
        known = all(spec is not None for spec, _ in specs)
        sizes = [targets.size_of_spec(*spec) if known else 0.0 for spec in specs]
        self._awaits_policy = not known and "auto" in self._goals()
        # As SACLoss does, this refuses to guess the dimensions of one continuous action.
        is_plain = discrete == [False] and not self._reader.is_composite
        refuses = self._awaits_policy and self.entropy_bonus and is_plain
        _private.reset_target_entropy(self, "auto" if refuses else self._targets(sizes, discrete))
        self._lacks_target = refuses
        if not refuses:
            _ = self.target_entropy

    def set_keys(self, **keys: NestedKey) -> None:
        super().set_keys(**keys)
        if vars(self).get("_awaits_policy"):
            self._settle_target_entropy()

    def _meet(self, policy: Policy, draws: Draws) -> None:
        """Take from the policy what no spec could say of its target entropies."""
        discrete = [family.discrete for family in policy.families]
        if not self.entropy_bonus:
            return
        if len(set(discrete)) > len(self._kinds) and not self.fixed_alpha:
            raise ValueError(_HIDDEN_KIND)
        if self._awaits_policy and (discrete != [False] or not self._lacks_target):
            found = self._targets(targets.sizes_of_policy(policy, draws), discrete)
            if self._lacks_target:
                _private.reset_target_entropy(self, found)
            else:
                self.target_entropy.copy_(self.target_entropy.new_tensor(found))
            self._awaits_policy = False

    @property
    def _alpha(self) -> Tensor:
        log_alpha = self.log_alpha.detach()
        if self.min_log_alpha is not None or self.max_log_alpha is not None:
            log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
        return log_alpha.exp() * self.entropy_bonus

    def _alphas(self, policy: Policy) -> list[Tensor]:
        """Each part's temperature."""
        alpha = self._alpha
        return [alpha[int(x.discrete)] if alpha.ndim else alpha for x in policy.families]

    def _by_kind(self, policy: Policy, values: list[Tensor]) -> Tensor:
        """The sum of the parts' ``values``, apart for each temperature."""
        if not self.log_alpha.ndim:
            return total(values)
        pairs = list(zip(values, policy.families, strict=True))
        sums = [total([x for x, own in pairs if own.discrete == kind]) for kind in self._kinds]
        return torch.stack(sums, -1)

    def _over_kinds(self, values: Tensor) -> Tensor:
        return values.sum(-1) if self.log_alpha.ndim else values

    def _tempered(self, log_prob: Tensor) -> Tensor:
        """``α log π``, from log-probabilities that are summed by kind."""
        return self._over_kinds(self._alpha * log_prob)

    def _target_in(self, policy: Policy) -> Tensor:
        """The targets in each state. An automatic one counts only the choices that are allowed."""
        target = self.target_entropy
        if self._goals()[-1] != "auto" or (allowed := targets.allowed_entropy(policy)) is None:
            return target
        own = target.view(-1)[-1] * allowed / (self._largest_entropy or 1.0)
        return torch.stack([target[0].expand_as(own), own], -1) if target.ndim else own

    def _alpha_loss(self, log_prob: Tensor, target: Tensor | None = None) -> Tensor:
        if not self.entropy_bonus:  # it must still take backward()
            return self._over_kinds(self.log_alpha * torch.zeros_like(log_prob))
        target = self.target_entropy if target is None else target
        return self._over_kinds(-self.log_alpha * (log_prob + target))

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss: in each state or, given the batch, reduced over it."""
        loss = self._alpha_loss(log_prob)
        return loss if tensordict is None else States(self, tensordict, loss).reduce(loss)
