"""Opening a saved run: its config, the user's networks, and its agent."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.agents import make_agent
from torchrl_wpo.config.parsing import parse, parse_config
from torchrl_wpo.config.schema import PYTHON, Config, EvalConfig
from torchrl_wpo.envs.inference import fitting_the_actor
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.migrations import read_spaces, upgrade_pickle
from torchrl_wpo.record.checkpoints import Progress
from torchrl_wpo.record.run_folder import RunFolder, write_whole
from torchrl_wpo.runs.environments import RunEnvs, saved_spaces
from torchrl_wpo.runs.user_objects import UserObjects

_log = logging.getLogger(__name__)


class SavedRun(RunFolder):
    def read_config(self) -> Config:
        return parse_config(self.read_values())

    def write_modules(self, cfg: Config) -> None:
        """Pickle the networks that came from Python. Their trained weights are in checkpoints."""
        self.path.mkdir(parents=True, exist_ok=True)
        for role, module in cfg.network.objects.items():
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
            from_python = getattr(cfg.network, role, None) == PYTHON
            if from_python and role not in cfg.network.objects and path.exists():
                try:
                    cfg.network.objects[role] = upgrade_pickle(path.read_bytes())
                except Exception as error:
                    raise RunError(f"{path} cannot be read, so pass {role}=. {error!r}") from error


def check_trust(imports: Mapping[str, str | None], trust: bool, switch: str) -> None:
    if imports and trust is not True:
        code = ", ".join(f"{key}={path}" for key, path in imports.items())
        raise RunError(f"This run imports code ({code}). If you trust it, add {switch}.")


def restored(
    folder: SavedRun, cfg: Config, spaces: Spaces, checkpoint: str
) -> tuple[Agent, Progress]:
    """The agent and the counters of the ``"last"`` or ``"best"`` checkpoint of a trusted run."""
    if checkpoint not in ("last", "best"):
        raise RunError(f"checkpoint={checkpoint!r} is not valid: use 'last' or 'best'.")
    folder.read_modules(cfg, ["encoder"])
    with own_randomness(0):
        parts: dict[str, Any] = {"agent": make_agent(cfg, spaces), "progress": Progress()}
    (folder.checkpoints.load if checkpoint == "last" else folder.checkpoints.load_best)(parts)
    return parts["agent"], parts["progress"]


def load_agent(folder: SavedRun, cfg: Config, checkpoint: str, trust: bool) -> Agent:
    """A saved run's agent. Its environment is made only if the run saved no spaces."""
    spaces = read_spaces(folder.checkpoints.spaces())
    imports = cfg.imports().items()
    needed = {key: path for key, path in imports if spaces is None or not key.startswith("env.")}
    check_trust(needed, trust, "trust=True")
    if spaces is None:
        with own_randomness(0), RunEnvs(cfg, saved_spaces(cfg, folder), training=False) as envs:
            spaces = envs.spaces
    return restored(folder, cfg, spaces, checkpoint)[0]


def evaluate_agent(
    agent: Agent, cfg: Config, env: Any, options: dict[str, Any], trust: bool
) -> Tensor:
    """The returns in ``env``, or with ``None`` in the environment of the run ``cfg``.

    Args:
        agent: the policy.
        cfg: its run's config.
        env: as ``fit`` takes it.
        options: keys of ``eval``. ``None`` keeps the run's value.
        trust: whether the config's code may be imported.
    """
    section = cfg.env if env is None else UserObjects(env).in_place_of(cfg.env)
    own = {f"env.{key}": path for key, path in section.imports().items() if path}
    named_by_run = {key: x for key, x in own.items() if env is None or "wrappers" in key}
    check_trust(named_by_run, trust, "trust=True to load(), or pass the environment")
    chosen = {key: value for key, value in options.items() if value is not None}
    plan = parse(EvalConfig, cfg.eval.model_dump() | chosen)
    cfg = cfg.model_copy(update={"env": section, "eval": plan})
    spaces = agent.observations.spaces
    with (
        own_randomness(0),
        RunEnvs(cfg, lambda made: fitting_the_actor(spaces, made), training=False) as envs,
    ):
        return envs.evaluate(agent)[: options["episodes"]]
