"""Making what a config names by a ``_target_``, as Hydra does."""

import json
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchrl_wpo._errors import RunError, locate

# These only change observations, actions, rewards or an episode's length, whatever their keywords.
_HARMLESS = {
    "gymnasium.wrappers": "AddRenderObservation AtariPreprocessing ClipAction ClipReward "
    "DelayObservation FilterObservation FlattenObservation FrameStackObservation "
    "GrayscaleObservation MaxAndSkipObservation NormalizeObservation NormalizeReward "
    "RescaleAction RescaleObservation ReshapeObservation ResizeObservation StickyAction "
    "TimeAwareObservation TimeLimit",
    "torchrl.envs": "ActionMask CatFrames CatTensors CenterCrop DoubleToFloat ExcludeTransform "
    "FlattenObservation FrameSkipTransform GrayScale InitTracker ObservationNorm RenameTransform "
    "Resize RewardClipping RewardScaling RewardSum SelectTransform StepCounter ToTensorImage",
}


def foreign_code(target: dict[str, Any]) -> str | None:
    """The import path of a ``_target_``, unless it is one that needs no trust."""
    keywords = dict(target)
    path = keywords.pop("_target_")
    module, _, name = path.rpartition(".")
    known = name in _HARMLESS.get(module.removesuffix(".transforms"), "").split()
    text = json.dumps(keywords, default=str)
    return None if known and "_target_" not in text and "${" not in text else path


def maker(key: str, target: dict[str, Any]) -> Callable[..., Any]:
    """The target as a ``functools.partial`` with its keywords, among which may be other targets."""
    made = locate(key, target["_target_"])
    if not callable(made):
        raise RunError(f"{key}={target['_target_']} is no class or function.")
    try:
        return instantiate(target | {"_target_": made, "_partial_": True, "_convert_": "all"})
    except InstantiationException as error:
        raise RunError(f"{key} cannot be made. {error}") from error
