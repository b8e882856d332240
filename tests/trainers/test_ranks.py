"""Two processes over loopback take the step that one process takes on all their rows."""

import multiprocessing
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pipelines import family_actor, mlp_critic, on_policy_batch, transitions, weights
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules import ValueOperator

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.modules import Normalizer, RewardScaler
from torchrl_wpo.trainers import LineSearchStepper, across_ranks

SGD = partial(torch.optim.SGD, lr=0.1)


def share(rows, rank):
    """Unequal parts, which a plain mean over the ranks would weigh wrongly."""
    return rows if rank is None else (rows[:13], rows[13:])[rank]


def natural(rank, wrap=lambda loss: loss, stepper=None, **options):
    actor = family_actor("normal").double()
    critic = ValueOperator(nn.Linear(3, 1)).double()
    loss = NPGLoss(actor, critic, **options)
    batches = [on_policy_batch(actor, 40, dtype=torch.float64) for _ in range(3)]
    if rank:  # as when each rank has its own seed
        nn.init.normal_(next(actor.parameters()))
    step = LineSearchStepper(wrap(loss), optimizer=SGD, critic_steps=2, **(stepper or {}))
    for batch in batches:
        step(share(batch, rank))
    return weights(loss)


def wrapped(rank):
    return natural(rank, wrap=DistributedDataParallel if rank is not None else lambda loss: loss)


def wasserstein(rank):
    """Each rank draws its own actions, so the ranks must agree only with each other."""
    loss = WPOLoss(family_actor("tanh"), mlp_critic(), fisher="parameters", control_variate=True)
    step, batch = LineSearchStepper(loss, optimizer=SGD, step_size=0.1), transitions(40)
    before = weights(loss.actor_network)
    torch.manual_seed(rank or 0)
    for _ in range(3):
        step(share(batch, rank))
    assert not torch.equal(weights(loss.actor_network), before)
    return weights(loss)


def statistics(rank):
    normalizer, scaler = Normalizer(3), RewardScaler(0.9)
    for _ in range(2):
        rows = torch.randn(40, 5, 3) * torch.arange(40).view(-1, 1, 1)
        normalizer.update(share(rows, rank))
        scaler.update(share(rows[..., :1], rank), share(rows[..., 1:2] > 9, rank))
    return torch.cat([normalizer(torch.ones(3)), scaler.scale.view(1)])


def empty_ranks(rank):
    """First no rank has a row, and then only one has."""
    normalizer, scaler = Normalizer(3), RewardScaler(0.9)
    for count in (0, 13):
        rows = share(torch.randn(count, 5, 3), rank)
        normalizer.update(rows)
        scaler.update(rows[..., :1], rows[..., 1:2] > 1)
    return torch.cat([normalizer(torch.ones(3)), scaler.scale.view(1)])


def apart(rank):
    with across_ranks(False):
        return statistics(rank)


AS_ONE = {
    "trpo": natural,
    "npg": partial(natural, max_kl=None, stepper={"backtrack": False, "step_size": 0.01}),
    "normalised": partial(natural, normalize_advantage=True, entropy_coeff=0.1),
    "backtracking": partial(natural, max_kl=2.0),
    "chunks": partial(natural, stepper={"chunk_size": 8}),
    "regression": partial(natural, regression="npg", cg_iterations=40),
    "wrapped": wrapped,
    "statistics": statistics,
    "empty_ranks": empty_ranks,
}
CASES = AS_ONE | {"wasserstein": wasserstein, "apart": apart}


def outcome(name, rank):
    torch.manual_seed(0)
    return CASES[name](rank)


def _rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save({name: outcome(name, rank) for name in CASES}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, context = tmp_path_factory.mktemp("ranks"), multiprocessing.get_context("forkserver")
    processes = [context.Process(target=_rank, args=(rank, folder)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", AS_ONE)
def test_both_ranks_do_what_one_process_does_on_the_whole_batch(name, ranks):
    expected = outcome(name, None)
    for results in ranks:
        torch.testing.assert_close(results[name], expected, atol=1e-6, rtol=1e-5)


def test_ranks_that_draw_their_own_actions_keep_one_set_of_weights(ranks):
    assert torch.equal(ranks[0]["wasserstein"], ranks[1]["wasserstein"])


def test_ranks_can_be_told_to_keep_apart(ranks):
    for rank, results in enumerate(ranks):
        torch.testing.assert_close(results["apart"], outcome("statistics", rank))
