"""Finding the family of a ``ProbabilisticActor``."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from torch import Tensor, nn
from torch import distributions as D
from torchrl.modules import IndependentNormal, TanhNormal

from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import Squashed
from torchrl_wpo.objectives.families.base import Family
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian
from torchrl_wpo.objectives.families.general import (
    Estimation,
    GeneralFamily,
)
from torchrl_wpo.objectives.families.table import Reading, find_row
from torchrl_wpo.objectives.policy import Part, Policy


class _Network(nn.Module):
    """The part of an actor that comes before its distribution."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.actor.get_dist_params(tensordict)


class FamilyReader:
    """Runs an actor, and presents its distribution as a :class:`Family`.

    Args:
        actor: a ``ProbabilisticActor``.
        estimation: how to treat a Fisher matrix that has no closed form.
        transport: refuse the distributions that WPO cannot move.
    """

    def __init__(self, actor: Any, estimation: Estimation, *, transport: bool) -> None:
        heads = [m for m in actor.modules() if isinstance(m, ProbabilisticTensorDictModule)]
        if not heads:
            raise TypeError(f"actor_network must be a ProbabilisticActor, got {type(actor)}.")
        self.actor, self._head = actor, heads[-1]
        self._network = _Network(actor)
        self._estimation, self._transport = estimation, transport
        kind = self._head.distribution_class
        if len(heads) > 1 or kind is CompositeDistribution:
            raise TypeError("Composite actions are not supported: join them into one tensor.")
        if isinstance(kind, type):
            find_row(kind, transport=transport)
        names = [key if isinstance(key, str) else key[-1] for key in self._head.dist_keys]
        self._keys = dict(zip(names, self._head.in_keys, strict=True))

    def __call__(
        self, tensordict: TensorDictBase, key: NestedKey, weights: dict[str, Tensor] | None = None
    ) -> Policy:
        """The policy in the states of ``tensordict``, to which the actor writes its outputs.

        ``weights`` stand in for the actor's, by their names after the prefix ``actor.``.
        """
        if weights is None:
            outputs = self.actor.get_dist_params(tensordict)
        else:  # several times quicker than to_module
            outputs = torch.func.functional_call(
                self._network, weights, (tensordict,), tie_weights=False
            )
        inputs = {}
        for name, source in self._keys.items():
            value = outputs.get(source, None)
            if value is None:
                raise KeyError(f"The actor's distribution reads {source!r}, which nothing wrote.")
            # Networks may run in half precision. The geometry does not.
            inputs[name] = value.float() if value.dtype in (torch.bfloat16, torch.half) else value
        with torch.autocast(value.device.type, enabled=False):
            return Policy([Part(key, self._family(inputs, tensordict.ndim))], tensordict.ndim)

    def _family(self, inputs: dict[str, Tensor], ndim: int) -> Family:
        kind, options = self._head.distribution_class, dict(self._head.distribution_kwargs.items())
        plain = sorted(inputs) == ["loc", "scale"] and not options.get("tanh_loc", False)
        if kind is TanhNormal and plain:
            # Building a TanhNormal copies its bounds to the device and checks them on the host.
            loc, scale = torch.broadcast_tensors(inputs["loc"], inputs["scale"])
            squash = _squash(options.get("low", -1.0), options.get("high", 1.0), loc)
            return DiagonalGaussian((loc, scale), squash)

        dist = kind(**inputs, **options)
        names = [name for name, value in inputs.items() if value.is_floating_point()]
        latent, maybe_squash = _peel(dist, inputs[names[0]])
        core = _core(latent)
        row = find_row(type(core), transport=self._transport)
        if row.family is not None and all(name in (row.parameters or names) for name in names):
            return row.family(Reading(core, maybe_squash, inputs, ndim, self._estimation))
        shared = (maybe_squash, ndim, self._estimation)

        def build(*params: Tensor) -> Any:
            rebuilt = kind(**{**inputs, **dict(zip(names, params, strict=True))}, **options)
            return rebuilt if maybe_squash is None else _peel(rebuilt, params[0])[0]

        return GeneralFamily(build, tuple(inputs[name] for name in names), *shared)


def _squash(low: Any, high: Any, like: Tensor) -> Squash:
    low, high = (
        x if isinstance(x, int | float) else torch.as_tensor(x).to(like, non_blocking=like.is_cuda)
        for x in (low, high)
    )
    return Squash(low, high)


def _core(dist: Any) -> Any:
    """The distribution inside wrappers that only declare coordinates independent."""
    while type(dist) in (D.Independent, IndependentNormal):
        dist = dist.base_dist
    return dist


def _peel(dist: Any, like: Tensor) -> tuple[Any, Squash | None]:
    """Split a distribution into its latent part and a final tanh with fixed bounds, if any."""
    if isinstance(dist, Squashed):
        return dist.base_dist, dist.squash
    if isinstance(dist, TanhNormal):
        return dist.base_dist, _squash(dist.low, dist.high, like)
    inner = _core(dist)
    if not isinstance(inner, D.TransformedDistribution):
        return dist, None
    parts = [part for t in inner.transforms for part in getattr(t, "parts", [t])]
    centre, radius = 0.0, 1.0
    if len(parts) > 1 and isinstance(parts[-1], D.AffineTransform):
        affine = parts.pop()
        centre, radius = affine.loc, affine.scale
    learned = any(isinstance(x, Tensor) and x.requires_grad for x in (centre, radius))
    if learned or not parts or not isinstance(parts.pop(), D.TanhTransform):
        return dist, None
    latent = D.TransformedDistribution(inner.base_dist, parts) if parts else inner.base_dist
    return latent, _squash(centre - radius, centre + radius, like)
