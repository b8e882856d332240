"""Recorded episodes, in files as people save them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from action_envs import Signs
from commands import TINY, TINY_TRPO, refusal, run
from folders import actor_weights
from goal_envs import Point, record
from own_loops import FEW, Target, own_actor, own_critic, train
from torchrl.envs import GymEnv, GymWrapper

from torchrl_wpo import RunError, WPOLoss, fit
from torchrl_wpo.learners import OffPolicyLearner

RAW = FEW | {"normalize_observations": False, "gamma": 0.5, "hindsight": False}


@pytest.fixture
def save(tmp_path):
    def saved(arrays, name="shown.npz"):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return saved


def drawn_with(path, env=None, **options):
    torch.manual_seed(0)
    (env := env or GymWrapper(Point())).set_seed(0)
    learner = OffPolicyLearner(env, total_frames=60, demonstrations=path, **RAW | options)
    rows = []
    learner.loss.register_forward_pre_hook(lambda _, given: rows.append(given[0].clone()))
    train(learner, env, 60, each=20)
    return torch.stack(rows)


def test_half_of_every_batch_is_demonstrated_and_no_return_joins_two_episodes(save):
    arrays = record(Point(), 3)
    arrays["rewards"][:], arrays["truncations"][:] = 8, False  # only the observations tell the ends
    rows = drawn_with(save(arrays), n_steps=3)
    assert (rows["next", "reward"][:, :4] <= 0).all()
    shown = rows[:, 4:].reshape(-1)
    steps = (12 - shown["observation"][:, 5]).clamp_max(3)
    torch.testing.assert_close(shown["next", "reward"][:, 0], 16 * (1 - 0.5**steps))
    wanted = (shown["observation"][:, 2:4] - shown["observation"][:, :2]).clamp(-0.2, 0.2) / 0.2
    torch.testing.assert_close(shown["action"], wanted, atol=1e-5, rtol=0)
    assert shown["action"].abs().max() == 1


def test_a_file_as_people_save_it_gives_the_same_rows(save):
    arrays = record(Point(ends="told"), 3)
    clean = drawn_with(save(arrays | {"actions": arrays["actions"].astype("float32")}))[:, 4:]
    arrays["terminals"] = arrays.pop("terminations").astype(float)[:, None]
    arrays["timeouts"] = arrays.pop("truncations").astype("uint8")
    arrays |= {"rewards": arrays["rewards"].astype(">f8")[:, None], "infos": np.array([{}])}
    assert (drawn_with(save(arrays))[:, 4:] == clean).all()
    assert clean["next", "terminated"].any()


@pytest.mark.parametrize("by_id", [True, False])
def test_a_minari_data_set_gives_the_rows_of_the_same_npz(by_id, save, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(
        gym.make(gym.envs.registration.EnvSpec("Point", "goal_envs:Point"))
    )
    arrays = record(collector, 3, lambda _: np.float32([0.1, -0.2]))
    with pytest.warns(UserWarning, match="None"):
        collector.create_dataset("point/straight-v0")
    source = "point/straight-v0" if by_id else tmp_path / "point/straight-v0"
    assert (drawn_with(source)[:, 4:] == drawn_with(save(arrays))[:, 4:]).all()


def changed(name, row, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(float)
        arrays[name][row] = value

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (changed("actions", 7, 0.3), "actions is out of bounds in row 7"),
        (changed("rewards", 2, np.nan), "rewards is not finite in row 2"),
        (changed("terminations", 5, 2), "terminations is no bool in row 5"),
        (lambda x: x.pop("next_observations/desired_goal"), "no next_observations/desired_goal"),
        (
            lambda x: x.update(actions=x["actions"][1:]),
            "actions has shape [11, 2], and needs [12, 2]",
        ),
        (lambda x: x.update(actions=x["actions"].astype(object)), "actions cannot be read"),
        (lambda x: x.update(rewards=[]), "rewards holds no numbers"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(change, words, save, tmp_path):
    change(arrays := record(Point(), 1))
    task = ["env.factory=goal_envs.Point", f"demonstrations={save(arrays)}"]
    assert words in refusal(run, tmp_path / "run", *TINY, *task)
    assert not (tmp_path / "run").exists()


def test_a_wrong_source_or_algorithm_is_refused(tmp_path):
    (tmp_path / "text.npz").write_text("no archive")
    for name in ("text.npz", "absent.npz"):
        with pytest.raises(RunError, match=f"{name} cannot be used"):
            drawn_with(tmp_path / name)
    assert "algo=wpo" in refusal(run, tmp_path / "run", *TINY_TRPO, "demonstrations=x.npz")


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_choices_are_read_for_torchrls_one_hots(name, save):
    arrays = record(gym.make(name), 2, lambda _: 1)
    assert (drawn_with(save(arrays), GymEnv(name))["action"][:, 4:] == 1).all()
    with pytest.raises(RunError, match="actions is none of the task's choices in row 0"):
        drawn_with(save(arrays | {"actions": arrays["actions"] + 9}), GymEnv(name))


def test_the_users_own_networks_get_their_own_keys(save):
    env, cues, zeros = Target(), np.full((5, 1), 5.0), np.zeros(5)
    arrays = {"observations": cues, "next_observations": cues, "actions": zeros + 400}
    arrays |= {"rewards": zeros, "terminations": zeros + 1, "truncations": zeros}
    rows = drawn_with(save(arrays), env, actor=own_actor(env), critic=own_critic(env))
    assert (rows["push"][:, 4:] == 400).all()


def test_a_stack_is_filled_as_in_training(save, before_each_call, tmp_path):
    rows = []
    before_each_call(WPOLoss, "forward", lambda _, batch: rows.append(batch[8:].clone()))
    options = ["env.frame_stack=3", "algo.normalize_observations=false", "algo.hindsight=false"]
    fit(Point, *TINY, *options, demonstrations=save(record(Point(), 2)), folder=tmp_path / "run")
    times = torch.cat(rows)["observation"][:, -5::2]
    torch.testing.assert_close(times, (times[:, 2:] - torch.tensor([2, 1, 0])).relu())
    torch.testing.assert_close(torch.cat(rows)["next", "observation"][:, -1], times[:, 2] + 1)


@pytest.mark.parametrize("task", ["goals", "hybrid", "images"])
def test_a_run_resumes_after_its_file_has_moved(task, save, tmp_path):
    def make():
        if task != "images":
            return Point() if task == "goals" else Signs("hybrid")
        space = gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)
        return gym.wrappers.TransformObservation(Point(), lambda _: space.sample(), space)

    env = make()
    path = save(record(env, 2, lambda _: env.action_space.sample()))
    fit(make, *TINY, demonstrations=path, folder=tmp_path / "run")
    before = actor_weights(tmp_path / "run")
    path.unlink()
    assert fit(make, resume=tmp_path / "run", total_frames=400).frames == 400
    assert not torch.equal(before, actor_weights(tmp_path / "run"))
