"""A full covariance turns into a narrow valley, where a diagonal one can only shrink."""

import matplotlib.pyplot as plt
import torch
from bandit import Bandit
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal

from torchrl_wpo.geometry import cholesky_update

STEPS, RATE = 200, 0.005


def q(action: Tensor) -> Tensor:
    x, y = action.unbind(-1)
    return -5 * (x - y) ** 2 - 0.15 * (x + y) ** 2


torch.manual_seed(0)
mean = [-3.0, -1.0]
bandits = {
    "Full covariance": Bandit(
        q, MultivariateNormal, {"loc": mean, "scale_tril": [[1.0, 0], [0, 1]]}, num_samples=512
    ),
    "Diagonal": Bandit(q, Normal, {"loc": mean, "scale": [1.0, 1.0]}, num_samples=512),
}
angle = torch.linspace(0, 2 * torch.pi, 100)
circle = torch.stack([angle.cos(), angle.sin()])
grid = torch.cartesian_prod(*[torch.linspace(-4.2, 1, 100)] * 2).view(100, 100, 2)

figure, axes = plt.subplots(1, 2, figsize=(9, 5), sharey=True, layout="constrained")
for panel, (name, bandit) in zip(axes, bandits.items(), strict=True):
    panel.contour(*grid.unbind(-1), (-q(grid)).sqrt(), 12, colors="lightgrey", linewidths=0.7)
    loc, scale = bandit.params
    for index in range(STEPS + 1):
        loc_step, scale_step = bandit.step()
        with torch.no_grad():
            if index in (0, 3, 8, 20, 80, 200):
                factor = scale if scale.ndim == 2 else scale.diag()
                panel.plot(*(loc[:, None] + factor @ circle), label=f"step {index}")
            loc += RATE * loc_step
            if scale.ndim == 2:
                scale.copy_(cholesky_update(scale, scale_step, RATE))
            else:
                scale += RATE * scale_step
    panel.set(title=name, xlabel="first action", aspect="equal")
axes[0].set_ylabel("second action")
axes[1].legend(loc="lower right", title="one standard deviation")
figure.savefig("covariance_valley.png", dpi=80)
