"""Opening a saved run: its config, the user's parts, and its agent."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo._files import write_whole
from torchrl_wpo._schema import parse
from torchrl_wpo._torch.contexts import in_float32
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs import adapters
from torchrl_wpo.envs.inference import fitting_the_actor
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.reports import RETURN
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.learners.base import Learner
from torchrl_wpo.learners.log_linear import learner_of
from torchrl_wpo.learners.plan import Plan
from torchrl_wpo.learners.recipes import OffPolicyRecipe
from torchrl_wpo.learners.settings import PARTS, PYTHON, UpdateConfig
from torchrl_wpo.migrations import UpgradedLearner, read_spaces, retire_keys, upgrade_pickle
from torchrl_wpo.record.checkpoints import Progress, policy_components
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.runs.config import Config, EvalConfig, EvalEnvConfig, parse_config
from torchrl_wpo.runs.environments import Evaluator, open_evaluator, saved_spaces
from torchrl_wpo.runs.tasks import make_base_env
from torchrl_wpo.runs.user_objects import UserObjects

_log = logging.getLogger(__name__)
_EPISODES = 10  # for a run that was not evaluated


class SavedRun(RunFolder):
    def read_config(self) -> Config:
        return parse_config(retire_keys(self.read_values()))

    def write_modules(self, cfg: Config) -> None:
        """Pickle the parts that came from Python. Their trained weights are in checkpoints."""
        for role, module in cfg.objects.items():
            try:
                pickled = cloudpickle.dumps(module)
            except Exception as error:  # each object refuses in its own way
                _log.warning(f"Pass {role}= again to use this run: it cannot be pickled. {error}")
            else:
                write_whole(self.path / f"{role}.pkl", pickled)

    def read_modules(self, cfg: Config, roles: Iterable[str]) -> None:
        """Unpickle those that were not given again. This executes the run's code."""
        for role in roles:
            path = self.path / f"{role}.pkl"
            if cfg.named(role) == PYTHON and role not in cfg.objects and path.exists():
                try:
                    cfg.objects[role] = upgrade_pickle(path.read_bytes())
                except Exception as error:
                    raise RunError(f"{path} cannot be read, so pass {role}=. {error!r}") from error


def check_trust(imports: Mapping[str, str | None], trust: bool, switch: str) -> None:
    if imports and trust is not True:
        code = ", ".join(f"{key}={path}" for key, path in imports.items())
        raise RunError(f"This run imports code ({code}). If you trust it, add {switch}.")


def load_agent(
    folder: SavedRun, cfg: Config, checkpoint: str, trust: bool
) -> tuple[Agent, Progress]:
    """The agent and the counters of the ``"last"`` or ``"best"`` checkpoint.

    The run's environment is made only if the run saved no spaces.
    """
    if checkpoint not in ("last", "best"):
        raise RunError(f"checkpoint={checkpoint!r} is not valid: use 'last' or 'best'.")
    spaces = read_spaces(folder.checkpoints.spaces())
    of_envs = () if spaces is None else ("env.", "eval.env.")
    needed = {key: path for key, path in cfg.imports().items() if not key.startswith(of_envs)}
    check_trust(needed, trust, "trust=True")
    folder.read_modules(cfg, ["encoder", "actor"])
    with own_randomness(0), in_float32(), ExitStack() as opened:
        if spaces is None:
            opened.callback(adapters.close, env := make_base_env(cfg.env))
            spaces = saved_spaces(cfg, folder)(env)
        agent, progress = learner_of(cfg).make_agent(cfg, spaces), Progress()
    read = folder.checkpoints.load if checkpoint == "last" else folder.checkpoints.load_best
    read(policy_components(agent) | {"progress": progress})
    return agent, progress


def load_learner(
    folder: SavedRun, cfg: Config, spaces: Spaces, frames: int, *, trust: bool
) -> Learner:
    """The networks at ``frames``, on the CPU, with no environment and an empty replay."""
    code = {PARTS[part]: cfg.named(part) for part in ("critic", "loss", "optimizer")}
    for key, value in cfg.algo.loss:  # any other import path
        if "_target_" in str(value) or (key == "velocity" and "." in str(value)):
            code[f"algo.loss.{key}"] = value
    check_trust({key: x for key, x in code.items() if x}, trust, "trust=True to load()")
    folder.read_modules(cfg, ["critic", "loss", "optimizer"])
    changes = {"demonstrations": None, "update": UpdateConfig(compile=False, cuda_graph=False)}
    cfg = cfg.model_copy(update=changes)
    if isinstance(recipe := cfg.algo, OffPolicyRecipe):
        sizes = {"hindsight": False, "replay": None, "replay_size": recipe.batch_size}
        cfg.algo = recipe.model_copy(update=sizes)
    layout = EnvLayout(SerialEnvs([], spaces), spaces)
    with own_randomness(0):
        learner = learner_of(cfg)(Plan(cfg, layout, torch.device("cpu"), 1))
    names = {"agent", "latest_agent", "ensemble"} & learner.components.keys()
    networks = {name: learner.components[name] for name in names}
    progress = Progress()
    folder.checkpoints.load(networks | {"learner": UpgradedLearner(learner), "progress": progress})
    if progress.frames != frames:
        raise RunError(f"{folder.path} has trained on since this policy: load it again.")
    return learner


def with_episodes(cfg: Config, episodes: int | None, seed: int | None) -> Config:
    """The config of an evaluation apart from training. ``None`` keeps the run's value."""
    options = {"episodes": cfg.eval.episodes or _EPISODES if episodes is None else episodes}
    if seed is not None:
        options["seed"] = seed
        cfg = cfg.model_copy(
            update={"stored_as": [x for x in cfg.stored_as if x != "second_episodes"]}
        )
    plan = parse(EvalConfig, cfg.eval.model_dump() | options)
    if not plan.episodes:
        raise RunError("episodes=0 is not valid: an evaluation plays at least one.")
    return cfg.model_copy(update={"eval": plan.model_copy(update={"env": cfg.eval.env})})


@contextmanager
def evaluating(agent: Agent, cfg: Config) -> Iterator[Evaluator]:
    with own_randomness(0), ExitStack() as opened:
        yield open_evaluator(cfg, partial(fitting_the_actor, agent.observations.spaces), opened)


def evaluate_agent(agent: Agent, cfg: Config, env: Any, trust: bool) -> Tensor:
    """The returns in ``env``, or with ``None`` in the task on which the run ``cfg`` is evaluated.

    Args:
        agent: the policy.
        cfg: its run's config.
        env: as ``fit`` takes it.
        trust: whether the config's code may be imported.
    """
    if env is not None:
        unchanged = EvalEnvConfig(
            name=None, factory=None, kwargs={}, wrappers=None, from_python=False
        )
        plan = cfg.eval.model_copy(update={"env": unchanged})
        section = UserObjects(env).in_place_of(cfg.evaluated_env)
        cfg = cfg.model_copy(update={"env": section, "eval": plan})
    own = {f"env.{key}": path for key, path in cfg.evaluated_env.imports().items() if path}
    named_by_run = {key: x for key, x in own.items() if env is None or "wrappers" in key}
    check_trust(named_by_run, trust, "trust=True to load(), or pass the environment")
    with evaluating(agent, cfg) as evaluator:
        return evaluator.play(agent)[RETURN]
