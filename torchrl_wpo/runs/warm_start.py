"""``init_from``: starting a new run from another run's networks."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import value_at
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs import masks
from torchrl_wpo.envs.spaces import ObservationField, Spaces
from torchrl_wpo.envs.statistics import Statistics, check_wrappers
from torchrl_wpo.learners.base import Attribute, Learner
from torchrl_wpo.learners.families import FAMILIES
from torchrl_wpo.learners.log_linear import learner_of
from torchrl_wpo.migrations import (
    read_spaces,
    upgrade_loss_state,
    upgrade_policy_state,
    upgrade_warm_start,
)
from torchrl_wpo.runs.config import Config
from torchrl_wpo.runs.saved_run import SavedRun

_log = logging.getLogger(__name__)
_CRITICS = ("qvalue_network_params.", "critic_network_params.", "critic_objective.")
_WITH_THE_CRITIC = ("critic_encoder", "rewards", "returns")
_SHAPES = ("actor_hidden", "critic_hidden", "critic_normalization", "critic_bins")
# Settings that may explain a difference between two networks' weights.
_POLICY_KEYS = (
    "algo.actor_hidden algo.normalize_observations network.channels network.image_features "
    "network.memory_size network.encoder"
)
_CRITIC_KEYS = (
    "algo.critic_hidden algo.critic_normalization algo.critic_bins network.critic "
    "algo.loss.loss_function algo.loss.num_qvalue_nets env.critic_observations"
)


class _State:
    """Takes a component's state out of a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.values = state_dict


class WarmStart:
    """The run that ``cfg.init_from`` names. Nothing that its config names is imported."""

    def __init__(self, cfg: Config) -> None:
        self._cfg, self._folder = cfg, SavedRun(str(cfg.init_from))
        self._folder.require_checkpoint("init_from")
        self._old = self._folder.read_config()
        self._check_meaning()
        # The stored weights keep their meaning, and give each auto that decides on a shape.
        cfg.stored_as = [x for x in self._old.stored_as if x != "second_episodes"]
        old = self._old.algo.model_dump()
        new = cfg.algo.model_dump(include=set(_SHAPES))
        taken = {key: old[key] for key, x in new.items() if x in ("auto", ["auto", "auto"])}
        cfg.algo = cfg.algo.model_copy(update=taken)
        self._agent, self._learner = _State(), _State()
        self.statistics: Statistics = {}
        parts = {"agent": self._agent, "learner": self._learner}
        self._folder.checkpoints.load(parts | {"statistics": Attribute(self, "statistics")})
        self._same_views = True

    def _misfit(self, reason: str) -> RunError:
        return RunError(f"init_from={self._cfg.init_from} does not fit: {reason}.")

    def _check_meaning(self) -> None:
        """Weights of the same shapes can still stand for another policy."""
        old, new = self._old, self._cfg
        if learner_of(old).algorithms != learner_of(new).algorithms:
            raise self._misfit(
                f"algo={old.algo.name} there and algo={new.algo.name} here build their policies "
                "from different layers"
            )
        if FAMILIES[old.policy.name].make is not FAMILIES[new.policy.name].make:
            raise self._misfit(f"it has policy={old.policy.name}, not policy={new.policy.name}")
        for key in ("limit", "max_condition"):  # the weights have their meaning only with these
            if (before := getattr(old.policy, key)) != getattr(new.policy, key):
                _log.warning(f"The weights from init_from come with policy.{key}={before}.")
                setattr(new.policy, key, before)
        for key, value in new.policy.model_dump(exclude={"name", "block_fisher"}).items():
            if (before := getattr(old.policy, key, None)) != value:
                raise self._misfit(f"policy.{key} is {before} there, and {value} here")

    def spaces(self, new: Spaces, env: Any) -> Spaces:
        """The new run's spaces, with observations measured as the old run measured them."""
        check_wrappers(env, self.statistics)
        asked, repeat = self._cfg.env, self._old.env.action_repeat
        is_plain = asked.frame_stack == 1 and not (asked.observations or asked.critic_observations)
        stored = read_spaces(self._folder.checkpoints.spaces())
        if stored is not None and stored.mask is None and any(x.source for x in new.fields):
            _log.warning("The run in init_from read no mask, so its weights leave no room for one.")
            new = replace(new, fields=tuple(x for x in new.fields if not x.source), mask=None)
        old, new = upgrade_warm_start(stored, new, env, repeat, is_plain=is_plain)
        new = self._in_the_order_of(old, new)
        before, now = ([field for field in spaces.fields if field.actor] for spaces in (old, new))
        if [x.layout for x in before] != [x.layout for x in now]:
            told = (", ".join(map(str, fields)) for fields in (before, now))
            raise self._misfit("its policy reads {}, and this one reads {}".format(*told))
        actions = [ActionWriter(spaces.action) for spaces in (old, new)]
        if len({(action.dimensions, action.classes, action.bounded) for action in actions}) > 1:
            raise self._misfit(
                f"its action is {_action_of(old)}, and this one is {_action_of(new)}"
            )
        there, here = ([x.layout for x in spaces.fields if x.critic] for spaces in (old, new))
        self._same_views = there == here and old.is_asymmetric == new.is_asymmetric
        taken = dict(zip(now, before, strict=True))
        if self._same_views:
            taken = dict(zip(new.fields, old.fields, strict=True))
        fields = tuple(_measured_like(field, taken.get(field, field)) for field in new.fields)
        return replace(new, fields=fields, variance_floor=old.variance_floor)

    def _in_the_order_of(self, old: Spaces, new: Spaces) -> Spaces:
        """The new spaces, with an action whose named parts come in the old policy's order."""
        action = new.action.in_the_order_of(old.action)
        if action == new.action:
            return new
        if masks.goes_by_order(new):
            raise self._misfit("the action's keys, and so its mask's flags, have another order")
        root = masks.root_in(new.mask_fields)
        mask = masks.describe(new.fields, root, action) if root else None
        return replace(new, action=action, mask=mask)

    def load_policy(self, agent: Agent) -> None:
        """The action's bounds stay those of the new environment."""
        own = ("actions.",) if self._same_views else ("actions.", "privileged.")
        old, new = (
            {key: value for key, value in state.items() if not key.startswith(own)}
            for state in (self._agent.values, agent.state_dict())
        )
        old = upgrade_policy_state(old, new)
        if reason := _difference(old, new):
            raise self._misfit(f"the policy's {reason}{self._settings_apart(_POLICY_KEYS)}")
        agent.load_state_dict(old, strict=False)
        agent.statistics = self.statistics

    def load_critic(self, learner: Learner) -> None:
        """Take the critics, their targets and the scales of their values, if they fit."""
        saved, state = self._learner.values, learner.components["learner"].state_dict()
        saved["loss"] = upgrade_loss_state(saved["loss"], learner.loss)
        old, new = map(_critic_state, (saved, state))
        reason = _difference(old, new) if self._same_views else "observations differ"
        if reason:
            _log.warning(
                f"Only the policy is taken from init_from={self._cfg.init_from}, since the "
                f"critic's {reason}{self._settings_apart(_CRITIC_KEYS)}."
            )
            return
        for key in state["loss"]:
            if (source := key.removeprefix("target_")).startswith(_CRITICS):
                state["loss"][key] = saved["loss"].get(source, state["loss"][key])
        if "rewards" in state:  # then α is a share of the rewards' scale, and nobody chose it
            state["loss"]["log_alpha"] = saved["loss"]["log_alpha"]
        learner.loss.load_state_dict(state["loss"])
        for name in set(_WITH_THE_CRITIC) & set(state) & set(saved):
            learner.parts[name].load_state_dict(saved[name])

    def _settings_apart(self, keys: str) -> str:
        apart = []
        configs = self._old.model_dump(), self._cfg.model_dump()
        for key in ["network.name", *keys.split()]:
            before, now = (value_at(values, key, ...) for values in configs)
            undecided = (...,) if key == "network.name" else (..., "auto")
            if before != now and not any(x in undecided for x in (before, now)):
                apart.append(f"{key} is {before} there, and {now} here")
        return f" ({'; '.join(apart)})" if apart else ""


def _measured_like(field: ObservationField, old: ObservationField) -> ObservationField:
    dtype = old.dtype if old.origin and field.dtype != "float64" else field.dtype
    return replace(
        field, origin=old.origin, unit=old.unit, dtype=dtype, per_element=old.per_element
    )


def _action_of(spaces: Spaces) -> str:
    unbounded = None in spaces.action.low + spaces.action.high
    return f"{spaces.action} with no bounds" if unbounded else str(spaces.action)


def _critic_state(learner: Mapping[str, Any]) -> dict[str, Any]:
    # A scalar critic's output means another value if it has a range.
    starts = (*_CRITICS[:2], "critic_objective.radius")
    weights = {key: x for key, x in learner["loss"].items() if key.startswith(starts)}
    return weights | {f"encoder.{k}": x for k, x in learner.get("critic_encoder", {}).items()}


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """The first tensor that the two states do not have alike, in words."""
    for key in {**new, **old}:
        there, here = (
            f"of shape {list(getattr(state[key], 'shape', ()))}" if key in state else "missing"
            for state in (old, new)
        )
        if there != here:
            return f"{key} is {there} there, and {here} here"
    return None
