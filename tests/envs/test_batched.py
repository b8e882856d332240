"""A user's batched ``EnvBase``, which TorchRL's collector steps and resets."""

import math
import pickle

import pytest
import torch
from commands import NO_UPDATES
from folders import metric, replay
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, RenameTransform, SerialEnv, TransformedEnv

from torchrl_wpo import RunError, fit

RAW = [*NO_UPDATES, "algo.normalize_observations=false", "eval.share_env=false"]


class Counting(EnvBase):
    """Copy k shows (k, time), pays the time, and is cut short after k + 2 steps.

    Like a simulator, it returns its own buffers, and overwrites them as it steps and resets.
    """

    def __init__(self, shape=(4,)):
        super().__init__(batch_size=shape)
        self.observation_spec = Composite(seen=Unbounded((*shape, 2)), shape=shape)
        self.action_spec, self.reward_spec = Bounded(-1, 1, (*shape, 1)), Unbounded((*shape, 1))
        self.seen = torch.zeros(*shape, 2)
        self.seen[..., 0] = torch.arange(math.prod(shape)).reshape(shape)
        self.reward, self.done = torch.zeros(*shape, 1), torch.zeros(*shape, 1, dtype=torch.bool)
        self.restarts_under_way = 0

    def _set_seed(self, seed):
        pass

    def restart(self, which):
        self.seen[..., 1:][which] = self.reward[which] = 0
        self.done[which] = False

    def _reset(self, state):
        which = None if state is None else state.get("_reset", None)
        if which is not None:
            self.restarts_under_way += int((which & ~self.done).sum())
        self.restart(torch.ones_like(self.done) if which is None else which)
        return TensorDict(seen=self.seen, batch_size=self.batch_size)

    def _step(self, state):
        self.seen[..., 1] += 1
        self.reward.copy_(self.seen[..., 1:])
        self.done.copy_(self.seen[..., 1:] == self.seen[..., :1] + 2)
        values = {"seen": self.seen, "reward": self.reward, "done": self.done}
        return TensorDict(values | {"terminated": torch.zeros_like(self.done)}, self.batch_size)


class SelfResetting(Counting):
    """It restarts a copy within the step that ends it, and tells TorchRL so, as mjlab's does."""

    def __init__(self):
        super().__init__()
        self._torchrl_native_autoreset = True

    def _step(self, state):
        after = super()._step(state).clone()
        self.restart(after["done"])
        return after.set("seen", self.seen)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("collector", ["local", "sync"])
def test_every_step_is_stored_as_it_happened(shape, collector, quick_workers, tmp_path):
    options = {"collector": collector, "env.kwargs": {"shape": shape}, "folder": tmp_path}
    result = fit(Counting, *RAW, "eval.episodes=4", **options)
    rows = replay(tmp_path)
    (copy, time), after = rows["observation"].unbind(-1), rows["next"]
    assert set(copy.tolist()) == {0, 1, 2, 3}
    assert torch.equal(after["observation"], torch.stack([copy, time + 1], -1))
    assert torch.equal(after["reward"][:, 0], time + 1)
    assert torch.equal(after["done"][:, 0], time == copy + 1)
    assert not after["terminated"].any()
    assert result.eval_return == (3 + 6 + 10 + 15) / 4


def test_the_return_of_an_episode_adds_up_across_batches(tmp_path):
    fit(lambda: Counting((1,)), *RAW, "algo.frames_per_batch=3", folder=tmp_path)
    assert {value for _, value in metric(tmp_path, "train/return")} == {1 + 2}


@pytest.mark.parametrize("key", ["seen_", ("collector", "seen")])
def test_stacks_start_anew_with_each_episode(key, tmp_path):
    def make():
        return TransformedEnv(Counting(), RenameTransform(["seen"], [key]))

    fit(make, *RAW, "env.frame_stack=3", folder=tmp_path)
    rows = replay(tmp_path)
    for side in (rows, rows["next"]):
        times = side["observation"][:, 1::2]
        assert torch.equal(times, (times[:, 2:] + torch.arange(-2, 1)).clamp_min(0))
    assert torch.equal(rows["next", "observation"][:, -1], rows["observation"][:, -1] + 1)


def test_a_simulator_that_resets_itself_is_not_reset_again(tmp_path):
    made = []
    fit(lambda: made.append(SelfResetting()) or made[-1], *RAW, folder=tmp_path)
    assert [env.restarts_under_way for env in made] == [0, 0]
    rows = replay(tmp_path)
    ended = rows["next", "done"][:, 0]
    time, later = rows["observation"][:, 1], rows["next", "observation"][:, 1]
    assert ended.any()
    assert torch.equal(later, torch.where(ended, time, time + 1))  # the last one is lost


def test_a_nan_within_an_episode_still_stops_the_run(tmp_path):
    env = Counting()
    env.seen[3, 0] = math.nan
    with pytest.raises(RunError, match="'seen' is not finite"):
        fit(env, *NO_UPDATES, folder=tmp_path)


def test_torchrls_collector_gets_the_environment_itself(tmp_path, monkeypatch):
    stepped, rollout, env = [], Collector.rollout, Counting()
    monkeypatch.setattr(
        Collector, "rollout", lambda self: stepped.append(self.env) or rollout(self)
    )
    fit(env, *NO_UPDATES, folder=tmp_path)
    assert stepped == [env] * 3
    assert "seen" in pickle.loads(pickle.dumps(env)).rollout(2)  # and leaves it as it was


def test_a_serial_env_trains_and_is_closed(tmp_path):
    made = []

    def make():
        made.append(SerialEnv(2, lambda: Counting(())))
        return made[-1]

    assert fit(make, *NO_UPDATES, "eval.interval=100", folder=tmp_path).eval_return == 3
    rows = replay(tmp_path)
    assert torch.equal(rows["next", "observation"][:, 1], rows["observation"][:, 1] + 1)
    assert [env.is_closed for env in made] == [True]


class Diverging(Counting):
    def _step(self, state):
        after = super()._step(state).clone()
        return after.set("seen", self.seen.masked_fill(self.done, math.nan))


def test_a_nan_that_ends_an_episode_stops_the_run(tmp_path):
    with pytest.raises(RunError, match="'seen' is not finite"):
        fit(Diverging, *NO_UPDATES, folder=tmp_path)


class Stateless(Counting):
    """A full reset tells it the batch's size with an empty TensorDict. It ends no episode."""

    batch_locked = False

    def _reset(self, state):
        assert state is None or state.is_empty()
        return TensorDict(seen=torch.rand(1 if state is None else 4, 2).expand(4, 2), batch_size=4)

    def _step(self, state):
        values = {"seen": state["seen"], "reward": self.reward, "done": self.done}
        return TensorDict(values, self.batch_size)


def test_a_stateless_environment_starts_its_copies_apart_after_each_evaluation(tmp_path):
    fit(Stateless, *RAW, "eval.share_env=true", "eval.interval=100", folder=tmp_path)
    assert len(replay(tmp_path)["observation"].unique(dim=0)) == 3 * 4
