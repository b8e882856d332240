"""No target bootstraps from a termination, or from a state that the simulator did not give."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pipelines import actor_of, family_actor, known_critic, transitions
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule
from torch import nn
from torchrl.data import MultiStep

from torchrl_wpo import WPOLoss

PLAIN = {"num_qvalue_nets": 1, "delay_qvalue": False, "entropy_bonus": False}


def make_loss(value=lambda state, action: 100 + 0 * state[..., 0], **options):
    loss = WPOLoss(family_actor("tanh"), known_critic(value), **PLAIN, **options).float()
    loss.make_value_estimator(gamma=1.0)
    return loss


def rollout(endings):
    """Each step pays 1. In ``endings``, "t" is a termination and "l" a time limit."""
    terminated = torch.tensor([[ending == "t"] for ending in endings])
    done = torch.tensor([[ending != "-"] for ending in endings])
    batch = transitions(len(endings))
    after = {"reward": torch.ones(len(endings), 1), "done": done, "terminated": terminated}
    return batch.update({"next": after})


def td_errors(loss, batch):
    loss(batch)
    return batch["td_error"]


def expected_errors(endings, steps):
    errors = []
    for start in range(len(endings)):
        ahead = endings[start : start + steps]
        length = next((n for n, ending in enumerate(ahead, 1) if ending != "-"), len(ahead))
        errors.append(100.0 - length if ahead[length - 1] == "t" else float(length))
    return torch.tensor(errors)


@given(st.text("--tl", min_size=1, max_size=12), st.integers(1, 4), st.booleans())
def test_rows_in_their_order_stop_at_a_termination(endings, steps, side_by_side):
    batch = torch.stack([rollout(endings)] * 2) if side_by_side else rollout(endings)
    rows = MultiStep(1.0, steps)(batch)
    flags = rows["next", "terminated"].clone()
    errors = td_errors(make_loss(), rows)
    torch.testing.assert_close(errors, expected_errors(endings, steps).expand_as(errors))
    assert torch.equal(rows["next", "terminated"], flags)


def test_rows_in_their_order_need_not_differ_in_their_states():
    batch = rollout("-----t")
    batch["next", "observation"].zero_()
    errors = td_errors(make_loss(), MultiStep(1.0, 3)(batch))
    torch.testing.assert_close(errors, expected_errors("-----t", 3))


@given(st.text("--tl", min_size=2, max_size=12), st.randoms(use_true_random=False))
def test_shuffled_rows_are_right_if_they_carry_the_last_steps_flag(endings, random):
    multi_step, loss = MultiStep(1.0, 3), make_loss()
    multi_step.done_keys = ["done"]
    rows = multi_step(rollout(endings))
    for _ in range(3):
        drawn = torch.tensor(random.choices(range(len(endings)), k=4))
        torch.testing.assert_close(td_errors(loss, rows[drawn]), expected_errors(endings, 3)[drawn])


@pytest.mark.parametrize("draws", [[[2, 0, 1]], [[2, 0]], [[2, 3], [3, 0]]])
def test_shuffled_rows_that_hide_a_termination_are_refused(draws):
    rows, loss = MultiStep(1.0, 3)(rollout("--t--")), make_loss()
    for drawn in draws[:-1]:
        loss(rows[drawn])
    with pytest.raises(ValueError, match=r"MultiStep.*done_keys"):
        loss(rows[draws[-1]])


def test_shuffled_rows_of_a_task_that_never_terminates_are_taken_as_they_come():
    rows, order = MultiStep(1.0, 3)(rollout("---l--")), torch.randperm(6)
    torch.testing.assert_close(
        td_errors(make_loss(), rows[order]), expected_errors("---l--", 3)[order]
    )


def test_marked_rows_are_not_refused_where_one_observation_may_end_or_go_on():
    batch, multi_step = rollout("-" * 30 + "t"), MultiStep(1.0, 3)
    batch["observation"] = batch["next", "observation"] = torch.eye(3)[torch.arange(31) % 3]
    multi_step.done_keys, drawn = ["done"], [30, *range(20)]
    errors = td_errors(make_loss(), multi_step(batch)[drawn])
    torch.testing.assert_close(errors, expected_errors("-" * 30 + "t", 3)[drawn])


def test_rows_whose_states_were_altered_after_the_draw_get_a_warning():
    rows = MultiStep(1.0, 3)(rollout("--t" * 200))[torch.randperm(600)]
    rows["next", "observation"] += torch.randn(600, 3)
    with pytest.warns(UserWarning, match="done_keys"):
        make_loss()(rows)


def test_a_state_may_be_a_group_of_observations():
    loss, rows = make_loss(), MultiStep(1.0, 3)(rollout("--t"))
    front = TensorDictModule(lambda group: group["seen"], ["group"], ["observation"])
    actor = ProbabilisticTensorDictSequential(front, *loss.actor_network)
    grouped = WPOLoss(actor, [loss.qvalue_network], **PLAIN)
    grouped.make_value_estimator(gamma=1.0)
    for side in (rows, rows["next"]):
        side["group", "seen"] = side["observation"]
    torch.testing.assert_close(td_errors(grouped, rows).float(), expected_errors("--t", 3))


def test_a_value_network_skips_a_state_that_is_not_finite():
    value = TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"])
    loss = make_loss(value_network=value, skip_done_states=True, delay_value=False)
    batch = rollout("tl")
    batch["next", "observation"].fill_(math.nan)
    assert loss(batch).isfinite().all()


def test_a_time_limit_with_no_last_state_bootstraps_from_the_state_before():
    loss = make_loss(lambda state, action: state[..., 0], skip_done_states=True)
    batch = rollout("tll")
    batch["observation"][:, 0] = torch.tensor([10.0, 20, 30])
    batch["next", "observation"][:, 0] = torch.tensor([math.nan, math.nan, 70])
    assert td_errors(loss, batch).tolist() == [10 - 1, 1 + 20 - 20, 1 + 70 - 30]


def test_a_discrete_loss_skips_such_a_state_too():
    actor = actor_of(nn.Linear(3, 4), ["logits"], torch.distributions.Categorical)
    critic = TensorDictModule(nn.Linear(3, 4), ["observation"], ["action_value"])
    loss = WPOLoss(actor, critic, num_actions=4, skip_done_states=True, delay_qvalue=False)
    batch = rollout("-l").set("action", torch.tensor([0, 3]))
    batch["next", "observation"][1] = math.nan
    assert loss(batch).isfinite().all()
