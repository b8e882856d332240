"""What a run checks by stepping its environments before it writes, and what it says of itself."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchrl_wpo._errors import RunError, raised_by_user
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs.reports import LENGTH, RETURN, SUCCESS, column_names
from torchrl_wpo.learners.base import Learner
from torchrl_wpo.learners.recipes import NaturalRecipe
from torchrl_wpo.record.metrics import has_given
from torchrl_wpo.runs.config import Config
from torchrl_wpo.runs.environments import Evaluator, RunEnvs
from torchrl_wpo.runs.scores import GAP

_ALWAYS = (RETURN, "return_std", LENGTH)


def check_keywords(cfg: Config, envs: RunEnvs, agent: Agent) -> None:
    """Take one step, since an environment may accept a keyword that it then cannot use."""
    for evaluator, kwargs in (
        (envs.own_task, cfg.env.kwargs),
        (envs.evaluator, cfg.eval.env.kwargs),
    ):
        if evaluator is None or not kwargs:
            continue
        try:
            evaluator.play(agent, episodes=1, max_steps=1, warn=False)
        except (TypeError, ValueError) as error:
            if raised_by_user(error):
                raise
            raise RunError(f"The environment's first step fails, with {kwargs}: {error}") from error


def check_metric_names(cfg: Config, *, has_table: bool, has_callbacks: bool) -> None:
    if taken := [key for key in cfg.env.info if key in (*_ALWAYS, GAP, "value_error")]:
        raise RunError(f"env.info names {taken[0]!r}, and eval/{taken[0]} is already a metric.")
    known = [*_ALWAYS, *column_names(cfg.env.info), *([GAP] if has_table else [])]
    if cfg.eval.metric not in known and not (has_callbacks and cfg.eval.episodes):
        raise RunError(
            f"eval.metric={cfg.eval.metric} is not logged: use one of "
            f"{', '.join(dict.fromkeys(known))}, or name that key of info in env.info."
        )


def check_info(cfg: Config, envs: RunEnvs, agent: Agent, known: Collection[str]) -> None:
    """Refuse a key that no episode's ``info`` gives, unless it is ``known`` to occur."""
    evaluator, metric = envs.evaluator or envs.own_task, cfg.eval.metric
    if (
        metric in (SUCCESS, *cfg.env.info)
        and metric not in known
        and _missing(evaluator, agent, [metric])
    ):
        keys = "'is_success' or 'success'" if metric == SUCCESS else repr(metric)
        raise RunError(
            f"eval.metric={metric} needs {keys} in info, and no episode gave it. Give it at least "
            "in every episode's last step."
        )
    missing = _missing(evaluator, agent, [key for key in cfg.env.info if key not in known])
    if evaluator is not envs.own_task:
        missing = _missing(envs.own_task, agent, missing)
    if missing:
        raise RunError(
            f"env.info names {missing[0]!r}, and no episode's info had it. Give it at least in "
            "every episode's last step."
        )


def _missing(evaluator: Evaluator, agent: Agent, names: list[str]) -> list[str]:
    """It plays one step, then one episode and then a whole evaluation, for as long as any is."""
    for changes in ({"episodes": 1, "max_steps": 1}, {"episodes": 1}, {}):
        if names:
            episodes = evaluator.play(agent, None, warn=False, **changes)
            names = [name for name in names if not has_given(episodes[name])]
    return names


def summary(cfg: Config, learner: Learner, folder: Path) -> str:
    agent, update, weights = learner.agent, learner.update, learner.loss.named_parameters()
    actor = sum(weight.numel() for weight in agent.parameters())
    critic = sum(x.numel() for name, x in weights if name.startswith(("qvalue_net", "critic_net")))
    seen = [", ".join(map(str, view.observations.fields)) for view in agent.views]
    rows = {
        "environment": cfg.env.title,
        "observation": "; the critic reads ".join(seen),
        "action": str(agent.observations.spaces.action),
        "networks": f"algo={cfg.algo.name} policy={cfg.policy.name} network={cfg.network.name}, "
        f"with {actor:,} weights in the actor and {critic:,} in the critic",
        "device": str(learner.device),
        "precision": "bfloat16" if getattr(update, "bfloat16", False) else "float32",
        "compiled": "yes" if getattr(update, "compiles", False) else "no",
    }
    if isinstance(algo := cfg.algo, NaturalRecipe):
        size = min(algo.batch_size or algo.frames_per_batch, algo.frames_per_batch)
        rows["updates"] = f"algo.epochs={algo.epochs}, with a natural step for every {size:,} rows"
        rows["updates"] += f", and algo.loss.fisher={algo.loss.fisher}"
    if getattr(learner, "hindsight", None):
        rows["hindsight"] = "yes, for as long as compute_reward gives what the task pays"
    rows["folder"] = str(folder)
    return "\n".join(f"{name:<12} {text}" for name, text in rows.items())


def choices(cfg: Config, learner: Learner, envs: RunEnvs) -> dict[str, Any]:
    """What each key that may be ``auto`` has come to. The saved config has those of ``algo``."""
    update, agent = learner.update, learner.agent
    switches = {"compile": "compiles", "cuda_graph": "captures", "bfloat16": "bfloat16"}
    usual = {
        "policy": "gaussian" if agent.actions.dimensions else "categorical",
        "network": "cnn" if agent.observations.image_fields else "mlp",
    }
    names = {key: getattr(cfg, key).name for key in usual}
    of_loss = cfg.algo.loss.model_dump(include={"max_kl"})
    if learner.is_off_policy and hasattr(learner.loss, "log_alpha"):
        of_loss["target_entropy"] = learner.loss.target_entropy.tolist()
    return {
        "device": str(learner.device),
        "update": {key: getattr(update, name, False) for key, name in switches.items()},
        **{key: usual[key] if name == "auto" else name for key, name in names.items()},
        "algo": cfg.algo.model_dump(include={"critic_normalization", "tau"}) | {"loss": of_loss},
        "eval": {
            "max_steps": (envs.evaluator or envs.own_task).episodes().max_steps,
            "share_env": bool(envs.shared),
        },
    }
