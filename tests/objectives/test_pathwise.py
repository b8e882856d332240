"""Normalising flows, and densities that have a hard edge or a kink."""

import copy

import pytest
import torch
import zuko
from pipelines import (
    actor_of,
    assert_near,
    backward_step,
    free_actor,
    mlp_critic,
    on_policy_batch,
    seeded,
    total,
    transitions,
    weights,
    wpo_step,
)
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    TensorDictModule,
)
from torch import distributions as D
from torch import nn
from torchrl.modules import ProbabilisticActor, TruncatedNormal
from torchrl.objectives import ClipPPOLoss, SACLoss
from zoo_parts import Call, joint

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper


class Coupling(D.Transform):
    """Shifts and scales the second action by a function of the first."""

    domain = codomain = D.constraints.real_vector
    bijective = True

    def __init__(self, network, **options):
        super().__init__(**options)
        self.network = network

    def _call(self, x):
        shift, log_scale = self.network(x[..., :1]).chunk(2, -1)
        return torch.cat([x[..., :1], x[..., 1:] * log_scale.exp() + shift], -1)

    def _inverse(self, y):
        shift, log_scale = self.network(y[..., :1]).chunk(2, -1)
        return torch.cat([y[..., :1], (y[..., 1:] - shift) / log_scale.exp()], -1)

    def log_abs_det_jacobian(self, x, y):
        return self.network(x[..., :1])[..., 1]


class OneWay(Coupling):
    def _inverse(self, y):
        raise NotImplementedError


class Flow(nn.Module):
    def __init__(self, kind=Coupling, after=(), **options):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 2))
        self.kind, self.after, self.options = kind, after, options

    def forward(self, loc, scale):
        steps = [self.kind(self.network, **self.options), *self.after]
        return D.TransformedDistribution(D.Independent(D.Normal(loc, scale), 1), steps)


def gaussian(kind):
    return actor_of(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"], kind)


def positive(kind, names, shift=0.0):
    head = Call(lambda x: (x.exp() + shift).chunk(len(names), -1))
    return actor_of(nn.Sequential(nn.Linear(3, 2 * len(names)), head), names, joint(kind))


def uniform():
    head = Call(lambda x: (x[..., :2], x[..., :2] + x[..., 2:].exp()))
    return actor_of(nn.Sequential(nn.Linear(3, 4), head), ["low", "high"], joint(D.Uniform))


def in_the_keywords():
    flow = Flow()
    actor = gaussian(lambda loc, scale, flow: flow(loc, scale))
    actor[-1].distribution_kwargs = {"flow": flow}
    actor.flow = flow
    return actor


class CustomGetDist(ProbabilisticActor):
    def get_dist(self, tensordict):
        return super().get_dist(tensordict)


def hidden_by_get_dist(kind):
    body = gaussian(kind)[0]
    return CustomGetDist(body, ["loc", "scale"], distribution_class=kind, return_log_prob=True)


def zukos():
    body = TensorDictModule(nn.Linear(3, 2), ["observation"], ["c"])
    flow = zuko.flows.MAF(2, 2, transforms=2, hidden_features=[3], activation=nn.Tanh)
    return ProbabilisticActor(body, ["c"], distribution_class=flow, return_log_prob=True)


def with_no_body():
    flow = zuko.flows.NSF(2, 3, bins=2, transforms=1, hidden_features=[2], activation=nn.Tanh)
    return ProbabilisticTensorDictModule({"c": "observation"}, ["action"], distribution_class=flow)


class CustomEdge(D.Distribution):
    """An exponential distribution, of which the loss knows only what it declares."""

    arg_constraints, support, has_rsample = {}, D.constraints.positive, True

    def __init__(self, rate):
        self.rate = rate
        super().__init__(rate.shape, validate_args=False)

    def rsample(self, sample_shape=()):
        return -torch.rand_like(self.rate.expand(*sample_shape, *self.rate.shape)).log() / self.rate

    def log_prob(self, value):
        return self.rate.log() - self.rate * value


FLOWS = {
    "coupling": lambda: gaussian(Flow()),
    "squashed": lambda: gaussian(Flow(after=[D.TanhTransform(), D.AffineTransform(0.0, 2.0)])),
    "in_the_keywords": in_the_keywords,
    "own_get_dist": lambda: hidden_by_get_dist(Flow()),
    "zuko": zukos,
    "no_body": with_no_body,
}
OTHERS = {
    "no_inverse": lambda: gaussian(Flow(OneWay, cache_size=1)),
    "truncated_normal": lambda: gaussian(TruncatedNormal),
    "truncated_by_get_dist": lambda: hidden_by_get_dist(TruncatedNormal),
    "uniform": uniform,
    "exponential": lambda: positive(D.Exponential, ["rate"]),
    "own_edge": lambda: positive(CustomEdge, ["rate"]),
    "laplace": lambda: gaussian(joint(D.Laplace)),
    "low_beta": lambda: positive(D.Beta, ["concentration1", "concentration0"], 0.3),
    "low_gamma": lambda: positive(D.Gamma, ["concentration", "rate"], 0.3),
}
SAC = {"target_entropy": -2.0, "alpha_init": 0.3, "delay_qvalue": False}


@pytest.mark.filterwarnings("ignore:A concentration")
@pytest.mark.parametrize("name", FLOWS | OTHERS)
def test_wpo_takes_sacs_gradient_sample_for_sample(name):
    actor, critic = (FLOWS | OTHERS)[name]().double(), mlp_critic().double()
    theirs, ours = (kind(actor, critic, **SAC) for kind in (SACLoss, WPOLoss))
    ours.load_state_dict(theirs.state_dict())
    batch = transitions(16, dtype=torch.float64)
    expected, found = (seeded(loss, batch.copy()) for loss in (theirs, ours))
    torch.testing.assert_close(found.select(*expected.keys()).to_dict(), expected.to_dict())
    assert_near(*(backward_step(out["loss_actor"], actor) for out in (found, expected)), 1e-6)


def test_the_step_reaches_the_weights_of_a_loss_that_was_copied():
    loss, batch = WPOLoss(gaussian(Flow()), mlp_critic(), **SAC), transitions(8)
    twin = copy.deepcopy(loss)
    steps = [backward_step(total(seeded(x, batch)), x.actor_network_params) for x in (loss, twin)]
    assert_near(*steps, 1e-6)


def test_an_edge_that_moves_takes_the_gradient_of_its_entropy():
    """The step for U(0, 2) with Q = a and α = ½ is ∇(low + high)/2 + ∇ log(high − low)/2."""
    actor = free_actor(D.Uniform, low=[0.0], high=[2.0])
    step = wpo_step(actor, lambda a: a, entropy_bonus=True, alpha_init=0.5)
    assert step == pytest.approx([0.25, 0.75], abs=0.005)


def test_the_velocity_map_holds_the_entropys_gradient():
    """An exponential's ∇ₐ(Q − α log π) is 6 + 2 for Q = 6a, and its entropy is 1 − log(rate)."""
    options = {"entropy_bonus": True, "alpha_init": 1.0, "velocity": "cube_root"}
    step = wpo_step(free_actor(D.Exponential, rate=[2.0]), lambda a: 6 * a, **options)
    assert step == pytest.approx([-(8 ** (1 / 3) - 2) / 4 - 1 / 2], abs=0.01)


def test_a_hard_edged_policy_is_reweighted_by_its_own_fisher_matrix():
    """For Q = a, E[Q] is 1/rate, and the Fisher matrix is 1/rate²."""
    actor = free_actor(D.Exponential, rate=[2.0])
    assert wpo_step(actor, lambda a: a, reweight=1.0, damping=0.0) == pytest.approx([-1.25], 0.03)


def test_a_concentration_that_sinks_later_changes_the_step_and_says_so_once():
    actor = free_actor(joint(D.Beta), concentration1=[3.0] * 2, concentration0=[3.0] * 2).float()
    loss, batch = WPOLoss(actor, mlp_critic(), **SAC), transitions(8)
    theirs = SACLoss(actor, mlp_critic(), **SAC)
    theirs.load_state_dict(loss.state_dict())
    loss(batch)
    next(actor.parameters()).data.fill_(0.5)
    with pytest.warns(UserWarning, match="concentration of Beta") as caught:
        steps = [backward_step(seeded(x, batch)["loss_actor"], actor) for x in (loss, loss, theirs)]
    assert len([x for x in caught if "concentration" in str(x.message)]) == 1
    assert_near(steps[1], steps[2], 1e-4)


def test_a_graph_that_cannot_change_its_step_gives_no_finite_loss(monkeypatch):
    actor = free_actor(joint(D.Beta), concentration1=[0.5] * 2, concentration0=[3.0] * 2).float()
    loss = WPOLoss(actor, mlp_critic(), **SAC)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert loss.actor_loss(transitions(4))[0].isnan()


def mixture_of_uniforms(logits, low):
    return D.MixtureSameFamily(D.Categorical(logits=logits), D.Uniform(low, low + 1))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (FLOWS["coupling"], {"fisher": "parameters"}, "weights of its own"),
        (FLOWS["coupling"], {"reweight": 1.0}, "reweight='auto'"),
        (OTHERS["truncated_normal"], {"fisher": "parameters"}, "edge of its support"),
        (OTHERS["low_gamma"], {"fisher": "parameters"}, "edge of its support"),
        (lambda: free_actor(mixture_of_uniforms, logits=[0, 0], low=[0, 2]), {}, "needs rsample"),
    ],
)
def test_what_has_no_right_step_is_refused_by_name(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WPOLoss(make(), mlp_critic(), **SAC, **options).actor_loss(transitions(64))


def scores(actor, batch):
    """One row for each state, at a fresh action, by central differences in each weight."""
    action, columns = actor.get_dist(batch.copy()).sample(), []
    for weight in actor.parameters():
        for entry in weight.data.view(-1):
            sides = []
            for shift in (1e-5, -2e-5):
                entry += shift
                sides.append(actor.get_dist(batch.copy()).log_prob(action).detach())
            entry += 1e-5
            columns.append((sides[0] - sides[1]) / 2e-5)
    return torch.stack(columns, 1)


@pytest.mark.parametrize("name", FLOWS)
def test_npg_solves_with_the_scores_of_a_flow(name):
    actor = FLOWS[name]().double()
    batch = on_policy_batch(actor, 6, dtype=torch.float64)
    expected = ClipPPOLoss(actor, None, entropy_bonus=False)(batch)
    gradient = backward_step(expected["loss_objective"], actor)
    loss = NPGLoss(actor, max_kl=None, damping=1e7, entropy_bonus=False)
    assert_near(1e7 * backward_step(loss(batch)["loss_objective"], actor), gradient, 1e-4)

    many = batch.repeat(150)
    rows = scores(actor, batch.repeat(2000))
    natural = torch.linalg.solve(rows.T @ rows / len(rows) + torch.eye(len(gradient)), gradient)
    loss.damping, loss.cg_iterations = 1.0, 20
    assert_near(backward_step(loss(many)["loss_objective"], actor), natural, 0.1)
    assert (natural - gradient).norm() > 0.2 * natural.norm()


@pytest.mark.parametrize("name", ["coupling", "squashed"])
def test_npg_has_the_entropy_of_a_flow_and_its_gradient(name):
    actor = FLOWS[name]().double()
    batch = on_policy_batch(actor, 4, dtype=torch.float64).repeat(2000)
    batch["advantage"].zero_()
    expected = ClipPPOLoss(actor, None, entropy_coeff=1.0, samples_mc_entropy=16)(batch)
    found = NPGLoss(actor, max_kl=None, damping=1e7, entropy_coeff=1.0, cg_iterations=1)(batch)
    assert found["entropy"].item() == pytest.approx(expected["entropy"].item(), abs=0.03)
    step = 1e7 * backward_step(total(found), actor)
    assert_near(step, backward_step(expected["loss_entropy"], actor), 0.05)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 100}])
def test_trpo_moves_a_flow_by_its_limit(options):
    actor = gaussian(Flow())
    batch, before = on_policy_batch(actor, 256), copy.deepcopy(actor)
    batch["advantage"] = batch["action"].prod(-1, keepdim=True)
    out = LineSearchStepper(NPGLoss(actor, fisher_fraction=0.5), **options)(batch)
    old, new = (x.get_dist(batch.copy()) for x in (before, actor))
    actions = old.sample([1000])
    kl = (old.log_prob(actions) - new.log_prob(actions)).mean().item()
    assert 0.004 < kl < 0.012
    assert out["kl"].item() == pytest.approx(kl, rel=0.25)
    assert not torch.equal(weights(actor[-1]), weights(before[-1]))


def test_an_unknown_class_with_bounds_may_still_take_the_step_over_the_weights():
    loss = WPOLoss(OTHERS["own_edge"](), mlp_critic(), fisher="parameters", **SAC)
    assert total(loss(transitions(8))).isfinite()


def test_npg_takes_a_truncated_normal_under_the_compiler():
    actor = gaussian(TruncatedNormal)
    loss, batch = NPGLoss(actor, cg_iterations=1), on_policy_batch(actor, 8)
    calls = loss, torch.compile(loss, backend="eager")
    assert_near(*(backward_step(total(seeded(call, batch)), actor) for call in calls), 1e-4)
