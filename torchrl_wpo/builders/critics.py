"""Building the critics: of the state for on-policy algorithms, and of the action for the others."""

from tensordict.nn import TensorDictModule
from torch import nn

from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.builders.custom_networks import custom_critic, has_custom_critic, redraw_copies
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks import make_encoder, make_network
from torchrl_wpo.config.algorithms import OffPolicyConfig
from torchrl_wpo.config.schema import Config
from torchrl_wpo.modules.critics import ClipsAction, EveryChoice, ReadsChoices
from torchrl_wpo.modules.encoders import Encoded
from torchrl_wpo.modules.networks import Relu, orthogonal_init
from torchrl_wpo.trainers.learners.on_policy import CRITIC_MEMORY


def make_value_network(cfg: Config, agent: Agent) -> TensorDictModule:
    view = agent.critic_view
    encoder = make_encoder(cfg, view.observations)
    size, keys = (encoder or view.observations).size, view.keys
    network: nn.Module
    if has_custom_critic(cfg):
        network = custom_critic(cfg.network, [size], outputs=1)
    else:
        network = make_network(cfg, [size, *cfg.algo.critic_hidden, 1], nn.Tanh)
        orthogonal_init(network.hidden)
    if encoder is not None:
        network = Encoded(encoder, network)
        if encoder.memory_size:
            keys = [*keys, CRITIC_MEMORY, RESTART]
    # A batch's values must be the same at each use, so dropout and batch statistics are off.
    return TensorDictModule(network.eval(), keys, ["state_value"]).to(agent.device)


def make_q_networks(
    cfg: Config, features: int, actions: ActionWriter, normalization: str
) -> tuple[list[nn.Module], int]:
    """The critics, and the number of outputs that each gives for one action."""
    algo = cfg.algo
    assert isinstance(algo, OffPolicyConfig)
    outputs = algo.critic_bins if algo.loss.loss_function == "categorical" else 1
    inputs, count = [features, actions.dimensions + sum(actions.classes)], algo.loss.num_qvalue_nets
    critics: list[nn.Module]
    if has_custom_critic(cfg):
        customs = [custom_critic(cfg.network, inputs, outputs) for _ in range(count)]
        redraw_copies(customs)
        critics, outputs = list(customs), customs[0].outputs
    elif actions.discrete:  # one pass then gives the value of every choice
        sizes = [features, *algo.critic_hidden, outputs * actions.size]
        critics = [make_network(cfg, sizes, Relu, normalization) for _ in range(count)]
        return [EveryChoice(critic, actions.size) for critic in critics], outputs
    else:
        sizes = [sum(inputs), *algo.critic_hidden, outputs]
        critics = [make_network(cfg, sizes, Relu, normalization) for _ in range(count)]
    if FAMILIES[cfg.policy.name].clips:
        critics = [ClipsAction(critic) for critic in critics]
    if actions.classes:
        critics = [ReadsChoices(critic, actions.classes) for critic in critics]
    return critics, outputs
