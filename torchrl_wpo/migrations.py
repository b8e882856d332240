"""All that brings what earlier versions stored up to date. The rest sees only today's forms.

Format 2 of the checkpoints added the run's spaces to their metadata. Format 3 added a head's limits
to its weights. Format 4 added a normaliser's, and lets a mask be several arrays. Format 5 took the
replay out of the learner's state, and added the wrappers' statistics and what lasts from batch to
batch. Format 6 added the critics' chosen ensemble. Format 7 has a range that follows the critics'
targets, and normalisers that know the sizes of their readings.
"""

import io
import logging
import math
import pickle
import re
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from tensordict import TensorDict

from torchrl_wpo.data.images import image_pieces
from torchrl_wpo.envs import gym_spaces
from torchrl_wpo.envs.inference import held_dtype, in_order, reader_of
from torchrl_wpo.envs.spaces import ObservationField, Spaces
from torchrl_wpo.modules import distributions, heads, networks
from torchrl_wpo.modules.normalizers import LEAST_SCALE, later_buffers
from torchrl_wpo.objectives.value_range import CategoricalRange

_log = logging.getLogger(__name__)

# Each key that an earlier config lacks, with the value that keeps that config's meaning.
_ANY_RUN = {
    "env": {
        "observations": None,
        "critic_observations": None,
        "wrappers": [],
        "frame_stack": 1,
        "pixels": False,
        "from_python": False,
        "info": [],
    },
    "algo": {"lr_schedule": "constant"},
    "eval": {
        "share_env": False,
        "metric": "return",
        "direction": "auto",
        "steps_without_limit": 10_000,
        "env": {
            "name": None,
            "factory": None,
            "kwargs": {},
            "wrappers": None,
            "from_python": False,
        },
    },
    "network": {"name": "mlp"},
    "stop": {"eval_return": None, "seconds": None},
    "summary": True,
    "init_from": None,
    "callbacks": None,
}
_OFF_POLICY = {
    "critic_bins": 51,
    "actor_interval": 1,
    "averaging_steps": 0,
    "replay_recency": 0,
    "entropy_per_action": -1,
    "search_frames": 0,
    "many_actions": 0,
}
_BY_NAME: list[tuple[str, tuple[str, ...], dict[str, Any]]] = [
    ("algo", ("wpo", "sac"), _OFF_POLICY),
    ("algo", ("trpo", "npg"), {"critic_batch_size": None, "recent_share": 0}),
    ("algo", ("trpo", "npg"), {"epochs": 1, "batch_size": None, "loss": {"regression": None}}),
    ("algo", ("log_linear_npg", "q_npg"), {"backtrack": False}),
    ("policy", ("cholesky",), {"limit": "entries"}),
    ("policy", ("mixture", "custom"), {"block_fisher": False}),
]

# Modules that have gone, whose layers and distributions a config or a pickled network may name.
_OLD_MODULE = re.compile(r"torchrl_wpo\.(trainers\.policies|builders\.families\.\w+)")
_MOVED = SimpleNamespace(**vars(networks) | vars(heads) | vars(distributions))


def upgrade_config(values: Any) -> Any:
    """A plain config with the keys that were added since it was written. It checks nothing."""
    values = _with_defaults(values, _ANY_RUN)
    for group, names, defaults in _BY_NAME:
        section = values.get(group) if isinstance(values, dict) else None
        if isinstance(section, dict) and section.get("name") in names:
            values[group] = _with_defaults(section, defaults)
    policy = values.get("policy") if isinstance(values, dict) else None
    if isinstance(policy, dict):
        policy |= {key: _moved(policy[key]) for key in ("head", "distribution") if key in policy}
    return values


def retire_keys(values: Any) -> Any:
    """A saved config without the keys that have gone. Some gave its weights or scores a meaning."""
    algo = values.get("algo") if isinstance(values, dict) else None
    if not isinstance(algo, dict) or "stored_as" in values:
        return values
    name, values["stored_as"] = algo.get("name"), []
    if name in ("trpo", "npg", "ppo") and not algo.pop("center_values", False):
        values["stored_as"] = ["uncentered_values"]
    if name in ("wpo", "sac") and not algo.pop("squash_unbounded", False):
        values["stored_as"] = ["unsquashed_actions"]
    if "robust_range" in algo:  # its search was no choice of the user's
        del algo["robust_range"]
        algo.pop("reward_rules", None)
        algo["search_frames"] = 0
    if (values.get("eval") or {}).pop("skip_first", True):
        values["stored_as"].append("second_episodes")
    return values


def _moved(path: Any) -> Any:
    module, _, name = str(path).rpartition(".")
    if _OLD_MODULE.fullmatch(module) and hasattr(_MOVED, name):
        return f"{getattr(_MOVED, name).__module__}.{name}"
    return path


def _with_defaults(values: Any, defaults: Any) -> Any:
    if not (isinstance(values, dict) and isinstance(defaults, dict)):
        return values
    return values | {key: _with_defaults(values.get(key, x), x) for key, x in defaults.items()}


def upgrade_policy_state(stored: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """An agent's stored state, with any limits that it lacks, and its normalisers' later buffers.

    Before format 3 a head's were only in the config. ``built`` is from an agent made from that.
    """
    limits = {key: value for key, value in built.items() if ".stored_" in key}
    clips = {key: torch.ones(()) for key in limits if key.endswith(".stored_clips")}
    counts: dict[str, Any] = {}
    for key in clips:
        if f"{(prefix := key.removesuffix('stored_clips'))}variance" in stored:
            counts |= later_buffers(stored, prefix)
    return limits | clips | counts | stored


def upgrade_loss_state(stored: dict[str, Any], loss: Any) -> dict[str, Any]:
    """An off-policy loss's stored state, in which each bin has the value that it had.

    Before format 7 the bins lay within 1.25 times a scale of past returns, about any centre. A
    critic of the user's had no layer of ours behind it, so it takes the identity that ``loss`` has.
    """
    old, new = "critic_objective.scaler.", "critic_objective."
    if f"{old}scale" not in stored:
        return stored
    objective = CategoricalRange(getattr(loss.critic_objective, "bins", 2))
    if (scale := stored[f"{old}scale"]) > LEAST_SCALE:  # else no reward had been seen
        objective.start(stored.get(f"{old}center", torch.zeros(())), 1.25 * scale)
    kept = {key: x for key, x in stored.items() if not key.startswith(old)}
    layers = {key: x for key, x in loss.state_dict().items() if ".output." in key}
    return layers | kept | objective.state_dict(prefix=new)


class UpgradedLearner:
    """Reads the ``"learner"`` of a checkpoint of any format into that component of a learner."""

    def __init__(self, learner: Any) -> None:
        self._learner, self._parts = learner, learner.components["learner"]
        self.state_dict = self._parts.state_dict

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        learner, built = self._learner, self._learner.update.state_dict()
        groups = (x["optimizer"].get("param_groups", [{}]) for x in (stored["update"], built))
        held, needed = (len(group[0].get("params", ())) for group in groups)
        # An optimiser that left out a run's only critic starts again.
        update = built if learner.is_off_policy and held < needed else stored["update"]
        loss = upgrade_loss_state(stored["loss"], learner.loss)
        self._parts.load_state_dict(stored | {"update": update, "loss": loss})
        # Before format 5, it also held the replay and its images.
        if columns := dict(stored.get("replay", {})):
            oldest = columns.pop("oldest_row", 0)
            rows = TensorDict(columns, len(columns["action"]))
            learner.replay.load_pieces(
                x.to_dict() for x in (rows[oldest:], rows[:oldest]) if len(x)
            )
        if "images" in stored:
            learner.components["images"].load_pieces(image_pieces(stored["images"]))


def upgrade_best_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """Before format 5, a best policy noted only its return, and its episodes in another form."""
    if "metrics" in notes:
        return notes
    return {"metrics": {"return": notes["eval_return"]}, "episodes": None}


def upgrade_pickle(data: bytes) -> Any:
    """Unpickle a network of the user's, which may name our modules by their earlier paths."""
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):  # how it stores a module
            return lambda path: _MOVED if _OLD_MODULE.fullmatch(path) else import_module(path)
        if _OLD_MODULE.fullmatch(module):
            return getattr(_MOVED, name)
        return super().find_class(module, name)


def upgrade_warm_start(
    stored: Spaces | None, new: Spaces, env: Any, action_repeat: int, *, is_plain: bool
) -> tuple[Spaces, Spaces]:
    """The spaces of the run in ``init_from``, and those of the new run.

    A new run whose config ``is_plain``, with no stacks and no chosen observations, reads its
    observations as a run of format 1 did, so that the weights fit.
    """
    old = upgrade_spaces(stored, env, action_repeat)
    differs = [x.layout for x in old.fields] != [x.layout for x in new.fields]
    if stored is None and is_plain and differs:
        _log.warning(
            "The run in init_from was saved by version 0.2, so this one also reads every "
            "array as that version did, as a plain vector with no images or action mask."
        )
        new = replace(old, action=new.action)
    return old, new


def read_spaces(values: dict[str, Any] | None) -> Spaces | None:
    """The spaces that a checkpoint holds as plain values, if it holds any."""
    if values is None:
        return None
    if isinstance(index := values["mask"], int):
        flags = math.prod(values["leaves"][index]["shape"])
        mask = {"fields": [index], "elements": list(range(flags)), "forbidding": [0] * flags}
        values = values | {"mask": mask}
    return Spaces.from_plain(values)


def upgrade_spaces(stored: Spaces | None, env: Any, action_repeat: int) -> Spaces:
    """The spaces of a stored run. Format 1 saved none, so its own follow from the environment.

    Such a run read every numeric observation as it came, counters too, and masked nothing.
    """
    if stored is not None:
        return stored
    fields, action = reader_of(env).observations(env)[0], reader_of(env).action(env)
    if not isinstance(env, gym.Env):
        fields = in_order([_with_equal_classes(field) for field in fields])
    elif isinstance(env.observation_space, spaces.Dict):
        kinds = dict(gym_spaces.walk(env.observation_space))
        fields = [_in_a_dict(field, kinds[field.path], action_repeat > 1) for field in fields]
        fields = in_order([field for field in fields if not field.flattened])
    fields = [replace(field, dtype=held_dtype(field.dtype)) for field in fields if field.size]
    # The checkpoint holds the bounds themselves. Here they only say which actions are squashed.
    largest = torch.finfo(torch.float32).max
    bounded = [high - low < largest for low, high in zip(action.low, action.high, strict=True)]
    low, high = (
        tuple(bound if both else None for bound, both in zip(side, bounded, strict=True))
        for side in (action.low, action.high)
    )
    action = replace(action, low=low, high=high)
    return Spaces(tuple(fields), action, variance_floor=1e-8, gymnasium=isinstance(env, gym.Env))


def _with_equal_classes(field: ObservationField) -> ObservationField:
    if not field.classes:
        return field
    count = math.prod(field.shape)
    return replace(field, classes=(max(field.classes),) * count, start=(0,) * count, discrete=True)


def _in_a_dict(field: ObservationField, space: Any, repeated: bool) -> ObservationField:
    """A vector environment made several indices into reals. A run that repeated used none."""
    if not repeated:
        several = isinstance(space, spaces.MultiDiscrete)
        return replace(field, classes=(), start=()) if several else field
    if isinstance(space, spaces.MultiBinary):
        return replace(field, discrete=True)
    return _with_equal_classes(field)
