"""Building the agent that a config asks for."""

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.schema import Config
from torchrl_wpo.envs.agent import Agent
from torchrl_wpo.envs.interface import ActionWriter, ObservationReader
from torchrl_wpo.envs.spaces import Spaces


def make_agent(cfg: Config, spaces: Spaces) -> Agent:
    observations, actions = ObservationReader(spaces), ActionWriter(spaces.action)
    algorithm = ALGORITHMS[cfg.algo.name]
    _check_actions(cfg, actions)
    normalize = cfg.algo.normalize_observations and not observations.discrete
    network, parts = algorithm.make_actor(cfg, observations, actions, algorithm.off_policy)
    return Agent(observations, actions, normalize, network, parts.parameters, parts.distribution)


def _check_actions(cfg: Config, actions: ActionWriter) -> None:
    kind = "discrete" if actions.discrete else "continuous"
    able = [name for name, algorithm in ALGORITHMS.items() if kind in algorithm.actions]
    if cfg.algo.name not in able:
        raise RunError(
            f"{cfg.env.title} has {kind} actions, and algo={cfg.algo.name} needs "
            f"{ALGORITHMS[cfg.algo.name].actions[0]} ones: use algo={able[0]} or algo={able[1]}."
        )
    if actions.discrete and not FAMILIES[cfg.policy.name].discrete:
        raise RunError(f"{cfg.env.title} has discrete actions: use policy=auto.")
