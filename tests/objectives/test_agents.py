"""Several agents, in each of TorchRL's layouts."""

import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from pipelines import actor_of, assert_near, backward_step, on_policy_batch, seeded, total
from tensordict import TensorDict, lazy_stack
from torchrl.objectives import ClipPPOLoss, SACLoss, SoftUpdate

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper

OWN = ["observation", "action", "action_log_prob"]


def relaid(batch, layout):
    """The same data, with the agents' dimension in the batch, the group, or neither."""
    if layout == "group":
        return batch
    shape = batch["agents"].shape if layout == "batch" else batch.shape
    laid = TensorDict({("agents", key): batch["agents", key] for key in OWN}, batch_size=shape)
    return laid.update(batch.select("advantage", "value_target").to_dict())


@given(
    st.integers(0, 2**16),
    st.sampled_from(["shared_agents", "separate_agents", "discrete_agents"]),
    st.sampled_from(["group", "neither", "batch"]),
    st.sampled_from([None, (), (-2,), (0,)]),
    st.booleans(),
    st.sampled_from(["mean", "sum"]),
)
@pytest.mark.filterwarnings("ignore:You requested advantage normalization", "ignore:The policy is")
def test_each_agent_has_its_own_ratio_as_in_ppo(seed, name, layout, excluded, team, reduction):
    torch.manual_seed(seed)
    case = zoo.build(name)
    case.shape = (5,)
    batch = case.rollout()
    batch["agents", "action_log_prob"] += 0.3 * torch.randn(5, 3)
    if team and layout != "batch" and not excluded:
        batch["advantage"] = batch["advantage"][:, 0]
    batch = relaid(batch, layout)
    options = {
        "clip_epsilon": 0.2,
        "entropy_bonus": False,
        "reduction": reduction,
        "normalize_advantage": excluded is not None,
        "normalize_advantage_exclude_dims": excluded or (),
    }
    critic = case.critic().double()
    theirs = ClipPPOLoss(case.actor, critic, **options)(batch)
    ours = NPGLoss(case.actor, critic, max_kl=None, damping=1e8, **options)(batch)
    for key in ("loss_objective", "loss_critic", "kl_approx", "max_ratio", "clip_fraction"):
        torch.testing.assert_close(ours[key], theirs[key])
    steps = [backward_step(out["loss_objective"], case.actor) for out in (ours, theirs)]
    assert_near(1e8 * steps[0], steps[1], 1e-4)


def test_the_line_search_bounds_the_mean_kl_over_agents():
    case = zoo.build("discrete_agents")
    case.shape = (64,)
    batch = case.rollout()
    before = torch.distributions.Categorical(case.actor.get_dist(batch.copy()).probs.detach())
    LineSearchStepper(NPGLoss(case.actor, case.critic().double(), fisher_fraction=0.5))(batch)
    assert (
        0.005 < torch.distributions.kl_divergence(before, case.actor.get_dist(batch)).mean() <= 0.01
    )


def test_a_masked_agent_has_no_say():
    case = zoo.build("shared_agents")
    batch = case.rollout()
    batch["collector", "mask"] = (torch.arange(3) < 2).expand(2, 3)
    other = batch.clone()
    other["advantage"][:, 2] = other["agents", "action_log_prob"][:, 2] = float("nan")
    loss = NPGLoss(case.actor, normalize_advantage=True)
    assert_near(
        *(backward_step(seeded(loss, b)["loss_objective"], case.actor) for b in (batch, other)),
        1e-9,
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("centralized", [False, True])
def test_wpo_is_sac_on_agents(centralized, weighted):
    case = zoo.build("separate_agents")
    batch, critic = case.rollout(), case.critic(action=True, centralized=centralized).double()
    if weighted:
        batch["priority_weight"] = torch.rand(2, 3, dtype=torch.float64)
    options = {"target_entropy": -2.0, "delay_qvalue": False, "alpha_init": 1e-20}
    theirs, ours = SACLoss(case.actor, critic, **options), WPOLoss(case.actor, critic, **options)
    ours.load_state_dict(theirs.state_dict())
    rows = [batch.clone(), batch.clone()]
    outs = [seeded(loss, own) for loss, own in zip((ours, theirs), rows, strict=True)]
    torch.testing.assert_close(rows[0]["td_error"], rows[1]["td_error"])
    assert_near(backward_step(total(outs[0]), ours), backward_step(total(outs[1]), theirs), 1e-6)


@pytest.mark.parametrize("name", ["shared_agents", "cauchy_agents"])
@pytest.mark.parametrize("fisher", ["distribution", "parameters"])
def test_wpos_own_options_take_agents(name, fisher):
    case = zoo.build(name)
    options = {"kl_mean_bound": 0.1} if case.gaussian else {}
    loss = WPOLoss(
        case.actor,
        case.critic(action=True).double(),
        target_entropy=-2.0,
        fisher=fisher,
        num_samples=2,
        antithetic=True,
        control_variate=True,
        velocity="radial",
        skip_done_states=True,
        joint_batch=True,
        **options,
    )
    updater = SoftUpdate(loss, tau=0.1)
    out = LineSearchStepper(loss, step_size=0.1, target_updater=updater)(case.rollout())
    assert all(value.isfinite() for value in out.values())
    assert loss.control_variate.moments.shape == (2, 4)  # pooled over the agents


def test_a_multi_agent_network_has_agents_without_a_group():
    actor = actor_of(zoo.team_mlp(True), ["logits"], torch.distributions.Categorical)
    batch = on_policy_batch(actor, 5, 3)
    batch.batch_size = [5]
    batch["advantage"] = torch.randn(5, 1)
    theirs = ClipPPOLoss(actor, None, entropy_bonus=False)(batch)["loss_objective"]
    ours = NPGLoss(actor, max_kl=None, damping=1e6, entropy_bonus=False)(batch)["loss_objective"]
    assert_near(1e6 * backward_step(ours, actor), backward_step(theirs, actor), 1e-3)


def test_the_stepper_takes_a_batch_that_holds_unlike_agents():
    case = zoo.build("lstm")
    batch = case.rollout()
    unlike = [TensorDict(sense=torch.zeros(2, 4, size), batch_size=[2, 4]) for size in (1, 2)]
    batch["others"] = lazy_stack(unlike, 2)
    assert LineSearchStepper(NPGLoss(case.actor))(batch)["rejected"] == 0
