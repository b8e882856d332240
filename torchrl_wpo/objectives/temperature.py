"""The temperatures α of an optional entropy bonus, and the entropies at which they aim."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot
from torchrl.objectives import SACLoss

from torchrl_wpo import _private
from torchrl_wpo._checks import check_positive
from torchrl_wpo.geometry.shapes import sum_to, total
from torchrl_wpo.objectives.adapters.actor_reader import ActorReader
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.keys import as_path
from torchrl_wpo.objectives.policy import FactoredPolicy, Samples


class OptionalEntropyLoss(SACLoss):
    """``SACLoss`` with ``entropy_bonus``, and with a temperature for each kind of part.

    While the bonus is off, α is 0 and no spec is needed. If the policy has both kinds of part,
    continuous and discrete, ``log_alpha`` and ``target_entropy`` hold two numbers, in that order.
    So does the last dimension of the log-probabilities that they meet.
    """

    alpha_init: Tensor
    log_alpha: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        entropy_bonus: bool = True,
        alpha_init: float | Sequence[float] = 1.0,
        target_entropy_weight: float = 0.3,
        **sac: Any,
    ) -> None:
        self._reader = ActorReader(actor_network, for_wpo=True)
        super().__init__(actor_network, qvalue_network, **sac)
        self.target_entropy_weight, self._given_spec = target_entropy_weight, sac.get("action_spec")
        self._kinds = sorted({discrete for *_, discrete in self._part_specs()})
        self._goals = self._per_kind("target_entropy", sac.get("target_entropy", "auto"), "auto")
        alphas = self._per_kind("alpha_init", alpha_init, alpha_init)
        for alpha in alphas:
            check_positive(alpha_init=alpha)
        values = torch.tensor(alphas, dtype=torch.float64).squeeze(0)
        self.alpha_init, log_alpha = values.to(self.alpha_init), values.log().to(self.log_alpha)
        self.log_alpha = log_alpha if self.fixed_alpha else nn.Parameter(log_alpha)
        self._has_had_bonus = self._awaits_policy = False
        self.entropy_bonus = entropy_bonus

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A loss that began with no bonus works out its target when it gets one. Until then the
        # target is only saved, and may be 0 for want of a spec.
        if name == "entropy_bonus" and (self._awaits_policy or not self._has_had_bonus):
            self._target_entropy_from_specs()
            self._has_had_bonus = bool(value)
        if name == "target_entropy_weight" and "entropy_bonus" in vars(self):
            self._target_entropy_from_specs()

    def set_keys(self, **keys: NestedKey) -> None:
        super().set_keys(**keys)
        if vars(self).get("_awaits_policy"):
            self._target_entropy_from_specs()

    def _set_in_keys(self) -> None:
        """List the keys that the loss reads. ``SACLoss``'s method takes one key for the action."""
        keys, read = self.tensor_keys, self.actor_network.in_keys
        after = [("next", key) for key in (keys.reward, keys.done, keys.terminated, *read)]
        values = self.value_network.in_keys if "value_network" in vars(self) else ()
        critics = (*self.qvalue_network.in_keys, *values)
        self.in_keys = list({*self._reader.action_keys(keys.action), *after, *read, *critics})

    def _per_kind(self, name: str, value: Any, second: Any) -> list[Any]:
        """Return a setting for each temperature. If only one is given, the other is ``second``."""
        if isinstance(value, str) or not isinstance(value, Sequence):
            return [value, second][: len(self._kinds)]
        if len(value) != len(self._kinds):
            raise ValueError(
                f"{name} has {len(value)} values, and the policy has {len(self._kinds)} of the two "
                "kinds of part, continuous and discrete."
            )
        return list(value)

    def _part_specs(self) -> list[tuple[Any, int, bool]]:
        """Return each part's spec if any, its dimensions of states, and whether it is discrete."""
        spec, parts = self._given_spec, []
        if spec is None:
            spec = getattr(self.actor_network, "spec", None)
        keys = self._reader.action_keys(self.tensor_keys.action)
        if len(keys) > 1 and not isinstance(spec, Composite):
            spec = None  # it cannot say how large each part is
        for key, discrete in keys.items():
            leaf, ndim = _leaf_spec(spec, key)
            parts.append((leaf, ndim, discrete or _is_discrete_spec(leaf)))
        return parts

    def _resolve_goals(self, sizes: Sequence[float], discrete: Sequence[bool]) -> Any:
        """Return the target entropies, with each ``"auto"`` worked out from the parts' sizes."""
        size = {False: 0.0, True: 0.0}
        for kind, own in zip(discrete, sizes, strict=True):
            size[kind] += own
        self._largest_entropy = size[True]
        automatic = {False: -size[False], True: size[True] * self.target_entropy_weight}
        pairs = zip(sorted(set(discrete)), self._goals, strict=False)
        found = [automatic[kind] if goal == "auto" else goal for kind, goal in pairs]
        return found if len(self._kinds) > 1 else found[0]

    def _target_entropy_from_specs(self) -> None:
        """Work out the target now if possible. At the first call, it would break a graph."""
        specs, ndims, discrete = zip(*self._part_specs(), strict=True)
        is_known = all(spec is not None for spec in specs)
        sizes = list(map(_size_of_spec, specs, ndims)) if is_known else [0.0] * len(specs)
        self._awaits_policy = not is_known and "auto" in self._goals
        # As SACLoss does, this refuses to guess the dimensions of one continuous action.
        is_plain = discrete == (False,) and not self._reader.is_composite
        self._lacks_target = self._awaits_policy and self.entropy_bonus and is_plain
        if self._lacks_target:
            _private.reset_target_entropy(self, "auto")
        else:
            _private.reset_target_entropy(self, self._resolve_goals(sizes, discrete))
            _ = self.target_entropy  # reading it makes its buffer

    def _infer_target_entropy(self, policy: FactoredPolicy, samples: Samples) -> None:
        """Take from the policy what no spec could say of its target entropies."""
        if not self.entropy_bonus:
            return
        discrete = [family.discrete for family in policy.parts.values()]
        if len(set(discrete)) > len(self._kinds) and not self.fixed_alpha:
            raise ValueError(
                "The policy has both continuous and discrete parts, which need a temperature each. "
                "The loss could not see that when it was made: give it action_spec."
            )
        if self._awaits_policy and (discrete != [False] or not self._lacks_target):
            found = self._resolve_goals(_sizes_of_policy(policy, samples), discrete)
            if self._lacks_target:
                _private.reset_target_entropy(self, found)
            else:
                self.target_entropy.copy_(self.target_entropy.new_tensor(found))
            self._awaits_policy = False

    def _target_entropy_per_state(self, policy: FactoredPolicy) -> Tensor:
        """Return the targets in each state. An automatic one counts only the allowed choices."""
        target = self.target_entropy
        if self._goals[-1] != "auto" or (allowed := _allowed_entropy(policy)) is None:
            return target
        own = target.view(-1)[-1] * allowed / (self._largest_entropy or 1.0)
        return torch.stack([target[0].expand_as(own), own], -1) if target.ndim else own

    @property
    def _alpha(self) -> Tensor:
        log_alpha = self.log_alpha.detach()
        if self.min_log_alpha is not None or self.max_log_alpha is not None:
            log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
        return log_alpha.exp() if self.entropy_bonus else torch.zeros_like(log_alpha)

    def _alpha_log_prob(
        self, policy: FactoredPolicy, log_probs: dict[NestedKey, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return ``α log π`` from the parts' log-probabilities, and their sum for each kind."""
        if not self.log_alpha.ndim:
            log_prob = total(list(log_probs.values()))
            return self._alpha * log_prob, log_prob
        discrete = [x for key, x in log_probs.items() if policy.parts[key].discrete]
        continuous = [x for key, x in log_probs.items() if not policy.parts[key].discrete]
        log_prob = torch.stack([total(continuous), total(discrete)], -1)
        return (self._alpha * log_prob).sum(-1), log_prob

    def _alpha_loss(self, log_prob: Tensor, target: Tensor | None = None) -> Tensor:
        if self.entropy_bonus:
            target = self.target_entropy if target is None else target
            loss = -self.log_alpha * (log_prob + target)
        else:  # it must still take backward()
            loss = self.log_alpha * torch.zeros_like(log_prob)
        return loss.sum(-1) if self.log_alpha.ndim else loss

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """Return the temperature's loss in each state or, given the batch, reduced over it."""
        loss = self._alpha_loss(log_prob)
        return loss if tensordict is None else BatchWeights(self, tensordict, loss).reduce(loss)


def _leaf_spec(spec: Any, key: NestedKey) -> tuple[Any, int]:
    """Return the spec of the action under ``key``, if any, and its dimensions that index states."""
    if not isinstance(spec, Composite):
        return spec, 0
    for name in as_path(key):
        if not isinstance(spec, Composite):
            return None, 0
        spec, ndim = spec.get(name, None), spec.ndim
    return spec, ndim


def _is_discrete_spec(spec: Any) -> bool:
    return isinstance(spec, Categorical | OneHot)


def class_counts(spec: Any) -> tuple[int, ...]:
    """Return the number of classes of each choice in a discrete spec."""
    if isinstance(spec, OneHot):
        each = spec.nvec if isinstance(spec, MultiOneHot) else [spec.shape[-1]]
        return tuple(map(int, each)) * spec.shape[:-1].numel()
    if isinstance(spec, MultiCategorical):
        return tuple(spec.nvec.expand(spec.shape).flatten().tolist())
    return (2 if isinstance(spec, Binary) else spec.n,) * spec.shape.numel()


def _size_of_spec(spec: Any, ndim: int) -> float:
    """Return an action's number of dimensions or, if it is discrete, its largest entropy."""
    if isinstance(spec, Composite):  # a group of parts
        return sum(
            _size_of_spec(part, ndim) for part in spec.values(True, True) if part is not None
        )
    if not _is_discrete_spec(spec):
        return spec.shape[ndim:].numel()
    return sum(map(math.log, class_counts(spec))) / spec.shape[:ndim].numel()


def _sizes_of_policy(policy: FactoredPolicy, samples: Samples) -> list[float]:
    """Return each part's number of dimensions or, if it is discrete, its largest entropy."""
    sizes = []
    for key, family in policy.parts.items():
        if isinstance(family, CategoricalFamily):
            sizes.append(family.probs.shape[policy.ndim : -1].numel() * math.log(family.width))
        elif family.discrete:
            raise ValueError(f"The choices of {key!r} cannot be counted: give target_entropy.")
        else:
            sizes.append(samples[key].latent.shape[policy.ndim + 1 :].numel())
    return sizes


def _allowed_entropy(policy: FactoredPolicy) -> Tensor | None:
    """Return the largest entropy of each state's allowed choices, if all can be counted."""
    families = [family for family in policy.parts.values() if family.discrete]
    if not families or not all(isinstance(family, CategoricalFamily) for family in families):
        return None
    counts = [family.allowed().sum(-1, dtype=torch.float32) for family in families]
    return total([sum_to(count.log(), policy.ndim) for count in counts])
