"""Distributions with no closed form here, which are known only through their own methods."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchrl.modules.distributions import has_analytic_entropy
from torchrl.modules.distributions.utils import rsample_and_log_prob

from torchrl_wpo._torch.autodiff import gradient_of
from torchrl_wpo.geometry.shapes import Tensors, align, at_least_float32, pack, sum_to
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.objectives.adapters.unwrap import sample_of
from torchrl_wpo.objectives.families.base import ContinuousFamily, Draw, Family, FisherOptions
from torchrl_wpo.objectives.families.general import GeneralFamily


class Recipe(NamedTuple):
    """How to make a distribution again. One with no tensors gives the same object each time.

    Attributes:
        make: takes the constructor's tensors by name.
        params: those that the actor gives, each ``[*batch, ...]``.
        data: those that come from the batch, such as a mask.
        ndim: the number of batch dimensions.
        may_hide_weights: whether ``make`` may use weights other than those tensors.
    """

    make: Callable[[dict[str, Tensor]], Any]
    params: dict[str, Tensor]
    data: dict[str, Tensor]
    ndim: int
    may_hide_weights: bool = True


class CustomFamily(GeneralFamily):
    """Any distribution with ``sample`` and ``log_prob``.

    Samples join the first batch dimension, so that those methods meet tensors of the rank that
    TorchRL's losses give them, and need not broadcast.
    """

    def __init__(self, recipe: Recipe, squash: Squash | None, fisher: FisherOptions) -> None:
        params = tuple(recipe.params.values())
        super().__init__(lambda *given: self._make(given), params, squash, recipe.ndim, fisher)
        self._recipe = recipe

    def _make(self, params: Tensors, count: int | None = None) -> Any:
        """Make the distribution, or ``count`` copies of it, which ``params`` may hold already."""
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
        """Return what ``method`` gives for the distribution and each of ``count`` samples."""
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


class CustomSquashedFamily(CustomFamily):
    """A squashed distribution whose class overrides how it samples or scores.

    Its own methods give the actions and their density. The squash only supplies the latent
    coordinates in which WPO moves them, so ``recipe`` makes the distribution of the actions. If one
    lies outside the squash's range, the squash is dropped and ``on_escape`` is called.
    """

    def __init__(
        self, recipe: Recipe, squash: Squash, fisher: FisherOptions, on_escape: Callable[[], None]
    ) -> None:
        super().__init__(recipe, squash, fisher)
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


class CustomCategoricalFamily(CustomFamily):
    """A categorical class that overrides how it samples or scores.

    Its Fisher matrix and its KL divergence are exact sums over the choices. If its probabilities
    do not sum to 1 over them, it encodes its actions in some other way, and they are estimated.

    Args:
        choices: every action, ``[choices, *batch_shape, ...]``.
        blocks: the number of dimensions in the distribution's ``batch_shape``.
    """

    discrete = True

    def __init__(self, recipe: Recipe, fisher: FisherOptions, choices: Tensor, blocks: int) -> None:
        super().__init__(recipe, None, fisher)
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


class PathwiseFamily(CustomFamily):
    """A distribution with ``rsample``, whose step back-propagates ``⟨v, a(ε)⟩`` to the weights.

    That is the gradient in the W₂ geometry. It serves a normalising flow, whose weights belong to
    no one state, and a density that has a kink or does not vanish at the edge of its support.
    """

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        with torch.enable_grad():
            latent, log_prob = self._for_each_sample(rsample_and_log_prob, self.params, count)
        return Draw(latent.detach(), log_prob.detach(), path=(latent, log_prob))

    def latent_score(self, draw: Draw) -> Tensor:
        """Return ``∇ᵤ`` of the latent log-density, or 0 where the distribution cannot give it.

        :meth:`surrogate` is right either way. Without it, the velocity map acts on ``∇ₐQ`` alone.
        """
        latent = draw.latent.clone().requires_grad_()
        with torch.enable_grad():
            try:
                log_prob = self.log_prob(self.frozen, latent)
            except NotImplementedError:  # a transform that has no inverse
                return torch.zeros_like(latent)
            return gradient_of(log_prob.sum(), [latent])[0].nan_to_num(0.0, 0.0, 0.0)

    def surrogate(self, draw: Draw, motion: Tensor, alpha: Tensor, ndim: int) -> Tensor:
        """Return a number in each state, whose gradient in the weights is the step.

        ``motion`` is the samples' velocity, less the ``∇ᵤ(−α log π)`` that went into it. The
        entropy is differentiated itself, since that gradient misses an edge that moves.
        """
        latent, log_prob = draw.path
        entropy = -self.action_log_prob(latent, log_prob, ndim)
        return (sum_to(motion * latent, ndim + 1) + alpha * entropy).mean(0)


class LogDensities(Family):
    """NPG's view of a distribution that holds weights: φ is its log-density at fixed actions.

    φ holds that of the stored action, and those of some fresh samples in a last dimension. The
    rows of the samples' Jacobian are scores, so with the metric ``I / samples`` the Fisher matrix
    over the weights is ``E[score scoreᵀ]``.
    ``family`` is the distribution, such as a normalising flow, and ``latent`` is those samples.
    """

    def __init__(self, family: ContinuousFamily, action: Tensor, latent: Tensor) -> None:
        self._family, self._action, self._latent = family, action, latent
        stored = family.log_prob(family.params, family.latent(action).unsqueeze(0))[0]
        super().__init__((stored, family.log_prob(family.params, latent).movedim(0, -1)))

    def over(self, shape: torch.Size) -> Self:
        """Sum the log-densities over each state's coordinates, and count the squash's slope."""
        ndim, (stored, fresh) = len(shape), self.params
        stored = self._family.action_log_prob(
            self._family.latent(self._action).unsqueeze(0), stored.unsqueeze(0), ndim
        )
        fresh = self._family.action_log_prob(self._latent, fresh.movedim(-1, 0), ndim)
        return self.at((stored[0], fresh.movedim(0, -1)))

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        return self.params[0]

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return torch.zeros_like(vectors[0]), vectors[1] / len(self._latent)

    def fresh_score(self) -> Tensors:
        """That of the first of the samples."""
        score = torch.zeros_like(self.frozen[1])
        score[..., 0] = 1
        return torch.zeros_like(self.frozen[0]), score

    def kl(self, params: Tensors) -> Tensor:
        log_ratio = params[1] - self.frozen[1]
        return (log_ratio.expm1() - log_ratio).mean(-1)  # unbiased, and never negative

    def entropy_draw(self, count: int) -> Draw:
        return Draw(self._latent, self.frozen[1])

    def entropy(self, draw: Any, ndim: int) -> Tensor:
        """Estimate it, with the score function's gradient and the other samples as baselines."""
        mean = -draw.log_prob.mean(-1, keepdim=True)
        change = (-draw.log_prob - mean) * (self.params[1] - draw.log_prob).expm1()
        return sum_to(mean + change.sum(-1, keepdim=True) / max(len(self._latent) - 1, 1), ndim)
