"""A mixture finds both maxima of Q = a² − a⁴/100 under WPO, beside the plain policy gradient."""

import matplotlib.pyplot as plt
import torch
from bandit import Bandit
from torch import Tensor

from torchrl_wpo.modules import GaussianMixture

STEPS, SAMPLES, RATE, MIN_SCALE = 800, 256, 0.003, 0.3
START = {"logits": [0.0, 0.0], "loc": [[-1.0], [1.5]], "scale": [[1.0], [1.0]]}


def q(action: Tensor) -> Tensor:
    return (action**2 - action**4 / 100).sum(-1)


def policy_gradient(params: list[Tensor]) -> tuple[Tensor, ...]:
    policy = GaussianMixture(*params)
    action = policy.sample((SAMPLES,))
    advantage = q(action) - q(action).mean()
    return torch.autograd.grad((advantage * policy.log_prob(action)).mean(), params)


torch.manual_seed(0)
grid = torch.linspace(-11, 11, 400).unsqueeze(-1)
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), sharey=True, layout="constrained")
axes[0].plot(q(grid), grid, color="black")
axes[0].set(title="Q = a² − a⁴/100", xlabel="Q", ylabel="action")
for panel, name in zip(axes[1:], ["WPO", "Plain policy gradient"], strict=True):
    bandit = Bandit(q, GaussianMixture, START, num_samples=SAMPLES, block_fisher=False)
    densities = []
    for _ in range(STEPS):
        steps = bandit.step() if name == "WPO" else policy_gradient(bandit.params)
        with torch.no_grad():
            densities.append(GaussianMixture(*bandit.params).log_prob(grid).exp())
            for param, step in zip(bandit.params, steps, strict=True):
                param += RATE * step
            bandit.params[2].clamp_(min=MIN_SCALE)
    shares = " and ".join(f"{share:.0%}" for share in bandit.params[0].softmax(0).tolist())
    picture = torch.stack(densities, 1).sqrt()
    panel.imshow(picture, origin="lower", aspect="auto", extent=(0, STEPS, -11, 11), cmap="Blues")
    panel.set(title=f"{name}: weights {shares}", xlabel="step")
figure.savefig("mixture_two_peaks.png", dpi=80)
