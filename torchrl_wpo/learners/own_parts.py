"""Fitting the user's own loss, optimiser and TorchRL networks into a recipe."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, unravel_key
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss, LossModule, PPOLoss, SACLoss

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import as_list, maker
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.learners.custom_networks import redraw_copies
from torchrl_wpo.learners.plan import Plan
from torchrl_wpo.learners.settings import Settings, option


def _accepted(kind: type) -> dict[str, Any]:
    """The default of each keyword that a class takes, or passes on to its bases."""
    found: dict[str, Any] = {}
    for function in filter(None, (vars(base).get("__init__") for base in kind.__mro__)):
        parameters = inspect.signature(function).parameters.values()
        found = {x.name: x.default for x in parameters} | found
        if not any(x.kind is x.VAR_KEYWORD for x in parameters):
            break
    return found


class LossMaker:
    """Makes the user's loss, or else the ``usual`` class, with the keywords of ``algo.loss``.

    Attributes:
        kind: the class.
        keywords: those of the config, and over them those of a partial.
        accepted: the default of each keyword that it takes.
    """

    def __init__(self, settings: Settings, usual: type) -> None:
        make = settings.part("loss") or usual
        self.kind = getattr(make, "func", make)
        if not (inspect.isclass(self.kind) and issubclass(self.kind, LossModule)):
            raise RunError(
                "loss must be a subclass of LossModule or a partial of one, since the learner "
                f"gives it the networks and its keywords: got {self.kind!r:.80}. For a loss that "
                "is already made, use UpdateStepper."
            )
        self.accepted = _accepted(self.kind)
        stock = ClipPPOLoss if issubclass(usual, PPOLoss) else SACLoss
        self._section, self._stock = settings.algo.loss, _accepted(stock)
        self.keywords = settings.algo.loss.model_dump(exclude={"_target_"})
        self._shipped = option("algo", settings.algo.name)["loss"]
        for name, value in self.keywords.items():
            if isinstance(value, dict) and "_target_" in value:
                self.keywords[name] = maker(f"algo.loss.{name}", value)()
        if isinstance(make, partial):
            make, self.keywords = partial(make.func, *make.args), self.keywords | make.keywords
        self._make = make

    def __call__(self, actor: Any, critic: Any, **offered: Any) -> Any:
        """It is given all of the user's keywords, and those of the recipe's that it takes."""
        for name, value in self._shipped.items():  # which suit the usual class, and no other
            if name in self.keywords and self.keywords[name] == value:
                offered[name] = self.keywords.pop(name)
        keywords = {name: value for name, value in offered.items() if name in self.accepted}
        for name, value in self.keywords.items():  # Hydra reads 1e3 as a float
            is_count = type(self.accepted.get(name)) is int and isinstance(value, float)
            keywords[name] = int(value) if is_count and value.is_integer() else value
        unknown = [name for name in self.keywords if name not in self.accepted]
        try:
            loss = self._make(actor, critic, **keywords)
        except (TypeError, ValueError) as error:
            if (name := str(error).partition(" ")[0]) in self.keywords:  # as our checks begin
                raise RunError(
                    f"algo.loss.{name}={keywords[name]!r} is not valid: {error}"
                ) from error
            if not unknown:
                raise
            loss = None
        # PPOLoss passes over a keyword that it does not know.
        if ignored := [name for name in unknown if not hasattr(loss, name)]:
            raise RunError(
                f"algo.loss.{ignored[0]} is not a config key: {self.kind.__name__} takes no such "
                "keyword."
            )
        # A saved config then holds every number and name on which the loss's own step depends.
        for name, default in self.accepted.items():
            if isinstance(default, int | float | str) and name not in (*keywords, *self._stock):
                setattr(self._section, name, default)
        return loss


def first_lr(settings: Settings) -> float:
    """An optimiser's own keyword takes the place of ``algo.lr``."""
    own = getattr(settings.objects.get("optimizer"), "keywords", settings.algo.optimizer)
    return own.get("lr", settings.algo.lr) if isinstance(own, dict) else settings.algo.lr


def optimizer_maker(settings: Settings, **of_adam: Any) -> Callable[[list[Tensor]], Any]:
    """Makes the user's optimiser, or else Adam with these keywords, from a list of weights."""
    make = settings.part("optimizer") or partial(torch.optim.Adam, **of_adam)
    if not callable(make):
        raise RunError(
            "optimizer must be a class or a partial, such as partial(torch.optim.AdamW, "
            f"weight_decay=0.01), since it is given the weights: got {type(make).__name__}."
        )
    return partial(make, lr=first_lr(settings))


@torch.no_grad()
def checked_networks(plan: Plan) -> Any:
    """Size and place the user's networks on the task's own keys, and return any such actor."""
    actor, critics = plan.on_own_keys("actor"), as_list(plan.on_own_keys("critic"))
    if not (networks := as_list(actor) + critics):
        return None
    if plan.env is None:
        raise RunError(
            "fit takes an actor or a critic as a plain torch.nn.Module, which is given the "
            "standardised observation. For a TensorDictModule, use a learner in your own loop."
        )
    has_images = any(field.image for field in plan.layout.spaces.fields)
    if not (actor and critics) and (has_images or plan.settings.has("encoder")):
        raise RunError(
            "Our actor and our critic share an encoder, so give both of yours or neither."
        )
    if actor and plan.settings.algo.model_dump().get("search_frames"):
        raise RunError("search_frames needs the learner's own policy, and not your actor.")
    if actor and not plan.settings.has("loss") and not hasattr(actor, "get_dist"):
        raise RunError("actor must be a ProbabilisticActor, since this loss needs a distribution.")
    example = plan.env.fake_tensordict().to(plan.device)
    for network in networks:
        if missing := [key for key in network.in_keys if key not in example]:
            raise RunError(f"Your network reads {missing[0]!r}, which the environment lacks.")
        if any(map(nn.parameter.is_lazy, network.to(plan.device).parameters())):
            network(example.clone())
    return actor


def keys_read(plan: Plan, loss: Any) -> set[NestedKey]:
    """The keys of a batch that the user's loss and networks ask for."""
    networks = as_list(plan.on_own_keys("actor")) + as_list(plan.on_own_keys("critic"))
    keys = {key for network in networks for key in network.in_keys}
    keys |= {unravel_key(("next", key)) for key in keys}
    if actor := plan.on_own_keys("actor"):
        keys |= {*plan.layout.action_keys, *getattr(actor, "log_prob_keys", ())}
    return keys | set(loss.in_keys) if plan.settings.has("loss") else keys


def value_key(critic: Any) -> NestedKey:
    """Where a critic writes its value. It may write other things too, such as its features."""
    named = [key for key in critic.out_keys if "".join(key).endswith("_value")]
    return (named or critic.out_keys)[-1]


def own_critics(plan: Plan, count: int) -> list[Any]:
    """The user's list of critics, or that many copies of one, each with weights of its own."""
    given = plan.on_own_keys("critic")
    if isinstance(given, list | tuple):
        return list(given)
    critics = [copy.deepcopy(given) for _ in range(count)]
    redraw_copies(critics)
    return critics


class _Translates(nn.Module):
    """Turns the parts of the policy's action into the environment's arrays, or those back."""

    def __init__(self, actions: ActionWriter, to_env: bool) -> None:
        super().__init__()
        self._held, self._to_env = [actions], to_env  # out of the critics' state

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        (actions,) = self._held
        if self._to_env:
            return tuple(actions.action.unpacked(actions(actions.join(arrays))))
        return tuple(actions.split(actions.read(*arrays)))


def for_the_actor(critic: Any, plan: Plan, agent: Agent) -> Any:
    """The critic, taking the action as the actor gives it, where only one is the user's."""
    ours, theirs = agent.action_keys, plan.layout.action_keys
    to_env = bool(plan.on_own_keys("critic"))
    sources, goals = (ours, theirs) if to_env else (theirs, ours)
    if to_env == bool(plan.on_own_keys("actor")) or not set(goals) & set(critic.in_keys):
        return critic
    translation = TensorDictModule(_Translates(agent.actions, to_env), sources, goals)
    return TensorDictSequential(translation, critic, selected_out_keys=critic.out_keys)
