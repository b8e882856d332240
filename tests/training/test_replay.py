"""What the replay buffer stores, and what the updates are given from it."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import Drift
from commands import CLOCK, NO_UPDATES, NUMBERED, QUICK, TINY, resume, run
from folders import pieces, replay
from tensordict import TensorDict
from torch import nn
from toy_envs import Clock, Numbered

from torchrl_wpo import WPOLoss, fit

RAW = ["algo.normalize_observations=false", "update.bfloat16=false", "eval.interval=1e6"]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("truncate", [False, True])
def test_replay_holds_every_raw_step_and_joins_no_episodes(n, truncate, tmp_path):
    env = [CLOCK, f"+env.kwargs.truncate={truncate}"]
    run(tmp_path, *TINY, *env, f"algo.n_steps={n}", "algo.gamma=1")
    rows = replay(tmp_path)
    time, later = rows["observation"], rows["next", "observation"]
    assert len(rows) == 300  # the warm-up included
    assert torch.equal(later, (time + n).clamp_max(5))
    assert torch.equal(rows["next", "reward"], later - time)
    assert torch.equal(rows["steps_to_next_obs"], (later - time)[:, 0].long())
    assert torch.equal(rows["next", "terminated"], (later == 5) & (not truncate))


def test_total_frames_may_be_below_the_warm_up(tmp_path):
    assert run(tmp_path, *QUICK, "total_frames=200")["frames"] == 200
    assert len(replay(tmp_path)) == 200


def test_a_batch_that_overflows_the_replay_gets_a_warning(tmp_path, capfd):
    run(tmp_path, *TINY, "algo.replay_size=50", "total_frames=100")
    assert "never learned from" in capfd.readouterr().err


def test_a_full_replay_goes_on_overwriting_its_oldest_rows_after_a_resume(tmp_path):
    run(tmp_path, *NO_UPDATES, NUMBERED, "env.num_envs=1", "algo.replay_size=250")
    before = replay(tmp_path)["observation"]
    assert (before[:, 1].diff() == 1).all()
    resume(tmp_path, "total_frames=400")
    after = replay(tmp_path)["observation"]
    assert torch.equal(after[:150], before[100:])
    assert (after[150:, 0] > before[0, 0]).all()
    assert (after[150:, 1].diff() == 1).all()


class Ageing(Drift):
    """A hundred copies that show the steps since their reset."""

    def __init__(self):
        super().__init__(count=100, length=1000)

    def _reset(self, state):
        super()._reset(state)
        return TensorDict(position=self.age.repeat(1, 2), batch_size=self.batch_size)

    def _step(self, state):
        return super()._step(state).set("position", self.age.repeat(1, 2))


@pytest.mark.parametrize("written", [3, 4, 10])
@pytest.mark.parametrize(
    ("recency", "odds"), [(0, [1, 1, 1, 1]), (1, [1, 3, 5, 7]), (2, [1, 7, 19, 37])]
)
def test_newer_rows_are_drawn_more_often(written, recency, odds, before_each_call, tmp_path):
    """The buffer holds four batches of ten steps, and the updates follow the last batch."""
    ages = []
    before_each_call(WPOLoss, "forward", lambda _, batch: ages.append(batch["observation"][:, 0]))
    algo = {
        "frames_per_batch": 1000,
        "warmup_frames": 1000 * (written - 1),
        "replay_size": 4000,
        "replay_recency": recency,
        "batch_size": 4000,
        "updates_per_step": 0.01,
        "actor_interval": 1,
        "loss": {"loss_function": "l2"},
    }
    fit(Ageing, *TINY, *RAW, algo=algo, total_frames=1000 * written, folder=tmp_path)
    counts = (torch.cat(ages).long() // 10).bincount()
    assert counts[-4:].sum() == 40_000
    expected = torch.tensor(odds[:written])
    torch.testing.assert_close(counts[-4:] / 40_000, expected / expected.sum(), atol=0.01, rtol=0)


class Pictures(Clock):
    """Each picture has three channels, of which two recur in the next picture."""

    numbers = itertools.count()

    def __init__(self):
        super().__init__(length=10**6)
        self.observation_space = gym.spaces.Box(0, 255, (3, 16, 16), np.uint8)

    def observe(self):
        """A channel shows its number in base 256."""
        picture = np.zeros((3, 16, 16), np.uint8)
        picture[:, 0, 0], picture[:, 0, 1] = np.divmod(self.number + np.arange(3), 256)
        return picture

    def reset(self, **options):
        super().reset(**options)
        self.number = 1000 * (next(self.numbers) % 60)
        return self.observe(), {}

    def step(self, action):
        _, _, *flags = super().step(action)
        self.number += 1
        return self.observe(), float(self.number), *flags


class PictureReader(nn.Module):
    """An encoder whose features are the numbers of the three channels."""

    def forward(self, pictures):
        digits = (255 * pictures[:, :, 0, :2]).round()
        return 256 * digits[..., 0] + digits[..., 1]


@pytest.mark.parametrize(("capacity", "batch"), [(20, 2), (23, 10), (16, 16)])
def test_every_row_keeps_its_images_through_overwrites_and_a_resume(
    capacity, batch, before_each_call, tmp_path
):
    """The reward is the number of the next picture."""
    drawn = []
    before_each_call(WPOLoss, "forward", lambda _, rows: drawn.append(rows.detach().clone()))
    algo = {
        "replay_size": capacity,
        "frames_per_batch": batch,
        "warmup_frames": 0,
        "updates_per_step": 0.125,
        "actor_interval": 1,
    }
    overrides = [*TINY, *RAW, "env.num_envs=2", "total_frames=80"]
    fit(Pictures, *overrides, algo=algo, encoder=PictureReader(), folder=tmp_path)
    fit(resume=tmp_path, total_frames=160)
    rows = torch.cat(drawn)
    assert len(rows) == 20 * 16
    assert torch.equal(rows["next", "observation"], rows["next", "reward"] + torch.arange(3))
    assert torch.equal(rows["observation"], rows["next", "observation"] - 1)
    _, *slabs = pieces(tmp_path, "images")
    assert 0 < sum(len(piece["slab"]) for piece in slabs) <= 2 * capacity + 10 + 2 * batch


@pytest.mark.parametrize(("envs", "steps", "capacity"), [(1, 5, 20), (3, 1, 31), (4, 3, 50)])
def test_a_sequence_follows_one_environment_in_time(envs, steps, capacity, tmp_path):
    """Where its past has been overwritten, it starts again from the memory that was stored."""
    calls = []

    def keep(module, inputs, output):
        if isinstance(module, nn.GRUCell) and torch.is_grad_enabled():
            calls.append((*inputs, output))

    algo = {
        "replay_size": capacity,
        "frames_per_batch": envs * steps,
        "warmup_frames": 0,
        "updates_per_step": 0.1,
    }
    memory = ["network=gru", "network.memory_size=4", "network.sequence_length=6"]
    overrides = [*TINY, *RAW, *memory, f"env.num_envs={envs}", "total_frames=120"]
    with nn.modules.module.register_module_forward_hook(keep):
        fit(lambda: Numbered(length=10**6), *overrides, algo=algo, folder=tmp_path)
    assert len(calls) == 12 * 6
    rows, given, made = (torch.stack(x).unflatten(0, (12, 6)) for x in zip(*calls, strict=True))
    copy_change, step_change, _ = rows.diff(dim=1).unbind(-1)
    follows, repeats = step_change == 1, step_change == 0
    assert (copy_change == 0).all()
    assert (follows | repeats).all()
    assert follows.sum() > repeats.sum() > 0
    assert torch.equal(given[:, 1:][follows], made[:, :-1][follows])
    assert torch.equal(given[:, 1:][repeats], given[:, :-1][repeats])


class Broad(Clock):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(-1, 1, (10_000,))

    def reset(self, **options):
        super().reset(**options)
        return np.zeros(10_000, np.float32), {}

    def step(self, action):
        return np.ones(10_000, np.float32), *super().step(action)[1:]


def test_a_short_run_takes_memory_only_for_its_own_frames(tmp_path):
    sizes = ["algo.replay_size=1e7", "total_frames=200"]  # whole, that would need 745 GiB
    assert fit(Broad, *TINY, *sizes, folder=tmp_path).frames == 200
    assert len(replay(tmp_path)) == 200


def test_a_run_that_outgrows_its_plan_keeps_every_row_in_order(tmp_path):
    """A batch has a step of each copy, which is far more than was asked for."""
    sizes = ["env.num_envs=50", "algo.frames_per_batch=1", "total_frames=160"]
    run(tmp_path, *NO_UPDATES, NUMBERED, *sizes)
    assert replay(tmp_path)["observation"][:, 1].tolist() == [x // 50 for x in range(200)]
