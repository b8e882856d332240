"""Taking a distribution apart, as far as its classes can be trusted to behave as they say."""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torchrl.modules import TanhNormal
from torchrl.modules.distributions.continuous import SafeTanhTransform

from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import Squashed, SquashedGaussian

SAMPLERS = ("sample", "rsample", "sample_and_log_prob", "rsample_and_log_prob")
# The last three are the ones that a transform overrides.
_BEHAVIOUR = (*SAMPLERS, "log_prob", "entropy", "_call", "_inverse", "log_abs_det_jacobian")


def is_shipped(kind: type) -> bool:
    """Return whether ``kind`` comes from torch, TorchRL, tensordict or here, and not the user."""
    return kind.__module__.split(".")[0] in ("torch", "torchrl", "tensordict", "torchrl_wpo")


def may_hide_weights(kind: Any) -> bool:
    """Return whether what ``kind`` makes may use weights other than the tensors it is given."""
    return not (isinstance(kind, type) and is_shipped(kind)) or kind is D.TransformedDistribution


def behaves_as(instance: Any, *kinds: type, but_for: str = "") -> bool:
    """Return whether ``instance`` is one of ``kinds``, and samples and scores as that one does.

    It may override the method that ``but_for`` names.
    """
    own, methods = type(instance), [name for name in _BEHAVIOUR if name != but_for]
    if any(name in vars(instance) for name in methods):
        return False
    return own in kinds or any(
        issubclass(own, kind)
        and all(getattr(own, name, None) is getattr(kind, name, None) for name in methods)
        for kind in kinds
    )


def _own_samplers(dist: Any) -> list[str]:
    """Return the samplers that the class defined last. Inherited ones may not match them."""
    owners = (vars(owner) for owner in (dist, *type(dist).__mro__))
    return next(own for names in owners if (own := [name for name in SAMPLERS if name in names]))


def reparameterizes(dist: Any) -> bool:
    """Return whether the distribution's samples can carry a gradient."""
    can = dist.has_rsample or not is_shipped(type(dist))  # users seldom set that flag
    return can and any(name.startswith("r") for name in _own_samplers(dist))


def sample_of(dist: Any) -> Tensor:
    """Draw one action in each state, by the method that the class itself defined last."""
    name = _own_samplers(dist)[0]
    if name.startswith("r") and not reparameterizes(dist):
        name = "sample"
    drawn = getattr(dist, name)(torch.Size())
    return drawn[0] if name.endswith("log_prob") else drawn


def core_of(dist: Any) -> Any:
    """Return the distribution inside wrappers that only declare coordinates independent."""
    while behaves_as(dist, D.Independent):
        dist = dist.base_dist
    return dist


def root_of(dist: Any) -> Any:
    """Return the distribution inside ``Independent`` and affine maps, which keep its edges."""
    dist = core_of(dist)
    while type(dist) is D.TransformedDistribution and all(
        isinstance(step, D.AffineTransform) for step in _steps(dist)
    ):
        dist = core_of(dist.base_dist)
    return dist


def is_learned(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _steps(dist: Any) -> list[Any]:
    return [step for chain in dist.transforms for step in getattr(chain, "parts", [chain])]


def _is_tanh(transform: Any) -> bool:
    if behaves_as(transform, D.TanhTransform, SafeTanhTransform):
        return True
    is_flow = isinstance(transform, torch.nn.Module) or transform.domain.event_dim > 0
    if is_flow or type(transform).__module__.startswith("torch."):
        return False
    # Many codebases carry a tanh transform of their own, so try it on a few numbers.
    x = torch.tensor([-2.0, -0.5, 0.25, 1.0])
    try:
        y = transform(x)
        found = torch.stack([y, transform.log_abs_det_jacobian(x, y).exp()])
    except (RuntimeError, ValueError, IndexError):  # its shapes or its device are not a tanh's
        return False
    expected = torch.stack([x.tanh(), 1 - x.tanh().square()])
    return not found.requires_grad and torch.allclose(found.to(x), expected, atol=1e-4)


def split_squash(dist: Any, like: Tensor) -> tuple[Any, Squash | None]:
    """Return a distribution's latent part, and its final tanh if it has one with fixed bounds.

    If the class overrides how it samples or scores, the latent part does not describe it, and
    ``None`` stands in its place.
    """
    dist = core_of(dist)
    if isinstance(dist, Squashed):
        if is_learned(dist.squash.centre, dist.squash.radius):
            return dist, None
        trusted = behaves_as(dist, Squashed, SquashedGaussian)
        return dist.base_dist if trusted else None, dist.squash
    if not isinstance(dist, D.TransformedDistribution):
        return dist, None
    steps = _steps(dist)
    centre, radius = 0.0, 1.0
    while steps and behaves_as(steps[-1], D.AffineTransform):
        affine = steps.pop()
        centre, radius = centre + radius * affine.loc, radius * affine.scale
    if is_learned(centre, radius) or not steps or not _is_tanh(steps.pop()):
        return dist, None
    squash = Squash(centre - radius, centre + radius, like=like)
    if not behaves_as(dist, D.TransformedDistribution, TanhNormal):
        return None, squash
    return D.TransformedDistribution(dist.base_dist, steps) if steps else dist.base_dist, squash
