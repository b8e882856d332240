"""Building the critics, the loss and the stepper of ``wpo`` and ``sac``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Composite, MultiCategorical, Unbounded
from torchrl.objectives import DiscreteSACLoss, SoftUpdate

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.learners import own_parts
from torchrl_wpo.learners.encoding import CRITIC_FEATURES
from torchrl_wpo.learners.families import FAMILIES
from torchrl_wpo.learners.networks import make_q_networks
from torchrl_wpo.learners.own_parts import LossMaker
from torchrl_wpo.learners.plan import Plan
from torchrl_wpo.learners.recipes import check_activations
from torchrl_wpo.modules import project_weights
from torchrl_wpo.modules.critics import EveryChoice
from torchrl_wpo.modules.encoders import Encoder
from torchrl_wpo.objectives.value_range import CategoricalRange, ScalarRange
from torchrl_wpo.objectives.wpo import is_gaussian
from torchrl_wpo.trainers.line_search import LineSearchStepper
from torchrl_wpo.trainers.tracing import onednn_pays
from torchrl_wpo.trainers.update import UpdateStepper, bfloat16_pays, compiling_pays

# The first α, as a share of the returns' spread, and a label's width, as one of the critics' range.
_SHARES = {"small": (4e-3, 0.035), "large": (2e-3, 0.025)}


def _shares(plan: Plan) -> tuple[float, float]:
    recipe: Any = plan.settings.algo
    return _SHARES["large" if recipe.is_large(plan.layout.spaces.action) else "small"]


def has_first_alpha(plan: Plan, loss: Any) -> bool:
    """Whether α is the share that the recipe offered. A loss may have kept a value of its own."""
    log_alpha = getattr(loss, "log_alpha", torch.tensor(math.inf))
    return bool(((log_alpha - math.log(_shares(plan)[0])).abs() < 1e-4).all())


def check_combination(plan: Plan, agent: Agent, keywords: dict[str, Any]) -> None:
    """Refuse what would otherwise fail only at the first update."""
    settings, actions = plan.settings, agent.actions
    recipe: Any = settings.algo
    family, over_weights = FAMILIES[settings.policy.name], keywords.get("fisher") == "parameters"
    samples = max(int(keywords.get(name, 1)) for name in ("num_samples", "bootstrap_samples"))
    widths = [*recipe.actor_hidden, *recipe.critic_hidden, recipe.critic_bins]
    check_activations(recipe.batch_size, widths, samples)
    if recipe.batch_size > recipe.replay_size:
        raise RunError("algo.batch_size is larger than algo.replay_size: lower it.")
    if recipe.search_frames and agent.observations.spaces.mask is not None:
        raise RunError("algo.search_frames holds actions, which the task's mask may forbid.")
    if recipe.name == "sac" and not family.gaussian:
        raise RunError(
            f"algo=sac needs a Gaussian, and policy={settings.policy.name} is none: use algo=wpo."
        )
    if over_weights and agent.encoder and agent.privileged:
        raise RunError(
            "algo.loss.fisher=parameters cannot reach an encoder that only the actor uses: use "
            "algo.loss.fisher=distribution, or give the critic the actor's observations."
        )
    if keywords.get("metric") == "w2" and (actions.classes or not family.diagonal):
        raise RunError("algo.loss.metric=w2 needs continuous actions and policy=gaussian.")
    if recipe.has_line_search and not over_weights:
        raise RunError("algo.line_search.enabled=true needs algo.loss.fisher=parameters.")


def update_switches(plan: Plan, make: LossMaker, encodes: bool) -> dict[str, Any]:
    """The keys of ``update``. ``auto`` stays where it pays, and traces no code that is not ours."""
    settings, device = plan.settings, plan.device
    recipe: Any = settings.algo
    steps = (settings.total_frames - recipe.warmup_frames) / plan.action_repeat
    is_ours = make.kind.__module__.startswith("torchrl_wpo.")
    is_ours = is_ours and not settings.has("actor", "critic")
    may_trace = is_ours and FAMILIES[settings.policy.name].capturable
    may_trace = may_trace and not any(map(callable, make.keywords.values()))
    pays = {
        "compile": may_trace and compiling_pays(device, steps * recipe.updates_per_step),
        "cuda_graph": may_trace and not encodes and device.type == "cuda",
        "bfloat16": bfloat16_pays(device) and is_ours,
    }
    return {name: x if x != "auto" or pays[name] else False for name, x in settings.update}


def import_velocity(keywords: dict[str, Any]) -> None:
    if isinstance(path := keywords.get("velocity"), str) and "." in path:
        keywords["velocity"] = locate("algo.loss.velocity", path)


def make_loss(
    make: LossMaker, plan: Plan, agent: Agent, encoder: Encoder | None, switches: dict[str, Any]
) -> Any:
    """The loss, with its critics. They read the features of ``encoder``, if there is one."""
    settings, given, actions = plan.settings, make.keywords, agent.actions
    recipe: Any = settings.algo
    first_alpha, label_width = _shares(plan)
    # The recipe's own keywords, of which another loss may take only some.
    offered = {name: given.pop(name) for name in ("num_qvalue_nets", "loss_function")}
    for name in ("alpha_init", "target_entropy", "ensemble"):
        if given[name] == "auto":
            del given[name]
    offered |= {"alpha_init": first_alpha, "ensemble": "mean"}
    if actions.dimensions:
        offered["target_entropy"] = _target_entropy(plan, agent)

    has_range = offered["loss_function"] == "categorical" and "critic_objective" in make.accepted
    bins = recipe.critic_bins if has_range else 1
    if "critic_objective" in given:
        has_range, bins = False, getattr(given["critic_objective"], "bins", 1)
    count = offered["num_qvalue_nets"] if "num_qvalue_nets" in make.accepted else 1
    critics, bins = _make_critics(make, plan, agent, encoder, count, bins)
    if has_range and (bins > 1 or not settings.has("critic")):
        offered["critic_objective"] = (
            CategoricalRange(bins, label_width) if bins > 1 else ScalarRange()
        )
    if offered["loss_function"] == "categorical":
        offered["loss_function"] = "l2"

    # oneDNN has no batched product in float32, and wide layers gain more from it than from vmap.
    prefers_loop = plan.device.type == "cpu" and onednn_pays() and not switches["bfloat16"]
    prefers_loop = prefers_loop and max(recipe.critic_hidden) > 128
    own_actor, key = plan.on_own_keys("actor"), own_parts.value_key(critics[0])
    action_keys = plan.layout.action_keys if own_actor else agent.action_keys
    offered |= {
        "num_qvalue_nets": len(critics),
        "action_spec": plan.env.full_action_spec_unbatched if own_actor else _action_spec(agent),  # type: ignore[union-attr]
        "delay_qvalue": recipe.tau is not None,
        "joint_batch": any(isinstance(x, nn.BatchNorm1d) for x in critics[0].modules()),
        "deactivate_vmap": not switches["compile"] or prefers_loop,
        "block_fisher": settings.policy.block_fisher,
    }
    if issubclass(make.kind, DiscreteSACLoss):
        if plan.layout.spaces.mask is not None:
            raise RunError("DiscreteSACLoss is not finite under a mask: use WPOLoss.")
        one_hot = own_actor and actions.action.one_hot
        offered |= {
            "action_space": "one_hot" if one_hot else "categorical",
            "num_actions": actions.size,
        }
    # TorchRL cannot stack a list of networks that have weights for each agent. It copies one.
    apart = not all(getattr(x, "share_params", True) for x in critics[0].modules())
    ensemble = critics if "num_qvalue_nets" in make.accepted and not apart else critics[0]
    loss = make(own_actor or agent.actor(encodes=False), ensemble, **offered).to(plan.device)
    if len(action_keys) == 1 and action_keys != ["action"]:
        loss.set_keys(action=action_keys[0])
    if key not in ("state_action_value", "action_value"):
        is_table = not set(action_keys) & set(critics[0].in_keys)
        loss.set_keys(**{"action_value" if is_table else "state_action_value": key})
    loss.make_value_estimator(gamma=recipe.gamma)
    if getattr(loss, "kl_penalty", None) is not None and not own_actor:
        _require_gaussian(plan, agent, loss)
    return loss


def _make_critics(
    make: LossMaker, plan: Plan, agent: Agent, encoder: Encoder | None, count: int, bins: int
) -> tuple[list[Any], int]:
    """The critics, and the number of outputs that each gives for one action."""
    if plan.on_own_keys("critic"):
        critics, bins = own_parts.own_critics(plan, count), 1
    else:
        features = (encoder or agent.critic_view.observations).size
        networks, bins = make_q_networks(plan.settings, features, agent.actions, count, bins)
        keys = [CRITIC_FEATURES if agent.encoder or encoder else agent.critic_view.keys[0]]
        output = "state_action_value"
        if not isinstance(networks[0], EveryChoice):
            keys += agent.action_keys
        elif issubclass(make.kind, DiscreteSACLoss):
            networks, output = [network.critic for network in networks], "action_value"
        critics = [TensorDictModule(network, keys, [output]) for network in networks]
    return [own_parts.for_the_actor(x, plan, agent).to(plan.device) for x in critics], bins


def _target_entropy(plan: Plan, agent: Agent) -> float:
    """``algo.entropy_per_action`` is for actions on [−1, 1], and the actor's may be wider."""
    actions, settings = agent.actions, plan.settings
    widths = [FAMILIES[settings.policy.name].width] * actions.dimensions
    if plan.on_own_keys("actor"):
        bounds = zip(actions.action.low, actions.action.high, strict=True)
        widths = [2 if low is None or high is None else high - low or 2 for low, high in bounds]
    recipe: Any = settings.algo
    return sum(recipe.entropy_per_action + math.log(width / 2) for width in widths)


def _action_spec(agent: Agent) -> Composite:
    """It tells the loss which parts of the action are discrete, and their sizes."""
    actions, specs = agent.actions, []
    if actions.dimensions:
        specs.append(Unbounded((actions.dimensions,)))
    if actions.classes:
        specs.append(MultiCategorical(list(actions.classes)))
    return Composite(dict(zip(agent.action_keys, specs, strict=True)))


def _require_gaussian(plan: Plan, agent: Agent, loss: Any) -> None:
    if agent.actions.classes:
        raise RunError("The KL penalties need a Gaussian, and the action has discrete parts.")
    name = plan.settings.policy.name
    if (gaussian := FAMILIES[name].gaussian) is None:  # the loss can tell, once it has seen it
        features = torch.zeros(2, (agent.encoder or agent.observations).size, device=plan.device)
        gaussian = is_gaussian(loss, TensorDict({agent.keys[0]: features}, [2]))
    if not gaussian:
        raise RunError(f"The KL penalties need a Gaussian, and policy={name} is none.")


@torch.no_grad()
def _shrink(weights: list[torch.Tensor], factor: float) -> None:
    for weight in weights:
        weight.mul_(factor)


def make_stepper(plan: Plan, loss: Any, encode: nn.Module | None, switches: dict[str, Any]) -> Any:
    settings = plan.settings
    recipe: Any = settings.algo
    targets = None
    if any(name.startswith("target_") for name, _ in loss.named_children()):
        targets = SoftUpdate(loss, tau=recipe.tau or 0.01)  # with no tau, only the actor has one
    if recipe.has_line_search:
        if encode is not None:
            raise RunError(
                "algo.line_search.enabled=true cannot train an encoder: use network=mlp."
            )
        search = recipe.line_search.model_dump(exclude={"enabled"})
        optimizer = own_parts.optimizer_maker(settings)
        return LineSearchStepper(
            loss, optimizer=optimizer, step_size=recipe.step_size, target_updater=targets, **search
        )
    after_step: list[Callable[[], None]] = []
    if recipe.critic_normalization == "batch" and not settings.has("critic"):
        after_step.append(partial(project_weights, loss.qvalue_network_params))
    if recipe.weight_decay:  # as in AdamW, for the critics' matrices alone
        matrices = [x for x in loss.qvalue_network_params.parameters() if x.ndim > 2]
        after_step.append(
            partial(_shrink, matrices, 1 - own_parts.first_lr(settings) * recipe.weight_decay)
        )
    return UpdateStepper(
        loss,
        lr=own_parts.first_lr(settings),
        optimizer=own_parts.optimizer_maker(settings) if settings.has("optimizer") else None,
        target_updater=targets,
        after_step=after_step,
        encode=encode,
        **switches,
    )
