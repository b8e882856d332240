"""With no keyword, each public class does the best that we know."""

import inspect
import math
from functools import partial

import pytest
import torch
from manual import defaults
from pipelines import (
    actor_of,
    assert_near,
    backward_step,
    family_actor,
    free_actor,
    known_critic,
    mlp_critic,
    on_policy_batch,
    seeded,
    total,
    transitions,
    weights,
)
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import distributions as D
from torch import nn
from torchrl.modules import MLP, TanhNormal, ValueOperator
from torchrl.objectives import SoftUpdate

from torchrl_wpo import NPGLoss, WPOLoss, modules
from torchrl_wpo.objectives import CategoricalObjective
from torchrl_wpo.trainers import LineSearchStepper

COLD = {"num_qvalue_nets": 1, "alpha_init": 0.01, "fixed_alpha": True, "target_entropy": -1.0}


def observations(size, count=128):
    return TensorDict(observation=torch.randn(count, size), batch_size=[count])


def climb(loss, size, updates):
    """Train the actor alone, on a critic that stays as it is."""
    optimizer = torch.optim.Adam(loss.actor_network.parameters(), 3e-3)
    for _ in range(updates):
        optimizer.zero_grad()
        loss.actor_loss(observations(size))[0].backward()
        optimizer.step()
    batch = observations(size, 1000)
    return batch["observation"], loss.actor_network.get_dist(batch).sample()


def torchs_mixture(logits, loc, scale):
    parts = D.Independent(D.Normal(loc, scale), 1)
    mixture = D.MixtureSameFamily(D.Categorical(logits=logits), parts)
    return D.TransformedDistribution(mixture, D.TanhTransform())


def one_for_each_action(logits, loc, scale):
    weights = D.Categorical(logits=logits.unsqueeze(-2).expand(loc.mT.shape))
    mixture = D.Independent(D.MixtureSameFamily(weights, D.Normal(loc.mT, scale.mT)), 1)
    return D.TransformedDistribution(mixture, D.TanhTransform())


@pytest.mark.parametrize("kind", [modules.TanhGaussianMixture, torchs_mixture, one_for_each_action])
def test_a_mixture_climbs_a_frozen_critic(kind):
    def value(state, action):
        return -(action - state.tanh() / 2).square().sum(-1)

    head = modules.MixtureHead(6)
    body = MLP(6, head.in_features, num_cells=[64, 64], activation_class=nn.ReLU)
    actor = actor_of(nn.Sequential(body, head), ["logits", "loc", "scale"], kind)
    loss = WPOLoss(actor, known_critic(value), **COLD).float()
    assert value(*climb(loss, 6, 200)).mean() > -0.1


def test_a_mixtures_damping_does_not_reach_other_families():
    actor, critic, batch = family_actor("own"), mlp_critic(), transitions(8)
    loss = WPOLoss(actor, critic)
    step = backward_step(seeded(loss.actor_loss, batch)[0], actor)
    loss.damping = 1e-3
    assert torch.equal(backward_step(seeded(loss.actor_loss, batch)[0], actor), step)


class CloseChoices(nn.Module):
    """Two good choices that are 0.1 apart, and two hopeless ones that vary far more."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, state):
        lead = 0.05 * state[..., :1].sign()
        return torch.cat([lead, -lead, -10 + 2 * (3 * state[..., 1:3]).sin()], -1) + self.offset


def test_a_discrete_policy_tells_two_good_choices_apart():
    body = MLP(3, 4, num_cells=[64, 64], activation_class=nn.ReLU)
    critic = TensorDictModule(CloseChoices(), ["observation"], ["action_value"])
    loss = WPOLoss(actor_of(body, ["logits"], D.Categorical), [critic], **COLD)
    states, choices = climb(loss, 3, 300)
    assert (choices == CloseChoices()(states).argmax(-1)).float().mean() > 0.95


def test_a_ppo_batch_whose_ratios_are_all_clipped_gives_no_step():
    actor = family_actor("normal")
    batch = on_policy_batch(actor, 16).set("advantage", torch.ones(16, 1))
    batch["action_log_prob"] -= math.log(1.5)
    assert not backward_step(total(NPGLoss(actor)(batch)), actor).any()
    assert backward_step(total(NPGLoss(actor, clip_epsilon=None)(batch)), actor).any()
    batch["advantage"][0] = -1e-4  # this state's gradient is all that is left, and sets the step
    losses = NPGLoss(actor, entropy_bonus=False), NPGLoss(actor)
    assert_near(*(backward_step(total(loss(batch)), actor) for loss in losses), 0.2)


def stepped(staleness, change=lambda loss: None, **options):
    torch.manual_seed(0)
    actor = family_actor("normal")
    batch, before = on_policy_batch(actor, 64), weights(actor)
    batch["action_log_prob"] += staleness * torch.randn(64)
    loss = NPGLoss(actor, max_kl=0.5, **options)
    loss.load_state_dict(loss.state_dict())
    change(loss)
    LineSearchStepper(loss)(batch)
    return weights(actor) - before


@pytest.mark.parametrize("staleness", [0, 0.3])
def test_the_stepper_clips_only_to_a_range_that_was_chosen(staleness):
    assert torch.equal(stepped(staleness), stepped(staleness, clip_epsilon=None))
    scheduled = stepped(staleness, lambda loss: loss.clip_epsilon.fill_(0.1))
    assert torch.equal(scheduled, stepped(staleness, clip_epsilon=0.1))
    assert not staleness or not torch.equal(
        stepped(staleness, clip_epsilon=0.2), stepped(staleness)
    )


def test_reading_a_side_of_the_clipping_range_does_not_cut_off_its_schedule():
    loss = NPGLoss(family_actor("normal"))
    scheduled = loss.clip_epsilon
    assert (loss.clip_epsilon_low, loss.clip_epsilon_high) == pytest.approx((0.2, 0.2))
    scheduled.fill_(0.1)
    assert (loss.clip_epsilon_low, loss.clip_epsilon_high) == pytest.approx((0.1, 0.1))


def bounded_run(groups, updates, bound):
    """Train with one Adam for each of the ``groups``. Returns the weight and the last KL."""
    torch.manual_seed(0)
    loss = WPOLoss(family_actor("tanh"), mlp_critic(), kl_mean_bound=bound)
    optimizers = [torch.optim.Adam(group, 3e-3) for group in groups(loss)]
    updater = SoftUpdate(loss, tau=0.005)
    for _ in range(updates):
        out = loss(transitions(32))
        total(out).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        updater.step()
    return next(loss.kl_penalty.parameters()).item(), out["kl_mean"].item()


def test_a_kl_bound_holds_under_the_three_optimisers_of_a_sac_script():
    def three(loss):
        networks = loss.actor_network_params, loss.qvalue_network_params
        return [*(list(x.flatten_keys().values()) for x in networks), [loss.log_alpha]]

    log_weight, kl = bounded_run(three, 400, bound=1e-3)
    assert log_weight > 0.5
    assert 5e-4 < kl < 2e-3


def test_a_dual_that_an_optimiser_holds_moves_by_that_alone():
    log_weight, _ = bounded_run(lambda loss: [loss.parameters()], 10, bound=1e3)
    assert log_weight == pytest.approx(-10 * 3e-3, rel=0.01)


def test_calls_between_two_steps_leave_the_duals_alone():
    loss = WPOLoss(family_actor("tanh"), mlp_critic(), kl_mean_bound=0.1, delay_qvalue=False)
    SoftUpdate(loss, tau=0.1)
    for _ in range(3):
        total(loss(transitions(8))).backward()
    assert next(loss.kl_penalty.parameters()) == 0


def categorical_loss(scaler, **options):
    actor = free_actor(TanhNormal, loc=[0.0] * 2, scale=[0.9] * 2).float().requires_grad_(False)
    critic = ValueOperator(MLP(5, 51, num_cells=[16]), ["observation", "action"])
    objective = CategoricalObjective(scaler)
    options |= {"critic_objective": objective, "target_entropy": -1.0, "delay_qvalue": False}
    loss = WPOLoss(actor, critic, **options)
    loss.make_value_estimator(gamma=scaler.gamma)
    return loss


def top_of_the_range(loss):
    return loss.critic_objective.value(torch.eye(51)[-1].log()).item()


def test_a_categorical_critic_has_room_for_the_entropy_bonus():
    """Nothing is paid, so Q is the discounted sum of the later entropies alone."""
    loss = categorical_loss(modules.RewardScaler(gamma=0.8), fixed_alpha=True)
    optimizer = torch.optim.Adam(loss.qvalue_network_params.parameters(), 1e-2)
    for _ in range(300):
        batch = transitions(64).set("action", torch.randn(64, 2).tanh())
        for key in ("reward", "done", "terminated"):
            batch["next", key].zero_()
        out = loss(batch)
        optimizer.zero_grad()
        out["loss_qvalue"].backward()
        optimizer.step()
    value = -(out["loss_actor"] + out["entropy"])
    assert value.item() == pytest.approx(0.8 / 0.2 * 1.366, rel=0.1)
    wide = top_of_the_range(loss)
    loss.log_alpha.sub_(math.log(100))
    loss(batch)
    assert top_of_the_range(loss) == pytest.approx(wide / 100, rel=0.1)


@pytest.mark.parametrize(("saved", "loaded"), [(None, 5.0), (5.0, None), (None, None)])
def test_a_stored_categorical_critic_keeps_its_range(saved, loaded):
    first, second = (categorical_loss(modules.RewardScaler(min_scale=x)) for x in (saved, loaded))
    first(transitions(8))
    second.load_state_dict(first.state_dict())
    for loss in (first, second):
        seeded(lambda loss=loss: loss(transitions(8)))
    assert top_of_the_range(second) == top_of_the_range(first)
    assert saved is None or top_of_the_range(first) == 1.25 * saved


@pytest.mark.filterwarnings("error:No target network updater")
@pytest.mark.parametrize("has_updater", [False, True])
def test_a_batch_normalised_critic_sees_a_joint_batch_and_needs_no_updater(has_updater):
    values, batch = [], transitions(16)
    for options in ({}, {"joint_batch": True, "delay_qvalue": has_updater}):
        torch.manual_seed(0)
        critic = ValueOperator(modules.BatchNormCritic(5, hidden=[8]), ["observation", "action"])
        loss = WPOLoss(family_actor("tanh"), critic, **options)
        if has_updater:
            SoftUpdate(loss, tau=0.1)
        for weight in loss.qvalue_network_params.parameters():
            weight.data += 0.1
        values.append(seeded(loss.critic_loss, batch))
    assert values[0] == values[1]


def test_running_statistics_ignore_a_batch_with_no_rows():
    normalizer, scaler = modules.Normalizer(2), modules.RewardScaler(0.5)
    for steps in (0, 1, 0, 1):
        normalizer.update(torch.tensor([[1.0, 2], [3, 6]]).expand(steps, 2, 2))
        scaler.update(torch.ones(steps, 1), torch.zeros(steps, 1, dtype=torch.bool))
    assert normalizer(torch.tensor([3.0, 2])).tolist() == [1, -1]
    assert scaler.scale == 1.5


@pytest.mark.parametrize("family", ["tanh_cholesky", "low_rank", "tanh_mixture"])
def test_our_squashed_distributions_take_tanh_normals_keywords(family):
    actor = family_actor(family)
    given = dict(actor.get_dist_params(observations(3)).select(*actor[-1].in_keys).items())
    given["loc"] = 100 * given["loc"]
    make = partial(actor[-1].distribution_class, **given, low=-2.0, high=2.0)
    assert make(tanh_loc=False).deterministic_sample.abs().max() == 2
    held = make(tanh_loc=True, upscale=0.5, safe_tanh=True).deterministic_sample
    assert held.abs().max().item() == pytest.approx(2 * math.tanh(0.5))


# The first two follow the trainer's own critics. The others decide the step on a fresh batch,
# which the trainer tunes to its own size of batch and its normalised returns.
OF_THE_TRAINER = {"loss_function", "alpha_init", "max_kl", "entropy_coeff", "normalize_advantage"}
OF_THE_TRAINER.add("ensemble")  # only the trainer sees whether any episode has terminated


@pytest.mark.parametrize(
    ("overrides", "section", "kind"),
    [
        ("algo=wpo", "algo.loss", WPOLoss),
        ("algo=trpo", "algo.loss", NPGLoss),
        ("algo=trpo", "algo.line_search", LineSearchStepper),
        ("policy=mixture", "policy", WPOLoss),
        ("policy=custom", "policy", WPOLoss),
        ("policy=mixture", "policy", modules.MixtureHead),
        ("policy=low_rank", "policy", modules.LowRankHead),
        ("policy=cholesky", "policy", modules.CholeskyHead),
    ],
)
def test_the_trainers_config_corrects_no_default(overrides, section, kind):
    values = defaults(overrides)
    for name in section.split("."):
        values = values[name]
    if values.get("fisher_fraction") == "auto":  # tests/cli/test_sizes.py checks what it comes to
        values = values | {"fisher_fraction": 1}
    if values.get("regression") == "auto":  # and tests/training/test_natural_recipe.py this
        values = values | {"regression": None, "fisher": "exact"}
    own = {name: x.default for name, x in inspect.signature(kind).parameters.items()}
    if kind is modules.CholeskyHead:
        own = vars(kind(2))
    shared = (own.keys() & values.keys()) - OF_THE_TRAINER - {"rank"}
    assert shared
    assert {name: values[name] for name in shared} == {name: own[name] for name in shared}


def test_a_fresh_batch_takes_the_step_that_it_takes_unclipped():
    actor = family_actor("normal")
    batch = on_policy_batch(actor, 32)
    steps = (NPGLoss(actor, **options)(batch) for options in ({}, {"clip_epsilon": None}))
    assert_near(*(backward_step(total(out), actor) for out in steps), 0)
