"""NPGLoss against dense matrices, and the faults that other libraries have had."""

import math

import gymnasium
import pytest
import tensordict.nn
import torch
from pipelines import (
    FAMILIES,
    actor_of,
    family_actor,
    minus_gradient,
    on_policy_batch,
    total,
    weights,
)
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import distributions as D
from torch import nn
from torch.autograd.functional import hessian
from torch.func import functional_call
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type
from torchrl.modules import (
    MLP,
    ActorValueOperator,
    IndependentNormal,
    MaskedCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

EXACT = {"max_kl": None, "cg_iterations": 200, "entropy_bonus": False}


class SharedLogStd(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_std, self.mean = nn.Parameter(torch.zeros(2)), nn.Linear(3, 2)

    def forward(self, observation):
        loc = self.mean(observation)
        return loc, self.log_std.exp().expand_as(loc)


def discrete_actor(kind=D.Categorical):
    return actor_of(MLP(3, 4, num_cells=[5]), ["logits"], kind)


def critic():
    return ValueOperator(nn.Linear(3, 1))


def step_of(loss, batch):
    return minus_gradient(loss(batch)["loss_objective"], loss.actor_network)


def dense(actor, build, batch, entropy_coeff=0.0):
    """g, and F as the Hessian of the KL, from torch.distributions alone."""
    network = actor[0].module
    names, shapes = zip(*((n, p.shape) for n, p in network.named_parameters()), strict=True)

    def policy(flat):
        parts = [
            x.view(s) for x, s in zip(flat.split([s.numel() for s in shapes]), shapes, strict=True)
        ]
        out = functional_call(network, dict(zip(names, parts, strict=True)), batch["observation"])
        return build(out)

    start = weights(network).requires_grad_()
    old, new = policy(start.detach()), policy(start)
    action = batch["action"].to(start.dtype)
    ratio = (new.log_prob(action) - batch["action_log_prob"]).exp()
    gain = (ratio * batch["advantage"][:, 0] + entropy_coeff * new.entropy()).mean()
    return torch.autograd.grad(gain, start)[0], hessian(
        lambda w: D.kl_divergence(old, policy(w)).mean(), start
    )


CASES = {
    "indices": (discrete_actor, lambda x: D.Categorical(logits=x)),
    "one_hot": (lambda: discrete_actor(OneHotCategorical), lambda x: D.OneHotCategorical(logits=x)),
    "tensordict_one_hot": (
        lambda: discrete_actor(tensordict.nn.OneHotCategorical),
        lambda x: D.OneHotCategorical(logits=x),
    ),
    "diagonal": (lambda: family_actor("normal"), lambda x: D.Independent(D.Normal(*x), 1)),
    "cholesky": (
        lambda: family_actor("cholesky"),
        lambda x: D.MultivariateNormal(x[0], scale_tril=x[1]),
    ),
    "shared_log_std": (
        lambda: actor_of(SharedLogStd(), ["loc", "scale"], IndependentNormal),
        lambda x: D.Independent(D.Normal(*x), 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_solves_the_damped_system_with_stale_log_probabilities_and_entropy(case):
    make, build = CASES[case]
    actor = make().double()
    batch = on_policy_batch(actor, 32, dtype=torch.float64)
    batch["action_log_prob"] = batch["action_log_prob"] + 0.3 * torch.randn(32)
    gradient, fisher = dense(actor, build, batch, 0.25)
    expected = torch.linalg.solve(fisher + 0.1 * torch.eye(len(fisher)).double(), gradient)
    loss = NPGLoss(actor, **{**EXACT, "entropy_bonus": True}, entropy_coeff=0.25, clip_epsilon=None)
    torch.testing.assert_close(
        minus_gradient(total(loss(batch)), actor), expected, atol=1e-6, rtol=1e-5
    )

    loss.max_kl = 0.02
    sized = step_of(loss, batch)
    assert (sized @ fisher @ sized / 2).item() == pytest.approx(0.02)
    assert torch.cosine_similarity(sized, expected, 0) == pytest.approx(1)


def test_a_squashed_policy_has_its_base_gaussians_step():
    squashed, plain = family_actor("tanh").double(), family_actor("normal").double()
    plain.load_state_dict(squashed.state_dict())
    batch = on_policy_batch(plain, 32, dtype=torch.float64)
    expected = step_of(NPGLoss(plain, **EXACT), batch)
    batch["action"] = batch["action"].tanh()
    batch["action_log_prob"] -= (1 - batch["action"] ** 2).log().sum(-1)
    torch.testing.assert_close(step_of(NPGLoss(squashed, **EXACT), batch), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(64,), (8, 8)])
def test_trpo_improves_the_surrogate_in_every_family(family, shape):
    actor = family_actor(family)
    batch = on_policy_batch(actor, *shape)
    loss = NPGLoss(actor, critic(), fisher_fraction=0.5, entropy_coeff=1e-4)
    before = loss(batch)
    assert LineSearchStepper(loss)(batch)["rejected"] == 0
    assert loss(batch)["loss_objective"] < before["loss_objective"]
    assert set(loss.out_keys) <= set(before.keys())


def test_masked_actions_get_no_step():
    network = nn.Linear(3, 4)
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys=["logits", "mask"],
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    batch = TensorDict(
        observation=torch.randn(16, 3), mask=(torch.arange(4) < 3).expand(16, 4), batch_size=[16]
    )
    batch["action"] = torch.randint(3, (16,))
    batch["action_log_prob"] = actor.get_dist(batch.copy()).log_prob(batch["action"]).detach()
    batch["advantage"] = torch.randn(16, 1)
    before = network.weight.detach().clone()
    assert LineSearchStepper(NPGLoss(actor))(batch)["rejected"] == 0
    assert (network.weight != before).all(-1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("epsilon", [0.2, (0.1, 0.3)])
def test_its_values_are_clip_ppos_and_clipping_is_too(epsilon):
    actor, value = discrete_actor(), critic()
    batch = on_policy_batch(actor, 32)
    batch["action_log_prob"] += 0.5 * torch.randn(32)
    options = {"clip_epsilon": epsilon, "normalize_advantage": True, "entropy_coeff": 0.1}
    theirs = ClipPPOLoss(actor, value, **options)(batch)
    ours = NPGLoss(actor, value, max_kl=None, damping=1e6, **options)(batch)
    for key in (
        "loss_objective",
        "loss_critic",
        "loss_entropy",
        "entropy",
        "kl_approx",
        "clip_fraction",
        "ESS",
    ):
        torch.testing.assert_close(ours[key], theirs[key])
    expected = minus_gradient(theirs["loss_objective"] + theirs["loss_entropy"], actor)
    torch.testing.assert_close(1e6 * minus_gradient(ours["loss_objective"], actor), expected)


def test_masked_rows_and_nested_keys():
    actor = discrete_actor()
    batch = on_policy_batch(actor, 12)
    loss = NPGLoss(actor, critic(), normalize_advantage=True)
    expected = step_of(loss, batch[:8])
    batch["advantage"][8:] = math.nan
    batch["collector", "mask"] = torch.arange(12) < 8
    nested = {
        "advantage": "advantage",
        "action": "action",
        "value_target": "value_target",
        "sample_log_prob": "action_log_prob",
    }
    for key in nested.values():
        batch.rename_key_(key, ("agent", key))
    loss.set_keys(**{name: ("agent", key) for name, key in nested.items()})
    torch.testing.assert_close(step_of(loss, batch), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("max_kl", [None, 0.01])
def test_huge_advantages_give_a_finite_step_and_zero_ones_give_none(normalize, max_kl):
    actor = family_actor("normal")
    batch = on_policy_batch(actor, 16)
    loss = NPGLoss(actor, entropy_bonus=False, normalize_advantage=normalize, max_kl=max_kl)
    plain = step_of(loss, batch)
    huge = step_of(loss, batch.set("advantage", 1e12 * batch["advantage"]))
    assert torch.cosine_similarity(huge / huge.abs().max(), plain, 0) > 0.999
    assert not step_of(loss, batch.set("advantage", torch.zeros(16, 1))).any()


def test_one_trajectorys_advantage_holds_nothing_of_the_next():
    actor = discrete_actor()
    value = ValueOperator(nn.Linear(3, 1))
    value.module.weight.data, value.module.bias.data = torch.tensor([[1.0, 0, 0]]), torch.zeros(1)
    batch = on_policy_batch(actor, 2).exclude("advantage", "value_target")
    batch["observation"][:, 0] = torch.tensor([1.0, 100.0])
    batch["action_log_prob"] = actor.get_dist(batch.copy()).log_prob(batch["action"]).detach()
    done = torch.ones(2, 1, dtype=torch.bool)
    batch["next"] = {
        "observation": batch["observation"],
        "reward": torch.zeros(2, 1),
        "done": done,
        "terminated": ~done,
    }
    batch["collector", "mask"] = torch.tensor([True, False])
    loss = NPGLoss(actor, value)
    loss.make_value_estimator(gamma=0.5, lmbda=1.0)
    assert loss(batch)["loss_objective"].item() == pytest.approx(0.5)  # −(0 + γ·1 − 1)


def test_a_shared_trunk_moves_only_by_the_natural_step():
    trunk = TensorDictModule(nn.Linear(3, 5), ["observation"], ["hidden"])
    head = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(nn.Linear(5, 4), NormalParamExtractor()), ["hidden"], ["loc", "scale"]
        ),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    value_head = ValueOperator(nn.Linear(5, 1), ["hidden"])
    both = ActorValueOperator(trunk, head, value_head)
    actor = both.get_policy_operator()
    batch = on_policy_batch(actor, 16)
    loss = NPGLoss(actor, both.get_value_operator(), entropy_bonus=False)
    bare = [
        kind(actor, both.get_value_head())(batch)["loss_critic"] for kind in (NPGLoss, ClipPPOLoss)
    ]
    torch.testing.assert_close(*(minus_gradient(value, trunk) for value in bare))
    expected, before = weights(actor) + step_of(loss, batch), weights(value_head)
    LineSearchStepper(loss, backtrack=False, critic_steps=3)(batch)
    torch.testing.assert_close(weights(actor), expected)
    assert (weights(value_head) != before).all()


def test_trpo_holds_the_true_kl():
    actor = discrete_actor()
    batch = on_policy_batch(actor, 64)
    old = actor.get_dist(batch.copy()).probs.detach()
    out = LineSearchStepper(NPGLoss(actor), step_size=3.0)(batch)
    kl = D.kl_divergence(D.Categorical(old), actor.get_dist(batch.copy())).mean()
    assert 0.005 < kl <= 0.01
    assert out["step_size"] < 1.3


def test_a_critic_without_a_loss_is_left_as_it_was():
    actor = discrete_actor()
    loss = NPGLoss(actor, critic(), critic_coeff=0.0)
    before = weights(loss.critic_network_params)
    assert LineSearchStepper(loss, critic_steps=2)(on_policy_batch(actor, 64))["rejected"] == 0
    assert torch.equal(weights(loss.critic_network_params), before)


class CustomCategorical(D.Distribution):
    def __init__(self, logits):
        super().__init__(logits.shape[:-1], validate_args=False)
        self.scores = logits.log_softmax(-1)

    def sample(self, shape=()):
        return D.Categorical(logits=self.scores).sample(shape)

    def log_prob(self, action):
        return (self.scores * (action.unsqueeze(-1) == torch.arange(4))).sum(-1)


def test_a_discrete_family_of_ones_own_has_the_categoricals_step():
    network = MLP(3, 4, num_cells=[5])
    known, own = (
        actor_of(network, ["logits"], kind) for kind in (D.Categorical, CustomCategorical)
    )
    batch = on_policy_batch(known, 16)
    options = {"entropy_coeff": 0.3, "fisher_samples": 5000, "samples_mc_entropy": 5000}
    exact, sampled = (
        minus_gradient(NPGLoss(actor, **options)(batch)["loss_objective"], actor)
        for actor in (known, own)
    )
    assert (sampled - exact).norm() < 0.05 * exact.norm()


def test_errors_name_their_cause():
    actor = discrete_actor()
    batch = on_policy_batch(actor, 4)
    for key in ("advantage", "action", "action_log_prob", "value_target", "observation"):
        with pytest.raises(KeyError, match=key):
            NPGLoss(actor, critic())(batch.exclude(key))
    with pytest.raises(ValueError, match=r"advantage.*\(4, 2\)"):
        NPGLoss(actor)(batch.set("advantage", torch.zeros(4, 2)))
    for name, value in [
        ("reduction", "avg"),
        ("max_kl", 0),
        ("fisher_fraction", 2),
        ("regression", "q"),
    ]:
        with pytest.raises(ValueError, match=name):
            NPGLoss(actor, **{name: value})
    with pytest.raises(TypeError, match="LogLinearPolicy"):
        NPGLoss(actor, regression="q_npg")


def test_a_ppo_loop_with_only_the_class_changed_learns_cartpole():
    env = GymWrapper(
        gymnasium.make_vec("CartPole-v1", 8, "sync", {"autoreset_mode": "Disabled"}),
        categorical_action_encoding=True,
    )
    env.set_seed(0)
    actor = actor_of(MLP(4, 2, num_cells=[32, 32]), ["logits"], D.Categorical)
    value = ValueOperator(MLP(4, 1, num_cells=[32, 32]))
    loss, gae = (
        NPGLoss(actor, value),
        GAE(gamma=0.99, lmbda=0.95, value_network=value, average_gae=True),
    )
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)
    for _ in range(12):
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            batch = gae(env.rollout(150, actor, break_when_any_done=False)).reshape(-1)
        for rows in torch.cat([torch.randperm(1200) for _ in range(3)]).view(-1, 300):
            optimizer.zero_grad()
            total(loss(batch[rows])).backward()
            optimizer.step()
    assert batch["next", "terminated"].sum() < 8  # a random policy falls about 50 times
