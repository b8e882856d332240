"""Refusing the settings that would have no effect."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import GROUPS, value_at
from torchrl_wpo.runs.config import Config


class _Rule(NamedTuple):
    """Some keys act only under a condition.

    Attributes:
        keys: each key, with the values that ask for nothing. Its default is among them.
        acts: whether the keys act in a plain config that has them.
        needs: that condition, in words.
    """

    keys: dict[str, tuple[Any, ...]]
    acts: Callable[[Any], bool]
    needs: str


def _needs(key: str, *values: Any, **keys: Any) -> _Rule:
    """Keys of a section that act only if its ``key`` has one of the ``values``.

    Each has the value, or the tuple of values, that asks for nothing.
    """
    section, _, name = key.rpartition(".")
    shown = section if GROUPS.get(section) == name else key
    return _Rule(
        {
            f"{section}.{x}": inert if isinstance(inert, tuple) else (inert,)
            for x, inert in keys.items()
        },
        lambda cfg: value_at(cfg, key) in values,
        " or ".join(f"{shown}={_shown(value)}" for value in values),
    )


def _shown(value: Any) -> str:
    return (
        {True: "true", False: "false", None: "null"}[value]
        if isinstance(value, bool | None)
        else str(value)
    )


def _steps_with_adam(cfg: dict[str, Any]) -> bool:
    is_natural = "schedule" in cfg["algo"]
    return not (is_natural or value_at(cfg, "algo.line_search.enabled"))


_RULES = [
    _needs("policy.name", "cholesky", limit=None),
    _needs("policy.name", "cholesky", "low_rank", max_condition=None),
    _needs("policy.name", "low_rank", rank=None),
    _needs("policy.name", "mixture", num_components=None, max_odds=None, max_scale_ratio=None),
    _needs("policy.name", "mixture", "custom", block_fisher=True),
    _needs("policy.name", "custom", head=None, distribution=None, parameters=None),
    _needs("network.name", "lstm", "gru", sequence_length=1),
    _needs("collector.name", "sync", "async", "ray", workers=1),
    _needs("collector.name", "ray", ray_init={}, cpus_per_worker=1),
    _needs("logger.backend", "wandb", project=None, entity=None, group=None, name=None),
    _needs("logger.backend", "wandb", tags=[], offline=False, artifact=False),
    _needs("algo.line_search.enabled", True, shrink=(0.5, 0.8), trials=10),
    _needs("algo.loss.regression", None, "auto", fisher_fraction=("auto", 1)),
    _needs("algo.loss.fisher", "kfac", "auto", scale_share=0.4),
    _needs("algo.loss.velocity", "power", "radial", velocity_exponent=1 / 3),
    _needs("algo.loss.control_variate", True, control_variate_shrinkage=(1, None)),
    _needs("algo.features.name", "auto", "fourier", size=128, bandwidth=2),
    _needs("algo.exact", False, sampler="visited"),
    _needs("eval.env.factory", None, name=None),
    _Rule(
        {f"update.{name}": ("auto", False) for name in ("compile", "cuda_graph", "bfloat16")},
        _steps_with_adam,
        "an actor that Adam moves, as in algo=wpo with no line search, algo=sac or algo=ppo",
    ),
    _Rule(
        {"algo.step_size": (0.1,)},
        lambda cfg: not _steps_with_adam(cfg),
        "algo.line_search.enabled=true",
    ),
    _Rule(
        {"algo.loss.cg_iterations": (10,)},
        lambda cfg: (
            cfg["algo"]["name"] != "wpo" or value_at(cfg, "algo.loss.fisher") == "parameters"
        ),
        "algo.loss.fisher=parameters",
    ),
    _Rule(
        {"algo.critic_normalization": ("auto", "layer", "batch")},
        lambda cfg: cfg["network"]["name"] != "layer_norm" or "gae_lambda" in cfg["algo"],
        "another network than layer_norm",
    ),
    _Rule(
        {"algo.critic_bins": ("auto", 51, 48, 1)},
        lambda cfg: cfg["algo"]["loss"]["loss_function"] == "categorical",
        "algo.loss.loss_function=categorical",
    ),
    _Rule(
        {"algo.entropy_per_action": (-1,)},
        lambda cfg: cfg["algo"]["loss"]["target_entropy"] == "auto",
        "algo.loss.target_entropy=auto",
    ),
    _Rule(
        {"algo.lr_schedule": ("constant",), "algo.lr": (1e-2, 1e-3), "algo.optimizer": (None,)},
        lambda cfg: not cfg["algo"].get("exact") and cfg["algo"].get("sampler") != "paper",
        "a critic: use algo.exact=false and algo.sampler=visited",
    ),
    _Rule(
        {"algo.lr": ("auto", 1e-2, 2e-3, 1e-3, 3e-4)},
        lambda cfg: value_at(cfg, "algo.optimizer.lr") is None,
        "an optimiser with no lr of its own",
    ),
    _Rule(
        {
            "stop.eval_return": (None,),
            "eval.video": (False,),
            "eval.share_env": ("auto", False),
            "eval.interval": ("auto", None),
            **{f"eval.env.{key}": (None,) for key in ("name", "factory", "wrappers")},
            "eval.env.kwargs": ({},),
            "eval.env.from_python": (False,),
        },
        lambda cfg: cfg["eval"]["episodes"] > 0,
        "an evaluation, and eval.episodes is 0",
    ),
    _Rule(
        {"eval.share_env": ("auto", False)},
        lambda cfg: (
            cfg["collector"]["name"] == "local"
            and not any(x not in (None, False, {}) for x in cfg["eval"]["env"].values())
        ),
        "collector=local, and no eval.env",
    ),
]
_ABSENT = object()


def refuse_unused(cfg: Config, changed: Collection[str] | None = None) -> None:
    """A resumed run gives the keys that have ``changed``, since it may have stored such others."""
    values = cfg.model_dump()
    for rule in _RULES:
        for key, inert in rule.keys.items():
            value = value_at(values, key, _ABSENT)
            is_new = changed is None or any(f"{x}.".startswith(f"{key}.") for x in changed)
            is_ours = not (key.startswith("algo.loss.") and cfg.has("loss"))
            if (
                is_new
                and is_ours
                and value is not _ABSENT
                and value not in inert
                and not rule.acts(values)
            ):
                raise RunError(
                    f"{key}={_shown(value)} would have no effect: it needs {rule.needs}."
                )
