"""The environments of one run: built no more often than needed, and closed together."""

import logging
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.evaluation import Episodes, ValueErrors, play_episodes
from torchrl_wpo.envs import adapters
from torchrl_wpo.envs.inference import fitting, fitting_the_actor, time_limit
from torchrl_wpo.envs.layout import HOST, EnvLayout
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.envs.statistics import fix_statistics, frozen, read_statistics
from torchrl_wpo.migrations import read_spaces, upgrade_spaces
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.runs.config import Config, EnvConfig, EvalConfig
from torchrl_wpo.runs.tasks import as_batch, core_of, is_given, make_another

_log = logging.getLogger(__name__)
MAX_EVAL_ENVS = 10
_IN_TRAINING: set[int] = set()  # the ids of the environments that runs in this process are using
FindSpaces = Callable[[Any], Spaces]


def saved_spaces(cfg: Config, folder: RunFolder) -> FindSpaces:
    stored = read_spaces(folder.checkpoints.spaces())
    return lambda env: fitting(upgrade_spaces(stored, env, cfg.env.action_repeat), env)


class _Copies:
    """The copies of one task, which ``opened`` closes.

    Attributes:
        first: the first that was built, as the user made it.
        is_alone: whether it is the only one that there can be.
    """

    def __init__(self, cfg: EnvConfig, opened: ExitStack, *, trains: bool) -> None:
        self._cfg, self._opened, self._trains = cfg, opened, trains
        self._built: list[Any] = []
        self._spare: list[Any] = []
        self._cores: list[Any] = []
        self.first = self.build()
        self.is_alone = adapters.has_own_batch(self.first) or is_given(cfg)

    def build(self) -> Any:
        env = make_another(self._cfg, self._built)
        self._cores.append(core_of(env))  # a wrapper may drop it, and its id could then recur
        if (identity := id(self._cores[-1])) in _IN_TRAINING:
            raise RunError("A run is training in that environment: pass another one.")
        if self._trains:
            _IN_TRAINING.add(identity)
            self._opened.callback(weakref.finalize(self, _IN_TRAINING.discard, identity))
        if not is_given(self._cfg):
            self._opened.callback(adapters.close, env)
        self._built.append(env)
        self._spare.append(env)
        return env

    def builds_another(self) -> bool:
        try:
            self.build()
        except Exception as error:
            _log.warning(
                f"A second copy of {self._cfg.title} cannot be made, so this process uses one "
                f"for everything. {type(error).__name__}: {error}"
            )
            return False
        return True

    def batch(self, count: int, spaces: Spaces) -> EnvBase:
        while len(self._spare) < count:
            self.build()
        batch = as_batch(self._cfg, self._spare[:count], spaces)
        del self._spare[:count]
        return batch


class Evaluator:
    """Copies of a task, in which policies are evaluated.

    Args:
        cfg: the run's config.
        first: the first copy, as the user made it.
        env: the batch of copies.
        layout: that batch's.
    """

    def __init__(self, cfg: Config, first: Any, env: EnvBase, layout: EnvLayout) -> None:
        self._cfg, self._first, self.env, self.layout = cfg.eval, first, env, layout
        self._is_second = "second_episodes" in cfg.stored_as

    @cached_property
    def time_limit(self) -> int | None:
        return time_limit(self._first)

    def episodes(self) -> Episodes:
        """What an evaluation plays."""
        cfg, count = self._cfg, max(self._cfg.episodes, 1)
        if adapters.has_own_batch(self._first):  # it steps every copy, so every copy counts
            copies = self.env.batch_size.numel()
            count = math.ceil(count / copies) * copies
        if cfg.max_steps != "auto":
            return Episodes(count, cfg.max_steps, cfg.seed, self._is_second)
        steps = None if self.time_limit else cfg.steps_without_limit
        return Episodes(count, steps, cfg.seed, self._is_second, warn=True)

    def play(
        self, agent: Agent, errors: ValueErrors | None = None, **changes: Any
    ) -> dict[str, Tensor]:
        """The reports of each episode. ``changes`` are fields of :class:`Episodes`."""
        plan = self.episodes()._replace(**changes)
        return play_episodes(agent, self.env, self.layout, plan, errors=errors)

    def reseed(self, seed: int) -> None:
        """The copies may train, or share a generator with those that do. None may repeat itself."""
        with own_randomness(0), frozen(self.env):
            self.env.set_seed(seed)


def open_evaluator(
    cfg: Config, find_spaces: FindSpaces, opened: ExitStack, device: torch.device = HOST
) -> Evaluator:
    """Copies of their own of the task on which a run is evaluated."""
    if cfg.eval.env.from_python and not cfg.eval.env.objects:
        raise RunError(
            f"This run is evaluated in {cfg.eval.env.name}, which came from Python. Pass it "
            "again, as fit(eval_env=env, resume=FOLDER) or load(FOLDER).evaluate(env)."
        )
    try:
        copies = _Copies(cfg.evaluated_env, opened, trains=False)
        spaces = find_spaces(copies.first)
        count = 1 if copies.is_alone or cfg.env.num_envs == 1 else _count_for(cfg.eval)
        env = copies.batch(count if count > 1 and copies.builds_another() else 1, spaces)
    except RunError as error:
        if cfg.eval.env.differs:
            raise RunError(f"eval.env: {error}") from error
        raise
    return Evaluator(cfg, copies.first, env, EnvLayout(env, spaces, device, cfg.env.info))


def _count_for(cfg: EvalConfig) -> int:
    return min(cfg.episodes, MAX_EVAL_ENVS)


class RunEnvs:
    """Opens the environments that a run needs in this process.

    Args:
        cfg: the config.
        find_spaces: gives the spaces, from the first environment.
        on_device: leave the tensors of a batched environment on its own device.

    Attributes:
        first: the first environment of the training task, as the user made it.
        spaces: what the policy reads and gives.
        layout: where the copies of that task keep their observations and their action.
        own_task: plays in that task.
        evaluator: plays the evaluations. It is ``None`` if there are none.
        shared: whether the copies that are evaluated in also train.
    """

    def __init__(self, cfg: Config, find_spaces: FindSpaces, *, on_device: bool) -> None:
        self._cfg = cfg
        self._opened = opened = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(opened)
            self._copies = _Copies(cfg.env, opened, trains=True)
            self.first = self._copies.first
            self.spaces = find_spaces(self.first)
            self._train_copies = 1 if self._copies.is_alone else cfg.env.num_envs
            evaluates_here = cfg.eval.episodes > 0 and not cfg.eval.env.differs
            count, self._batch_trains = self._first_batch(evaluates_here)
            self.shared = evaluates_here and self._batch_trains
            env = self._copies.batch(count, self.spaces)
            self.layout = EnvLayout(env, self.spaces, None if on_device else HOST, cfg.env.info)
            self.own_task = Evaluator(cfg, self.first, env, self.layout)
            self.evaluator = self.own_task if evaluates_here else None
            if cfg.eval.episodes and not evaluates_here:
                fit = partial(fitting_the_actor, self.spaces)
                self.evaluator = open_evaluator(cfg, fit, opened, self.layout.device)
                self._check_normalizers(self.evaluator)
            on_failure.pop_all()

    def _first_batch(self, evaluates_here: bool) -> tuple[int, bool]:
        """The number of copies to build now, and whether they train."""
        cfg, share = self._cfg, self._cfg.eval.share_env
        trains_here = cfg.collector.name == "local"
        shares = self._copies.is_alone if share == "auto" else share
        trains = trains_here and (shares or not evaluates_here)
        count = _count_for(cfg.eval) if evaluates_here and self._train_copies > 1 else 1
        count = self._train_copies if trains else count
        if count > 1 or (trains_here and not trains):
            if share is False:
                self._copies.build()
            elif not self._copies.builds_another():
                return 1, trains_here
        return count, trains

    def _check_normalizers(self, evaluator: Evaluator) -> None:
        with frozen(evaluator.env):
            fix_statistics(evaluator.env, read_statistics(self.own_task.env))

    @cached_property
    def training(self) -> EnvBase:
        if self._batch_trains:
            return self.own_task.env
        return self._copies.batch(self._train_copies, self.spaces)

    @property
    def copies_per_worker(self) -> int:
        if adapters.has_own_batch(self.first) or self._batch_trains:
            return self.own_task.env.batch_size.numel()
        return self._train_copies

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._opened.close()
