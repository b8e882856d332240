"""Building the agent that a config asks for."""

from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo._torch.contexts import in_float32
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks import NETWORKS
from torchrl_wpo.config.schema import Config
from torchrl_wpo.envs.inference import ObservationOptions, infer_spaces
from torchrl_wpo.envs.pixels import PIXELS
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.spaces import Spaces


@in_float32()
def make_agent(cfg: Config, spaces: Spaces) -> Agent:
    observations, actions = ObservationReader(spaces), ActionWriter(spaces.action)
    algorithm = ALGORITHMS[cfg.algo.name]
    _check_actions(cfg, actions)
    if cfg.network.random_shift and not algorithm.off_policy:
        raise RunError(f"network.random_shift needs replay, and algo={cfg.algo.name} has none.")
    if cfg.network.random_shift and not any(field.image for field in spaces.fields):
        raise RunError("network.random_shift moves images, and the networks read none.")
    return algorithm.make_agent(cfg, observations, actions, algorithm.off_policy)


def new_spaces(cfg: Config, made: Any) -> Spaces:
    """The spaces of a new run in the environment ``made``."""
    algorithm, env = ALGORITHMS[cfg.algo.name], cfg.env
    options = ObservationOptions(
        normalize=cfg.algo.normalize_observations,
        actor=env.observations or ([PIXELS] if env.pixels else None),
        critic=env.critic_observations,
        stack=env.frame_stack,
        least_side=NETWORKS[cfg.network.name].least_side if algorithm.neural else None,
        given_masks=not algorithm.needs_table(cfg),  # it learns from every pair of the table
    )
    with own_randomness(cfg.eval.seed):
        return infer_spaces(made, options, cfg.eval.seed)


def _check_actions(cfg: Config, actions: ActionWriter) -> None:
    kind = actions.kind
    able = [name for name, algorithm in ALGORITHMS.items() if kind in algorithm.actions]
    if cfg.algo.name not in able:
        raise RunError(
            f"{cfg.env.title} has {kind} actions, and algo={cfg.algo.name} needs "
            f"{ALGORITHMS[cfg.algo.name].actions[0]} ones: use algo={able[0]} or algo={able[1]}."
        )
    if not actions.dimensions and not FAMILIES[cfg.policy.name].discrete:
        raise RunError(f"{cfg.env.title} has discrete actions: use policy=auto.")
