"""``NPGLoss(regression="npg")`` on networks, against a dense least-squares fit on their scores."""

import numpy as np
import pytest
import torch
import zoo
from pipelines import assert_near, backward_step, weights
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore:None of the inputs")
FIT = {"regression": "npg", "max_kl": None, "entropy_bonus": False}


def scores_of(case, batch):
    """Each state's log-probability, and its gradient by one backward pass of its own."""
    with set_recurrent_mode(True), set_exploration_type(ExplorationType.DETERMINISTIC):
        log_prob = case.actor.get_dist(batch.copy()).log_prob(batch[case.key("action")]).flatten()
    return log_prob.detach(), torch.stack([backward_step(-x, case.actor) for x in log_prob])


def least_squares(scores, target, weight, ridge):
    root, count = (weight / len(scores)).sqrt(), scores.shape[1]
    matrix = torch.cat([root[:, None] * scores, ridge**0.5 * torch.eye(count, dtype=root.dtype)])
    padded = torch.cat([root * target, torch.zeros(count)])
    return torch.from_numpy(np.linalg.lstsq(matrix.numpy(), padded.numpy())[0])


def step_of(case, batch, **options):
    return backward_step(NPGLoss(case.actor, **FIT | options)(batch)["loss_objective"], case.actor)


def fresh_fit(case, batch, ridge=0.1):
    advantage = batch["advantage"].flatten().double()
    scores = scores_of(case, batch)[1].double()
    return least_squares(scores, advantage, torch.ones_like(advantage), ridge)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_actor_takes_the_least_squares_step(name):
    case = zoo.build(name)
    batch = case.rollout()
    assert_near(step_of(case, batch, cg_iterations=40), fresh_fit(case, batch), 2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["perceptron", "hard_activations", "state_independent_scale", "mlp", "categorical"]
)
def test_a_small_batch_is_solved_exactly_with_one_iteration(name, dtype):
    case = zoo.build(name, dtype)
    case.shape = (50,)
    batch = case.rollout(dtype)
    step = step_of(case, batch, cg_iterations=1, ridge=0.03)
    assert_near(step.double(), fresh_fit(case, batch, 0.03), 1e4 * torch.finfo(dtype).eps)


def test_a_large_batch_is_solved_by_iterations():
    case = zoo.build("perceptron")
    case.shape = (20_000,)  # whose rows' inner products would take 3 GB
    batch = case.rollout()
    first, gradient = step_of(case, batch, cg_iterations=1), step_of(case, batch, damping=1e9)
    assert_near(first / first.norm(), gradient / gradient.norm(), 1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_an_old_batch_is_weighted_and_clipped_as_ppo_does_it(seed):
    torch.manual_seed(seed)
    case = zoo.build("perceptron")
    case.shape = (30,)
    batch = case.rollout()
    batch["action_log_prob"] += 0.3 * torch.randn(30)
    theirs = ClipPPOLoss(case.actor, case.critic().double(), entropy_bonus=False)(batch)
    gradient = backward_step(theirs["loss_objective"], case.actor)
    log_prob, scores = scores_of(case, batch)
    ratio = (log_prob - batch["action_log_prob"]).exp()
    fisher = scores.T @ (ratio[:, None] * scores) / 30
    assert theirs["clip_fraction"] > 0
    expected = torch.linalg.solve(fisher + 0.1 * torch.eye(len(fisher)), gradient)
    assert_near(step_of(case, batch), expected, 1e-6)


def test_the_entropy_bonus_joins_the_target_and_priorities_weight_the_rows():
    case = zoo.build("perceptron")
    batch = case.rollout()
    batch["priority_weight"] = weight = torch.tensor([0, 1, 2, 0, 0.5, 2.5]).double()
    log_prob, scores = scores_of(case, batch)
    expected = least_squares(scores, batch["advantage"].flatten() - 0.3 * log_prob, weight, 0.1)
    assert_near(step_of(case, batch, entropy_bonus=True, entropy_coeff=0.3), expected, 1e-6)


def test_the_stepper_moves_along_the_fit_by_the_divergence_that_was_asked_for():
    case = zoo.build("state_independent_scale")
    batch, before = case.rollout(), weights(case.actor)
    expected = fresh_fit(case, batch)
    loss = NPGLoss(case.actor, **FIT | {"max_kl": 1e-6})
    out = LineSearchStepper(loss, backtrack=False)(batch)
    moved = weights(case.actor) - before
    assert_near(moved / moved.norm(), expected / expected.norm(), 1e-6)
    assert float(out["kl"]) == pytest.approx(1e-6, rel=0.01)


def test_it_compiles_as_one_graph():
    case = zoo.build("perceptron")
    batch, loss = case.rollout(), NPGLoss(case.actor, **FIT, cg_iterations=8)
    out = torch.compile(loss, fullgraph=True, backend="aot_eager")(batch)
    assert_near(backward_step(out["loss_objective"], case.actor), fresh_fit(case, batch), 1e-4)
