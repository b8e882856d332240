"""Relabelled rows, against an oracle that replays each episode with the new goal."""

from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import TINY, refusal, resume, run
from goal_envs import NeedsInfo, Plain, Point
from own_loops import FEW, OFF, train
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, RewardScaling, SerialEnv

from torchrl_wpo import RunError, fit
from torchrl_wpo.learners import OffPolicyLearner

GAMMA = 0.9
RAW = FEW | {"normalize_observations": False, "gamma": GAMMA, "actor_interval": 1}


def copies(count, kind=Point, **options):
    return SerialEnv(count, lambda: GymWrapper(kind(**options)))


def drawn_by(learner):
    rows = []
    learner.loss.register_forward_pre_hook(lambda _, given: rows.append(given[0].clone()))
    return rows


def remember(batch, places, goals):
    for step in batch.reshape(-1).unbind(0):
        episode, time = step["next", "observation"].long().tolist()
        places[episode][time] = step["next", "achieved_goal"].numpy().copy()
        goals[episode] = step["desired_goal"].numpy().copy()


def check(row, task, places, goals):
    """How many steps ahead the row's goal lay, or 0 for the real one."""
    goal, (episode, time) = row["observation"][2:4].numpy(), row["observation"][4:].long().tolist()
    torch.testing.assert_close(row["next", "observation"][2:4], row["observation"][2:4])
    candidates = {0: goals[episode]} | {t - time: x for t, x in places[episode].items() if t > time}
    ahead = min(candidates, key=lambda key: np.abs(candidates[key] - goal).max())
    np.testing.assert_allclose(candidates[ahead], goal, atol=1e-6)
    total, ended, steps = 0, False, int(row["steps_to_next_obs"])
    for step in range(steps):
        assert not ended
        place = places[episode][time + step + 1]
        total += GAMMA**step * task.compute_reward(place, candidates[ahead], {})
        arrived = np.linalg.norm(place - candidates[ahead]) < task.radius
        ended = bool((task.ends and arrived) or np.abs(place).max() > task.walls)
    assert row["next", "reward"].item() == pytest.approx(total, abs=1e-5)
    assert row["next", "terminated"].item() == ended
    assert ended or row["next", "observation"][4:].tolist() == [episode, time + steps]
    return ahead


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"dense": True}, {"ends": "told", "walls": 0.5}, {"ends": "untold", "radius": 0.3}],
    ids=str,
)
def test_a_relabelled_row_is_what_the_task_would_have_given(options, n_steps):
    """Three copies interleave in a buffer that overflows, across a resume."""
    torch.manual_seed(0)
    env, places, goals, rows = copies(3, **options), defaultdict(dict), {}, []
    env.set_seed(0)
    sizes = {"n_steps": n_steps, "replay_size": 70, "warmup_frames": 60}
    make, state = partial(OffPolicyLearner, env, total_frames=24, **RAW | sizes), None
    for frames in (156, 60):
        learner = make()
        if state:
            learner.load_state_dict(state)
        drawn = drawn_by(learner)
        for batch in Collector(env, learner.policy, frames_per_batch=12, total_frames=frames):
            remember(batch, places, goals)
            learner.learn(batch)
        state, rows = learner.state_dict(), rows + drawn
    ahead = np.array([check(row, Point(**options), places, goals) for row in torch.cat(rows)])
    assert 0.7 < (ahead > 0).mean() < 0.9
    assert ahead.max() > 4


def test_later_goals_are_drawn_evenly_from_the_whole_episode():
    env, places, goals = copies(2), defaultdict(dict), {}
    sizes = {"batch_size": 2000, "warmup_frames": 23, "updates_per_step": 1}
    drawn = drawn_by(learner := OffPolicyLearner(env, total_frames=24, **RAW | sizes))
    for batch in Collector(env, learner.policy, frames_per_batch=6, total_frames=24):
        remember(batch, places, goals)
        learner.learn(batch)
    firsts = drawn[0][drawn[0]["observation"][:, 5] == 0]
    counts = np.bincount([check(row, Point(), places, goals) for row in firsts])[1:]
    assert len(counts) == 12
    assert 0 < counts.min() <= counts.max() < 30


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: copies(2).append_transform(RewardScaling(0.0, 2.0)), "a step that paid -2"),
        (lambda: GymWrapper(gym.wrappers.TransformReward(Point(), abs)), "a step that paid 1"),
        (lambda: copies(2, NeedsInfo), "no info"),
        (lambda: GymWrapper(type("Mute", (Point,), {"compute_reward": None})()), "no compute_rew"),
    ],
)
def test_a_task_whose_rules_do_not_fit_is_not_relabelled(make, words, caplog):
    with pytest.raises(RunError, match=words):
        train(OffPolicyLearner(env := make(), total_frames=40, hindsight=True, **RAW), env, 40, 20)
    learner = OffPolicyLearner(env := make(), total_frames=40, **RAW)
    if "compute_rew" not in words:
        drawn = drawn_by(learner)
        train(learner, env, 60, 20)
        rows = torch.cat(drawn)["observation"]
        assert len(rows[:, 2:5].unique(dim=0)) == len(rows[:, 4].unique())
    assert caplog.text.count(words) == 1


def test_hindsight_needs_goals(tmp_path):
    assert "no achieved_goal" in refusal(run, tmp_path, *TINY, "algo.hindsight=true")


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.frame_stack=2", "algo.n_steps=2"],
        [
            "env.observations=[desired_goal,observation]",
            "env.critic_observations=[achieved_goal,desired_goal]",
        ],
    ],
)
def test_a_run_relabels_and_resumes(overrides, tmp_path, capsys):
    run(tmp_path, *TINY, "env.factory=goal_envs.Point", "algo.hindsight=true", *overrides)
    assert resume(tmp_path, "total_frames=500")["frames"] == 500
    assert capsys.readouterr().out.count("hindsight    yes") == 2


def test_a_vector_of_copies_is_relabelled(tmp_path):
    task = partial(gym.vector.SyncVectorEnv, [partial(Point, ends="told")] * 4)
    assert fit(task, *TINY, "algo.hindsight=true", folder=tmp_path).frames >= 300


@pytest.mark.parametrize("seed", [0, 1])
def test_hindsight_reaches_a_goal_that_chance_seldom_does(seed):
    torch.manual_seed(seed)
    env = copies(4, Plain, radius=0.08)
    env.set_seed(seed)
    learner = OffPolicyLearner(env, total_frames=1600, gamma=GAMMA, **OFF)
    train(learner, env, 1600)
    last = env.rollout(60, learner.policy, break_when_any_done=False)["next"]
    assert last["reward"][last["done"]].mean() > -0.4


class Restless(Point):
    """As in AntMaze, asking whether a goal ends the episode moves the task's own goal."""

    def compute_terminated(self, achieved, desired, info):
        self.goal = self.goal + 1
        return False


def test_relabelling_leaves_the_task_as_it_was():
    learner = OffPolicyLearner(env := GymWrapper(Restless()), total_frames=24, **RAW)
    goals = set()
    for batch in Collector(env, learner.policy, frames_per_batch=4, total_frames=12):
        goals |= set(batch["next", "desired_goal"][:, 0].tolist())
        learner.learn(batch)
    assert len(goals) == 1


class Pushed(Point):
    """Its place moves in only one episode of ten."""

    def step(self, action):
        return super().step(action * (self.number % 10 == 0))


def test_goals_that_were_met_before_the_step_are_a_quarter_of_those_drawn():
    sizes = {"batch_size": 4000, "warmup_frames": 239, "updates_per_step": 1}
    env = GymWrapper(Pushed(radius=0.01))
    drawn = drawn_by(learner := OffPolicyLearner(env, total_frames=240, **RAW | sizes))
    train(learner, env, 240, 240)
    held, goals = drawn[0]["observation"][:, :4].split(2, -1)
    assert ((held - goals).norm(dim=-1) < 0.01).float().mean() == pytest.approx(0.8 / 4, abs=0.03)
