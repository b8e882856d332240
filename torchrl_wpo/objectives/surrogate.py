"""The importance-sampled objective whose natural gradient ``NPGLoss`` takes."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo.geometry.shapes import at_least_float32, sum_to, total
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.policy import Policy
from torchrl_wpo.objectives.states import States, acting_shape
from torchrl_wpo.objectives.utils import as_list, require_shape

MAX_LOG_RATIO = 20.0
Terms = dict[str, Tensor]
"""Parts of the surrogate in each state, with no gradient."""


class Surrogate:
    """``A·π/π_old``, with the entropy bonus, in each state of one batch.

    Args:
        loss: the ``NPGLoss`` whose settings apply.
        batch: the batch.
        signal_key: the key of the advantage, or of what stands in for it.
        action_keys: the keys of the action's parts.
        clip: the clipping range, as one number or one for each side.

    Attributes:
        states: the batch's states, agents included.
        shares: the weight of each state. They sum to 1.
        signal: the advantage in each state, normalised if the loss says so.
        reference: the log-probabilities that the ratio is clipped around.
    """

    def __init__(
        self,
        loss: Any,
        batch: TensorDictBase,
        signal_key: NestedKey,
        action_keys: list[NestedKey],
        clip: Tensor,
    ) -> None:
        keys = loss.tensor_keys
        self._loss, self._batch = loss, batch
        signal = batch.get(signal_key).detach()
        parts = _stored_log_probs(batch, as_list(keys.sample_log_prob))
        # A sum over the parts, if that is what was stored, goes with the first part's action.
        pairs = zip(action_keys, parts, strict=False)
        shapes = [acting_shape(batch, loss.actor_network, *pair, signal) for pair in pairs]
        shape = shapes[0][: min([len(own) for own in shapes])]
        stored = self._stored = self.reference = total([sum_to(x, len(shape)) for x in parts])
        signal = _per_state(signal, signal_key, shape, batch.ndim)
        signal = signal.to(torch.promote_types(signal.dtype, torch.float32))
        self.states = States(loss, batch, signal.expand(shape))
        self.shares = self.states.shares()
        self._counted = self.shares > 0
        if loss.normalize_advantage and signal.numel() * ranks.count() > 1:
            shares = self.shares.sum_to_size(signal.shape)
            signal = _standardized(signal, shares, loss.normalize_advantage_exclude_dims)
        below, above = clip.to(stored).expand(2)
        self._clip = (1 - below, 1 + above)
        self.signal = torch.where(self._counted, signal, 0.0)

    def entropy_draws(self, policy: Policy) -> tuple[Draw | None, ...]:
        loss = self._loss
        return policy.entropy_draws(loss.samples_mc_entropy) if loss.entropy_bonus else ()

    def __call__(
        self, policy: Policy, draws: Sequence[Draw | None], *, sized: bool = False
    ) -> tuple[Tensor, Terms]:
        """In each state, the objective whose mean has the gradient ``g``. Then its terms.

        If the step is to be ``sized``, the entropy bonus keeps its proportion to the advantages
        that clipping leaves. Otherwise sizing would make a whole step out of the bonus alone.
        """
        loss = self._loss
        log_prob = policy.stored_log_prob(self._batch)
        require_shape(loss.tensor_keys.action, log_prob, self.states.shape)
        log_ratio = torch.where(self._counted, log_prob - self.reference, 0.0)
        ratio = log_ratio.clamp_max(MAX_LOG_RATIO).exp()
        clipped = ratio.clamp(*self._clip)
        gain = torch.minimum(ratio * self.signal, clipped * self.signal)
        terms = {"log_ratio": log_ratio.detach(), "is_clipped": clipped != ratio}
        terms["ratio"], is_stopped = ratio.detach(), gain < ratio * self.signal
        if loss.delay_actor or loss.max_importance_ratio is not None:
            correction = self._correction(terms["log_ratio"])
            gain, terms["ratio"] = gain * correction, terms["ratio"] * correction
        terms["objective"] = gain.detach()
        if loss.entropy_bonus:
            entropies = policy.entropies(draws)
            pairs = zip(policy.parts, entropies, strict=True)
            bonus = total([loss.entropy_coeff_of(part.key) * entropy for part, entropy in pairs])
            gain = gain + (bonus * self._share_left(is_stopped) if sized else bonus)
            terms["bonus"], terms["entropies"] = bonus.detach(), torch.stack(entropies).detach()
        return gain, terms

    def _share_left(self, is_stopped: Tensor) -> Tensor:
        """The share of the advantages' size whose gradient clipping has not stopped."""
        size = self.shares * self.signal.abs()
        stopped, whole = ranks.totals([(size * is_stopped).sum(), size.sum()])
        return 1 - torch.where(whole > 0, stopped / whole, 0.0)

    def diagnostics(self, terms: Terms) -> dict[str, Tensor]:
        """Those that ``ClipPPOLoss`` reports."""
        shares, ratio = self.shares, terms["ratio"]
        values = ratio, ratio.square(), terms["log_ratio"], terms["is_clipped"]
        mean_ratio, square, log_ratio, clipped = ranks.totals([(shares * x).sum() for x in values])
        report = {
            "kl_approx": -log_ratio,
            "clip_fraction": clipped,
            "ESS": mean_ratio.square() / square.clamp_min(1e-30),
            "max_ratio": ranks.largest((ratio * self._counted).max()),
            "mean_ratio": mean_ratio,
        }
        if "entropies" in terms:
            report["entropy"] = self.states.reduce(terms["entropies"].sum(0), "mean")
        return report

    def _correction(self, log_ratio: Tensor) -> Tensor:
        """The ratio of the reference to the policy that acted, capped as ``ClipPPOLoss`` does."""
        log_weight = torch.where(self._counted, self.reference - self._stored, 0.0)
        if self._loss.max_importance_ratio is not None:
            log_weight = log_weight.minimum(self._loss.max_importance_ratio.log() - log_ratio)
        return log_weight.clamp_max(MAX_LOG_RATIO).exp()


def _stored_log_probs(batch: TensorDictBase, keys: list[NestedKey]) -> list[Tensor]:
    entries = (batch.get(key) for key in keys)
    leaves = (x for e in entries for x in ([e] if isinstance(e, Tensor) else e.values(True, True)))
    return [at_least_float32(x.detach()) for x in leaves]


def _per_state(signal: Tensor, key: NestedKey, shape: torch.Size, batch_ndim: int) -> Tensor:
    """``signal`` without its last dimension of size 1. A team's keeps size 1 over the agents."""
    given = signal
    if signal.ndim > len(shape) and signal.shape[-1] == 1:
        signal = signal.squeeze(-1)
    signal = signal.reshape(signal.shape + (1,) * (len(shape) - signal.ndim))
    team = (*shape[:batch_ndim], *[1] * (len(shape) - batch_ndim))
    if signal.shape != team:
        require_shape(key, given if signal.shape != shape else signal[..., None], (*shape, 1))
    return signal


def _standardized(signal: Tensor, shares: Tensor, excluded: Sequence[int]) -> Tensor:
    """``PPOLoss`` would count masked rows in the moments, and overflow on huge advantages.

    ``excluded`` counts dimensions as in the batch, where the advantage has a last one of size 1.
    """
    count = signal.ndim + 1
    if not all(-count <= dim < count for dim in excluded):
        raise ValueError(
            f"normalize_advantage_exclude_dims is {excluded}, but the advantage has {count} "
            "dimensions."
        )
    dims = [
        dim for dim in range(signal.ndim) if dim not in excluded and dim - count not in excluded
    ]
    if not dims:
        return signal

    def summed(values: Tensor) -> Tensor:
        part = values.sum(dims, keepdim=True)
        return ranks.total(part) if 0 in dims else part  # ranks split the first dimension

    wide, shares = torch.where(shares > 0, signal, 0.0).double(), shares.double()
    shares = shares / summed(shares).clamp_min(1e-300)
    wide = wide - summed(shares * wide)
    unbiased = (1 - summed(shares.square())).clamp_min(1e-6)
    variance = summed(shares * wide.square()) / unbiased
    return (wide / variance.sqrt().clamp_min(1e-6)).to(signal.dtype)
