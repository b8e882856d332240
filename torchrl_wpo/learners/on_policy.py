"""Learning from each batch once: NPG, TRPO and PPO."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import KLPENPPOLoss
from torchrl.objectives.value import GAE

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import MEMORY, RESTART
from torchrl_wpo.data.sequences import episode_numbers, windows
from torchrl_wpo.learners.base import Learner, mean_of
from torchrl_wpo.learners.networks import CRITIC_MEMORY, make_value_network
from torchrl_wpo.learners.on_policy_parts import natural_stepper, ppo_stepper
from torchrl_wpo.learners.own_parts import value_key
from torchrl_wpo.learners.recipes import NaturalRecipe, PPORecipe
from torchrl_wpo.learners.transitions import VALID, valid
from torchrl_wpo.modules import Normalizer
from torchrl_wpo.objectives import NPGLoss
from torchrl_wpo.objectives.adapters.deterministic import deterministic_mode

_REMEMBERED_BATCHES = 3  # the returns move as the policy learns, and their moments must keep up
_FARTHEST_KL = 0.2  # of the policy from the one that collected the batch
_SPAN = 256  # the steps of each copy over which the sample is renewed


class OnPolicyLearner(Learner):
    """The recipe of ``algo=trpo``, for a loop of your own.

    ``name`` may also be ``"npg"`` or ``"ppo"``. With a ``loss`` that is no ``NPGLoss``, it is the
    latter. It learns from each batch as it comes, so give the collector
    ``learner.recipe.frames_per_batch``. The arguments and the methods are those of
    :class:`~torchrl_wpo.learners.base.Learner`.

    Advantages come from GAE, in units of the returns' running standard deviation. Our own critic
    measures values from the returns' mean, since it would saturate on its way to a far one. Its
    last layer follows that mean and that unit, so that its values stay (PopArt, van Hasselt et
    al.).
    """

    algorithms: ClassVar[tuple[str, ...]] = ("trpo", "npg", "ppo")

    def _algorithm(self, keywords: dict[str, Any]) -> str:
        kind = getattr(keywords.get("loss"), "func", keywords.get("loss"))
        return "ppo" if isinstance(kind, type) and not issubclass(kind, NPGLoss) else "trpo"

    def _build(self) -> None:
        plan, settings, recipe, agent = self.plan, self.plan.settings, self.recipe, self.agent
        critic = plan.on_own_keys("critic") or make_value_network(settings, agent)
        self._critic, self._value_head = critic.to(self.device), None
        is_centered = isinstance(recipe, NaturalRecipe | PPORecipe) and not settings.has("critic")
        if is_centered and "uncentered_values" not in settings.stored_as:
            self._value_head = getattr(critic.module, "network", critic.module).output
        self.update = (ppo_stepper if isinstance(recipe, PPORecipe) else natural_stepper)(
            plan, agent, critic
        )
        if getattr(self.update.loss, "fisher", None) == "kfac":
            self.parts["kronecker"] = self.update.loss.kronecker
        self._returns = self.parts["returns"] = Normalizer(1).to(self.device)
        self._carried: tuple[Tensor, Tensor] | None = (
            None  # unfinished episodes, and their memories
        )
        self._recent = None
        # A state alone has no memory, and we cannot draw the actions of the user's networks.
        is_plain = not (
            agent.memory_size or plan.on_own_keys("actor") or plan.on_own_keys("critic")
        )
        if isinstance(recipe, NaturalRecipe) and recipe.recent_share and is_plain:
            self._recent = self.parts["recent_states"] = RecentStates(recipe.recent_share)
        self._gae = GAE(
            gamma=recipe.gamma,
            lmbda=recipe.gae_lambda,
            value_network=None,
            vectorized=False,
            device=self.device,
        )

    def _read(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase, int]:
        batch, rows, steps = super()._read(batch)
        if not self.transitions.are_drawn(batch):
            raise RunError(
                "An on-policy learner needs actions that its policy drew. Collect under "
                "ExplorationType.RANDOM, and with no init_random_frames."
            )
        return batch, rows, steps

    def _learn(self, batch: TensorDictBase, raw: TensorDictBase, steps: int) -> dict[str, Tensor]:
        if self.agent.memory_size:
            raw.set("episode", episode_numbers(batch["collector", "traj_ids"]))
        rows = self._estimate(raw).exclude("next")
        origin, unit = self._origin_and_unit()
        value, target = (valid(batch, rows.get(key)) for key in ("state_value", "value_target"))
        found = {
            "value": origin + unit * value.mean(),
            "td_error": unit * (value - target).abs().mean(),
        }
        self._follow_returns(rows, target.reshape(-1, 1))
        if self.agent.memory_size:
            rows.update(batch.select(VALID, strict=False))
            rows = windows(rows, self.plan.settings.network.sequence_length)
        else:
            rows = valid(batch, rows)
        new = valid(batch, raw)
        if self._recent is not None:
            rows = self._with_earlier(rows, self._recent.rows)
            keys = [key for view in self.agent.views for key in view.keys]
            self._recent.add(new.select("action", *keys), batch.shape[-1])
        outputs = mean_of(self._updates(rows, batch.numel()))
        self.transitions.observe(new)  # only now, so that the batch was on-policy
        return found | outputs

    def _updates(self, rows: TensorDictBase, collected: int) -> Iterator[TensorDictBase]:
        for _ in range(getattr(self.recipe, "epochs", 1)):
            for minibatch in self._split(rows, collected):
                yield (output := self.update(minibatch))
                # K-FAC's steps keep their size once most rows are clipped, and nothing checks them.
                if "kronecker" in self.parts and output["kl_approx"] > _FARTHEST_KL:
                    return

    def _split(self, rows: TensorDictBase, collected: int) -> Iterable[TensorDictBase]:
        """One epoch's minibatches. Under PPO, any rows that are left over wait for another."""
        recipe = self.recipe
        if isinstance(recipe, PPORecipe):
            size = min(max(recipe.batch_size // rows[0].numel(), 1), len(rows))
            order = torch.randperm(len(rows), device=self.device)[: len(rows) // size * size]
            return (rows[index] for index in order.view(-1, size))
        parts = 1
        if isinstance(recipe, NaturalRecipe) and recipe.batch_size:
            parts = round(recipe.minibatches * collected / recipe.frames_per_batch)
        if parts <= 1:
            return [rows]
        order = torch.randperm(len(rows), device=self.device)
        return (rows[index] for index in order.tensor_split(min(parts, len(rows))))

    def _values(self, rows: TensorDictBase) -> Tensor:
        return self._critic(rows.select(*self._critic.in_keys)).get(value_key(self._critic))

    def _values_of(self, rows: TensorDictBase) -> Tensor:
        origin, unit = self._origin_and_unit()
        with deterministic_mode(self._critic):
            return origin + unit * self._values(rows)

    @torch.no_grad()
    def _estimate(self, raw: TensorDictBase) -> TensorDictBase:
        """Standardised transitions, with their log-probabilities, advantages and value targets."""
        agent, rows = self.agent, self.transitions.standardized(raw)
        if actor := self.plan.on_own_keys("actor"):
            if actor.log_prob_keys[0] not in rows:
                log_prob = actor.get_dist(rows.copy()).log_prob(
                    rows.get(self.loss.tensor_keys.action)
                )
                rows.set(actor.log_prob_key, log_prob)
        elif agent.log_prob_keys[0] not in rows:  # then the policy has not moved since it acted
            flat, *images = agent.pick(raw)
            distributions, _ = agent.distributions(flat, images, rows.get(MEMORY, None))
            rows.update(agent.log_probs(distributions, rows.get(agent.action_key)))
        if isinstance(self.loss, KLPENPPOLoss):  # it rebuilds the distribution that acted
            rows.update(self.loss.actor_network.get_dist_params(rows.copy()))
        origin, unit = self._origin_and_unit()
        # With these rewards, every value is lower by the origin, and every advantage is the same.
        kept = self.recipe.gamma * ~rows["next", "terminated"]
        rows["next", "reward"] = (rows["next", "reward"] - (1 - kept) * origin) / unit
        if agent.memory_size:
            self._recall_values(rows)
        else:
            for side in (rows, rows.get("next")):
                side.set("state_value", self._values(side))
        return self._gae(rows, time_dim=1)

    def _origin_and_unit(self) -> tuple[Tensor, Tensor]:
        mean = self._returns.mean.float()
        if self.plan.on_own_keys("critic"):  # its user reads it, in the rewards' own unit
            return torch.zeros_like(mean), torch.ones_like(mean)
        return torch.zeros_like(mean) if self._value_head is None else mean, self._returns.scale

    @torch.no_grad()
    def _follow_returns(self, rows: TensorDictBase, targets: Tensor) -> None:
        """Add ``targets`` to the returns' moments, and centre the critic and the rows on those."""
        (old_origin, old_unit), is_first = self._origin_and_unit(), self._returns.count == 0
        if (head := self._value_head) is None:
            self._returns.update(old_unit * targets, outliers=True)
            return
        self._returns.count.clamp_(max=_REMEMBERED_BATCHES * len(targets))
        self._returns.update(old_origin + old_unit * targets, outliers=True)
        origin, unit = self._origin_and_unit()
        gain, shift = old_unit / unit, (old_origin - origin) / unit
        rows.set("value_target", gain * rows.get("value_target") + shift)
        rows.set("advantage", gain * rows.get("advantage"))
        # The first values had no meaningful unit, so they start again from the mean.
        head.weight.mul_(gain).masked_fill_(is_first, 0)
        head.bias.mul_(gain).add_(shift).masked_fill_(is_first, 0)

    @torch.no_grad()
    def _with_earlier(self, rows: TensorDictBase, earlier: TensorDictBase | None) -> TensorDictBase:
        """``rows``, and raw rows that only hold the policy and the critic near where they are."""
        if earlier is None:
            return rows
        earlier = earlier.to(self.device).copy()
        flat, *images = self.agent.pick(earlier)
        distributions, _ = self.agent.distributions(flat, images)
        earlier.set("action", self.agent.sample(distributions))
        earlier.update(self.agent.log_probs(distributions, earlier.get("action")))
        earlier.update(self.agent.inputs(earlier))
        value = self._values(earlier)
        advantage = torch.zeros_like(value)
        if self.loss.normalize_advantage:
            advantage += rows.get("advantage").mean()
        earlier.update({"value_target": value, "advantage": advantage})
        return torch.cat([rows.select(*earlier.keys()), earlier])  # type: ignore[list-item]

    def _recall_values(self, rows: TensorDictBase) -> None:
        """Run a critic that has memory along each environment, from where it left that episode."""
        encoder, network = self._critic.module.encoder, self._critic.module.network
        pick = self.agent.critic_view.pick
        episodes, stored = rows.pop("episode"), torch.zeros_like(rows.get(MEMORY))
        waiting, kept = self._carried or (episodes[:0, 0], stored[:0, 0])
        goes_on = torch.isin(waiting, episodes[:, 0])
        stored[waiting[goes_on] % len(rows), 0] = kept[goes_on]
        embedded = encoder.embed(*pick(rows))
        memories = encoder.unroll(embedded, stored, rows.get(RESTART))
        stored[:, 1:] = memories[:, :-1].masked_fill(rows.get(RESTART)[:, 1:], 0)
        rows.set(CRITIC_MEMORY, stored)
        rows.set("state_value", network(encoder.features(embedded, memories)))
        after, _ = encoder.step(encoder.embed(*pick(rows.get("next"))), memories)
        rows.set(("next", "state_value"), network(after))
        unfinished = ~rows["next", "done"][:, -1, 0]
        self._carried = (
            torch.cat([waiting[~goes_on], episodes[unfinished, -1]]),
            torch.cat([kept[~goes_on], memories[unfinished, -1]]),
        )


class RecentStates:
    """A random sample of the rows of recent batches.

    Copies that began together are all in one phase of their episodes, so a batch may hold only a
    narrow set of states. A step whose KL divergence is measured on those alone can wreck the policy
    in the other phases.

    Args:
        share: the size of the sample, over that of a batch.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self.rows: TensorDictBase | None = None

    def add(self, rows: TensorDictBase, steps: int) -> None:
        """Take a batch, which spans ``steps`` of each copy."""
        size = max(round(self._share * len(rows)), 1)
        new = size if self.rows is None else max(round(size * steps / (steps + _SPAN)), 1)
        parts = [_sample(rows, new)]
        if self.rows is not None:
            parts.append(_sample(self.rows.to(rows.device), size - new))
        self.rows = torch.cat(parts)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        return {} if self.rows is None else self.rows.to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = TensorDict(state_dict, len(state_dict["action"])) if state_dict else None


def _sample(rows: TensorDictBase, count: int) -> TensorDictBase:
    return rows[torch.randperm(len(rows), device=rows.device)[:count]]
