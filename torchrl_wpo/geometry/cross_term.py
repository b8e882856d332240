"""Derivatives of a log-density, from ``torch.func``. They define WPO for every family."""

from collections.abc import Callable

from torch import Tensor

from torchrl_wpo._torch.autodiff import gradient
from torchrl_wpo.geometry.shapes import Tensors

LogProb = Callable[[Tensors, Tensor], Tensor]


def _per_sample(params: Tensors, actions: Tensor) -> Tensors:
    # With a copy of the parameters for each sample, one backward pass keeps the samples apart.
    return tuple(p.detach().expand(actions.shape[0], *p.shape).clone() for p in params)


def _gradient(function: Callable[[Tensors], Tensor], at: Tensors, nested: bool = False) -> Tensors:
    return gradient(lambda x: (function(x).sum(), ()), at, nested=nested)[0]


def action_score(log_prob: LogProb, params: Tensors, actions: Tensor) -> Tensor:
    """Return ``∇ₐ log π(a)``, shaped like ``actions``."""
    return _gradient(lambda a: log_prob(params, *a), (actions,))[0]


def parameter_score(log_prob: LogProb, params: Tensors, actions: Tensor) -> Tensors:
    """Return ``∇φ log π(a)`` for each sample: ``[samples, *p.shape]`` for each parameter."""
    return _gradient(lambda p: log_prob(p, actions), _per_sample(params, actions))


def cross_term(log_prob: LogProb, params: Tensors, actions: Tensor, velocity: Tensor) -> Tensors:
    """Return ``∇φ∇ₐ log π(a) · v`` for each sample (Pfau et al., 2025).

    Args:
        log_prob: maps parameters and actions to log-densities, and broadcasts over samples.
        params: the distribution's parameters φ, each ``[*states, ...]``.
        actions: ``[samples, *states, *action]``, held constant.
        velocity: shaped like ``actions``, held constant.

    Returns:
        ``[samples, *p.shape]`` for each ``p`` in ``params``.
    """

    def rate(p: Tensors) -> Tensor:
        return _gradient(lambda a: log_prob(p, *a), (actions,), nested=True)[0] * velocity

    return _gradient(rate, _per_sample(params, actions))
