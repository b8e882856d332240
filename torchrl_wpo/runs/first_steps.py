"""What only stepping its environments can tell about a run's config, before anything is written."""

from collections.abc import Collection

from torchrl_wpo._errors import RunError, raised_by_user
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.config.schema import Config
from torchrl_wpo.envs.reports import LENGTH, RETURN, SUCCESS, column_names
from torchrl_wpo.record.metrics import has_given
from torchrl_wpo.runs.environments import Judge, RunEnvs
from torchrl_wpo.trainers.reporter import GAP

_ALWAYS = (RETURN, "return_std", LENGTH)


def check_keywords(cfg: Config, envs: RunEnvs, agent: Agent) -> None:
    """Take one step, since an environment may accept a keyword that it then cannot use."""
    for judge, kwargs in ((envs.own_task, cfg.env.kwargs), (envs.judge, cfg.eval.env.kwargs)):
        if judge is None or not kwargs:
            continue
        try:
            judge.play(agent, episodes=1, max_steps=1, warn=False)
        except (TypeError, ValueError) as error:
            if raised_by_user(error):
                raise
            raise RunError(f"The environment's first step fails, with {kwargs}: {error}") from error


def check_metric_names(cfg: Config, *, has_table: bool, has_callbacks: bool) -> None:
    if taken := [key for key in cfg.env.info if key in (*_ALWAYS, GAP)]:
        raise RunError(f"env.info names {taken[0]!r}, and eval/{taken[0]} is already a metric.")
    known = [*_ALWAYS, *column_names(cfg.env.info), *([GAP] if has_table else [])]
    if cfg.eval.metric not in known and not (has_callbacks and cfg.eval.episodes):
        raise RunError(
            f"eval.metric={cfg.eval.metric} is not logged: use one of "
            f"{', '.join(dict.fromkeys(known))}, or name that key of info in env.info."
        )


def check_info(cfg: Config, envs: RunEnvs, agent: Agent, known: Collection[str]) -> None:
    """Refuse a key that no episode's ``info`` gives, unless it is ``known`` to occur."""
    judge, metric = envs.judge or envs.own_task, cfg.eval.metric
    if (
        metric in (SUCCESS, *cfg.env.info)
        and metric not in known
        and _missing(judge, agent, [metric])
    ):
        keys = "'is_success' or 'success'" if metric == SUCCESS else repr(metric)
        raise RunError(
            f"eval.metric={metric} needs {keys} in info, and no episode gave it. Give it at least "
            "in every episode's last step."
        )
    missing = _missing(judge, agent, [key for key in cfg.env.info if key not in known])
    if judge is not envs.own_task:
        missing = _missing(envs.own_task, agent, missing)
    if missing:
        raise RunError(
            f"env.info names {missing[0]!r}, and no episode's info had it. Give it at least in "
            "every episode's last step."
        )


def _missing(judge: Judge, agent: Agent, names: list[str]) -> list[str]:
    """It plays one step, then one episode and then a whole evaluation, for as long as any is."""
    for changes in ({"episodes": 1, "max_steps": 1}, {"episodes": 1}, {}):
        if names:
            episodes = judge.play(agent, warn=False, **changes)
            names = [name for name in names if not has_given(episodes[name])]
    return names
