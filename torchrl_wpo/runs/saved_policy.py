"""Rebuilding a saved run's agent, and evaluating it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.agents import make_agent
from torchrl_wpo.config.parsing import parse
from torchrl_wpo.config.schema import Config, EvalConfig
from torchrl_wpo.envs.inference import fitting_the_actor
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.record.progress import Progress
from torchrl_wpo.runs.environments import RunEnvs, saved_spaces
from torchrl_wpo.runs.saved_run import SavedRun
from torchrl_wpo.runs.user_objects import UserObjects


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
    spaces = folder.checkpoints.spaces()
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
        return envs.evaluate(agent)
