"""Building the agent and the critics that ``network=`` and ``policy=`` ask for."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.learners import custom_networks as custom
from torchrl_wpo.learners.families import FAMILIES
from torchrl_wpo.learners.settings import Settings
from torchrl_wpo.modules.critics import BatchNormCritic, ClipsAction, EveryChoice, ReadsChoices
from torchrl_wpo.modules.encoders import Cnn, Encoded, Encoder
from torchrl_wpo.modules.heads import ChoicesHead, JoinedHead, LogitsHead
from torchrl_wpo.modules.networks import Mlp, Relu, orthogonal_init

CRITIC_MEMORY = "critic_memory"
LEAST_SIDES = dict.fromkeys(["auto", "lstm", "gru", "custom"], 16) | {"cnn": 2}
"""The shortest side of what each network takes for an image. The others take none."""
_CELLS: dict[str, Any] = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}
_OUTPUT_GAIN = 0.01


def make_network(
    settings: Settings, sizes: Sequence[int], activation: Any, normalization: str = "none"
) -> Mlp:
    if normalization == "batch":
        return BatchNormCritic(sizes[0], sizes[-1], hidden=sizes[1:-1])
    if settings.network.name != "layer_norm":
        return Mlp(sizes, activation, normalization)
    network = Mlp(sizes, nn.ELU)  # as in Pfau et al., the first layer bounds inputs of any scale
    if network.hidden:
        network.hidden[1] = nn.Sequential(nn.LayerNorm(sizes[1]), nn.Tanh())
    return network


def has_encoder(settings: Settings, spaces: Spaces, critic: bool) -> bool:
    has_images = any(x.image and (x.critic if critic else x.actor) for x in spaces.fields)
    return has_images or settings.network.name in _CELLS or settings.has("encoder")


def make_encoder(settings: Settings, reader: ObservationReader) -> Encoder | None:
    """What comes before an actor's or a critic's layers, unless the vector itself will do."""
    network: Any = settings.network
    is_own, cell = settings.has("encoder"), _CELLS.get(network.name)
    shapes = [field.image_shape for field in reader.image_fields.values()]
    if not (shapes or cell or is_own):
        return None
    vector: nn.Module | None = nn.Identity() if reader.size else None
    images: list[nn.Module] = []
    size = reader.size
    if is_own and not shapes:
        vector, size = custom.custom_encoder(settings, (reader.size,))
    for shape in shapes:
        if is_own:
            layers, features = custom.custom_encoder(settings, shape)
        else:
            layers, features = (
                Cnn(shape, network.channels, network.image_features),
                network.image_features,
            )
        images.append(layers)
        size += features
    return Encoder(vector, images, size, cell(size, network.memory_size) if cell else None)


def _check_network(settings: Settings, spaces: Spaces, off_policy: bool) -> None:
    network, has_images = settings.network, any(field.image for field in spaces.fields)
    if network.random_shift and not off_policy:
        raise RunError(
            f"network.random_shift needs replay, and algo={settings.algo.name} has none."
        )
    if network.random_shift and not has_images:
        raise RunError("network.random_shift moves images, and the networks read none.")
    if network.name == "cnn" and not has_images:
        found = ", ".join(f"{field.name!r} {list(field.shape)}" for field in spaces.fields)
        raise RunError(f"network=cnn needs an image, and the observations are {found}.")
    if network.name == "custom" and not settings.has("encoder", "actor", "critic"):
        raise RunError("network=custom needs network.encoder._target_ or network.critic._target_.")


def check_actions(settings: Settings, actions: ActionWriter, title: str) -> None:
    name = settings.algo.name
    needed = {"sac": "continuous", "log_linear_npg": "discrete", "q_npg": "discrete"}.get(name)
    if needed not in (None, actions.kind):
        raise RunError(
            f"{title} has {actions.kind} actions, and algo={name} needs {needed} ones: use "
            "algo=wpo or algo=trpo."
        )
    if not actions.dimensions and not FAMILIES[settings.policy.name].discrete:
        raise RunError(f"{title} has discrete actions: use policy=auto.")


def neural_agent(settings: Settings, spaces: Spaces, off_policy: bool, prefix: str) -> Agent:
    """The chosen family draws the action's vector, and its choices are categorical."""
    recipe: Any = settings.algo
    observations, actions = ObservationReader(spaces), ActionWriter(spaces.action)
    normalize, builder = recipe.normalize_observations, FAMILIES[settings.policy.name]
    _check_network(settings, spaces, off_policy)
    if isinstance(settings.objects.get("actor"), TensorDictModuleBase):  # it only serves the critic
        return Agent(observations, actions, normalize, nn.Identity(), prefix=prefix)
    encoder, family, head = make_encoder(settings, observations), None, None
    if actions.dimensions:
        squashes = (
            off_policy and builder.squashes and "unsquashed_actions" not in settings.stored_as
        )
        if squashes and not actions.bounded:
            actions.squash_unbounded()
        family = builder.make(settings.policy, actions, off_policy)
        head = family.head
    if actions.classes:
        choices = LogitsHead(actions.size) if actions.discrete else ChoicesHead(actions.classes)
        head = choices if head is None else JoinedHead(head, choices)
    assert head is not None

    size = (encoder or observations).size
    if settings.has("actor"):
        body = custom.custom_actor(settings, size, head.in_features).eval()
    else:
        sizes = [size, *recipe.actor_hidden, head.in_features]
        body = make_network(settings, sizes, Relu if off_policy else nn.Tanh)
        with torch.no_grad():
            if not off_policy:
                orthogonal_init(body)
            body.output.weight *= _OUTPUT_GAIN
            body.output.bias.zero_()
            if family is not None:
                family.init_bias(body.output.bias[: family.head.in_features])
    vector = None if family is None else (family.parameters, family.distribution)
    return Agent(
        observations, actions, normalize, nn.Sequential(body, head), vector, encoder, prefix
    )


def make_value_network(settings: Settings, agent: Agent) -> TensorDictModule:
    """The critic of states, for an on-policy learner."""
    view = agent.critic_view
    encoder = make_encoder(settings, view.observations)
    size, keys = (encoder or view.observations).size, view.keys
    network: nn.Module
    if settings.has("critic"):
        network = custom.custom_critic(settings, [size], outputs=1)
    else:
        sizes = [size, *settings.algo.critic_hidden, 1]
        normalization = getattr(settings.algo, "critic_normalization", "none")
        activation = nn.Tanh if normalization == "none" else Relu
        network = make_network(settings, sizes, activation, normalization)
        orthogonal_init(network.hidden)
    if encoder is not None:
        network = Encoded(encoder, network)
        if encoder.memory_size:
            keys = [*keys, CRITIC_MEMORY, RESTART]
    # A batch's values must be the same at each use, so dropout and batch statistics are off.
    return TensorDictModule(network.eval(), keys, ["state_value"])


def make_q_networks(
    settings: Settings, features: int, actions: ActionWriter, count: int, outputs: int
) -> tuple[list[Any], int]:
    """The critics of actions, and their outputs for one. The user's may have only one."""
    recipe: Any = settings.algo
    inputs, normalization = (
        [features, actions.dimensions + sum(actions.classes)],
        recipe.critic_normalization,
    )
    critics: list[Any]
    if settings.has("critic"):
        critics = [custom.custom_critic(settings, inputs, outputs) for _ in range(count)]
        custom.redraw_copies(critics)
        outputs = critics[0].outputs
    elif actions.discrete:  # one pass then gives the value of every choice
        sizes = [features, *recipe.critic_hidden, outputs * actions.size]
        critics = [make_network(settings, sizes, Relu, normalization) for _ in range(count)]
        return [EveryChoice(critic, actions.size) for critic in critics], outputs
    else:
        sizes = [sum(inputs), *recipe.critic_hidden, outputs]
        critics = [make_network(settings, sizes, Relu, normalization) for _ in range(count)]
    if FAMILIES[settings.policy.name].clips:
        critics = [ClipsAction(critic) for critic in critics]
    if actions.classes:
        critics = [ReadsChoices(critic, actions.classes) for critic in critics]
    return critics, outputs
