"""Every reward counts: the critics' range follows their targets, and moving it keeps Q."""

import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from commands import TINY, run
from folders import config, saved
from guesses import QUICKER, SMALL, Aim, EntryFee, Speed, actions_of, error_of
from gymnasium import spaces
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook
from toy_envs import Clock

from torchrl_wpo import WPOLoss, fit

few_examples = settings(max_examples=5, phases=[Phase.explicit, Phase.generate])  # each is a run
WATCHED = [*TINY, "env.num_envs=1", "total_frames=400", "algo.updates_per_step=1", "algo.lr=0.01"]
WATCHED += ["algo.actor_interval=1", "algo.loss.num_qvalue_nets=1", "update.bfloat16=false"]
WATCHED += ["algo.gamma=0.9", "algo.critic_hidden=[16]", "eval.episodes=0", "summary=false"]


class Scripted(Clock):
    """Pays the given rewards in turn."""

    def __init__(self, rewards, **options):
        super().__init__(**options)
        self.rewards = rewards

    def step(self, action):
        observation, _, *flags = super().step(action)
        return observation, float(self.rewards[(self.steps - 1) % len(self.rewards)]), *flags


def values_of(objective):
    """Each bin's value is the Q of a critic that is sure of it."""
    return objective.value(1e4 * torch.eye(objective.bins)).double().numpy()


@contextmanager
def watching():
    """Gives each update's targets and bins, and how far Q had moved since the last one's step."""
    updates, forward, latest = [], WPOLoss.forward, {}

    @torch.no_grad()
    def q():
        loss = latest["loss"]
        with loss.qvalue_network_params[0].to_module(loss.qvalue_network):
            logits = loss.qvalue_network(latest["batch"].copy())["state_action_value"]
        return loss.critic_objective.value(logits).numpy(), values_of(loss.critic_objective)

    def note(objective, arguments, _):
        updates[-1] |= {"targets": arguments[1].double().numpy(), "bins": values_of(objective)}

    def watched(loss, batch):
        shift = 0.0
        if latest:
            (before, old), (after, new) = latest["q"], q()
            places = [np.interp([before, after], bins, range(len(bins))) for bins in (old, new)]
            shift = np.abs(np.diff(places, axis=1)).min(0).max()
        updates.append({"shift": shift})
        latest.update(loss=loss, batch=batch.copy())
        with loss.critic_objective.register_forward_hook(note):
            return forward(loss, batch)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(WPOLoss, "forward", watched))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: latest.update(q=q())))
        yield updates


def updates_of(rewards, length=10, truncate=True, *overrides):
    with tempfile.TemporaryDirectory() as folder, watching() as updates:
        make = lambda: Scripted(rewards, length=length, truncate=truncate)  # noqa: E731
        fit(make, *WATCHED, *overrides, folder=folder)
    return updates


def drawn(seed, unit, offset):
    return unit * (np.random.default_rng(seed).uniform(-1, 0, 400) + offset)


seeds, units, offsets = st.integers(0, 99), st.sampled_from([1e-3, 1, -1e5]), st.floats(-30, 30)
rare = st.dictionaries(st.integers(0, 399), st.sampled_from([-1e6, -300, 50, 1e4]), max_size=30)


@few_examples
@given(seeds, units, offsets, rare, st.booleans())
@example(0, 1, 0, {0: -1e6, 250: 1e4}, True)
def test_every_target_lies_in_the_range_and_a_move_keeps_q(seed, unit, offset, large, truncate):
    rewards = drawn(seed, unit, offset)
    rewards[list(large)] = unit * np.array(list(large.values()))
    updates = updates_of(rewards, 10, truncate)
    for update in updates:
        (low, *_, high), targets = update["bins"], update["targets"]
        rounding = 1e-6 * np.abs(update["bins"]).max()
        assert low - rounding <= targets.min() <= targets.max() <= high + rounding
    assert max(update["shift"] for update in updates) < 1


@few_examples
@given(seeds, units, offsets, st.sampled_from([1, 3, 10]), st.booleans())
def test_ordinary_rewards_keep_the_range_within_four_spreads(seed, unit, offset, length, truncate):
    updates = updates_of(drawn(seed, unit, offset), length, truncate, "total_frames=600")
    targets = np.concatenate([update["targets"] for update in updates[-200:]], axis=None)
    assert np.ptp(updates[-1]["bins"]) <= 4 * np.ptp(targets)
    assert len({update["bins"][25] for update in updates}) > 1
    assert max(update["shift"] for update in updates) < 1


def test_the_best_fit_of_two_targets_is_their_mean(before_each_call, tmp_path):
    losses = []
    before_each_call(WPOLoss, "forward", lambda loss, _: losses.append(loss))
    fit(*TINY, folder=tmp_path)
    objective = losses[0].critic_objective
    pairs = torch.tensor(
        [[-1e5, -300.0], [-3e3, 2e4], [-700.0, -350.0], [-1.0, -1.0], [-1e5, -1e5]]
    )
    logits = torch.zeros(1, 5, 1, 51, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.3, betas=(0.9, 0.9))
    for step in range(500):
        optimizer.param_groups[0]["lr"] *= 0.99 if step > 100 else 1
        optimizer.zero_grad()
        objective(logits.expand(1, 5, 2, 51), pairs[None]).sum().backward()
        optimizer.step()
    found = objective.value(logits).flatten()
    torch.testing.assert_close(found, pairs.mean(1), rtol=0.01, atol=3)


def test_a_rare_huge_reward_leaves_the_other_bins_as_fine_as_they_were():
    rewards = drawn(0, 1, 0)
    plain = updates_of(rewards, 1, False)[-1]["bins"]
    rewards[150] = -1e6
    bins = updates_of(rewards, 1, False)[-1]["bins"]
    assert bins[0] == pytest.approx(-1e6)
    assert np.ptp(bins[1:]) < 3 * np.ptp(plain)


@pytest.mark.parametrize("seed", [0, 1])
def test_an_entry_fee_hides_nothing(seed, tmp_path):
    options = [*QUICKER, "total_frames=2500", f"seed={seed}"]
    assert error_of(fit(EntryFee, *options, folder=tmp_path).policy, phase=1) < 0.12


def test_a_rare_crash_slows_the_policy_down(tmp_path):
    """It starts at 0.5, and would go to 1 if crashes were left out. A run sees only a few."""
    options = [*SMALL, "total_frames=4000", "update.bfloat16=false"]
    policies = [fit(Speed, *options, seed=x, folder=tmp_path / str(x)).policy for x in range(3)]
    assert np.median([(actions_of(policy)[1].mean() + 1) / 2 for policy in policies]) < 0.5


@pytest.fixture(scope="module")
def aimed(tmp_path_factory):
    return fit(Aim, *QUICKER, "total_frames=700", folder=tmp_path_factory.mktemp("aimed")).folder


@pytest.mark.parametrize(("unit", "offset"), [(1e-3, 0), (1e3, 0), (1, 100)])
def test_a_warm_start_follows_rewards_in_another_unit(unit, offset, aimed, tmp_path):
    make = lambda: Aim(unit, offset)  # noqa: E731
    result = fit(make, *QUICKER, total_frames=2500, init_from=str(aimed), folder=tmp_path)
    assert error_of(result.policy) < 0.1
    state = saved(tmp_path)["learner"]["loss"]
    assert state["critic_objective.radius"] < 5 * unit
    assert abs(state["critic_objective.center"] - offset) < 2 * unit


class Wide(Aim):
    """The best of many choices is the seventh."""

    action_space = spaces.Discrete(100)

    def step(self, action):
        return np.zeros(2, np.float32), self.offset + self.unit * (action == 7), True, False, {}


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e4, -1e6)])
def test_many_choices_get_one_output_each_in_any_unit(unit, offset, tmp_path):
    result = fit(lambda: Wide(unit, offset), *QUICKER, "total_frames=1000", folder=tmp_path)
    assert result.eval_return == offset + unit
    assert config(tmp_path)["algo"]["critic_bins"] == 1
    bias = saved(tmp_path)["learner"]["loss"]["qvalue_network_params.module.critic.output.bias"]
    assert bias.shape == (2, 100)


def test_a_warm_start_takes_no_scalar_critic_whose_output_means_something_else(tmp_path, capfd):
    run(tmp_path / "a", *TINY, "algo.critic_bins=1")
    run(tmp_path / "b", *TINY, "algo.loss.loss_function=l2", f"init_from={tmp_path / 'a'}")
    assert "Only the policy is taken" in capfd.readouterr().err


@pytest.mark.parametrize("frames", [4000, 4200, 8300])
def test_alphas_unit_does_not_depend_on_which_rows_are_looked_at(frames, tmp_path):
    """A tenth of the rewards are 1, so their deviation is 0.1 and their standard one 0.3."""
    sizes = [f"total_frames={frames}", f"algo.warmup_frames={frames - 100}", "algo.replay_size=1e4"]
    make = lambda: Scripted([-1e-4, -2e-4] * 4 + [-1e-4, 1], truncate=True)  # noqa: E731
    fit(make, *TINY, *sizes, "env.num_envs=1", folder=tmp_path)
    assert saved(tmp_path)["learner"]["rewards"]["scale"] == pytest.approx(200 * 0.2 + 1, rel=0.01)


def test_the_range_keeps_room_for_the_returns_of_a_rare_reward():
    """One step in 50 gives 0, and the others −1. The targets lie near −9.8."""
    bins = updates_of([-1] * 49 + [0], 10, True, "total_frames=800")[-1]["bins"]
    assert bins[1] < -10 < -6 < bins[-2]
