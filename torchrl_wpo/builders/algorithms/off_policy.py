"""What the algorithms that learn from replay share: their keys, critics and update."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Composite, MultiCategorical, Unbounded
from torchrl.objectives import SoftUpdate

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.actors import make_encoder, make_network, own_critic
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks.own import set_apart
from torchrl_wpo.builders.networks.record import Layers
from torchrl_wpo.builders.replay import make_replay
from torchrl_wpo.config.schema import (
    Algo,
    Config,
    Count,
    Natural,
    NonNegative,
    Positive,
    Schema,
    Share,
)
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules import RewardScaler, project_weights
from torchrl_wpo.modules.critics import EveryChoice, ReadsChoices
from torchrl_wpo.modules.networks import Relu
from torchrl_wpo.modules.normalizers import LEAST_SCALE, ReturnRange
from torchrl_wpo.objectives import CategoricalObjective
from torchrl_wpo.trainers.learners.encoding import CRITIC_FEATURES, Encoding
from torchrl_wpo.trainers.learners.off_policy import OffPolicyLearner
from torchrl_wpo.trainers.steppers.update import UpdateStepper, bfloat16_pays, compiling_pays

_AUTO_TAU = 0.01
_LEAST_WARM_UP, _MOST_WARM_UP = 1000, 5000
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
    critic_normalization: Literal["auto", "none", "layer", "batch"]
    batch_size: Count
    updates_per_step: Positive
    warmup_frames: Natural | Literal["auto"]
    replay_size: Count
    n_steps: Count
    tau: Annotated[Share, Field(gt=0)] | Literal["auto"]
    loss: SacLoss
    # A config saved by 0.1 lacks these keys, and these values keep its meaning.
    critic_bins: Annotated[Count, Field(ge=2)] = 51
    actor_interval: Count = 1
    averaging_steps: Natural = 0
    replay_recency: NonNegative = 0
    # The same for a config saved by 0.2.
    robust_range: bool = False
    entropy_per_action: float = -1
    search_frames: Natural = 0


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
    if algo.warmup_frames == "auto":  # the run saves the number, so a longer resume keeps it
        algo.warmup_frames = min(max(cfg.total_frames // 10, _LEAST_WARM_UP), _MOST_WARM_UP)
    replay, images, sequences = make_replay(cfg, agent, device)
    encoding = _make_encoding(cfg, agent, sequences and sequences.trained, device)
    if encoding and search:
        raise RunError("algo.line_search.enabled=true cannot train an encoder: use network=mlp.")
    critic_key = CRITIC_FEATURES if encoding else agent.critic_view.keys[0]
    size = encoding.critic_size if encoding else agent.critic_view.observations.size
    if algo.critic_normalization == "auto":
        encoded = encoding and (encoding.critic if agent.privileged else encoding.actor)
        algo = algo.model_copy(update={"critic_normalization": "layer" if encoded else "batch"})
    algo, networks, own = _make_critics(cfg, algo, size, agent.actions)
    rewards = _make_scaler(algo, agent.actions.dimensions + len(agent.actions.classes)).to(device)
    switches: dict[str, Any] = {"compile": False}
    if not search:
        switches = _switches(cfg, algo, device, own, bool(encoding)) | {"encode": encoding}
    options = _loss_options(algo, rewards, agent, FAMILIES[cfg.policy.name].width)
    options["delay_qvalue"] = algo.tau != "auto" or not options["joint_batch"] or bool(search)
    options["joint_batch"] |= any(isinstance(x, nn.BatchNorm1d) for x in networks[0].modules())
    if encoding:
        encoding.joint_batch = options["joint_batch"]
    options["deactivate_vmap"] = not switches["compile"] or device.type == "cpu"  # it is quicker
    reads = [] if isinstance(networks[0], EveryChoice) else agent.action_keys
    keys = [critic_key, *reads], ["state_action_value"]
    critics = [TensorDictModule(network, *keys).to(device) for network in networks]
    loss = make_loss(agent.actor(encodes=False), critics, **options)
    loss.make_value_estimator(gamma=algo.gamma)
    targets, tau = None, None
    if loss.delay_qvalue or loss.delay_actor:
        tau = _AUTO_TAU if algo.tau == "auto" else algo.tau
        targets = SoftUpdate(loss, tau=tau)
    # A trained policy needs no search, and a mask may forbid an action that is held.
    searches = cfg.init_from is None and agent.observations.spaces.mask is None
    learner = OffPolicyLearner(
        agent,
        search(loss, target_updater=targets) if search else _adam(algo, loss, targets, switches),
        replay,
        rewards,
        rescale_alpha=algo.loss.alpha_init == "auto",
        actor_interval=1 if search else algo.actor_interval,
        action_repeat=cfg.env.action_repeat,
        search_frames=algo.search_frames * searches,
        images=images,
        sequences=sequences,
        critic_encoder=encoding.critic if encoding else None,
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
    first_alpha: Any = algo.loss.alpha_init
    if first_alpha == "auto":
        first_alpha = f"{_FIRST_ALPHA} of the largest return so far"
    learner.chosen = {
        "critic_normalization": algo.critic_normalization,
        "tau": tau,
        "loss": {
            "alpha_init": first_alpha,
            "target_entropy": loss.target_entropy.tolist(),
        },
    }
    return learner


def _make_encoding(
    cfg: Config, agent: Agent, trained: Any, device: torch.device
) -> Encoding | None:
    own = make_encoder(cfg, agent.privileged.observations) if agent.privileged else None
    if agent.encoder is None and own is None:
        return None
    return Encoding(agent, own, cfg.network.random_shift, trained).to(device)


def _make_scaler(algo: OffPolicy, actions: int) -> RewardScaler:
    kind = ReturnRange if algo.robust_range else RewardScaler
    if algo.loss.alpha_init == "auto" or not algo.loss.entropy_bonus:
        return kind(algo.gamma, min_scale=LEAST_SCALE)  # that α is a share of the scale itself
    horizon = 1 / max(1 - algo.gamma, 1e-3)
    return kind(algo.gamma, min_scale=algo.loss.alpha_init * actions * horizon)


def _make_critics(
    cfg: Config, algo: OffPolicy, features: int, actions: ActionWriter
) -> tuple[OffPolicy, list[nn.Module], bool]:
    """The settings that suit the critics, the critics, and whether they are the user's own."""
    outputs = algo.critic_bins if algo.loss.loss_function == "categorical" else 1
    inputs, count = [features, actions.dimensions + sum(actions.classes)], algo.loss.num_qvalue_nets
    critics = [own_critic(cfg, inputs, outputs) for _ in range(count)]
    if own := critics[0] is not None:
        set_apart(critics)
        algo = algo.model_copy(update={"critic_normalization": "none"}, deep=True)
        if critics[0].outputs != outputs:
            algo.loss.loss_function = "l2"
    else:
        ends = (features, outputs * actions.size) if actions.discrete else (sum(inputs), outputs)
        layers = Layers([ends[0], *algo.critic_hidden, ends[1]], Relu, algo.critic_normalization)
        critics = [make_network(cfg, layers) for _ in range(count)]
    if actions.discrete and not own:  # one pass then gives the value of every choice
        critics = [EveryChoice(critic, actions.size) for critic in critics]
    elif actions.classes:
        critics = [ReadsChoices(critic, actions.classes) for critic in critics]
    return algo, critics, own


def _action_spec(agent: Agent) -> Composite:
    """It tells the loss which parts of the action are discrete, and their sizes."""
    actions = agent.actions
    specs = [Unbounded((actions.dimensions,))] * bool(actions.dimensions)
    specs += [MultiCategorical(list(actions.classes))] if actions.classes else []
    return Composite(dict(zip(agent.action_keys, specs, strict=True)))


def _loss_options(
    algo: OffPolicy, rewards: RewardScaler, agent: Agent, width: float
) -> dict[str, Any]:
    """``algo.loss``, with the values that only the trainer understands worked out."""
    options, dimensions = algo.loss.model_dump(), agent.actions.dimensions
    if options["loss_function"] == "categorical":
        del options["loss_function"]
        options["critic_objective"] = CategoricalObjective(rewards, algo.critic_bins)
    if options["alpha_init"] == "auto":
        options["alpha_init"] = _FIRST_ALPHA * float(rewards.scale)
    if options["target_entropy"] == "auto" and dimensions:  # the key is for draws on [−1, 1]
        options["target_entropy"] = dimensions * (algo.entropy_per_action - math.log(2 / width))
    joint_batch = algo.critic_normalization == "batch"
    return options | {"joint_batch": joint_batch, "action_spec": _action_spec(agent)}


def _adam(algo: OffPolicy, loss: Any, targets: Any, switches: dict[str, Any]) -> UpdateStepper:
    after_step: list[Callable[[], None]] = [targets.step] if targets else []
    if algo.critic_normalization == "batch":
        after_step.insert(0, partial(project_weights, loss.qvalue_network_params))
    return UpdateStepper(loss, lr=algo.lr, after_step=after_step, **switches)


def _switches(
    cfg: Config, algo: OffPolicy, device: torch.device, own_critics: bool, encoded: bool
) -> dict[str, Any]:
    """``cfg.update``, with each ``auto`` decided."""
    steps = (cfg.total_frames - int(algo.warmup_frames)) / cfg.env.action_repeat
    capturable = FAMILIES[cfg.policy.name].capturable and not own_critics
    automatic = {
        "compile": capturable and compiling_pays(device, steps * algo.updates_per_step),
        "cuda_graph": capturable and not encoded and device.type == "cuda",
        "bfloat16": bfloat16_pays(device) and not own_critics,
    }
    switches = {name: automatic[name] if value == "auto" else value for name, value in cfg.update}
    return switches | {"optional": [name for name, value in cfg.update if value == "auto"]}
