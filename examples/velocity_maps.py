"""On a steep Q, the identity map diverges at a rate that suits the cube root and radial maps."""

import matplotlib.pyplot as plt
import torch
from bandit import Bandit
from torch import Tensor
from torch.distributions import Normal

STEPS = 300


def q(action: Tensor) -> Tensor:
    x, y = action.unbind(-1)
    return -(x**6 + 4 * y**2)


torch.manual_seed(0)
figure, (paths, costs) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
grid = torch.cartesian_prod(*[torch.linspace(-3.5, 3.5, 100)] * 2).view(100, 100, 2)
paths.contour(*grid.unbind(-1), (-q(grid)).log1p(), 12, colors="lightgrey", linewidths=0.7)
for velocity, rate in [
    ("identity", 0.02),
    ("identity", 0.001),
    ("cube_root", 0.02),
    ("radial", 0.02),
]:
    start = {"loc": [3.0, 2.5], "scale": [0.1, 0.1]}
    bandit = Bandit(q, Normal, start, velocity=velocity, num_samples=64, antithetic=True)
    loc, path = bandit.params[0], []
    while len(path) < STEPS:
        path.append(loc.detach().clone())
        if loc.abs().max() > 10:
            break
        loc.data += rate * bandit.step()[0]
    label = f"{velocity}, rate {rate}"
    if len(path) < STEPS:
        label += " (diverges)"
    paths.plot(*torch.stack(path).T, marker=".", markersize=3, label=label)
    costs.semilogy(-q(torch.stack(path)), label=label)
paths.set(
    xlim=(-3.5, 3.5), ylim=(-1, 3.5), title="The mean, on Q = −x⁶ − 4y²", xlabel="x", ylabel="y"
)
costs.set(ylim=(1e-8, 1e6), title="−Q at the mean", xlabel="step")
costs.legend()
figure.savefig("velocity_maps.png", dpi=80)
