"""The environments of one run: built no more often than needed, and closed together."""

import logging
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError, raised_by_user
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.environments import as_batch, core_of, is_lent, make_another
from torchrl_wpo.collectors.evaluation import Episodes, episode_returns
from torchrl_wpo.config.schema import Config
from torchrl_wpo.envs import adapters
from torchrl_wpo.envs.inference import fitting, time_limit
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.migrations import read_spaces, upgrade_spaces
from torchrl_wpo.record.run_folder import RunFolder

_log = logging.getLogger(__name__)
MAX_EVAL_ENVS = 10
STEPS_WITH_NO_LIMIT = 10_000
_IN_TRAINING: set[int] = set()  # the ids of the environments that runs in this process are using
FindSpaces = Callable[[Any], Spaces]


def saved_spaces(cfg: Config, folder: RunFolder) -> FindSpaces:
    stored = read_spaces(folder.checkpoints.spaces())
    return lambda env: fitting(upgrade_spaces(stored, env, cfg.env.action_repeat), env)


class RunEnvs:
    """Opens the environments that this process needs.

    Args:
        cfg: the config.
        find_spaces: gives the spaces, from the first environment.
        training: whether the run will also collect experience.
        on_device: leave the tensors of a batched environment on its own device.

    Attributes:
        first: the first environment that was built, as the user made it.
        spaces: what the policy reads and gives.
        evaluation: the copies that are evaluated in.
        layout: where the copies keep their observations and their action.
        shared: whether the copies that are evaluated in also train.
    """

    def __init__(
        self, cfg: Config, find_spaces: FindSpaces, *, training: bool, on_device: bool = False
    ) -> None:
        self._cfg, self._opened = cfg, ExitStack()
        self._trains, self._on_device = training, on_device
        self._built: list[Any] = []
        self._spare: list[Any] = []
        self._cores: list[Any] = []
        with self._opened:  # which closes them all, unless this block ends well
            self.first = self._build()
            self.spaces = find_spaces(self.first)
            self._plan(training and cfg.collector.name == "local")
            self._opened = self._opened.pop_all()

    def _build(self) -> Any:
        env = make_another(self._cfg.env, self._built)
        self._cores.append(core_of(env))  # a wrapper may drop it, and its id could then recur
        if (identity := id(self._cores[-1])) in _IN_TRAINING:
            raise RunError("A run is training in that environment: pass another one.")
        if self._trains:
            _IN_TRAINING.add(identity)
            self._opened.callback(weakref.finalize(self, _IN_TRAINING.discard, identity))
        if not is_lent(self._cfg.env):
            self._opened.callback(adapters.close, env)
        self._built.append(env)
        self._spare.append(env)
        return env

    def _batch(self, count: int) -> EnvBase:
        while len(self._spare) < count:
            self._build()
        batch = as_batch(self._cfg.env, self._spare[:count], self.spaces)
        del self._spare[:count]
        self.layout = EnvLayout(batch, self.spaces, on_device=self._on_device)
        return batch

    def _plan(self, trains_here: bool) -> None:
        cfg, share = self._cfg, self._cfg.eval.share_env
        alone = adapters.has_own_batch(self.first) or is_lent(cfg.env)
        self._train_copies = 1 if alone else cfg.env.num_envs
        self.shared = trains_here and (alone if share == "auto" else share)
        copies = 1 if self._train_copies == 1 else min(cfg.eval.episodes, MAX_EVAL_ENVS)
        copies = self._train_copies if self.shared else copies
        if copies > 1 or (trains_here and not self.shared):
            try:
                self._build()
            except Exception as error:
                if share is False:
                    raise
                _log.warning(
                    f"A second copy of {cfg.env.title} cannot be made, so this process uses one "
                    f"for everything. {type(error).__name__}: {error}"
                )
                self.shared, copies = trains_here, 1
        self.evaluation = self._batch(copies)

    @cached_property
    def training(self) -> EnvBase:
        return self.evaluation if self.shared else self._batch(self._train_copies)

    @property
    def copies_per_worker(self) -> int:
        if adapters.has_own_batch(self.first) or self.shared:
            return self.evaluation.batch_size.numel()
        return self._train_copies

    def episodes(self) -> Episodes:
        """What an evaluation plays."""
        count, steps, seed = self._cfg.eval.episodes, self._cfg.eval.max_steps, self._cfg.eval.seed
        if adapters.has_own_batch(self.first):  # it steps every copy, so every copy counts
            copies = self.evaluation.batch_size.numel()
            count = math.ceil(count / copies) * copies
        if steps != "auto":
            return Episodes(count, steps, seed)
        return Episodes(count, None if self.time_limit else STEPS_WITH_NO_LIMIT, seed, warn=True)

    @cached_property
    def time_limit(self) -> int | None:
        return time_limit(self.first)

    def evaluate(self, agent: Agent, next_seed: int | None = None) -> Tensor:
        """The returns of an evaluation.

        The copies then get ``next_seed``. They may train, or share a generator with those that do,
        and training must not repeat itself.
        """
        returns = episode_returns(agent, self.evaluation, self.layout, self.episodes())
        if next_seed is not None:
            with own_randomness(0):
                self.evaluation.set_seed(next_seed)
        return returns

    def check_step(self, agent: Agent) -> None:
        """Take one step, since an environment may accept a keyword that it then cannot use."""
        if not (kwargs := self._cfg.env.kwargs):
            return
        try:
            episode_returns(
                agent, self.evaluation, self.layout, Episodes(1, 1, self._cfg.eval.seed)
            )
        except (TypeError, ValueError) as error:
            if raised_by_user(error):
                raise
            raise RunError(f"The environment's first step fails, with {kwargs}: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._opened.close()
