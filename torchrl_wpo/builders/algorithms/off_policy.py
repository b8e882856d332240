"""What the algorithms that learn from replay share: their keys, critics and update."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from tensordict.nn import TensorDictModule
from torchrl.objectives import SoftUpdate

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.actors import make_network
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks.record import Layers
from torchrl_wpo.builders.schema import (
    Algo,
    Config,
    Count,
    Natural,
    NonNegative,
    Positive,
    Schema,
    Share,
)
from torchrl_wpo.data.replay import Replay
from torchrl_wpo.envs.agent import Agent
from torchrl_wpo.modules import RewardScaler, project_weights
from torchrl_wpo.modules.networks import Relu
from torchrl_wpo.objectives import CategoricalObjective
from torchrl_wpo.trainers.learners.off_policy import OffPolicyLearner
from torchrl_wpo.trainers.steppers.update import UpdateStepper, bfloat16_pays, compiling_pays

_AUTO_TAU = 0.01
_FIRST_ALPHA = 2e-3  # as a share of the largest return


class SacLoss(Schema):
    num_qvalue_nets: Count
    loss_function: Literal["l1", "l2", "smooth_l1", "categorical"]
    entropy_bonus: bool
    alpha_init: Positive | Literal["auto"]
    fixed_alpha: bool
    target_entropy: Literal["auto"] | float
    ensemble: Literal["min", "mean"]
    bootstrap: Literal["mean", "max"]
    bootstrap_samples: Count


class OffPolicy(Algo):
    actor_hidden: list[Count]
    critic_normalization: Literal["none", "layer", "batch"]
    batch_size: Count
    updates_per_step: Positive
    warmup_frames: Natural
    replay_size: Count
    n_steps: Count
    tau: Annotated[Share, Field(gt=0)] | Literal["auto"]
    loss: SacLoss
    # A config saved by 0.1 lacks these keys, and these values keep its meaning.
    critic_bins: Annotated[Count, Field(ge=2)] = 51
    actor_interval: Count = 1
    averaging_steps: Natural = 0
    replay_recency: NonNegative = 0


def make_learner(
    cfg: Config,
    agent: Agent,
    device: torch.device,
    make_loss: Callable[..., Any],
    search: Callable[..., Any] | None = None,
) -> OffPolicyLearner:
    """The learner around a loss that takes ``SoftCriticLoss``'s arguments.

    Args:
        cfg: the config.
        agent: the policy.
        device: where it learns.
        make_loss: makes the loss from the actor, the critics and the keywords of ``algo.loss``.
        search: makes a stepper that takes Adam's place, from the loss and its ``target_updater``.
    """
    algo = cfg.algo
    assert isinstance(algo, OffPolicy)
    if algo.batch_size > algo.replay_size:
        raise RunError("algo.batch_size is larger than algo.replay_size: lower it.")
    row_bytes = 4 * (2 * agent.observations.size + agent.actions.size + 1) + 10
    replay = Replay(algo.replay_size, row_bytes, device, algo.replay_recency)
    rewards = _make_scaler(algo, agent.actions.size).to(device)
    switches = {"compile": False} if search else _switches(cfg, algo, device)
    options = _loss_options(algo, rewards, agent.actions.size, FAMILIES[cfg.policy.name].width)
    options["delay_qvalue"] = algo.tau != "auto" or not options["joint_batch"] or bool(search)
    options["deactivate_vmap"] = not switches["compile"]  # eager loops are quicker
    critics = [_make_critic(cfg, algo, agent).to(device) for _ in range(algo.loss.num_qvalue_nets)]
    loss = make_loss(agent.actor(), critics, **options)
    loss.make_value_estimator(gamma=algo.gamma)
    targets = None
    if loss.delay_qvalue or loss.delay_actor:
        targets = SoftUpdate(loss, tau=_AUTO_TAU if algo.tau == "auto" else algo.tau)
    return OffPolicyLearner(
        agent,
        search(loss, target_updater=targets) if search else _adam(algo, loss, targets, switches),
        replay,
        rewards,
        rescale_alpha=algo.loss.alpha_init == "auto",
        actor_interval=1 if search else algo.actor_interval,
        action_repeat=cfg.env.action_repeat,
        **algo.model_dump(
            include={
                "n_steps",
                "batch_size",
                "updates_per_step",
                "warmup_frames",
                "averaging_steps",
            }
        ),
    )


def _make_scaler(algo: OffPolicy, actions: int) -> RewardScaler:
    if algo.loss.alpha_init == "auto" or not algo.loss.entropy_bonus:
        return RewardScaler(algo.gamma)
    horizon = 1 / max(1 - algo.gamma, 1e-3)
    return RewardScaler(algo.gamma, min_scale=algo.loss.alpha_init * actions * horizon)


def _make_critic(cfg: Config, algo: OffPolicy, agent: Agent) -> TensorDictModule:
    outputs = algo.critic_bins if algo.loss.loss_function == "categorical" else 1
    sizes = [agent.observations.size + agent.actions.size, *algo.critic_hidden, outputs]
    network = make_network(cfg, Layers(sizes, Relu, algo.critic_normalization))
    return TensorDictModule(network, ["observation", "action"], ["state_action_value"])


def _loss_options(
    algo: OffPolicy, rewards: RewardScaler, actions: int, width: float
) -> dict[str, Any]:
    """``algo.loss``, with the values that only the trainer understands worked out."""
    options = algo.loss.model_dump()
    if options["loss_function"] == "categorical":
        del options["loss_function"]
        options["critic_objective"] = CategoricalObjective(rewards, algo.critic_bins)
    if options["alpha_init"] == "auto":
        options["alpha_init"] = _FIRST_ALPHA * float(rewards.scale)
    if options["target_entropy"] == "auto":  # −1 for each action that is drawn on [−1, 1]
        options["target_entropy"] = -actions * (1 + math.log(2 / width))
    return options | {"joint_batch": algo.critic_normalization == "batch"}


def _adam(algo: OffPolicy, loss: Any, targets: Any, switches: dict[str, Any]) -> UpdateStepper:
    after_step: list[Callable[[], None]] = [targets.step] if targets else []
    if algo.critic_normalization == "batch":
        after_step.insert(0, partial(project_weights, loss.qvalue_network_params))
    return UpdateStepper(loss, lr=algo.lr, after_step=after_step, **switches)


def _switches(cfg: Config, algo: OffPolicy, device: torch.device) -> dict[str, Any]:
    """``cfg.update``, with each ``auto`` decided."""
    steps = (cfg.total_frames - algo.warmup_frames) / cfg.env.action_repeat
    capturable = FAMILIES[cfg.policy.name].capturable
    automatic = {
        "compile": capturable and compiling_pays(device, steps * algo.updates_per_step),
        "cuda_graph": capturable and device.type == "cuda",
        "bfloat16": bfloat16_pays(device),
    }
    return {name: automatic[name] if value == "auto" else value for name, value in cfg.update}
