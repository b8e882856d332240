"""Building the loss and the stepper of ``trpo``, ``npg``, ``ppo`` and the log-linear algorithms."""

from typing import Any

from torchrl.objectives import ClipPPOLoss

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.learners import own_parts
from torchrl_wpo.learners.own_parts import LossMaker
from torchrl_wpo.learners.plan import Plan
from torchrl_wpo.learners.recipes import MANY_ACTIONS, NaturalRecipe, check_activations
from torchrl_wpo.objectives import NPGLoss
from torchrl_wpo.objectives.surrogate import AUTO_CLIP
from torchrl_wpo.trainers.line_search import LineSearchStepper
from torchrl_wpo.trainers.update import UpdateStepper

_CHUNK_ROWS = 2**14  # on a CPU, the activations of more rows are slow to allocate and to read


def _make_loss(make: LossMaker, plan: Plan, agent: Agent, critic: Any, **offered: Any) -> Any:
    offered |= {"entropy_bonus": bool(make.keywords.get("entropy_coeff")), "loss_critic_type": "l2"}
    loss = make(plan.on_own_keys("actor") or agent.actor(), critic, **offered).to(plan.device)
    if critic is not None and (key := own_parts.value_key(critic)) != "state_value":
        loss.set_keys(value=key)
    return loss


def natural_stepper(plan: Plan, agent: Agent, critic: Any) -> LineSearchStepper:
    recipe: Any = plan.settings.algo
    make = LossMaker(plan.settings, NPGLoss)
    if not issubclass(make.kind, NPGLoss):
        raise RunError(
            f"algo={recipe.name} takes natural steps, and {make.kind.__name__} is no NPGLoss: use "
            "algo=ppo, which moves the actor with an optimiser."
        )
    steps, offered = 1, dict[str, Any](log_explained_variance=False)
    if isinstance(recipe, NaturalRecipe):
        steps, options = recipe.epochs * recipe.minibatches, recipe.line_search.model_dump()
        options |= {
            "backtrack": options.pop("enabled"),
            "critic_batch_size": recipe.critic_batch_size,
        }
        if plan.device.type == "cpu" and not agent.memory_size:
            options["chunk_size"] = _CHUNK_ROWS
        if steps > 1:  # nothing else keeps the later steps near the policy that acted
            offered["clip_epsilon"] = 0.3 if recipe.loss.fisher == "kfac" else AUTO_CLIP
        if recipe.loss.fisher == "kfac" and agent.actions.dimensions >= MANY_ACTIONS:
            offered["damping"] = 1.0
    else:
        options = {"backtrack": recipe.backtrack}
        make.keywords["regression"] = "q_npg" if recipe.name == "q_npg" else "npg"
    growth = 1 / recipe.gamma if recipe.schedule == "geometric" else 1.0  # in each batch
    return LineSearchStepper(
        _make_loss(make, plan, agent, critic, **offered),
        optimizer=own_parts.optimizer_maker(plan.settings, fused=True),
        critic_steps=recipe.critic_steps,
        step_size=recipe.step_size,
        growth=growth ** (1 / steps),
        **options,
    )


def ppo_stepper(plan: Plan, agent: Agent, critic: Any) -> UpdateStepper:
    """TorchRL's own loss, as a baseline. It follows a switch of ``update`` only if that is true."""
    settings = plan.settings
    recipe: Any = settings.algo
    check_activations(recipe.batch_size, [*recipe.actor_hidden, *recipe.critic_hidden])
    switches: dict[str, Any] = {name: value is True for name, value in settings.update}
    make = LossMaker(settings, ClipPPOLoss)
    return UpdateStepper(
        _make_loss(make, plan, agent, critic),
        lr=own_parts.first_lr(settings),
        optimizer=own_parts.optimizer_maker(settings) if settings.has("optimizer") else None,
        max_grad_norm=recipe.max_grad_norm,
        **switches,
    )
