"""Which objects the trainer takes as environments, and what it tells users of the others."""

from typing import Any

import gymnasium as gym
from torchrl.envs import (
    EnvBase,
    MJLabWrapper,
    MultiThreadedEnvWrapper,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
)

from torchrl_wpo.envs.simulator import Simulator, is_simulator
from torchrl_wpo.envs.torchrl_fixes import with_true_episodes
from torchrl_wpo.envs.torchrl_specs import innermost

# By the package of a class, or of one that it inherits from.
_INSTEAD = {
    "stable_baselines3": "Pass a function that makes one copy, or use gymnasium.make_vec.",
    "rsl_rl": "Pass the simulator that it wraps, which is its .unwrapped.",
    "pettingzoo": "For several agents, use the losses in a loop of your own.",
    "envpool": 'Make it with env_type="gymnasium".',
    "dm_env": "Wrap it in torchrl.envs.DMControlWrapper.",
    "gym": "Port it to Gymnasium, or wrap it in torchrl.envs.GymWrapper.",
    "vmas": "Wrap it in torchrl.envs.VmasWrapper.",
    "brax": "Wrap it in torchrl.envs.BraxWrapper.",
}
_USUAL = "Pass a gymnasium.Env, a Gymnasium vector environment or a TorchRL EnvBase."


def _packages(value: Any) -> list[str]:
    return [kind.__module__.partition(".")[0] for kind in type(value).__mro__]


def _is_mjlab(value: Any) -> bool:
    return "mjlab" in _packages(value) and hasattr(value, "observation_manager")


def is_environment(value: Any) -> bool:
    return isinstance(value, gym.Env | gym.vector.VectorEnv | EnvBase) or _is_mjlab(value)


def what_to_pass(value: Any) -> str:
    """What an object that is no environment is, and what to pass in its place."""
    packages = _packages(value)
    package = next((name for name in _INSTEAD if name in packages), None)
    if package is not None:
        return f"{package}'s {type(value).__name__} cannot be read. {_INSTEAD[package]}"
    what = f"An object of type {type(value).__name__}" if hasattr(value, "step") else repr(value)
    return f"{what} cannot be read. {_USUAL}"


def core_of(env: Any) -> Any:
    """What lies beneath every wrapper and transform."""
    env = innermost(env)
    # TorchRL's batches answer for any attribute.
    return env if isinstance(env, SerialEnv | ParallelEnv) else getattr(env, "unwrapped", env)


def adopted(env: Any) -> gym.Env | EnvBase:
    """An environment as one of the two kinds that the rest of the trainer knows."""
    if isinstance(env, MultiThreadedEnvWrapper):
        # Alone, it takes envpool's restarting step for a transition. Inside this, TorchRL resets.
        return TransformedEnv(env)
    if _is_mjlab(env) and not isinstance(env, gym.Env | EnvBase):
        return MJLabWrapper(env, native_autoreset=env.cfg.auto_reset)
    return Simulator(env) if is_simulator(env) else with_true_episodes(env)
