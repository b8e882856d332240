"""Whole-graph compilation gives eager's gradients."""

import pytest
import torch
from pipelines import family_actor, minus_gradient, mlp_critic, seeded, total, transitions
from torchrl.objectives import SoftUpdate

from torchrl_wpo import WPOLoss


def assert_same_gradients(family, options, run, backend="aot_eager"):
    """``run(loss, batch)`` gives losses, whose gradient must not depend on the compiler."""
    if torch.__version__ < "2.13" and ("mixture" in family or family == "beta"):
        pytest.skip("an older torch cannot compile this family as one graph")
    torch.compiler.reset()
    gradients = []
    for call in (run, torch.compile(run, fullgraph=True, backend=backend)):
        torch.manual_seed(0)
        loss = WPOLoss(family_actor(family), mlp_critic(), **options)
        SoftUpdate(loss, tau=0.01)
        batch = transitions(16)
        if loss.control_variate is not None:  # it corrects nothing until it has seen a batch
            loss(batch.copy())
        with torch._inductor.config.patch(fallback_random=True):
            gradients.append(minus_gradient(total(seeded(call, loss, batch)), loss))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


PENALISED = {"kl_mean_weight": 1.0, "kl_scale_bound": 0.1, "min_alpha": 0.1}
OTHER_CRITICS = {"deactivate_vmap": True, "bootstrap": "max", "bootstrap_samples": 2}
PAIRED = {"num_samples": 6, "antithetic": True, "control_variate": True, "velocity": "radial"}
ESTIMATED = {"fisher_samples": 16, "block_fisher": False}


@pytest.mark.parametrize(
    ("family", "options", "backend"),
    [("tanh", {}, "inductor"), ("normal", PENALISED | OTHER_CRITICS, "aot_eager")],
)
def test_the_whole_loss_compiles(family, options, backend):
    assert_same_gradients(family, options, lambda loss, batch: loss(batch), backend)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("tanh_cholesky", PAIRED),
        ("tanh_mixture", {"transport": "action", "velocity": "cube_root", **ESTIMATED}),
        ("mixture", {}),
        ("beta", {}),
        ("low_rank", {"reweight": 0.5}),
        ("tanh", {"fisher": "parameters", "cg_iterations": 2, "metric": "w2"}),
        ("cholesky", {"fisher": "parameters", "cg_iterations": 2}),
    ],
)
def test_each_familys_step_compiles(family, options):
    """The critics' loss uses nothing of a family that the actor's loss does not."""
    assert_same_gradients(family, options, lambda loss, batch: {"loss": loss.actor_loss(batch)[0]})
