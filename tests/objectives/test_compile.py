"""Whole-graph compilation gives eager's gradients."""

import pytest
import torch
from pipelines import family_actor, minus_gradient, mlp_critic, total, transitions
from torchrl.objectives import SoftUpdate

from torchrl_wpo import WPOLoss


@pytest.mark.parametrize(
    ("family", "options", "backend"),
    [
        ("tanh", {}, "inductor"),
        (
            "normal",
            {
                "kl_mean_weight": 1.0,
                "kl_scale_bound": 0.1,
                "deactivate_vmap": True,
                "min_alpha": 0.1,
            },
            "aot_eager",
        ),
        (
            "tanh_cholesky",
            {"num_samples": 2, "antithetic": True, "control_variate": True, "velocity": "radial"},
            "aot_eager",
        ),
        (
            "tanh_mixture",
            {
                "transport": "action",
                "velocity": "cube_root",
                "fisher_samples": 16,
                "block_fisher": False,
            },
            "aot_eager",
        ),
        (
            "mixture",
            {"bootstrap": "max", "bootstrap_samples": 2},
            "aot_eager",
        ),
        ("beta", {}, "aot_eager"),
        ("low_rank", {"reweight": 0.5}, "aot_eager"),
        ("tanh", {"fisher": "parameters", "cg_iterations": 2, "metric": "w2"}, "aot_eager"),
        ("cholesky", {"fisher": "parameters", "cg_iterations": 2}, "aot_eager"),
    ],
)
def test_compiled_gradients_equal_eager_ones(family, options, backend):
    if torch.__version__ < "2.13" and ("mixture" in family or family == "beta"):
        pytest.skip("an older torch cannot compile this family as one graph")
    torch.compiler.reset()
    gradients = []
    for compiled in (False, True):
        torch.manual_seed(0)
        loss = WPOLoss(family_actor(family), mlp_critic(), **options)
        SoftUpdate(loss, tau=0.01)
        call = torch.compile(loss, fullgraph=True, backend=backend) if compiled else loss
        batch = transitions(16)
        with torch._inductor.config.patch(fallback_random=True):
            for seed in range(2 if "control_variate" in options else 1):
                torch.manual_seed(seed)
                out = call(batch.copy())
        gradients.append(minus_gradient(total(out), loss))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
