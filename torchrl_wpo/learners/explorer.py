"""The policy as a collector calls it, and the search that may take its place."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, exploration_type

from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.geometry.shapes import where_rows

_LONGEST_HOLD, _LONGEST_TURN = 40, 1000
CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""
SEARCHED = "searched"
"""The key of whether the search has acted in a step's episode, if the run has a search."""
DRAWN = "drawn"
"""The key of whether the policy explored."""


class Search(nn.Module):
    """Takes the policy's place in every other episode of each copy. Half of them begin with one.

    In a long episode, the turn also changes after every thousand steps.

    Fresh draws cancel one another, so they seldom take a slow system far from its start. So each is
    held, for ``n`` steps with a probability in proportion to ``n^-1.5``.

    Args:
        frames: how long it lasts, with the policy's turns.

    Attributes:
        active: whether it is on. It is a tensor, so that it reaches a collector's workers.
    """

    active: Tensor

    def __init__(self, frames: int) -> None:
        super().__init__()
        self._frames = frames
        self.register_buffer("active", torch.tensor(True))
        # For each copy: whether its turn is the search's, the steps of that turn, whether the
        # search has acted in its episode, the action that is held, and for how many more steps.
        self._copies: tuple[Tensor, ...] | None = None

    def follow(self, searched_frames: int) -> None:
        self.active.fill_(searched_frames < self._frames)

    def forward(self, own: Tensor, fresh: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Each copy's action, and whether the search has acted in its episode.

        Args:
            own: the policy's actions.
            fresh: random ones.
            starts: whether each copy's episode starts now.
        """
        odds = torch.arange(1, _LONGEST_HOLD + 1, device=own.device) ** -1.5
        steps = torch.multinomial(odds, len(own), replacement=True)
        if self._copies is None or len(self._copies[0]) != len(own):
            is_even = torch.arange(len(own), device=own.device) % 2 == 0
            self._copies = is_even, 0 * steps, is_even, fresh, steps
        has_turn, age, has_acted, held, left = self._copies
        changes, holds = starts | (age == _LONGEST_TURN), (left > 0) & ~starts
        has_turn, age = has_turn ^ changes, age.masked_fill(changes, 0) + 1
        acts = has_turn & bool(self.active)
        has_acted = acts | (has_acted & ~starts)
        held, left = where_rows(holds, held, fresh), torch.where(holds, left - 1, steps)
        self._copies = has_turn, age, has_acted, held, left
        return where_rows(acts, held, own), has_acted


class Explorer(TensorDictModuleBase):
    """Under ``ExplorationType.RANDOM``, draws an action and records what a learner needs of it.

    Under any other type, it gives the likeliest action of the agent's running average.

    Args:
        agent: the latest policy.
        average: the one that is evaluated, if that is another.
        layout: where the environment keeps its observations and its action.
        recorded: what to record beside the action: ``DRAWN``, any of the agent's keys of
            log-probabilities, and any of the spaces' keys of observations, which are then stacked.
        search: puts random actions in the place of some of the agent's.

    Attributes:
        prefix: keeps what it records apart from the environment's keys, and from another team's.
        recorded: the keys of what it records, without that prefix.
        last_step: the TensorDict in which it last explored, where the step's outcome then lands.
    """

    def __init__(
        self,
        agent: Agent,
        average: Agent | None,
        layout: EnvLayout,
        recorded: list[str],
        search: Search | None,
    ) -> None:
        super().__init__()
        self.agent, self.average, self.layout, self.search = agent, average, layout, search
        self.prefix = "_".join(["torchrl_wpo", *layout.team.path, ""])
        self.recorded = [*recorded, CHOICE]
        if agent.memory_size:
            self.recorded += [MEMORY, RESTART]
        if search is not None:
            self.recorded.append(SEARCHED)
        self.in_keys = layout.observation_keys
        self.out_keys = [*layout.action_keys, *(self.prefix + key for key in self.recorded)]
        self.last_step: TensorDictBase | None = None
        self._stacks: list[Tensor] | None = None
        self._memory: Tensor | None = None

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        agent, read, layout = self.agent, self.agent.observations, self.layout
        arrays = layout.observations(tensordict, device=agent.device)
        if exploration_type() is not ExplorationType.RANDOM:
            return self._write_likeliest(tensordict, (self.average or agent)(*read.select(arrays)))
        if agent.has_past or self.search is not None:
            starts = self._starts(tensordict, arrays[0])
            arrays = self._stacks = pushed(layout.spaces.fields, self._stacks, arrays, starts)
        record = dict(zip(layout.spaces.keys, arrays, strict=True))

        arrays = read.select(arrays)
        # A NaN would crash the sampling here. The check of the batch names it instead.
        flat, *images = (x.nan_to_num(0, 0, 0) for x in (read(*arrays), *read.images(*arrays)))
        read.check(flat)
        if agent.memory_size:
            if self._memory is None:
                self._memory = flat.new_zeros(len(flat), agent.memory_size)
            record[RESTART] = starts.unsqueeze(-1)
            record[MEMORY] = self._memory = self._memory.masked_fill(record[RESTART], 0)
        distributions, self._memory = agent.distributions(flat, images, self._memory)
        choice = agent.sample(distributions)
        if self.search is not None:
            choice, record[SEARCHED] = self.search(
                choice, agent.actions.random_like(choice), starts
            )
        record[CHOICE] = choice
        if DRAWN in self.recorded:
            record[DRAWN] = flat.new_ones(len(flat), dtype=torch.bool)
        if agent.log_prob_keys[0] in self.recorded:
            record |= agent.log_probs(distributions, choice)

        for key in self.recorded:
            tensordict.set(self.prefix + key, layout.with_batch_of(tensordict, record[key]))
        return layout.write_action(tensordict, agent.actions(choice))

    def _write_likeliest(self, tensordict: TensorDictBase, action: Tensor) -> TensorDictBase:
        """A collector keeps only the keys that a first call writes, and that does not explore."""
        actions, no = self.agent.actions, action.new_zeros(len(action), dtype=torch.bool)
        blanks = {CHOICE: actions.read(*actions.action.unpacked(action)), DRAWN: no, SEARCHED: no}
        blanks |= dict.fromkeys(self.agent.log_prob_keys, no.float())
        for key in blanks.keys() & self.recorded:
            tensordict.set(self.prefix + key, self.layout.with_batch_of(tensordict, blanks[key]))
        return self.layout.write_action(tensordict, action)

    def _starts(self, tensordict: TensorDictBase, rows: Tensor) -> Tensor:
        """Whether each row is the first of an episode."""
        before, self.last_step = self.last_step, tensordict
        if before is None or before.shape != tensordict.shape or "next" not in before:
            return rows.new_ones(len(rows), dtype=torch.bool)
        return self.layout.outcome(before.get("next"))[1].to(rows.device)
