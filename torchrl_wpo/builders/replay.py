"""Building the replay buffer of an off-policy run."""

from typing import Any

import torch

from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.agent.observations import image_dtype
from torchrl_wpo.config.schema import Config
from torchrl_wpo.data.images import ImagePool, ReplayImages
from torchrl_wpo.data.replay import RecencySampler, Replay, check_room
from torchrl_wpo.data.sequences import SequenceSampler


def make_replay(cfg: Config, agent: Agent) -> tuple[Replay, ReplayImages | None]:
    """The buffer, and what holds its images if it has any. Both must fit in memory."""
    algo: Any = cfg.algo
    readers = [view.observations for view in agent.views]
    images = {key: field for reader in readers for key, field in reader.image_fields.items()}
    action = agent.actions.dimensions + 2 * len(agent.actions.classes)  # an index has 8 bytes
    numbers = 2 * sum(reader.size for reader in readers) + action + agent.memory_size
    channels = sum(field.image_shape[0] for field in images.values())
    row_bytes = 4 * (numbers + 1) + 16 * channels + 10
    # A run is rounded up to a batch, and a batch to a step of every copy.
    steps = cfg.total_frames // cfg.env.action_repeat + 2 * algo.frames_per_batch
    planned = min(algo.replay_size, steps)
    check_room(algo.replay_size, planned * row_bytes, agent.device)

    sampler = RecencySampler(algo.replay_recency)
    if agent.memory_size:
        length = cfg.network.sequence_length
        sampler = SequenceSampler(algo.replay_recency, length, algo.n_steps, RESTART)
    replay = Replay(algo.replay_size, planned, agent.device, sampler)
    if not images:
        return replay, None

    frame_bytes = sum(x.size // x.stack * image_dtype(x).itemsize for x in images.values())
    check_room(algo.replay_size, planned * frame_bytes, torch.device("cpu"))
    pools = {key: ImagePool(*x.image_shape[1:], image_dtype(x)) for key, x in images.items()}
    return replay, ReplayImages(replay, pools)
