"""What a learner is built from, and how that follows from an environment's specs."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import as_list, parse
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs import torchrl_specs
from torchrl_wpo.envs.inference import ObservationOptions, spaces_of_specs
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.learners.networks import LEAST_SIDES, check_actions
from torchrl_wpo.learners.settings import PARTS, Settings, merged, option

_log = logging.getLogger(__name__)
_PRESETS = ("fast", "sample_efficient", "many_envs")


@dataclass(frozen=True)
class Plan:
    """The trainer makes one itself, since it knows more than the specs say.

    Attributes:
        settings: the recipe and the networks. A learner resolves each ``auto`` in them.
        layout: where the environment keeps its observations, its action and its reward.
        device: where the networks learn.
        copies: the environments that share a batch.
        action_repeat: the frames in a step.
        simulator_steps: as for a ``Task``.
        env: the environment, if batches come under its own keys and not from our collector.
        is_stale: whether a batch may come from an older policy than the latest.
        load_policy: gives a new agent any weights from which it is to start.
        task: the environment as its user made it, which has any methods of its own.
        resumes: whether a checkpoint is about to be loaded.
    """

    settings: Settings
    layout: EnvLayout
    device: torch.device
    copies: int
    action_repeat: int = 1
    simulator_steps: int | None = None
    env: EnvBase | None = None
    is_stale: bool = True
    load_policy: Callable[[Agent], None] | None = None
    task: Any = None
    resumes: bool = False

    def on_own_keys(self, part: str) -> Any:
        """The user's actor or critic, if it reads a TensorDict and not our features."""
        given = self.settings.objects.get(part)
        return given if isinstance((as_list(given) or [None])[0], TensorDictModuleBase) else None


def plan_for(
    env: EnvBase,
    algorithm: str,
    *,
    total_frames: Any = None,
    device: Any = None,
    group: Any = None,
    observations: Any = None,
    critic_observations: Any = None,
    preset: str | None = None,
    demonstrations: Any = None,
    policy: str | Mapping[str, Any] = "auto",
    network: str | Mapping[str, Any] = "auto",
    update: Mapping[str, Any] | None = None,
    **algo: Any,
) -> Plan:
    """The plan of a learner in the user's own loop. See ``Learner`` for the keywords."""
    if not isinstance(env, EnvBase):
        raise RunError(
            f"A learner needs a TorchRL environment, and got {type(env).__name__}. Wrap it, as "
            "torchrl.envs.GymWrapper does, or give it to fit."
        )
    parts = {part: x for part in PARTS if (x := algo.pop(part, None)) is not None}
    if isinstance(parts.get("loss"), Mapping):  # its keywords, as in a config
        algo["loss"] = parts.pop("loss")
    values = {"total_frames": total_frames, "update": dict(update or {})}
    values["demonstrations"] = demonstrations and os.fspath(demonstrations)
    if preset is not None:
        if preset not in _PRESETS:
            raise RunError(f"preset={preset!r} is not valid: use one of {', '.join(_PRESETS)}.")
        algo = merged(option("preset", preset)["algo"], algo)
    sections = {"algo": {"name": algorithm} | algo, "policy": policy, "network": network}
    for key, given in sections.items():
        section: Any = {"name": given} if isinstance(given, str) else given
        values[key] = merged(option(key, section.get("name", "auto")), section)
    settings = parse(Settings, values)
    settings.objects.update(parts)
    if settings.network.name in ("lstm", "gru"):
        raise RunError("A learner's policy keeps no memory between calls: use fit for that.")

    options = ObservationOptions(
        actor=observations and as_list(observations),
        critic=critic_observations and as_list(critic_observations),
        least_side=LEAST_SIDES.get(settings.network.name),
    )
    team = torchrl_specs.team_of(env, group)
    layout = EnvLayout(env, spaces_of_specs(env, options, team), None, team=team)
    check_actions(settings, ActionWriter(layout.spaces.action), "The environment")
    if device is None:  # where the user's own networks or environment are, or else on any GPU
        networks = [x for part in ("actor", "critic") for x in as_list(parts.get(part))]
        modules = torch.nn.ModuleList(x for x in networks if isinstance(x, torch.nn.Module))
        held = [weight.device for weight in modules.parameters()]
        device = held[0] if held else "auto" if layout.device.type == "cpu" else layout.device
    copies = env.batch_size.numel()
    return Plan(settings, layout, find_device(str(device)), copies, env=env, task=env)


def _fault(name: str) -> str | None:
    """Why torch cannot compute on a GPU that it can count."""
    if not torch.cuda.is_available():
        return "CUDA does not start, so the driver may be too old"
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def find_device(asked: str) -> torch.device:
    name, count = asked, torch.cuda.device_count()
    present = ["cpu"]
    if count:
        present += ["cuda", *(f"cuda:{index}" for index in range(count))]
    if name == "auto":
        name = "cuda" if count else "cpu"
    if name not in present:
        raise RunError(f"device={name} is not on this machine: use auto or {', '.join(present)}.")
    if name != "cpu" and (fault := _fault(name)):
        if asked != "auto":
            raise RunError(f"device={name} cannot be used: {fault}. Use device=cpu.")
        _log.warning(f"The GPU cannot be used, so this run takes the CPU: {fault}.")
        name = "cpu"
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a GPU the current one, since streams and captured graphs belong to that."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
