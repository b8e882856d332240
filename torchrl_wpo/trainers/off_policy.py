"""Learning from replay: ``algo=wpo`` and ``algo=sac``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.data import MultiStep
from torchrl.objectives import SoftUpdate
from torchrl.trainers import Trainer

from torchrl_wpo.modules import BatchNormCritic, RewardScaler, project_weights
from torchrl_wpo.modules.networks import Mlp, Relu
from torchrl_wpo.objectives import CategoricalObjective, WPOLoss
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent
from torchrl_wpo.trainers.errors import RunError, locate
from torchrl_wpo.trainers.learner import Learner, mean_of
from torchrl_wpo.trainers.line_search import LineSearchStepper
from torchrl_wpo.trainers.replay import Replay
from torchrl_wpo.trainers.update import UpdateStepper, bfloat16_pays, compiling_pays

_UPDATES_PER_DRAW = 25
_AUTO_TAU = 0.01
# As shares of the largest return. With no floor, α would sink while a sparse task pays nothing.
_FIRST_ALPHA, _LEAST_ALPHA = 2e-3, 1e-5


class OffPolicyLearner(Learner):
    """Stores n-step transitions with raw observations, and normalises them as they are drawn."""

    def __init__(self, cfg: config.Config, agent: Agent, device: torch.device) -> None:
        assert isinstance(cfg.algo, config.Wpo | config.Sac)
        algo = self._algo = cfg.algo
        self._repeat = cfg.env.action_repeat
        if algo.batch_size > algo.replay_size:
            raise RunError("algo.batch_size is larger than algo.replay_size: lower it.")
        row_bytes = 4 * (2 * agent.observations.size + agent.actions.size + 1) + 10
        self.replay = Replay(algo.replay_size, row_bytes, device, algo.replay_recency)
        self.reward_scaler = _make_scaler(algo, agent.actions.size).to(device)
        switches = _switches(cfg, algo, device)
        self.loss = _make_loss(algo, cfg.policy, agent, self.reward_scaler, switches["compile"])
        self.update = _make_stepper(algo, self.loss, switches)
        self._n_step = MultiStep(algo.gamma, algo.n_steps)
        self._n_step.done_keys = ("done",)  # or "terminated" would stay that of the first step
        super().__init__(agent, device, loss=self.loss, update=self.update, replay=self.replay)
        if algo.loss.alpha_init == "auto":  # else only a categorical loss needs it, and saves it
            self.parts["rewards"] = self.reward_scaler

    def store(self, batch: TensorDictBase) -> None:
        rows = self.transitions(batch)
        self.agent.observe(rows.get("observation"))
        old_scale = self.reward_scaler.scale.clone()
        self.reward_scaler.update(rows["next", "reward"], rows["next", "terminated"])
        if self._algo.loss.alpha_init == "auto":  # α keeps its share of the scale
            log_alpha = self.loss.log_alpha.detach()
            log_share = (log_alpha - old_scale.log()).clamp_min(math.log(_LEAST_ALPHA))
            log_alpha.copy_(log_share + self.reward_scaler.scale.log())
        keys = [*rows.keys(True, True), "steps_to_next_obs"]
        self.replay.extend(self._n_step(rows).select(*keys).reshape(-1))

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        self.store(sub_batch)
        algo = self._algo
        steps = (trainer.collected_frames - algo.warmup_frames) / self._repeat
        before, after = (
            int(max(n, 0) * algo.updates_per_step) for n in (steps - sub_batch.numel(), steps)
        )
        outputs = []
        for start in range(before, after, _UPDATES_PER_DRAW):  # one large draw is cheaper
            count = min(_UPDATES_PER_DRAW, after - start)
            rows = self.normalized(self.replay.draw(count * algo.batch_size))
            for number, batch in enumerate(rows.reshape(count, -1).unbind(0), start):
                if number % algo.actor_interval and not _searches(algo):
                    self.update.critics(batch)
                else:
                    outputs.append(self.update(batch))
        return mean_of(outputs)


def _searches(algo: config.OffPolicy) -> bool:
    return isinstance(algo, config.Wpo) and algo.line_search.enabled


def _make_scaler(algo: config.Wpo | config.Sac, actions: int) -> RewardScaler:
    if algo.loss.alpha_init == "auto" or not algo.loss.entropy_bonus:
        return RewardScaler(algo.gamma)
    horizon = 1 / max(1 - algo.gamma, 1e-3)
    return RewardScaler(algo.gamma, min_scale=algo.loss.alpha_init * actions * horizon)


def _make_critic(algo: config.OffPolicy, inputs: int, outputs: int) -> TensorDictModule:
    network: Mlp
    if algo.critic_normalization == "batch":
        network = BatchNormCritic(inputs, outputs, hidden=algo.critic_hidden)
    else:
        network = Mlp([inputs, *algo.critic_hidden, outputs], Relu, algo.critic_normalization)
    return TensorDictModule(network, ["observation", "action"], ["state_action_value"])


def _make_loss(
    algo: config.Wpo | config.Sac,
    policy: config.Policy,
    agent: Agent,
    rewards: RewardScaler,
    compiled: bool,
) -> Any:
    actions, device = agent.actions.size, rewards.scale.device
    options = algo.loss.model_dump()
    outputs = 1
    if options["loss_function"] == "categorical":
        del options["loss_function"]
        options["critic_objective"] = CategoricalObjective(rewards, algo.critic_bins)
        outputs = algo.critic_bins
    critics = [
        _make_critic(algo, agent.observations.size + actions, outputs).to(device)
        for _ in range(algo.loss.num_qvalue_nets)
    ]
    if options["alpha_init"] == "auto":
        options["alpha_init"] = _FIRST_ALPHA * float(rewards.scale)
    if options["target_entropy"] == "auto":
        # −1 for each dimension of [−1, 1], and Beta has half that
        options["target_entropy"] = -actions * (1 + math.log(2) * (policy.name == "beta"))
    options["joint_batch"] = algo.critic_normalization == "batch"
    options["delay_qvalue"] = algo.tau != "auto" or not options["joint_batch"] or _searches(algo)
    options["deactivate_vmap"] = not compiled  # eager loops are quicker
    if isinstance(algo, config.Sac):
        if policy.name not in ("auto", "gaussian", "cholesky"):
            raise RunError(
                f"algo=sac needs a Gaussian, and policy={policy.name} is none: use algo=wpo."
            )
        loss = SoftCriticLoss(agent.actor(), critics, **options)
    else:
        if "." in algo.loss.velocity:
            options["velocity"] = locate("algo.loss.velocity", algo.loss.velocity)
        loss = WPOLoss(agent.actor(), critics, block_fisher=policy.block_fisher, **options)
        if loss.kl_penalty is not None and policy.name in ("mixture", "beta"):
            raise RunError(f"The KL penalties need a Gaussian, and policy={policy.name} is none.")
    loss.make_value_estimator(gamma=algo.gamma)
    return loss


def _make_stepper(algo: config.OffPolicy, loss: Any, switches: dict[str, Any]) -> Any:
    targets = None
    if loss.delay_qvalue or loss.delay_actor:
        targets = SoftUpdate(loss, tau=_AUTO_TAU if algo.tau == "auto" else algo.tau)
    if isinstance(algo, config.Wpo) and algo.line_search.enabled:
        if algo.loss.fisher != "parameters":
            raise RunError("algo.line_search.enabled=true needs algo.loss.fisher=parameters.")
        return LineSearchStepper(
            loss,
            optimizer=partial(torch.optim.Adam, lr=algo.lr),
            step_size=algo.step_size,
            shrink=algo.line_search.shrink,
            trials=algo.line_search.trials,
            target_updater=targets,
        )
    after_step: list[Callable[[], None]] = [targets.step] if targets else []
    if algo.critic_normalization == "batch":
        after_step.insert(0, partial(project_weights, loss.qvalue_network_params))
    return UpdateStepper(loss, lr=algo.lr, after_step=after_step, **switches)


def _switches(cfg: config.Config, algo: config.OffPolicy, device: torch.device) -> dict[str, Any]:
    """``cfg.update``, with each ``auto`` decided."""
    if _searches(algo):
        return {"compile": False}
    updates = (
        (cfg.total_frames - algo.warmup_frames) / cfg.env.action_repeat * algo.updates_per_step
    )
    ours = cfg.policy.name != "custom"  # a user's own family may sync the host or break the graph
    automatic = {
        "compile": ours and compiling_pays(device, updates),
        "cuda_graph": ours and device.type == "cuda",
        "bfloat16": bfloat16_pays(device),
    }
    return {name: automatic[name] if value == "auto" else value for name, value in cfg.update}
