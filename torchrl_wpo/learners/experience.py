"""Where an off-policy learner keeps its transitions: in a buffer of ours, or in the user's."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.envs import MultiStepTransform

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.agent.observations import image_dtype
from torchrl_wpo.data.episodes import EpisodeLinks
from torchrl_wpo.data.images import ImagePool, ReplayImages
from torchrl_wpo.data.replay import RecencySampler, Replay, check_room, pieces_of, scattered
from torchrl_wpo.data.sequences import SequenceSampler
from torchrl_wpo.envs.torchrl_specs import transforms_in
from torchrl_wpo.learners.base import Attribute
from torchrl_wpo.learners.hindsight import ACHIEVED, Hindsight
from torchrl_wpo.learners.plan import Plan
from torchrl_wpo.learners.transitions import EPISODE, STEPS, VALID, Transitions, n_step, valid

_OUTCOMES = STEPS, ("next", "reward"), ("next", "terminated"), "action"


class Experience:
    """Stores n-step rows with flat observations, and standardises them as they are drawn.

    With a number of ``recorded`` rows it is for demonstrations, which it never drops.

    Attributes:
        replay: the buffer. It must fit in memory, and so must any images, which are kept apart.
        trained_steps: the steps of each drawn sequence to learn from, if the policy has memory.
        components: what has a state, by its name in a checkpoint.
    """

    def __init__(
        self,
        plan: Plan,
        agent: Agent,
        transitions: Transitions,
        hindsight: Hindsight | None,
        recorded: int | None = None,
    ) -> None:
        settings, self._transitions, self._hindsight = plan.settings, transitions, hindsight
        recipe: Any = settings.algo
        self._recipe, readers = recipe, [view.observations for view in transitions.views]
        images = {key: field for reader in readers for key, field in reader.image_fields.items()}
        action = agent.actions.dimensions + 2 * len(agent.actions.classes)  # an index has 8 bytes
        numbers = 2 * sum(reader.size for reader in readers) + action + agent.memory_size
        row_bytes = 4 * (numbers + 1) + 16 * sum(x.image_shape[0] for x in images.values()) + 10
        # A run is rounded up to a batch, and a batch to a step of every copy.
        steps = settings.total_frames // plan.action_repeat + 2 * recipe.frames_per_batch
        planned, agents = min(recipe.replay_size, steps), math.prod(plan.layout.team.shape)
        capacity, recency = recipe.replay_size, recipe.replay_recency
        if recorded is not None:
            capacity, planned, recency = 2**62, recorded + 1, 0
        self._follows_ends = recency == "terminal"
        check_room(recipe.replay_size, planned * agents * row_bytes, plan.device)

        self._sequences, self._images, self.trained_steps = None, None, None
        recency = 0 if self._follows_ends else recency
        if agent.memory_size:
            length = settings.network.sequence_length
            self._sequences = SequenceSampler(recency, length, recipe.n_steps, RESTART)
            self.trained_steps = self._sequences.trained
        sampler = self._sequences or RecencySampler(recency)
        self.replay = Replay(capacity, planned, plan.device, sampler)
        self._links = EpisodeLinks(self.replay)
        self.components: dict[str, Any] = {"replay": self.replay}
        if images:
            frame_bytes = sum(x.size // x.stack * image_dtype(x).itemsize for x in images.values())
            check_room(recipe.replay_size, planned * agents * frame_bytes, torch.device("cpu"))
            pools = {
                key: ImagePool(*x.image_shape[1:], image_dtype(x)) for key, x in images.items()
            }
            self._images = self.components["images"] = ReplayImages(self.replay, pools)
        if self._sequences is not None:
            self.components["sequence_ends"] = Attribute(self._sequences, "ends")

    def store(self, batch: TensorDictBase, rows: TensorDictBase) -> None:
        """Keep the rows of a batch, and add them to the moments of the observations."""
        rows, recipe, hindsight = rows.copy(), self._recipe, self._hindsight
        is_real = batch.get(VALID, torch.ones(rows.shape, dtype=torch.bool, device=rows.device))
        if hindsight is not None:
            hindsight.mark(rows, batch, is_real)
        self._observe(valid(batch, rows))
        if self._images is not None:
            self._images.pack(rows)
        if self._sequences is not None:
            self._sequences.link(rows, batch[EPISODE], batch.get(VALID, None))
        is_last = rows["next", "done"].flatten(2).any(-1)
        rows = n_step(rows, rows["next", "done"], "reward", recipe.gamma, recipe.n_steps)
        if hindsight is None:
            self.replay.extend(valid(batch, rows))
        elif is_real.any():
            is_last[:, -1] = True
            copies = torch.arange(len(rows), device=rows.device)[:, None].expand(rows.shape)
            episodes = batch.get(EPISODE, copies)
            self._links.extend(rows[is_real], episodes[is_real], is_last[is_real])

    def _observe(self, rows: TensorDictBase) -> None:
        if (hindsight := self._hindsight) is not None:  # the networks will see such goals too
            which = hindsight.chosen(len(rows), rows.device)
            rows = hindsight.with_goals(rows, rows[ACHIEVED][which], which)
        self._transitions.observe(rows)

    def _sample(self, count: int) -> TensorDictBase:
        if self._hindsight is None:
            return self.replay.sample(count)
        return self._hindsight.sample(count, self.replay, self._links)

    def outcomes(self) -> TensorDictBase:
        """The steps, the reward, the termination and the action of rows from all over it."""
        if self._hindsight is not None and self._hindsight.is_on:
            rows = self._sample(2**11).select(*_OUTCOMES)
        else:
            rows = self.replay.columns(2**16, *_OUTCOMES)
        if self._follows_ends:  # an early fall soon says little
            self.replay.sampler.recency = rows["next", "terminated"].any().double()
        return rows

    def batches(self, count: int, size: int) -> Iterable[TensorDictBase]:
        """Standardised rows, or sequences of them, for ``count`` updates."""
        if self._sequences is None:
            rows = self._sample(count * size)
        else:
            trained = self._sequences.trained
            each = math.ceil(size / (trained.stop - trained.start))
            rows, info = self.replay.sample(count * each, return_info=True)
            self._sequences.restart_at_repeats(rows, info["index"])
        shape, standardized = (count, -1, *rows.shape[1:]), self._transitions.standardized
        if self._images is None:
            return standardized(rows).reshape(shape)
        return map(standardized, map(self._images.unpack, rows.reshape(shape).unbind(0)))


class OwnExperience:
    """The same, in the user's buffer. That holds a collector's rows under their own keys.

    A checkpoint has its rows, oldest first, so a resumed buffer gives them all one priority.
    """

    trained_steps = None

    def __init__(self, plan: Plan, agent: Agent, transitions: Transitions) -> None:
        replay = plan.settings.part("replay")
        replay = replay if isinstance(replay, ReplayBuffer) or not callable(replay) else replay()
        if not isinstance(replay, ReplayBuffer):
            raise RunError(f"replay must be a TorchRL ReplayBuffer, or make one: got {replay!r}.")
        if any(isinstance(x, MultiStepTransform) for x in transforms_in(replay.transform)):
            raise RunError(
                "The replay has a MultiStepTransform: set the learner's n_steps instead."
            )
        if agent.memory_size:
            raise RunError("A policy with memory needs our own replay, which draws its sequences.")
        if plan.env is None and len(replay):
            raise RunError("fit needs an empty replay, since it stores rows of its own form.")
        recipe: Any = plan.settings.algo
        if len(replay) and recipe.n_steps > 1 and STEPS not in replay[0]:
            raise RunError("The replay already holds rows of one step: give the learner n_steps=1.")
        self.replay, self._recipe, self.components = replay, recipe, {"replay": self}
        self._transitions, self._device = transitions, plan.device
        self._has_own_keys, self._ndim = plan.env is not None, getattr(replay.storage, "ndim", 1)

    def store(self, batch: TensorDictBase, rows: TensorDictBase) -> None:
        recipe, done = self._recipe, rows["next", "done"]
        self._transitions.observe(valid(batch, rows))
        rows = batch if self._has_own_keys else rows
        if recipe.n_steps > 1:
            rows = n_step(rows, done, self._transitions.reward_key, recipe.gamma, recipe.n_steps)
        rows = (valid(batch, rows) if self._ndim == 1 else rows).clone()
        device = getattr(self.replay.storage, "device", "auto")
        self.replay.extend(rows if device == "auto" else rows.to(device))

    def _read(self, rows: TensorDictBase) -> TensorDictBase:
        rows = rows.reshape(-1).to(self._device)
        rows = self._transitions.read(rows) if self._has_own_keys else rows.copy()
        if STEPS not in rows:
            rows.set(STEPS, torch.ones(len(rows), dtype=torch.int64, device=self._device))
        return rows

    def outcomes(self) -> TensorDictBase:
        index = scattered(2**12, len(self.replay), torch.device("cpu"))
        return self._read(
            self.replay[index] if self._ndim == 1 else self.replay[:].reshape(-1)[index]
        )

    def batches(self, count: int, size: int) -> Iterator[TensorDictBase]:
        """Each is drawn once the update before it has set its own rows' priorities."""
        size = self.replay.batch_size or size
        for _ in range(count):
            drawn, info = self.replay.sample(size, return_info=True)
            rows = self._transitions.standardized(self._read(drawn))
            if (weights := info.get("priority_weight")) is not None:
                rows.set("priority_weight", torch.as_tensor(weights).flatten().to(self._device))
            yield rows
            if weights is not None and "td_error" in rows:
                errors = rows["td_error"].reshape(len(rows), -1).amax(-1)
                self.replay.update_priority(info["index"], errors)

    def state_pieces(self) -> Iterator[dict[str, Any]]:
        return pieces_of(self.replay)

    def load_pieces(self, pieces: Iterable[dict[str, Any]]) -> None:
        self.replay.empty()
        parts = {name: getattr(self.replay, name) for name in ("storage", "sampler", "writer")}
        bare = ReplayBuffer(**parts, dim_extend=0)  # the rows have been through any transforms
        for columns in filter(None, pieces):
            bare.extend(TensorDict(columns).auto_batch_size_(self._ndim))


class WithDemonstrations:
    """Draws half of each batch from demonstrations, as in RLPD (Ball et al., 2023)."""

    def __init__(self, own: Experience, shown: Experience) -> None:
        self._own, self._shown, self.store = own, shown, own.store

    def outcomes(self) -> TensorDictBase:
        own, shown = self._own.outcomes(), self._shown.outcomes()
        return _joined(own, shown[torch.arange(len(own), device=shown.device) % len(shown)], 0)

    def batches(self, count: int, size: int) -> Iterable[TensorDictBase]:
        own = self._own.batches(count, size - size // 2)
        shown = self._shown.batches(count, max(size // 2, 1))
        if isinstance(own, TensorDictBase):  # one join is cheaper
            return _joined(own, shown, 1)
        return map(partial(_joined, dim=0), own, shown)


def _joined(own: Any, shown: Any, dim: int) -> Any:
    """Only the run's own rows have records of the policy's."""
    return torch.cat([own.select(*shown.keys(True, True)), shown], dim)
