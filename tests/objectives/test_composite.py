"""Actions with several parts, and the swap for ``DiscreteSACLoss``."""

import copy
import math

import numpy as np
import pytest
import torch
from pipelines import Free, actor_of, assert_near, backward_step, minus_gradient, states, total
from pipelines import transitions as continuous_transitions
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    set_composite_lp_aggregate,
)
from torch import distributions as D
from torch import nn
from torchrl import data
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DiscreteSACLoss, SoftUpdate

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper

KIND, PUSH = ("action", "kind"), ("action", "push")
WRITTEN = [("params", "kind", "logits"), ("params", "push", "loc"), ("params", "push", "scale")]
FORMS = ["composite", "two heads", "own get_dist"]


class CustomActor(ProbabilisticActor):
    def get_dist(self, tensordict):
        return super().get_dist(tensordict)


def hybrid_actor(network, form="composite", push=TanhNormal, size=2):
    body = TensorDictModule(network, ["observation"], WRITTEN)
    if form == "two heads":
        reads = [{key[-1]: key for key in WRITTEN[part]} for part in (slice(1), slice(1, 3))]
        heads = zip(reads, (KIND, PUSH), (D.Categorical, push), strict=True)
        return ProbabilisticTensorDictSequential(
            body,
            *(
                ProbabilisticTensorDictModule(
                    read, [key], distribution_class=kind, return_log_prob=True
                )
                for read, key, kind in heads
            ),
        )
    spec = data.Composite({KIND: data.Categorical(3), PUSH: data.Bounded(-1, 1, (size,))})
    return (CustomActor if form == "own get_dist" else ProbabilisticActor)(
        body,
        in_keys=["params"],
        spec=spec,
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": {"kind": D.Categorical, "push": push},
            "name_map": {"kind": KIND, "push": PUSH},
        },
        return_log_prob=True,
    )


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.split = MLP(3, 7, num_cells=[8]), NormalParamExtractor()

    def forward(self, observation):
        output = self.layers(observation)
        return output[..., :3], *self.split(output[..., 3:])


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = MLP(8, 1, num_cells=[8])

    def forward(self, observation, kind, push):
        return self.layers(observation, nn.functional.one_hot(kind, 3).float(), push)


def hybrid_loss(form="composite", **options):
    critic = ValueOperator(Critic(), ["observation", KIND, PUSH], ["state_action_value"])
    loss = WPOLoss(hybrid_actor(Body(), form), critic, **options)
    SoftUpdate(loss, tau=0.1)
    batch = continuous_transitions(16)
    batch["action"] = {"kind": torch.randint(3, (16,)), "push": batch.pop("action")}
    return loss, batch


class CaseI(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.tensor([-1.0, 3], dtype=torch.float64))

    def forward(self, action):
        return -((action["push"] - self.centres[action["kind"]].unsqueeze(-1)) ** 2)


@pytest.mark.parametrize("form", FORMS)
def test_case_i_transports_one_part_and_reweights_the_other(form):
    actor = hybrid_actor(Free([0, 0], [0], [1]), form, D.Normal, 1)
    critic = [ValueOperator(CaseI(), ["action"], ["state_action_value"])]
    loss = WPOLoss(actor, critic, num_qvalue_nets=1, entropy_bonus=False, num_samples=200_000)
    step = minus_gradient(loss.actor_loss(states())[0], actor).numpy()
    np.testing.assert_allclose([step[1] - step[0], *step[2:]], [-8, 2, -2], atol=0.06)


@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_part_has_its_own_temperature_and_target(form):
    loss, batch = hybrid_loss(form, alpha_init=(0.1, 0.4))
    out = loss(batch)
    assert (out["alpha"], out["alpha_discrete"]) == pytest.approx((0.1, 0.4))
    targets = torch.tensor([-2, 0.3 * math.log(3)])
    torch.testing.assert_close(loss.target_entropy, targets)
    out["loss_alpha"].backward()
    entropies = torch.stack([out["entropy"], out["entropy_discrete"]])
    torch.testing.assert_close(loss.log_alpha.grad, entropies - targets)


def test_the_target_sums_over_the_choice_and_tempers_each_kind_apart():
    actor = hybrid_actor(Free([0, math.log(3)], [0], [1]), push=D.Normal, size=1)
    critic = [ValueOperator(CaseI(), ["action"], ["state_action_value"])]
    options = {"alpha_init": (0.5, 2.0), "bootstrap_samples": 200_000, "loss_function": "l1"}
    loss = WPOLoss(actor, critic, num_qvalue_nets=1, delay_qvalue=False, **options)
    batch, no = states(), torch.zeros(1, 1, dtype=torch.bool)
    batch["action"] = {"kind": torch.tensor([0]), "push": torch.tensor([[-1.0]]).double()}
    batch["next"] = states().update({"reward": no.double(), "done": no, "terminated": no})
    entropies = 0.5 * 1.41894 + 2 * 0.56234
    expected = 0.99 * (-(0.25 * 2 + 0.75 * 10) + entropies)
    assert loss(batch)["loss_qvalue"].item() == pytest.approx(-expected, abs=0.03)


def test_a_hybrid_loss_compiles_as_one_graph():
    torch.compiler.reset()
    gradients = []
    for compiled in (False, True):
        torch.manual_seed(0)
        loss, batch = hybrid_loss("two heads", control_variate=True)
        call = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
        gradients.append(minus_gradient(total(call(batch)), loss))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_line_search_raises_a_hybrid_policys_objective():
    loss, batch = hybrid_loss(fisher="parameters", num_samples=16)
    out = LineSearchStepper(loss, optimizer=torch.optim.Adam, step_size=0.1)(batch)
    assert out["step_size"] > 0


@pytest.mark.parametrize("aggregate", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_npg_with_heavy_damping_has_ppos_gradient(form, aggregate):
    with set_composite_lp_aggregate(aggregate), set_exploration_type(ExplorationType.RANDOM):
        actor, critic = hybrid_actor(Body(), form), ValueOperator(nn.Linear(3, 1))
        with torch.no_grad():
            batch = actor(TensorDict(observation=torch.randn(32, 3), batch_size=[32]))
        batch["advantage"] = batch["value_target"] = torch.randn(32, 1)
        ours = NPGLoss(actor, critic, max_kl=None, damping=1e5, entropy_bonus=False)
        if aggregate and form == "two heads":
            with pytest.raises(ValueError, match="its own log_prob_key"):
                ours(batch)
            return
        step = 1e5 * backward_step(ours(batch.copy())["loss_objective"], actor)
        theirs = ClipPPOLoss(actor, critic, entropy_bonus=False)
        theirs.set_keys(action=[KIND, PUSH])
        assert_near(step, backward_step(theirs(batch.copy())["loss_objective"], actor), 1e-3)


def test_an_actor_inside_another_takes_the_step_that_it_takes_when_flat():
    flat = hybrid_actor(Body(), "two heads")
    body, kind, push = flat
    same = TensorDictModule(nn.Identity(), ["observation"], ["unused"])
    inner = (
        ProbabilisticTensorDictSequential(body, kind),
        ProbabilisticTensorDictSequential(body, push),
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = flat(TensorDict(observation=torch.randn(32, 3), batch_size=[32]))
    batch["advantage"] = torch.randn(32, 1)

    def step(actor):
        return backward_step(NPGLoss(actor, entropy_bonus=False)(batch)["loss_objective"], body)

    assert_near(step(ProbabilisticTensorDictSequential(*inner)), step(flat), 1e-3)
    assert_near(step(ProbabilisticTensorDictSequential(same, inner[0])), step(inner[0]), 1e-3)


def test_parts_that_depend_on_one_another_are_refused():
    body, kind, push = hybrid_actor(Body(), "two heads")
    between = TensorDictModule(lambda k, loc: loc + k[:, None], [KIND, WRITTEN[1]], [WRITTEN[1]])
    with pytest.raises(TypeError, match="must be independent"):
        NPGLoss(ProbabilisticTensorDictSequential(body, kind, between, push), None)


@pytest.mark.parametrize("agents", [(), (2,)])
@pytest.mark.parametrize("one_hot", [False, True])
def test_the_swap_for_discrete_sac_keeps_every_loss_and_its_state_dict(one_hot, agents):
    kind = OneHotCategorical if one_hot else D.Categorical
    actor = actor_of(MLP(3, 4, num_cells=[8]), ["logits"], kind)
    critic = TensorDictModule(MLP(3, 4, num_cells=[8]), ["observation"], ["action_value"])
    options = {"action_space": "one-hot" if one_hot else "categorical", "num_actions": 4}
    options |= {"target_entropy_weight": 0.5, "alpha_init": 0.3, "delay_qvalue": False}
    theirs = DiscreteSACLoss(actor, critic, **options)
    ours = WPOLoss(copy.deepcopy(actor), critic, **options)
    torch.testing.assert_close(ours.target_entropy, theirs.target_entropy)
    theirs.target_entropy.mul_(0.5)  # as a schedule would
    ours.load_state_dict(theirs.state_dict())
    batch = continuous_transitions(8, *agents)
    batch["action"] = kind(logits=torch.zeros(8, *agents, 4)).sample()
    batch.batch_size = batch["next"].batch_size = [8]
    expected, found = theirs(batch.copy()), ours(batch.copy())
    for key, value in expected.items():
        torch.testing.assert_close(found[key], value)


def test_agents_that_share_a_critic_each_follow_the_teams_value():
    payoff = torch.tensor([[[0.0, 1], [2, 5]], [[1, 0], [0, 3]]], dtype=torch.float64)

    class Team(nn.Module):
        def __init__(self):
            super().__init__()
            self.payoff = nn.Parameter(payoff.clone())

        def forward(self, observation, action):
            return self.payoff[:, action[..., 0], action[..., 1]].movedim(0, -1).unsqueeze(-1)

    actor = actor_of(Free(np.zeros((2, 2))), ["logits"], D.Categorical)
    critic = [ValueOperator(Team(), ["observation", "action"])]
    options = {"entropy_bonus": False, "reduction": "sum", "num_samples": 100_000}
    step = minus_gradient(
        WPOLoss(actor, critic, num_qvalue_nets=1, **options).actor_loss(states())[0], actor
    )
    team = payoff.sum(0)
    expected = torch.cat([team.mean(1), team.mean(0)]) - team.mean()
    torch.testing.assert_close(step, expected, atol=0.03, rtol=0)


def test_a_critic_without_the_action_must_give_every_choices_value():
    actor = actor_of(MLP(3, 4), ["logits"], D.Categorical)
    loss = WPOLoss(actor, TensorDictModule(MLP(3, 1), ["observation"], ["action_value"]))
    with pytest.raises(ValueError, match="one value for each choice"):
        loss.actor_loss(continuous_transitions(4))
