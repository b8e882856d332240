"""``algo=wpo``, and ``algo=sac``, the baseline that differs from it only in the actor's term."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Composite, MultiCategorical, Unbounded
from torchrl.objectives import SoftUpdate

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.critics import make_q_networks
from torchrl_wpo.builders.custom_networks import has_custom_critic
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks import make_encoder
from torchrl_wpo.builders.replay import make_replay
from torchrl_wpo.collectors.search import Search
from torchrl_wpo.config.algorithms import OffPolicyConfig, WPOConfig
from torchrl_wpo.config.schema import Config
from torchrl_wpo.modules import project_weights
from torchrl_wpo.modules.critics import EveryChoice
from torchrl_wpo.modules.normalizers import LEAST_SCALE
from torchrl_wpo.objectives import WPOLoss
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.objectives.value_range import CategoricalRange, ScalarRange
from torchrl_wpo.objectives.wpo import is_gaussian
from torchrl_wpo.trainers.learners.encoding import CRITIC_FEATURES, Encoding
from torchrl_wpo.trainers.learners.off_policy import OffPolicyLearner
from torchrl_wpo.trainers.steppers.line_search import LineSearchStepper
from torchrl_wpo.trainers.steppers.update import UpdateStepper, bfloat16_pays, compiling_pays


def make_sac(cfg: Config, agent: Agent) -> OffPolicyLearner:
    if not FAMILIES[cfg.policy.name].gaussian:
        raise RunError(
            f"algo=sac needs a Gaussian, and policy={cfg.policy.name} is none: use algo=wpo."
        )
    return _OffPolicyBuilder(cfg, agent).learner(SoftCriticLoss)


def make_wpo(cfg: Config, agent: Agent) -> OffPolicyLearner:
    algo, family = cfg.algo, FAMILIES[cfg.policy.name]
    assert isinstance(algo, WPOConfig)
    if algo.loss.fisher == "parameters" and agent.encoder and agent.privileged:
        raise RunError(
            "algo.loss.fisher=parameters cannot reach an encoder that only the actor uses: use "
            "algo.loss.fisher=distribution, or give the critic the actor's observations."
        )
    if algo.loss.metric == "w2" and (agent.actions.classes or not family.diagonal):
        raise RunError("algo.loss.metric=w2 needs continuous actions and policy=gaussian.")
    if algo.line_search.enabled and algo.loss.fisher != "parameters":
        raise RunError("algo.line_search.enabled=true needs algo.loss.fisher=parameters.")
    velocity = algo.loss.velocity
    if "." in velocity:
        velocity = locate("algo.loss.velocity", velocity)
    builder = _OffPolicyBuilder(
        cfg, agent, line_search=algo.line_search.enabled, users_loss=callable(velocity)
    )
    learner = builder.learner(WPOLoss, velocity=velocity, block_fisher=cfg.policy.block_fisher)
    if learner.loss.kl_penalty is not None:
        _require_gaussian(cfg, agent, learner.loss)
    return learner


def _require_gaussian(cfg: Config, agent: Agent, loss: WPOLoss) -> None:
    if agent.actions.classes:
        raise RunError("The KL penalties need a Gaussian, and the action has discrete parts.")
    gaussian = FAMILIES[cfg.policy.name].gaussian
    if gaussian is None:  # the loss can tell, once it has seen the policy
        features = torch.zeros(2, (agent.encoder or agent.observations).size, device=agent.device)
        gaussian = is_gaussian(loss, TensorDict(observation=features, batch_size=[2]))
    if not gaussian:
        raise RunError(f"The KL penalties need a Gaussian, and policy={cfg.policy.name} is none.")


class _OffPolicyBuilder:
    """Decides each ``auto`` as it is made. :meth:`learner` then builds from those decisions.

    ``users_loss`` says that the loss calls code of the user's, which ``auto`` must not trace.
    """

    def __init__(
        self, cfg: Config, agent: Agent, *, line_search: bool = False, users_loss: bool = False
    ) -> None:
        algo = cfg.algo
        assert isinstance(algo, OffPolicyConfig)
        if algo.batch_size > algo.replay_size:
            raise RunError("algo.batch_size is larger than algo.replay_size: lower it.")
        if algo.search_frames and agent.observations.spaces.mask is not None:
            raise RunError("algo.search_frames holds actions, which the task's mask may forbid.")
        self.cfg, self.algo, self.agent, self.line_search = cfg, algo, agent, line_search
        self.critic_encoder = agent.encoder
        if agent.privileged:
            encoder = make_encoder(cfg, agent.privileged.observations)
            self.critic_encoder = encoder and encoder.to(agent.device)
        self.encodes = agent.encoder is not None or self.critic_encoder is not None
        if self.encodes and line_search:
            raise RunError(
                "algo.line_search.enabled=true cannot train an encoder: use network=mlp."
            )

        has_many = algo.has_many(agent.actions.dimensions)
        # Shares of the returns' spread, and of the critics' range.
        self.first_alpha, self.label_width = (2e-3, 0.025) if has_many else (4e-3, 0.035)
        self.normalization: str = algo.critic_normalization
        if has_custom_critic(cfg):
            self.normalization = "none"
        elif self.normalization == "auto":
            self.normalization = "batch" if has_many and not self.critic_encoder else "layer"
        self.has_targets = algo.tau != "auto" or self.normalization != "batch" or line_search
        self.tau = (0.01 if has_many else 0.05) if algo.tau == "auto" else algo.tau

        steps = (cfg.total_frames - algo.warmup_frames) / cfg.env.action_repeat
        is_ours = not (users_loss or has_custom_critic(cfg))
        capturable = FAMILIES[cfg.policy.name].capturable and is_ours
        auto = {
            "compile": capturable and compiling_pays(agent.device, steps * algo.updates_per_step),
            "cuda_graph": capturable and not self.encodes and agent.device.type == "cuda",
            "bfloat16": bfloat16_pays(agent.device) and not has_custom_critic(cfg),
        }
        self.switches = {name: auto[name] if x == "auto" else x for name, x in cfg.update}

    def learner(self, loss_class: Callable[..., Any], **keywords: Any) -> OffPolicyLearner:
        """The learner around a loss that takes ``SoftCriticLoss``'s arguments and ``keywords``."""
        cfg, algo, agent = self.cfg, self.algo, self.agent
        replay, images = make_replay(cfg, agent)
        loss = self._loss(loss_class, keywords)
        targets = None
        if loss.delay_qvalue or loss.delay_actor:
            targets = SoftUpdate(loss, tau=self.tau)
        learner = OffPolicyLearner(
            agent,
            self._stepper(loss, targets, replay.sampler.trained if agent.memory_size else None),
            replay,
            gamma=algo.gamma,
            rescale_alpha=algo.loss.alpha_init == "auto",
            n_steps=algo.n_steps,
            batch_size=algo.batch_size,
            updates_per_step=algo.updates_per_step,
            warmup_frames=algo.warmup_frames,
            actor_interval=1 if self.line_search else algo.actor_interval,
            action_repeat=cfg.env.action_repeat,
            averaging_steps=algo.averaging_steps,
            images=images,
            search=Search(algo.search_frames) if algo.search_frames else None,
            chooses_ensemble=algo.loss.ensemble == "auto",
            critic_encoder=self.critic_encoder if agent.privileged else None,
        )
        first_alpha: Any = algo.loss.alpha_init
        if first_alpha == "auto":
            first_alpha = f"{self.first_alpha} of the returns' spread"
        learner.chosen = {
            "critic_normalization": self.normalization,
            "tau": self.tau if targets else None,
            "loss": {"alpha_init": first_alpha, "target_entropy": loss.target_entropy.tolist()},
        }
        return learner

    def _loss(self, loss_class: Any, keywords: dict[str, Any]) -> Any:
        algo, agent, actions = self.algo, self.agent, self.agent.actions
        features = (self.critic_encoder or agent.critic_view.observations).size
        networks, outputs = make_q_networks(self.cfg, features, actions, self.normalization)
        keys = [CRITIC_FEATURES if self.encodes else agent.critic_view.keys[0]]
        if not isinstance(networks[0], EveryChoice):
            keys += agent.action_keys
        critics = [
            TensorDictModule(x, keys, ["state_action_value"]).to(agent.device) for x in networks
        ]

        options = algo.loss.model_dump() | keywords
        if (
            options["loss_function"] == "categorical"
            and has_custom_critic(self.cfg)
            and outputs == 1
        ):
            options["loss_function"] = "l2"
        if options["loss_function"] == "categorical":
            del options["loss_function"]
            options["critic_objective"] = (
                CategoricalRange(outputs, self.label_width) if outputs > 1 else ScalarRange()
            )
        if options["ensemble"] == "auto":
            options["ensemble"] = "mean"
        if options["alpha_init"] == "auto":
            options["alpha_init"] = self.first_alpha * LEAST_SCALE
        if options["target_entropy"] == "auto" and actions.dimensions:
            # The key is for actions on [−1, 1].
            shift = math.log(2 / FAMILIES[self.cfg.policy.name].width)
            options["target_entropy"] = actions.dimensions * (algo.entropy_per_action - shift)
        compiles = self.switches["compile"] and not self.line_search
        loss = loss_class(
            agent.actor(encodes=False),
            critics,
            action_spec=self._action_spec(),
            delay_qvalue=self.has_targets,
            joint_batch=any(isinstance(x, nn.BatchNorm1d) for x in networks[0].modules()),
            deactivate_vmap=not compiles or agent.device.type == "cpu",  # a loop is then quicker
            **options,
        )
        loss.make_value_estimator(gamma=algo.gamma)
        loss.critic_objective.to(agent.device)
        return loss

    def _action_spec(self) -> Composite:
        """It tells the loss which parts of the action are discrete, and their sizes."""
        actions, specs = self.agent.actions, []
        if actions.dimensions:
            specs.append(Unbounded((actions.dimensions,)))
        if actions.classes:
            specs.append(MultiCategorical(list(actions.classes)))
        return Composite(dict(zip(self.agent.action_keys, specs, strict=True)))

    def _stepper(self, loss: Any, targets: Any, trained_steps: slice | None) -> Any:
        algo: Any = self.algo
        if self.line_search:
            return LineSearchStepper(
                loss,
                optimizer=partial(torch.optim.Adam, lr=algo.lr),
                step_size=algo.step_size,
                shrink=algo.line_search.shrink,
                trials=algo.line_search.trials,
                target_updater=targets,
            )
        after_step: list[Callable[[], None]] = []
        if self.normalization == "batch":
            after_step.append(partial(project_weights, loss.qvalue_network_params))
        if targets is not None:
            after_step.append(targets.step)
        encode = None
        if self.encodes:
            shift = self.cfg.network.random_shift
            encode = Encoding(
                self.agent, self.critic_encoder, shift, trained_steps, loss.joint_batch
            )
        return UpdateStepper(
            loss,
            lr=algo.lr,
            after_step=after_step,
            encode=encode,
            optional=[name for name, value in self.cfg.update if value == "auto"],
            **self.switches,
        )
