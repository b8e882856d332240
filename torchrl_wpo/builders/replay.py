"""Building the replay buffer of an off-policy run."""

from typing import Any

import torch

from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.agent.observations import image_dtype
from torchrl_wpo.config.schema import Config
from torchrl_wpo.data.images import ImagePool, ReplayImages
from torchrl_wpo.data.replay import Replay, check_room
from torchrl_wpo.data.sequences import ReplaySequences


def make_replay(
    cfg: Config, agent: Agent, device: torch.device
) -> tuple[Replay, ReplayImages | None, ReplaySequences | None]:
    """The buffer, what holds its images if it has any, and what draws sequences if need be."""
    algo: Any = cfg.algo
    readers = [view.observations for view in agent.views]
    leaves = {key: leaf for reader in readers for key, leaf in reader.image_leaves.items()}
    action = agent.actions.dimensions + 2 * len(agent.actions.classes)  # an index has 8 bytes
    numbers = 2 * sum(reader.size for reader in readers) + action + agent.memory_size
    channels = sum(leaf.image_shape[0] for leaf in leaves.values())
    replay = Replay(
        algo.replay_size, 4 * (numbers + 1) + 16 * channels + 10, device, algo.replay_recency
    )
    images = sequences = None
    if leaves:
        pools = {k: ImagePool(*x.image_shape[1:], image_dtype(x)) for k, x in leaves.items()}
        frame = sum(x.size // x.stack * image_dtype(x).itemsize for x in leaves.values())
        # The pools take memory only as they fill, so a short run may have a large buffer.
        filled = min(algo.replay_size, cfg.total_frames // cfg.env.action_repeat)
        check_room(algo.replay_size, filled * frame, torch.device("cpu"))
        images = ReplayImages(replay, pools)
    if agent.memory_size:
        sequences = ReplaySequences(replay, cfg.network.sequence_length, algo.n_steps, RESTART)
    return replay, images, sequences
