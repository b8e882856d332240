"""``algo=npg``, ``algo=trpo`` and ``algo=ppo``, which learn from each batch once."""

import math
from functools import partial
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.critics import make_value_network
from torchrl_wpo.builders.custom_networks import has_custom_critic
from torchrl_wpo.config.algorithms import NaturalStepConfig, NPGConfig, PPOConfig
from torchrl_wpo.config.schema import Config
from torchrl_wpo.config.values import Schema
from torchrl_wpo.objectives import NPGLoss
from torchrl_wpo.objectives.surrogate import AUTO_CLIP
from torchrl_wpo.trainers.learners.on_policy import OnPolicyLearner
from torchrl_wpo.trainers.steppers.line_search import LineSearchStepper
from torchrl_wpo.trainers.steppers.update import UpdateStepper

# On a CPU, the activations of more rows than this are slow to allocate and to read.
_CHUNK_ROWS = 2**14
# A divergence is a sum over the action's entries, so one limit moves each of many entries less.
_KL_PER_ENTRY, _MOST_KL = 0.01, 0.025
_LEAST_KL = 0.003  # of each of many steps, whose sum the clipping limits


def gae_learner(
    cfg: Config, agent: Agent, update: Any, critic: TensorDictModule, **options: Any
) -> OnPolicyLearner:
    options |= cfg.algo.model_dump(include={"gamma", "gae_lambda"})
    length = cfg.network.sequence_length
    if getattr(cfg.algo, "center_values", False) and not has_custom_critic(cfg):
        options["value_head"] = getattr(critic.module, "network", critic.module).output
    return OnPolicyLearner(agent, update, critic, sequence_length=length, **options)


def loss_options(loss: Schema) -> dict[str, Any]:
    options = loss.model_dump()
    return {**options, "entropy_bonus": options["entropy_coeff"] > 0, "loss_critic_type": "l2"}


def natural_stepper(
    algo: NaturalStepConfig, agent: Agent, critic: Any, options: dict[str, Any], **search: Any
) -> LineSearchStepper:
    """The stepper of an ``NPGLoss`` that has the keywords ``options``."""
    in_chunks = agent.device.type == "cpu" and not agent.memory_size and isinstance(algo, NPGConfig)
    return LineSearchStepper(
        NPGLoss(agent.actor(), critic, log_explained_variance=False, **options),
        optimizer=partial(torch.optim.Adam, lr=algo.lr, fused=True),
        critic_steps=algo.critic_steps,
        step_size=algo.step_size,
        growth=1 / algo.gamma if algo.schedule == "geometric" else 1.0,
        chunk_size=_CHUNK_ROWS if in_chunks else None,
        **search,
    )


def make_npg(cfg: Config, agent: Agent) -> OnPolicyLearner:
    """NPG and TRPO, which differ only in their line search."""
    algo, critic = cfg.algo, make_value_network(cfg, agent)
    assert isinstance(algo, NPGConfig)
    options, search = loss_options(algo.loss), algo.line_search.model_dump(exclude={"enabled"})
    parts = math.ceil(algo.frames_per_batch / (algo.batch_size or algo.frames_per_batch))
    steps = algo.epochs * parts
    if options["max_kl"] == "auto":
        whole = min(_KL_PER_ENTRY * agent.actions.entries, _MOST_KL)
        options["max_kl"] = max(whole / steps, _LEAST_KL)
    if steps > 1:  # nothing else keeps the later steps near the policy that acted
        options["clip_epsilon"] = AUTO_CLIP
    search["backtrack"] = algo.line_search.enabled
    update = natural_stepper(
        algo, agent, critic, options, critic_batch_size=algo.critic_batch_size, **search
    )
    update.growth **= 1 / steps  # the schedule counts batches
    recent_share = 0 if agent.memory_size else algo.recent_share  # a state alone has no memory
    passes = {"epochs": algo.epochs, "minibatches": parts}
    learner = gae_learner(cfg, agent, update, critic, recent_share=recent_share, **passes)
    learner.chosen = {"loss": {"max_kl": options["max_kl"]}}
    return learner


class _CapturablePPOLoss(ClipPPOLoss):
    """TorchRL checks on the host that the entropy is finite, which no graph can hold."""

    def _get_entropy(self, dist: Any, adv_shape: torch.Size) -> Any:
        parts = dist.dists.values() if hasattr(dist, "dists") else [dist]
        if all(map(has_analytic_entropy, parts)):
            return sum(x.entropy().reshape(*adv_shape, -1).sum(-1, keepdim=True) for x in parts)
        return super()._get_entropy(dist, adv_shape)


def make_ppo(cfg: Config, agent: Agent) -> OnPolicyLearner:
    """TorchRL's own loss, as a baseline."""
    algo, critic = cfg.algo, make_value_network(cfg, agent)
    assert isinstance(algo, PPOConfig)
    switches: dict[str, Any] = {name: value is True for name, value in cfg.update}
    kind = _CapturablePPOLoss if switches["compile"] or switches["cuda_graph"] else ClipPPOLoss
    loss = kind(agent.actor(), critic, **loss_options(algo.loss))
    update = UpdateStepper(loss, lr=algo.lr, max_grad_norm=algo.max_grad_norm, **switches)
    return gae_learner(cfg, agent, update, critic, epochs=algo.epochs, batch_size=algo.batch_size)
