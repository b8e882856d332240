"""The clipped, importance-sampled objective whose natural gradient ``NPGLoss`` takes."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.modules import MultiAgentNetBase

from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import gradient, may_read
from torchrl_wpo.geometry.shapes import Tensors, at_least_float32, sum_to, total
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.keys import as_list, require_shape
from torchrl_wpo.objectives.policy import FactoredPolicy

AUTO_CLIP = 0.2
# PPO's clipping holds the KL divergence from the policy that acted to well below this.
_FAR_KL = 0.2
_MAX_LOG_RATIO = 20.0
Terms = dict[str, Tensor]
"""Parts of the surrogate in each state, with no gradient."""


class Surrogate:
    """PPO's clipped ``A·π/π_old``, with the entropy bonus, in each state of one batch.

    ``signal_key`` is the key of the advantage ``A``, or of what stands in for it. ``clip`` is the
    clipping range, as one number or one for each side.

    Attributes:
        shares: the weight of each state, agents included. They sum to 1.
        reference: the log-probabilities that the ratio is clipped around.
    """

    def __init__(
        self, loss: Any, batch: TensorDictBase, signal_key: NestedKey, clip: Tensor
    ) -> None:
        self._loss, self.batch = loss, batch
        signal, parts = batch.get(signal_key).detach(), _stored_log_probs(loss, batch)
        # A sum over the parts, if that is what was stored, goes with the first part's action.
        pairs = zip(loss._reader.action_keys(loss.tensor_keys.action), parts, strict=False)
        ndim = min([_state_ndim(batch, loss.actor_network, *pair, signal) for pair in pairs])
        shape = parts[0].shape[:ndim]
        self._stored = self.reference = total([sum_to(x, ndim) for x in parts])
        signal = _per_state(signal, signal_key, shape, batch.ndim)
        signal = signal.to(torch.promote_types(signal.dtype, torch.float32))
        self.batch_weights = BatchWeights(loss, batch, signal.expand(shape))
        self.shares = self.batch_weights.shares()
        self._counted = self.shares > 0
        if loss.normalize_advantage and signal.numel() * ranks.count() > 1:
            shares = self.shares.sum_to_size(signal.shape)
            signal = _standardized(signal, shares, loss.normalize_advantage_exclude_dims)
        below, above = clip.to(self._stored).expand(2)
        self._clip = (1 - below, 1 + above)
        self._signal = torch.where(self._counted, signal, 0.0)

    def gradient(self, policy: FactoredPolicy) -> tuple[Tensors, Terms]:
        """Return the gradient in the policy's parameters φ, in each state, and the terms."""
        draws, sized = self.entropy_draws(policy), self._loss.max_kl is not None

        def summed(params: Tensors) -> Any:
            gain, terms = self.evaluate(policy.at(params), draws, sized=sized)
            return gain.sum(), terms

        return gradient(summed, policy.frozen)

    def terms(self, policy: FactoredPolicy) -> Terms:
        return self.evaluate(policy, self.entropy_draws(policy))[1]

    def entropy_draws(self, policy: FactoredPolicy) -> dict[NestedKey, Any]:
        """Return the samples from which each part's entropy is estimated, if it needs any."""
        if not self._loss.entropy_bonus:
            return {}
        count = self._loss.samples_mc_entropy
        return {key: family.entropy_draw(count) for key, family in policy.parts.items()}

    def evaluate(
        self, policy: FactoredPolicy, draws: dict[NestedKey, Any], *, sized: bool = False
    ) -> tuple[Tensor, Terms]:
        """Return the surrogate in each state, and its terms.

        If the step is to be ``sized``, the entropy bonus keeps its proportion to the advantages
        that clipping leaves. Otherwise sizing would make a whole step out of the bonus alone.
        """
        loss, signal = self._loss, self._signal
        log_prob = policy.stored_log_prob(self.batch)
        require_shape(loss.tensor_keys.action, log_prob, self.shares.shape)
        log_ratio = torch.where(self._counted, log_prob - self.reference, 0.0)
        ratio = log_ratio.clamp_max(_MAX_LOG_RATIO).exp()
        clipped = ratio.clamp(*self._clip)
        gain = torch.minimum(ratio * signal, clipped * signal)
        terms = {"log_ratio": log_ratio.detach(), "is_clipped": clipped != ratio}
        terms["ratio"], terms["is_stopped"] = ratio.detach(), gain < ratio * signal
        if loss.delay_actor or loss.max_importance_ratio is not None:
            correction = self._correction(terms["log_ratio"])
            gain, terms["ratio"] = gain * correction, terms["ratio"] * correction
        terms["objective"] = gain.detach()
        if loss.entropy_bonus:
            entropies = {k: x.entropy(draws[k], policy.ndim) for k, x in policy.parts.items()}
            bonus = total([loss.entropy_coeff_of(key) * x for key, x in entropies.items()])
            gain = gain + (bonus * self._share_left(terms["is_stopped"]) if sized else bonus)
            terms["bonus"] = bonus.detach()
            terms["entropies"] = torch.stack(list(entropies.values())).detach()
        return gain, terms

    def soft_signal(self, policy: FactoredPolicy, is_stopped: Tensor | None = None) -> Tensor:
        """Return a regression's target: the advantage, unless ``is_stopped``, less ``β log π``."""
        loss, signal = self._loss, self._signal
        share: Tensor | float = 1.0
        if is_stopped is not None:
            signal = signal.where(~is_stopped, 0.0)
            share = 1.0 if loss.max_kl is None else self._share_left(is_stopped)
        for key, family in policy.parts.items() if loss.entropy_bonus else ():
            log_prob = family.stored_log_prob(self.batch.get(key), policy.ndim)
            log_prob = log_prob.clamp_min(-_MAX_LOG_RATIO).where(self._counted, 0.0)
            signal = signal - share * loss.entropy_coeff_of(key) * log_prob
        return signal

    def _share_left(self, is_stopped: Tensor) -> Tensor:
        """Return the share of the advantages' size whose gradient clipping has not stopped."""
        size = self.shares * self._signal.abs()
        stopped, whole = ranks.totals([size.where(is_stopped, 0.0).sum(), size.sum()])
        return 1 - torch.where(whole > 0, stopped / whole, 0.0)

    def diagnostics(self, terms: Terms) -> dict[str, Tensor]:
        """Return the diagnostics that ``ClipPPOLoss`` reports, and any error of a regression."""
        shares, ratio = self.shares, terms["ratio"]
        values = ratio, ratio.square(), terms["log_ratio"], terms["is_clipped"]
        mean_ratio, square, log_ratio, clipped = ranks.totals([(shares * x).sum() for x in values])
        report = {
            "kl_approx": -log_ratio,
            "clip_fraction": clipped,
            "ESS": mean_ratio.square() / square.clamp_min(1e-30),
            "max_ratio": ranks.largest(ratio.where(self._counted, 0.0).max()),
            "mean_ratio": mean_ratio,
        }
        if "entropies" in terms:
            report["entropy"] = self.batch_weights.reduce(terms["entropies"].sum(0), "mean")
        if "regression_error" in terms:
            report["regression_error"] = terms["regression_error"]
        return report

    def _correction(self, log_ratio: Tensor) -> Tensor:
        """Return the ratio of the reference to the policy that acted, with PPO's cap on it."""
        log_weight = torch.where(self._counted, self.reference - self._stored, 0.0)
        if self._loss.max_importance_ratio is not None:
            log_weight = log_weight.minimum(self._loss.max_importance_ratio.log() - log_ratio)
        return log_weight.clamp_max(_MAX_LOG_RATIO).exp()


def _stored_log_probs(loss: Any, batch: TensorDictBase) -> list[Tensor]:
    leaves: list[Tensor] = []
    for key in as_list(loss.tensor_keys.sample_log_prob):
        entry = batch.get(key)
        leaves += [entry] if isinstance(entry, Tensor) else list(entry.values(True, True))
    return [at_least_float32(x.detach()) for x in leaves]


def _state_ndim(
    batch: TensorDictBase, actor: Any, key: NestedKey, log_prob: Tensor, advantage: Tensor
) -> int:
    """Return the number of dimensions that index states: the batch's own, then any of agents.

    Agents show as further dimensions of the advantage, or of the group of the action's ``key``.
    Failing those, a group or a multi-agent network says that the log-probability has one. Its other
    dimensions are coordinates of one action.
    """
    ndim = max(batch.ndim, advantage.ndim - 1)
    grouped = isinstance(key, tuple) and len(key) > 1
    if grouped:
        ndim = max(ndim, batch.get(key[:-1]).ndim)
    if ndim == batch.ndim < log_prob.ndim:
        action = batch.get(key)
        by_coordinate = action.is_floating_point() and action.shape == log_prob.shape
        has_agents = grouped or any(isinstance(m, MultiAgentNetBase) for m in actor.modules())
        if has_agents and (not by_coordinate or log_prob.ndim > ndim + 1):
            ndim += 1
    return min(ndim, log_prob.ndim)


def _per_state(signal: Tensor, key: NestedKey, shape: torch.Size, batch_ndim: int) -> Tensor:
    """Return ``signal`` without its last dimension of 1. A team's has size 1 over the agents."""
    given = signal
    if signal.ndim > len(shape) and signal.shape[-1] == 1:
        signal = signal.squeeze(-1)
    signal = signal.reshape(signal.shape + (1,) * (len(shape) - signal.ndim))
    team = (*shape[:batch_ndim], *[1] * (len(shape) - batch_ndim))
    if signal.shape != team:
        require_shape(key, given if signal.shape != shape else signal[..., None], (*shape, 1))
    return signal


def _standardized(signal: Tensor, shares: Tensor, excluded: Sequence[int]) -> Tensor:
    """Return the advantage with a mean of 0 and a variance of 1.

    ``PPOLoss`` would count masked rows in the moments, and overflow on huge advantages.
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


def clip_range(value: Any) -> Tensor:
    """Return a ``clip_epsilon`` as a tensor of one number or two. ``None`` becomes infinity."""
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"clip_epsilon must be 'auto', None or a number, got {value!r}.")
    number = AUTO_CLIP if isinstance(value, str) else math.inf if value is None else value
    clip = torch.as_tensor(number, dtype=torch.float32).clone()
    if clip.shape not in ((), (2,)):
        raise ValueError(f"clip_epsilon must be one number, or one for each side, got {value!r}.")
    return clip


class Clipping:
    """Holds ``clip_epsilon``: a buffer of one number or two, which is infinite if nothing clips.

    Attributes:
        auto_clip: the value of that buffer for as long as the user has chosen none, else NaN.
    """

    clip_epsilon: Tensor
    auto_clip: Tensor
    max_kl: float | None
    _called = _warned = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "clip_epsilon":
            clip = clip_range(value).to(self.clip_epsilon)
            self.auto_clip.fill_(float(clip) if isinstance(value, str) else math.nan)
            same_shape = clip.shape == self.clip_epsilon.shape
            value = self.clip_epsilon.copy_(clip) if same_shape else clip
        super().__setattr__(name, value)

    def chosen_clip(self) -> Tensor:
        """Return the range that the user chose, which is infinite where it is still automatic."""
        return torch.where(self.clip_epsilon == self.auto_clip, math.inf, self.clip_epsilon)

    @property
    def clip_epsilon_low(self) -> Tensor:
        """The lower side of the range. While one number holds both sides, it is that number."""
        return self.clip_epsilon.view(-1)[0]

    @clip_epsilon_low.setter
    def clip_epsilon_low(self, value: float) -> None:
        self.clip_epsilon = (value, self.clip_epsilon_high)  # type: ignore[assignment]

    @property
    def clip_epsilon_high(self) -> Tensor:
        """The upper side of the range."""
        return self.clip_epsilon.view(-1)[-1]

    @clip_epsilon_high.setter
    def clip_epsilon_high(self, value: float) -> None:
        self.clip_epsilon = (self.clip_epsilon_low, value)  # type: ignore[assignment]

    def _warn_if_far(self, kl: Tensor, clip: Tensor) -> None:
        """Warn of a batch from a far policy, if it is the first one or if nothing clips it."""
        if self._warned or not may_read(kl):
            return
        is_first, self._called = not self._called, True
        is_far = kl > max(_FAR_KL, 4 * (self.max_kl or 0))
        if is_far and (is_first or (clip == math.inf).all()):
            self._warned = True
            warnings.warn(
                f"The policy is a KL divergence of {float(kl):.2g} from the one that collected "
                "this batch. max_kl bounds one step, and not their sum, so several steps on a "
                "batch need a range such as clip_epsilon=0.2. If the batch is fresh, collect it "
                "with dropout and batch normalisation in evaluation mode.",
                stacklevel=2,
            )
