"""``algo=wpo``."""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from tensordict import TensorDict

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.algorithms.off_policy import OffPolicy, SacLoss, make_learner
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.config.schema import Config, Count, LineSearch, NonNegative, Positive, Share
from torchrl_wpo.objectives import WPOLoss
from torchrl_wpo.objectives.wpo import is_gaussian
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.steppers.line_search import LineSearchStepper


class WpoLoss(SacLoss):
    num_samples: Count
    antithetic: bool
    control_variate: bool
    velocity: str
    velocity_exponent: Positive
    transport: Literal["latent", "action"]
    fisher: Literal["distribution", "parameters"]
    fisher_samples: Count
    damping: NonNegative | None
    cg_iterations: Count
    kl_mean_weight: NonNegative
    kl_scale_weight: NonNegative
    kl_mean_bound: Positive | None
    kl_scale_bound: Positive | None
    # A config saved by 0.2 lacks the rest.
    reweight: NonNegative | Literal["auto"] = "auto"
    max_log_odds: Positive | None = None
    metric: Literal["fisher", "w2"] = "fisher"
    target_entropy_weight: Annotated[Share, Field(gt=0)] = 0.98


class Wpo(OffPolicy):
    loss: WpoLoss
    step_size: Positive
    line_search: LineSearch


def _make_loss(cfg: Config, *networks: Any, velocity: Any, **options: Any) -> WPOLoss:
    if "." in velocity:
        velocity = locate("algo.loss.velocity", velocity)
    return WPOLoss(*networks, velocity=velocity, block_fisher=cfg.policy.block_fisher, **options)


def _make_learner(cfg: Config, agent: Agent, device: torch.device) -> Learner:
    algo, search = cfg.algo, None
    assert isinstance(algo, Wpo)
    if algo.loss.fisher == "parameters" and agent.encoder and agent.privileged:
        raise RunError(
            "algo.loss.fisher=parameters cannot reach an encoder that only the actor uses: use "
            "algo.loss.fisher=distribution, or give the critic the actor's observations."
        )
    if algo.loss.metric == "w2" and (
        agent.actions.classes or not FAMILIES[cfg.policy.name].diagonal
    ):
        raise RunError("algo.loss.metric=w2 needs continuous actions and policy=gaussian.")
    if algo.line_search.enabled:
        if algo.loss.fisher != "parameters":
            raise RunError("algo.line_search.enabled=true needs algo.loss.fisher=parameters.")
        search = partial(
            LineSearchStepper,
            optimizer=partial(torch.optim.Adam, lr=algo.lr),
            step_size=algo.step_size,
            shrink=algo.line_search.shrink,
            trials=algo.line_search.trials,
        )
    learner = make_learner(cfg, agent, device, partial(_make_loss, cfg), search)
    if learner.loss.kl_penalty is not None:
        _require_gaussian(cfg, learner)
    return learner


def _require_gaussian(cfg: Config, learner: Learner) -> None:
    gaussian, agent = FAMILIES[cfg.policy.name].gaussian, learner.agent
    if agent.actions.classes:
        raise RunError("The KL penalties need a Gaussian, and the action has discrete parts.")
    if gaussian is None:  # the loss can tell, once it has seen the policy
        features = torch.zeros(2, (agent.encoder or agent.observations).size, device=learner.device)
        gaussian = is_gaussian(learner.loss, TensorDict(observation=features, batch_size=[2]))
    if not gaussian:
        raise RunError(f"The KL penalties need a Gaussian, and policy={cfg.policy.name} is none.")


WPO = Algorithm(Wpo, _make_learner, off_policy=True)
