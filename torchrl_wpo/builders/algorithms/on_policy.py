"""What the algorithms that learn from each batch once share: their keys, critic and steps."""

from functools import partial
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.builders.actors import make_encoder, make_network, own_critic
from torchrl_wpo.builders.networks.record import Layers
from torchrl_wpo.config.schema import Algo, Config, Count, Positive, Schema, Share
from torchrl_wpo.modules.encoders import Encoded
from torchrl_wpo.modules.networks import orthogonal_init
from torchrl_wpo.objectives import NPGLoss
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.learners.on_policy import CRITIC_MEMORY, OnPolicyLearner
from torchrl_wpo.trainers.steppers.line_search import LineSearchStepper

# On a CPU, the activations of more rows than this are slow to allocate and to read.
_CHUNK_ROWS = 2**14


class OnPolicy(Algo):
    gae_lambda: Share


class Stepped(OnPolicy):
    critic_steps: Count
    step_size: Positive
    schedule: Literal["constant", "geometric"]


def make_critic(cfg: Config, agent: Agent, device: torch.device) -> TensorDictModule:
    view = agent.critic_view
    encoder = make_encoder(cfg, view.observations)
    size, keys = (encoder or view.observations).size, view.keys
    if (network := own_critic(cfg, [size], 1)) is None:
        network = make_network(cfg, Layers([size, *cfg.algo.critic_hidden, 1], nn.Tanh))
        orthogonal_init(network.hidden)
    if encoder is not None:
        network = Encoded(encoder, network)
        keys = keys + [CRITIC_MEMORY, RESTART] * bool(encoder.memory_size)
    # A batch's values must be the same at each use, so dropout and batch statistics are off.
    return TensorDictModule(network.eval(), keys, ["state_value"]).to(device)


def make_learner(cfg: Config, agent: Agent, update: Any, critic: Any, **options: Any) -> Learner:
    options |= cfg.algo.model_dump(include={"gamma", "gae_lambda"})
    length = cfg.network.sequence_length
    return OnPolicyLearner(agent, update, critic, sequence_length=length, **options)


def loss_options(loss: Schema) -> dict[str, Any]:
    options = loss.model_dump()
    return {**options, "entropy_bonus": options["entropy_coeff"] > 0, "loss_critic_type": "l2"}


def natural_stepper(
    algo: Stepped, agent: Agent, critic: Any, options: dict[str, Any], **search: Any
) -> LineSearchStepper:
    """The stepper of an ``NPGLoss`` that has the keywords ``options``."""
    on_cpu = next(agent.parameters()).is_cpu
    in_chunks = on_cpu and not agent.memory_size and "regression" not in options
    loss = NPGLoss(agent.actor(), critic, log_explained_variance=False, **options)
    loss.set_keys(sample_log_prob="action_log_prob")  # of all the action's parts together
    return LineSearchStepper(
        loss,
        optimizer=partial(torch.optim.Adam, lr=algo.lr, fused=True),
        critic_steps=algo.critic_steps,
        step_size=algo.step_size,
        growth=1 / algo.gamma if algo.schedule == "geometric" else 1.0,
        chunk_size=_CHUNK_ROWS if in_chunks else None,
        **search,
    )
