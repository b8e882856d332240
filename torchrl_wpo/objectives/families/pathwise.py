"""Distributions whose samples WPO moves directly, because the cross term cannot serve."""

import torch
from torch import Tensor
from torchrl.modules.distributions.utils import rsample_and_log_prob

from torchrl_wpo._torch.autodiff import gradient_of
from torchrl_wpo.geometry.shapes import sum_to
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.families.own import OwnFamily


class PathwiseFamily(OwnFamily):
    """A distribution with ``rsample``, whose step back-propagates ``⟨v, a(ε)⟩`` to the weights.

    That is the gradient in the W₂ geometry. It serves a normalising flow, whose weights belong to
    no one state, and a density that has a kink or does not vanish at the edge of its support.
    """

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        with torch.enable_grad():
            latent, log_prob = self._for_each_sample(rsample_and_log_prob, self.params, count)
        return Draw(latent.detach(), log_prob.detach(), path=(latent, log_prob))

    def latent_score(self, draw: Draw) -> Tensor:
        """``∇ᵤ`` of the latent log-density, or 0 where the distribution cannot give it.

        :meth:`gain` is right either way. Without it, the velocity map acts on ``∇ₐQ`` alone.
        """
        latent = draw.latent.clone().requires_grad_()
        with torch.enable_grad():
            try:
                log_prob = self.log_prob(self.frozen, latent)
            except NotImplementedError:  # a transform that has no inverse
                return torch.zeros_like(latent)
            return gradient_of(log_prob.sum(), [latent])[0].nan_to_num(0.0, 0.0, 0.0)

    def gain(self, draw: Draw, motion: Tensor, alpha: Tensor | float, ndim: int) -> Tensor:
        """A number in each state, whose gradient in the weights is the step.

        The entropy is differentiated itself, since ``∇ₐ log π`` misses an edge that moves.

        Args:
            draw: samples of this family.
            motion: their velocity, less the gradient ``∇ᵤ(−α log π)`` that went into it.
            alpha: the temperature.
            ndim: the number of dimensions that index states.
        """
        assert draw.path is not None
        latent, log_prob = draw.path
        entropy = -self.action_log_prob(latent, log_prob, ndim)
        return (sum_to(motion * latent, ndim + 1) + alpha * entropy).mean(0)
