"""Distributions with no closed form here, which are known only through their own methods."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchrl.modules.distributions import has_analytic_entropy

from torchrl_wpo.geometry.shapes import Tensors, align, at_least_float32, pack, sum_to
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.objectives.families.anatomy import sample_of
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.families.general import Estimation, GeneralFamily


class Recipe(NamedTuple):
    """How to make a distribution again. One with no tensors gives the same object each time.

    Attributes:
        make: takes the constructor's tensors by name.
        params: those that the actor gives, each ``[*batch, ...]``.
        data: those that come from the batch, such as a mask.
        ndim: the number of batch dimensions.
    """

    make: Callable[[dict[str, Tensor]], Any]
    params: dict[str, Tensor]
    data: dict[str, Tensor]
    ndim: int


class OwnFamily(GeneralFamily):
    """Any distribution with ``sample`` and ``log_prob``.

    Samples join the first batch dimension, so that those methods meet tensors of the rank that
    TorchRL's losses give them, and need not broadcast.
    """

    def __init__(self, recipe: Recipe, squash: Squash | None, estimation: Estimation) -> None:
        params = tuple(recipe.params.values())
        super().__init__(self._make, params, squash, recipe.ndim, estimation)
        self._recipe = recipe

    def _make(self, params: Tensors, count: int | None = None) -> Any:
        """The distribution, or ``count`` copies of it. ``params`` may hold those copies already."""
        recipe = self._recipe
        inputs = {**recipe.data, **dict(zip(recipe.params, params, strict=True))}
        if count is not None:
            for name, single in {**recipe.data, **recipe.params}.items():
                value = inputs[name]
                copies = value if value.ndim > single.ndim else value.expand(count, *value.shape)
                inputs[name] = self._fold(copies)
        return recipe.make(inputs)

    def _fold(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self._recipe.ndim else x

    def _for_each_sample(
        self, method: Callable[..., Tensors], params: Tensors, count: int, *samples: Tensor
    ) -> Tensors:
        """What ``method`` gives for the distribution and each of ``count`` samples, stacked."""
        if not (self._recipe.params or self._recipe.data):  # there is nothing to make copies from
            dist = self._make(params)
            results = [method(dist, *(x[index] for x in samples)) for index in range(count)]
            return tuple(map(torch.stack, zip(*results, strict=True)))
        folded = method(self._make(params, count), *map(self._fold, samples))
        return tuple(x.unflatten(0, (count, -1)) for x in folded) if self._recipe.ndim else folded

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        score = self._for_each_sample(lambda d, x: (d.log_prob(x),), params, len(latent), latent)
        return score[0]

    def _fresh(self, count: int) -> Tensor:
        return self._for_each_sample(lambda d: (sample_of(d).detach(),), self.frozen, count)[0]

    def _scored(self, latent: Tensor) -> Draw:
        self.discrete = self.discrete or not latent.is_floating_point()
        return Draw(latent, self.log_prob(self.frozen, latent).detach())

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        return self._scored(self._fresh(count))

    def entropy_draw(self, count: int) -> Draw | None:
        if self.squash is None and has_analytic_entropy(dist := self._make(self.frozen)):
            try:
                dist.entropy()
            except NotImplementedError:
                return self.draw(count)
            return None
        return self.draw(count)

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        if draw is not None:
            return super().entropy(draw, ndim)
        return sum_to(self._make(self.params).entropy(), ndim)


class OwnSquashedFamily(OwnFamily):
    """A squashed distribution whose class overrides how it samples or scores.

    Its own methods give the actions and their density. The squash only supplies the latent
    coordinates in which WPO moves them.

    Args:
        recipe: makes the distribution of the actions, and not of the latent samples.
        squash: the squash that the class was built with.
        estimation: the settings of the Fisher matrix's estimate.
        on_escape: called if an action lies outside the squash's range. The squash is then dropped.
    """

    def __init__(
        self, recipe: Recipe, squash: Squash, estimation: Estimation, on_escape: Callable[[], None]
    ) -> None:
        super().__init__(recipe, squash, estimation)
        self._on_escape = on_escape

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        log_prob = super().log_prob(params, self.action(latent))
        if self.squash is None:
            return log_prob
        return log_prob + sum_to(self.squash.log_slope(latent), log_prob.ndim)

    def _fresh(self, count: int) -> Tensor:
        action = super()._fresh(count)
        if self.squash is not None:
            if not (((action - self.squash.centre) / self.squash.radius).abs() > 1.0001).any():
                return self.squash.inverse(action)
            self.squash = None
            self._on_escape()
        return action


class OwnCategoricalFamily(OwnFamily):
    """A categorical class that overrides how it samples or scores.

    Its Fisher matrix and its KL divergence are exact sums over the choices. If its probabilities
    do not sum to 1 over them, it encodes its actions in some other way, and they are estimated.

    Args:
        recipe: makes the distribution.
        estimation: the settings of that estimate.
        choices: every action, ``[choices, *batch_shape, ...]``.
        blocks: the number of dimensions in the distribution's ``batch_shape``.
    """

    discrete = True

    def __init__(
        self, recipe: Recipe, estimation: Estimation, choices: Tensor, blocks: int
    ) -> None:
        super().__init__(recipe, None, estimation)
        self._choices, self._blocks = choices, blocks
        self._probs: Tensor | None = None

    def over(self, shape: torch.Size) -> Self:
        twin = super().over(shape)
        twin._fisher_draw = twin._fisher_scores = twin._probs = None
        return twin

    def _draw_for_fisher(self) -> Draw:
        if self._fisher_draw is None:
            try:
                every = self._scored(self._choices)
            except (RuntimeError, IndexError, ValueError):
                return super()._draw_for_fisher()
            probs, shape = every.log_prob.exp(), self._choices.shape[1 : 1 + self._blocks]
            separate = all(x.shape[: self._blocks] == shape for x in (probs[0], *self.params))
            if separate and not ((probs.sum(0) - 1).abs() > 1e-3).any():
                self._fisher_draw, self._probs, self._ndim = every, probs, self._blocks
        return super()._draw_for_fisher()

    def _scores(self) -> Tensor:
        draw = self._draw_for_fisher()
        if self._fisher_scores is None and self._probs is not None:
            scores = pack(self.score(draw), self._ndim + 1)
            weight = align(len(scores) * at_least_float32(self._probs), scores)
            self._fisher_scores = torch.where(weight > 0, weight.sqrt() * scores, 0.0)
        return super()._scores()

    def kl(self, params: Tensors) -> Tensor:
        draw = self._draw_for_fisher()
        if self._probs is None:
            return super().kl(params)
        terms = self._probs * (draw.log_prob - self.log_prob(params, draw.latent))
        return torch.where(self._probs > 0, terms, 0.0).sum(0)
