"""Critics whose outputs are measured on a range that follows their targets.

An objective notes each target as it fits it. Between updates, :func:`move_range` moves the range
to where those lie, and changes the critics' last layer so that their values stay.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.modules.normalizers import LEAST_SCALE
from torchrl_wpo.objectives.critic_objective import CriticObjective, label_logits

# The recent targets span 128 updates, so that the range has room for their drift too.
_RECENT_TARGETS, _RECENT_OUTPUTS, _NOTED_ROWS = 2048, 128, 16
_TAIL = 0.02  # the share of the targets, on each side, that may lie far from the others
_ROOM = 3  # the range, over the span of the targets
_LARGEST_MOVE = 4  # as a factor of the radius
_LARGEST_SHIFT = 0.5  # of a learned value, in bins
_LARGEST_DISCOUNT = 4  # of an end's logit: a rare target would take too long to undo more
_NO_EXTREMES = (3e38, -3e38)
_PASSES = 10  # a row of the replay is all but sure to be drawn in this many passes over it

Change = tuple[Tensor, Tensor]
"""The matrix and the offset that turn a critic's outputs into those for another range."""


def _push(recent: Tensor, new: Tensor) -> None:
    recent.copy_(torch.cat([recent, new[:_NOTED_ROWS].detach()])[-len(recent) :])


class ScalarRange(CriticObjective):
    """Regression of Q, measured from ``center`` in units of ``radius`` (van Hasselt et al., 2016).

    The radius is 0 until :meth:`start`.
    """

    center: Tensor
    radius: Tensor
    targets: Tensor

    def __init__(self) -> None:
        super().__init__("l2")
        self.register_buffer("center", torch.zeros(()))
        self.register_buffer("radius", torch.zeros(()))
        self.register_buffer("targets", torch.zeros(_RECENT_TARGETS))

    def start(self, center: Tensor, radius: Tensor) -> None:
        """Set the range of critics that have learned nothing on another."""
        self.center.copy_(center)
        self.radius.copy_(radius.clamp_min(_least_radius(center)))
        spread = torch.linspace(-0.5, 0.5, _RECENT_TARGETS, device=self.center.device)
        self.targets.copy_(self.center + self.radius * spread)

    def value(self, prediction: Tensor) -> Tensor:
        return self.center + self.radius * super().value(prediction)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """``target`` is ``[critics, rows]``, and the same for each critic."""
        _push(self.targets, target[0].flatten())
        return (prediction.squeeze(-1) - (target - self.center) / self.radius).square()

    def _goal(self, least: Tensor) -> tuple[Tensor, Tensor] | None:
        """The centre and the radius that suit the recent targets, unless the range is near them.

        A target counts here only up to one spread of their bulk beyond the bulk.
        """
        targets, tail = self.targets.sort().values, int(_TAIL * _RECENT_TARGETS)
        low, high = targets[tail], targets[-1 - tail]
        low, high = targets[0].maximum(2 * low - high), targets[-1].minimum(2 * high - low)
        center = (low + high) / 2
        radius = (_ROOM * (high - low) / 2).clamp_min(_least_radius(center).maximum(least))
        is_near_an_end = (center - self.center).abs() + radius / _ROOM > 0.55 * self.radius
        return (center, radius) if is_near_an_end | (self.radius > 1.3 * radius) else None

    def move(self, least: Tensor, passes: float) -> Change | None:
        """Follow the recent targets, with a radius of ``least`` or more.

        ``passes`` is the rows that are drawn between two calls, over those in the replay.
        """
        if (goal := self._goal(least)) is None:
            return None
        center, radius = goal
        change = (self.radius / radius).view(1, 1), ((self.center - center) / radius).view(1)
        self.center.copy_(center)
        self.radius.copy_(radius)
        return change


class CategoricalRange(ScalarRange):
    """Classification of Q among ``bins`` values, which are evenly spaced over the range.

    The first and the last value reach further if a target does, from the update that meets it. So
    the others stay as close together as ordinary targets need, and a label's mean is always its
    target. An end's probability is divided by the factor by which it has moved out, up to 55, so
    that its share of Q stays. Beyond that, Q moves at once towards the target.

    An end moves twice as far as the target, though Q may not. A label that lay wholly on the end
    would drive its logit up without limit. Q would then follow the end outwards, and where a state
    bootstraps from a like one, each would push the other further.

    Args:
        bins: the number of logits.
        label_width: a label's standard deviation, as a share of the range. The least is 0.75 bins.

    Attributes:
        extremes: the least and the greatest target that lay outside the even values, in the last
            ten passes over the replay and in the passes since then.
    """

    extremes: Tensor
    passes: Tensor
    outputs: Tensor

    def __init__(self, bins: int, label_width: float = 0) -> None:
        super().__init__()
        self.bins, self._label_width = bins, label_width
        self.register_buffer("extremes", torch.tensor([_NO_EXTREMES] * 2))
        self.register_buffer("passes", torch.zeros(()))
        self.register_buffer("outputs", torch.zeros(_RECENT_OUTPUTS, bins))

    def start(self, center: Tensor, radius: Tensor) -> None:
        super().start(center, radius)
        self.extremes[:] = self.extremes.new_tensor(_NO_EXTREMES)

    def _reach(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest Q, measured from ``center``."""
        low, high = self.extremes[:, 0].min() - center, self.extremes[:, 1].max() - center
        return low.minimum(-radius), high.maximum(radius)

    def _support(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Each bin's value, measured from ``center``, and what is added to its logit."""
        even = torch.linspace(-1, 1, self.bins, dtype=center.dtype, device=center.device)
        low, high = self._reach(center, radius)
        reach = torch.where(even == -1, -low, torch.where(even == 1, high, radius))
        stretch = 2 * reach / radius - 1
        return radius * even * stretch, -stretch.log().clamp_max(_LARGEST_DISCOUNT)

    def value(self, prediction: Tensor) -> Tensor:
        values, prior = self._support(self.center, self.radius)
        return self.center + _mean(prediction + prior, values).clamp(
            *self._reach(self.center, self.radius)
        )

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        target = target[:1]
        _push(self.targets, target.flatten())
        _push(self.outputs, prediction[0].reshape(-1, self.bins))
        (low, high), is_outside = self.extremes[1], (target - self.center).abs() > self.radius
        low = target.where(is_outside, low).min().minimum(low)
        high = target.where(is_outside, high).max().maximum(high)
        self.extremes[1] = torch.stack([low, high])
        values, prior = self._support(self.center, self.radius)
        label = self._label(target, values, prior)
        return -(label * (prediction + prior).log_softmax(-1)).sum(-1)

    def _label(self, target: Tensor, values: Tensor, prior: Tensor) -> Tensor:
        """A Gaussian about the target, mixed with as much of one end as makes that its mean."""
        target = (target - self.center).unsqueeze(-1)
        numbers = torch.arange(self.bins, device=target.device)
        place = ((target / self.radius).clamp(-1, 1) + 1) * ((self.bins - 1) / 2)
        width = self._label_width * self.bins
        gaussian = (label_logits(numbers - place, width) + prior).softmax(-1)
        mean = (gaussian * values).sum(-1, keepdim=True)
        is_below = target < mean
        share = (target - mean) / (torch.where(is_below, values[0], values[-1]) - mean)
        share = share.nan_to_num(0, 0, 0).clamp(0, 1)
        return (1 - share) * gaussian + share * (numbers == torch.where(is_below, 0, self.bins - 1))

    def move(self, least: Tensor, passes: float) -> Change | None:
        """Go as far towards the goal as keeps the latest values within a fraction of a bin."""
        self.passes += passes
        if self.passes >= _PASSES:
            self.passes.zero_()
            self.extremes.copy_(
                torch.stack([self.extremes[1], self.extremes.new_tensor(_NO_EXTREMES)])
            )
        if (goal := self._goal(least)) is None:
            return None
        low, high = ((goal[0] + side * goal[1] - self.center) / self.radius for side in (-1, 1))
        low, high = low.clamp(-_LARGEST_MOVE, 0.5), high.clamp(-0.5, _LARGEST_MOVE)
        center, radius = (
            self.center + self.radius * (low + high) / 2,
            self.radius * (high - low) / 2,
        )
        old, old_prior = self._support(self.center, self.radius)
        learned = self.center + _mean(self.outputs + old_prior, old)
        for _ in range(12):
            matrix, offset = self._change_to(center, radius)
            outputs, (values, prior) = (
                self.outputs @ matrix.T + offset,
                self._support(center, radius),
            )
            both = torch.stack([learned, center + _mean(outputs + prior, values)])
            # A value that lies between two bins far apart is known no better than that.
            places = _place(both - self.center, old), _place(both - center, values)
            if torch.stack(places).diff(dim=1).abs().amin(0).max() <= _LARGEST_SHIFT:
                self.center.copy_(center)
                self.radius.copy_(radius)
                self.outputs.copy_(outputs)
                return matrix, offset
            center, radius = (center + self.center) / 2, (radius + self.radius) / 2
        return None

    def _change_to(self, center: Tensor, radius: Tensor) -> Change:
        """Interpolate the log-probabilities at the new values. They fall where no bin was."""
        old, old_prior = self._support(self.center, self.radius)
        new, new_prior = self._support(center, radius)
        new = new + (center - self.center)
        place = _place(new, old).clamp(0, self.bins - 1).unsqueeze(-1)
        matrix = (1 - (place - torch.arange(self.bins, device=place.device)).abs()).clamp_min(0)
        apart = (new.unsqueeze(-1) - old).abs().amin(-1) * ((self.bins - 1) / 2)
        bins_apart = (apart - self.radius / 2).clamp_min(0) / radius
        offset = matrix @ old_prior - new_prior - (3 * bins_apart).clamp_max(10)
        # The other bins sample a density, and an end holds a mass that their width does not change.
        offset[:: self.bins - 1] -= math.log(radius / self.radius)
        return matrix, offset


def _least_radius(center: Tensor) -> Tensor:
    """Bins must stay apart in float32."""
    return (1e-4 * center.abs()).clamp_min(LEAST_SCALE)


def _mean(logits: Tensor, values: Tensor) -> Tensor:
    return (logits.softmax(-1) * values).sum(-1)


def _place(x: Tensor, values: Tensor) -> Tensor:
    """Where ``x`` lies among the rising ``values``, as a fractional index."""
    below = torch.searchsorted(values, x).clamp(1, len(values) - 1) - 1
    return below + (x - values[below]) / (values[below + 1] - values[below])


@torch.no_grad()
def move_range(loss: Any, optimizer: Any, least: Tensor, passes: float) -> None:
    """Move the range of a loss's objective. The last layer of its critics is named ``output``."""
    if (change := loss.critic_objective.move(least, passes)) is None:
        return
    matrix, offset = change
    ensembles = [loss.qvalue_network_params]
    if loss.delay_qvalue:
        ensembles.append(loss.target_qvalue_network_params)
    for params in ensembles:
        layers = (key[:-1] for key in params.keys(True, True) if key[-2:] == ("output", "bias"))
        last = params.get(min(layers, key=len))  # any deeper one is inside the user's module
        for name in ("weight", "bias"):
            _apply(matrix, last.get(name))
            # Adam's moments go with their bins.
            moments = optimizer.state.get(last.get(name), {})
            for key in moments.keys() & {"exp_avg", "exp_avg_sq"}:
                _apply(matrix / matrix.sum(1, keepdim=True), moments[key])
        last.get("bias").view(-1, len(offset)).add_(offset)


def _apply(matrix: Tensor, layer: Tensor) -> None:
    """To ``[critics, outputs, ...]``. A critic of a discrete action has outputs for each choice."""
    rows = layer.view(len(layer), layer.shape[1] // len(matrix), len(matrix), -1)
    rows.copy_(matrix @ rows)
