"""Images and sequences come out of the replay as they went in."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from torchrl_wpo.data.images import ImagePool, ReplayImages
from torchrl_wpo.data.replay import Replay
from torchrl_wpo.data.sequences import ReplaySequences

CPU = torch.device("cpu")


def picture(numbers):
    """Two channels, of which the second recurs as the next picture's first."""
    return (
        (numbers[:, None] + torch.arange(2))[..., None, None].expand(-1, -1, 3, 3).to(torch.uint8)
    )


@given(st.integers(4, 20), st.lists(st.integers(1, 4), min_size=1, max_size=30), st.integers(0, 30))
def test_every_row_keeps_its_images_through_overwrites_and_a_save(capacity, sizes, saved_at):
    def parts():
        replay = Replay(capacity, 1, CPU)
        return replay, ReplayImages(replay, {"image": ImagePool(3, 3, torch.uint8)})

    (replay, images), written = parts(), 0
    for number, size in enumerate(sizes):
        if number == saved_at:
            states = replay.state_dict(), images.state_dict()
            replay, images = parts()
            replay.load_state_dict(states[0])
            images.load_state_dict(states[1])
        numbers, written = torch.arange(written, written + size), written + size
        values = {"action": numbers, "image": picture(numbers)}
        rows = TensorDict(values | {"next": {"image": picture(numbers + 1)}}, [size])
        images.pack(rows)
        replay.extend(rows)
    rows = images.unpack(replay.rows(torch.arange(len(replay))))
    assert rows["action"].tolist() == list(range(written))[-capacity:]
    assert torch.equal(rows["image"], picture(rows["action"]))
    assert torch.equal(rows["next", "image"], picture(rows["action"] + 1))
    assert len(images.pools["image"]) <= 2 * capacity + 10


@given(st.integers(1, 4), st.lists(st.integers(1, 5), min_size=1, max_size=8), st.integers(20, 60))
def test_a_sequence_follows_one_environment_in_time(envs, batches, capacity):
    replay, time = Replay(capacity, 1, CPU), 0
    sequences = ReplaySequences(replay, 6, 1, "restart")
    for steps in batches:
        lanes = torch.arange(envs)[:, None].expand(envs, steps)
        values = {"action": 1000 * lanes + time + torch.arange(steps)}
        rows = TensorDict(values | {"restart": torch.zeros(envs, steps, 1).bool()}, [envs, steps])
        sequences.link(rows, lanes)
        replay.extend(rows.reshape(-1))
        time += steps
    drawn = sequences.draw(50)
    assert torch.equal(drawn["action"].diff(), 1 - drawn["restart"][:, 1:, 0].long())
