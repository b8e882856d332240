"""Running a loss's actor on a batch."""

from contextlib import nullcontext
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

from torchrl_wpo._torch.contexts import bound
from torchrl_wpo.objectives.adapters.actor_reader import ActorOutput, ActorReader
from torchrl_wpo.objectives.adapters.chunks import map_chunks
from torchrl_wpo.objectives.policy import FactoredPolicy


class Actor:
    """A loss's actor on one batch, as TorchRL's losses run it: in its own mode and precision.

    It reads the loss's settings anew, and leaves the batch as it is. With ``target``, it runs on
    the target's weights.
    """

    def __init__(self, loss: Any, batch: TensorDictBase, *, target: bool = False) -> None:
        self.reader: ActorReader = loss._reader
        self.network, self.batch = self.reader.network, batch
        self._params = loss.target_actor_network_params if target else loss.actor_network_params
        self._key, self._fisher_options = loss.tensor_keys.action, loss._fisher_options
        self._chunk_size = loss.chunk_size
        # These are the exploration types under which SACLoss and PPOLoss run an actor.
        for_wpo = self.reader.for_wpo
        self._exploration = ExplorationType.RANDOM if for_wpo else loss.deterministic_sampling_mode

    def policy(self) -> FactoredPolicy:
        """Return the policy in the batch's states."""
        if self._chunk_size is None:
            output = self._run(self.batch)
        else:
            outputs = map_chunks(self._run, self.batch, self._chunk_size, self.network)
            output = self.reader.join(self.batch, outputs)
        return self.reader.read(output, self._key, self._fisher_options)

    def active(self) -> Any:
        """Return the context in which to use the policy, which may read the weights itself."""
        return bound(self.network, self._params) if self.reader.may_hide_weights else nullcontext()

    def _run(self, batch: TensorDictBase) -> ActorOutput:
        with bound(self.network, self._params), set_exploration_type(self._exploration):
            return self.reader.run(batch)
