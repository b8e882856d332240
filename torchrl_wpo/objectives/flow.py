"""WPO's flow of a policy's samples, and its projection onto the policy's parameters."""

from typing import Any

from torch import Tensor

from torchrl_wpo.geometry.shapes import Tensors, pack, total, unpack
from torchrl_wpo.geometry.transport import transport_velocity
from torchrl_wpo.geometry.velocity import VelocityMap
from torchrl_wpo.objectives.critics import Actions
from torchrl_wpo.objectives.policy import Draws, Policy
from torchrl_wpo.objectives.states import States


def velocities(
    policy: Policy,
    draws: Draws,
    gradients: Actions,
    alpha: Tensor | None,
    *,
    velocity_map: VelocityMap,
    move_action: bool,
) -> tuple[Tensors, Tensor]:
    """The velocity of each part's samples, and the energy rate of them all.

    ``gradients`` holds ``∇ₐQ``, and ``alpha`` is the temperature, if there is an entropy bonus.
    """
    flows = [
        transport_velocity(
            gradients[key],
            0.0 if alpha is None else -alpha * family.action_log_prob_gradient(draw),
            draw.latent,
            family.squash,
            velocity_map=velocity_map,
            move_action=move_action,
            ndim=policy.ndim + 1,
            simplex=family.simplex,
        )
        for (key, family), draw in zip(policy.parts, draws, strict=True)
    ]
    return tuple(velocity for velocity, _ in flows), total([rate for _, rate in flows])


def project(
    policy: Policy,
    draws: Draws,
    flow: Tensors,
    states: States,
    control_variate: Any,
    *,
    solve: bool,
) -> Tensors:
    """In each state, the cross term of the velocities in ``flow`` or, with ``solve``, φ's step."""
    samples: list[Tensor] = []
    for family, draw, velocity in zip(policy.families, draws, flow, strict=True):
        samples += family.step(draw, velocity) if solve else family.cross_term(draw, velocity)
    if control_variate is None:
        return tuple(sample.mean(0) for sample in samples)
    scores = policy.natural_score(draws) if solve else policy.score(draws)
    packed = [pack(parts, states.ndim + 1) for parts in (samples, scores)]
    if any(draw.paired for draw in draws):  # a pair is one independent sample
        packed = [x.unflatten(0, (2, -1)).mean(0) for x in packed]
    corrected = control_variate(*packed, states.shares())
    return unpack(corrected.mean(0), policy.params, states.ndim)
