"""What every learner does with a batch, apart from its own updates."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError, raised_by_user
from torchrl_wpo._torch.contexts import in_float32
from torchrl_wpo._torch.ranks import across_ranks
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.data import finite
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.learners import own_parts
from torchrl_wpo.learners.explorer import DRAWN, Explorer, Search
from torchrl_wpo.learners.networks import neural_agent
from torchrl_wpo.learners.plan import Plan, current, plan_for
from torchrl_wpo.learners.recipes import Task
from torchrl_wpo.learners.settings import Settings
from torchrl_wpo.learners.transitions import VALID, Transitions, valid

# The share of the first rate that is left, once a share of the run has passed.
_LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}


class Learner:
    """A policy, a loss, and the recipe by which the one learns from the other.

    Args:
        env: a TorchRL environment. Only its specs are read.

    Keyword Args:
        total_frames: the frames that you plan to collect. The warm-up, any schedule of the
            learning rate, and whether to compile all follow them. You may go on past them.
        preset: ``"many_envs"`` or, off-policy, ``"fast"`` or ``"sample_efficient"``.
        loss: the loss's class, a partial of one, or a dictionary of its keywords.
        actor: a ``ProbabilisticActor`` on the environment's own keys, which is then the policy. Or
            a plain module from the standardised observation to the distribution's parameters.
        critic: a ``TensorDictModule`` on those keys, or a plain module as for ``fit``.
        optimizer: the optimiser's class, or a partial of one.
        replay: for an off-policy learner, any TorchRL replay buffer.
        demonstrations: for an off-policy learner, an ``.npz`` or a Minari data set's id or folder.
        device: where it learns. The default is that of your own networks, or else any GPU.
        group: the team that it trains, if the environment has several.
        observations: the names of those that the actor reads, as ``env.observations`` has them.
        critic_observations: those that the critic reads.
        keywords: the keys of ``algo``, such as ``actor_hidden=[64, 64]``. The config's ``policy``,
            ``network`` and ``update`` are taken too, as in ``policy="mixture"`` and
            ``update={"compile": True}``.

    Attributes:
        policy: give it to a collector, or to ``env.rollout``. It explores under
            ``ExplorationType.RANDOM``, and otherwise gives its best action.
        loss: the loss module.
        recipe: the value of each key of ``algo``.
        frames: the frames that it has been given.
    """

    algorithms: ClassVar[tuple[str, ...]]
    """The values of ``algo.name`` that it serves. The first is the default."""
    is_off_policy: ClassVar[bool] = False
    update: Any
    search: Search | None = None
    announce: Callable[[str], Any] | None = None

    def __init__(self, env: EnvBase | Plan, **keywords: Any) -> None:
        plan = (
            env if isinstance(env, Plan) else plan_for(env, self._algorithm(keywords), **keywords)
        )
        settings = plan.settings
        if settings.algo.name not in self.algorithms:
            raise RunError(f"{type(self).__name__} takes the names {', '.join(self.algorithms)}.")
        if settings.demonstrations and not self.is_off_policy:
            raise RunError("demonstrations are drawn from a replay: use algo=wpo or algo=sac.")
        self.plan, self.device, self.frames = plan, plan.device, 0
        self.is_whole = True  # whether no batch has been learned from only in part
        self.parts: dict[str, Any] = {}
        self.components: dict[str, Any] = {"learner": Parts(self.parts)}
        try:
            with in_float32(), current(self.device), torch.inference_mode(False):
                settings.resolve(self._task())
                self.recipe: Any = settings.algo
                self._make_policy()
                self._build()
        except (TypeError, ValueError, RuntimeError) as error:  # options, or too large a network
            if raised_by_user(error):
                raise
            raise RunError(
                f"algo={settings.algo.name} policy={settings.policy.name}: {error}"
            ) from error
        self.loss, self.update.diagnoses = self.update.loss, True
        self.parts |= {"loss": self.loss, "update": self.update}
        if plan.env is not None:
            self.transitions.kept = own_parts.keys_read(plan, self.loss)
        if settings.demonstrations:
            with current(self.device), torch.inference_mode(False):
                self._add_demonstrations(settings.demonstrations)

    def _algorithm(self, keywords: dict[str, Any]) -> str:
        return self.algorithms[0]

    def _task(self) -> Task:
        plan, own_critic = self.plan, self.plan.settings.has("critic")
        action, repeat = plan.layout.spaces.action, plan.action_repeat
        return Task(action, plan.copies, repeat, plan.simulator_steps, own_critic, False)

    @classmethod
    def make_agent(cls, settings: Settings, spaces: Spaces, prefix: str = "") -> Agent:
        return neural_agent(settings, spaces, cls.is_off_policy, prefix)

    def _make_policy(self) -> None:
        """One copy of the agent learns, one acts, and a third may follow that one slowly."""
        plan, actor = self.plan, own_parts.checked_networks(self.plan)
        # Beside a network that reads the environment's own keys, ours need other names.
        prefix = "learner_" if actor or plan.on_own_keys("critic") else ""
        self.acting = self.make_agent(plan.settings, plan.layout.spaces, prefix)
        if plan.load_policy is not None:
            plan.load_policy(self.acting)
        self.agent = copy.deepcopy(self.acting).to(self.device)
        self.evaluated = self.acting.to(plan.layout.device)
        self.components["agent"] = self.agent
        average = None
        if getattr(self.recipe, "averaging_steps", 0) and not actor:
            self.evaluated = average = copy.deepcopy(self.acting)  # Adam's last steps are noise
            self.components |= {"agent": average, "latest_agent": self.agent}
        if getattr(self.recipe, "search_frames", 0):
            self.search = Search(self.recipe.search_frames)
        recorded = [] if plan.env is not None else plan.layout.spaces.keys
        if plan.is_stale and not self.is_off_policy:
            recorded += self.agent.log_prob_keys
        if plan.env is not None and not self.is_off_policy:
            recorded.append(DRAWN)
        explorer = Explorer(self.acting, average, plan.layout, recorded, self.search)
        self.policy: Any = actor or explorer
        self.transitions = Transitions(
            plan, self.agent, "" if plan.env is None else explorer.prefix
        )

    def _build(self) -> None:
        """Make ``update``, the stepper that holds the loss, and whatever else has a state."""
        raise NotImplementedError

    def _add_demonstrations(self, source: str) -> None:
        raise NotImplementedError

    def _read(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase, int]:
        """The tidy batch, its checked rows, and its number of steps."""
        batch = self.transitions.tidy(batch)
        steps = int(batch[VALID].sum()) if VALID in batch else batch.numel()
        return batch, self.transitions.read_collected(batch, self.frames), steps

    def _learn(self, batch: TensorDictBase, rows: TensorDictBase, steps: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def learn(
        self, batch: TensorDictBase, meanwhile: Callable[[], Any] | None = None
    ) -> dict[str, float]:
        """Learn from a collector's batch, as it comes, and bring ``policy`` up to date.

        Args:
            batch: its last dimension is time.
            meanwhile: is called once the updates are queued, before the host waits for a GPU.

        Returns:
            The mean of each of the loss's outputs, and ``lr``. It is empty if nothing was updated.
        """
        # A learner is one process. Any other rank is a collector's worker, or another learner.
        with current(self.device), across_ranks(False), torch.inference_mode(False):
            batch, rows, steps = self._read(batch)
            self.is_whole, lr = False, self._follow_lr()
            self.frames += steps * self.plan.action_repeat
            with torch.enable_grad():
                outputs = self._learn(batch, rows, steps)
            if outputs and self.agent.actions.bounded and self.agent.action_key in rows:
                taken = valid(batch, rows.get(self.agent.action_key))
                outputs["saturation"] = self.agent.actions.is_at_a_bound(taken).float().mean()
            if meanwhile is not None:
                meanwhile()
            outputs = dict(sorted(outputs.items(), key=lambda item: not item[0].startswith("loss")))
            finite.check_values(outputs, frame=self.frames)
            self.publish(steps)
            self.is_whole = True
        return {name: float(x) for name, x in outputs.items()} | (lr if outputs else {})

    @property
    def has_values(self) -> bool:
        """Whether :meth:`values` can be called."""
        has_own_keys = self.plan.on_own_keys("actor") or self.plan.on_own_keys("critic")
        return self.recipe.has_critic and not (self.agent.memory_size or has_own_keys)

    @torch.no_grad()
    def values(self, arrays: Sequence[Tensor], action: Tensor) -> Tensor:
        """The critic's estimates, in the rewards' unit, for raw observations and actions.

        Args:
            arrays: each field of the spaces, with one batch dimension.
            action: as the agent gives it to the environment. A critic of states ignores it.
        """
        agent, arrays = self.agent, [array.to(self.device) for array in arrays]
        rows = {key: x for view in agent.views for key, x in view.read(arrays).items()}
        unpacked = agent.actions.action.unpacked(action.to(self.device))
        rows[agent.action_key] = agent.actions.read(*unpacked)
        with current(self.device):
            inputs = TensorDict(agent.inputs(rows), len(action), self.device)
            return self._values_of(inputs).flatten().to(action.device)

    def _values_of(self, rows: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def _follow_lr(self) -> dict[str, float]:
        """A batch learns at the rate of the frame at which it began."""
        if not self.recipe.has_critic:
            return {}
        passed = min(self.frames / self.plan.settings.total_frames, 1)
        lr = own_parts.first_lr(self.plan.settings) * _LR_SCHEDULES[self.recipe.lr_schedule](passed)
        self.update.set_lr(lr)
        return {"lr": lr}

    def publish(self, steps: int = 0) -> None:
        """Give the policy the latest weights, and move their average by that many steps."""
        self.acting.load_state_dict(self.agent.state_dict())
        for network in filter(None, (self.acting.encoder, self.acting.network)):
            finite.check_values(network.state_dict(), "policy", self.frames)
        if steps and self.evaluated is not self.acting:
            self.evaluated.approach(self.acting, min(steps / self.recipe.averaging_steps, 1))

    def state_dict(self) -> dict[str, Any]:
        """All that it needs in order to go on, the replay included, as tensors and plain values."""
        state: dict[str, Any] = {"frames": self.frames}
        for name, part in self.components.items():
            in_pieces = hasattr(part, "state_pieces")
            state[name] = list(part.state_pieces()) if in_pieces else part.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from the state of a learner that was made with the same arguments."""
        if differing := sorted(state_dict.keys() ^ {"frames", *self.components}):
            raise RunError(f"The state is of another kind of learner: only one has {differing[0]}.")
        for name, part in self.components.items():
            if hasattr(part, "load_pieces"):
                part.load_pieces(state_dict[name])
            else:  # an optimiser would keep the very tensors that it is given
                part.load_state_dict(copy.deepcopy(state_dict[name]))
        self.frames = state_dict["frames"]
        self.publish()


class Parts:
    """Makes one component of several objects that have a state."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state_dict[name])


class Attribute:
    """Makes a component of an attribute that holds tensors and plain values."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name

    def state_dict(self) -> dict[str, Any]:
        return {self._name: getattr(self._owner, self._name)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        setattr(self._owner, self._name, state_dict[self._name])


def mean_of(updates: Iterable[TensorDictBase]) -> dict[str, Tensor]:
    """Take the ``updates``, or those for which a signal leaves time, and average their outputs."""
    outputs = defaultdict(list)
    with suppress(_signals.Interrupted):
        for output in updates:
            for key, value in output.items(True, True):
                outputs[key if isinstance(key, str) else "/".join(key)].append(value)
            _signals.check()
    return {
        name: torch.cat([x.flatten() for x in values]).float().mean()
        for name, values in outputs.items()
    }
