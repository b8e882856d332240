"""Refusing the settings that would have no effect."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.algorithms import LogLinearConfig, NaturalStepConfig, WPOConfig
from torchrl_wpo.config.parsing import value_at
from torchrl_wpo.config.schema import Config


class _Rule(NamedTuple):
    """Some keys act only under a condition.

    Attributes:
        keys: each key, with the values that ask for nothing. Its default is among them.
        acts: whether the keys act in a config that has them.
        needs: that condition, in words.
    """

    keys: dict[str, tuple[Any, ...]]
    acts: Callable[[Any], bool]
    needs: str


def _only_for(group: str, options: str, /, **keys: Any) -> _Rule:
    """Keys, each with its value where it is not set, that only some options of a group read."""
    key, names = "backend" if group == "logger" else "name", options.split()
    return _Rule(
        {f"{group}.{name}": (unset,) for name, unset in keys.items()},
        lambda cfg: getattr(getattr(cfg, group), key) in names,
        " or ".join(f"{group}={name}" for name in names),
    )


def _steps_with_adam(cfg: Config) -> bool:
    searches = isinstance(cfg.algo, WPOConfig) and cfg.algo.line_search.enabled
    return not (searches or isinstance(cfg.algo, NaturalStepConfig))


def has_adam(cfg: Config) -> bool:
    return not isinstance(cfg.algo, LogLinearConfig) or cfg.algo.needs_critic


_RULES = [
    _only_for("policy", "cholesky", limit=None),
    _only_for("policy", "cholesky low_rank", max_condition=None),
    _only_for("policy", "low_rank", rank=None),
    _only_for("policy", "mixture", num_components=None, max_odds=None, max_scale_ratio=None),
    _only_for("policy", "mixture custom", block_fisher=True),
    _only_for("policy", "custom", head=None, distribution=None, parameters=None),
    _only_for("network", "lstm gru", sequence_length=1),
    _only_for("collector", "sync async ray", workers=1),
    _only_for("collector", "ray", ray_init={}, cpus_per_worker=1),
    _only_for("logger", "wandb", project=None, entity=None, group=None, name=None),
    _only_for("logger", "wandb", tags=[], offline=False, artifact=False),
    _Rule(
        {f"update.{name}": ("auto", False) for name in ("compile", "cuda_graph", "bfloat16")},
        _steps_with_adam,
        "an actor that Adam moves, as in algo=wpo with no line search, algo=sac or algo=ppo",
    ),
    _Rule(
        {"algo.line_search.shrink": (0.5, 0.8), "algo.line_search.trials": (10,)},
        lambda cfg: cfg.algo.line_search.enabled,
        "algo.line_search.enabled=true",
    ),
    _Rule(
        {"algo.step_size": (0.1,)},
        lambda cfg: not _steps_with_adam(cfg),
        "algo.line_search.enabled=true",
    ),
    _Rule(
        {"algo.loss.cg_iterations": (10,)},
        lambda cfg: getattr(cfg.algo.loss, "fisher", "parameters") == "parameters",
        "algo.loss.fisher=parameters",
    ),
    _Rule(
        {"algo.loss.fisher_fraction": ("auto", 1)},
        lambda cfg: getattr(cfg.algo.loss, "regression", None) is None,
        "algo.loss.regression=null",
    ),
    _Rule(
        {"algo.loss.velocity_exponent": (1 / 3,)},
        lambda cfg: cfg.algo.loss.velocity in ("power", "radial"),
        "algo.loss.velocity=power or algo.loss.velocity=radial",
    ),
    _Rule(
        {"algo.loss.control_variate_shrinkage": (1, None)},
        lambda cfg: cfg.algo.loss.control_variate,
        "algo.loss.control_variate=true",
    ),
    _Rule(
        {"algo.critic_normalization": ("auto", "layer", "batch")},
        lambda cfg: cfg.network.name != "layer_norm",
        "another network than layer_norm",
    ),
    _Rule(
        {"algo.critic_bins": (51, 1)},
        lambda cfg: cfg.algo.loss.loss_function == "categorical",
        "algo.loss.loss_function=categorical",
    ),
    _Rule(
        {"algo.entropy_per_action": (-1,)},
        lambda cfg: cfg.algo.loss.target_entropy == "auto",
        "algo.loss.target_entropy=auto",
    ),
    _Rule(
        {"algo.features.size": (128,), "algo.features.bandwidth": (2,)},
        lambda cfg: cfg.algo.features.name in ("auto", "fourier"),
        "algo.features.name=fourier",
    ),
    _Rule({"algo.sampler": ("visited",)}, lambda cfg: not cfg.algo.exact, "algo.exact=false"),
    _Rule(
        {"algo.lr_schedule": ("constant",), "algo.lr": (1e-2, 1e-3)},
        has_adam,
        "a critic: use algo.exact=false and algo.sampler=visited",
    ),
    _Rule(
        {
            "stop.eval_return": (None,),
            "eval.share_env": ("auto", False),
            "eval.interval": ("auto", None),
            **{f"eval.env.{key}": (None,) for key in ("name", "factory", "wrappers")},
            "eval.env.kwargs": ({},),
            "eval.env.from_python": (False,),
        },
        lambda cfg: cfg.eval.episodes > 0,
        "an evaluation, and eval.episodes is 0",
    ),
    _Rule(
        {"eval.share_env": ("auto", False)},
        lambda cfg: cfg.collector.name == "local" and not cfg.eval.env.differs,
        "collector=local, and no eval.env",
    ),
    _Rule({"eval.env.name": (None,)}, lambda cfg: not cfg.eval.env.factory, "no eval.env.factory"),
]
_ABSENT = object()


def refuse_unused(cfg: Config, changed: Collection[str] | None = None) -> None:
    """A resumed run gives the keys that have ``changed``, since it may have stored such others."""
    values = cfg.model_dump()
    for rule in _RULES:
        for key, inert in rule.keys.items():
            value = value_at(values, key.split("."), _ABSENT)
            is_new = changed is None or any(f"{x}.".startswith(f"{key}.") for x in changed)
            if is_new and value is not _ABSENT and value not in inert and not rule.acts(cfg):
                shown = str(value).lower() if isinstance(value, bool) else value
                raise RunError(f"{key}={shown} would have no effect: it needs {rule.needs}.")
