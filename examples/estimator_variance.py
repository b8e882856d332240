"""The variance of WPO's step against the number of samples, for each estimator."""

import matplotlib.pyplot as plt
import torch
from bandit import Bandit
from torch import Tensor
from torch.distributions import Normal

COUNTS, REPEATS = [2, 4, 8, 16, 32], 200
ESTIMATORS = {
    "plain": {},
    "antithetic": {"antithetic": True},
    "control variate": {"control_variate": True},
    "both": {"antithetic": True, "control_variate": True},
}


def q(action: Tensor) -> Tensor:
    """Close to a quadratic near its maximum."""
    return -action.cosh().sum(-1)


def variance(mean: float, **options: object) -> float:
    bandit = Bandit(q, Normal, {"loc": [mean], "scale": [0.4]}, **options)
    for _ in range(10):
        bandit.step(copies=256)  # the control variate learns from earlier batches
    bandit.loss.eval()
    return float(torch.stack([torch.cat(bandit.step()) for _ in range(REPEATS)]).var(0).sum())


torch.manual_seed(0)
figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for panel, (title, mean) in zip(
    axes, {"At the maximum": 0.0, "On a slope": 1.5}.items(), strict=True
):
    for name, options in ESTIMATORS.items():
        values = [variance(mean, num_samples=count, **options) for count in COUNTS]
        panel.loglog(COUNTS, values, marker="o", label=name)
    panel.set(title=f"{title} of Q = −cosh a", xlabel="samples (critic calls)")
    panel.set_xticks(COUNTS, map(str, COUNTS))
    panel.minorticks_off()
axes[0].set_ylabel("variance of (Δμ, Δσ)")
axes[0].legend()
figure.savefig("estimator_variance.png", dpi=80)
