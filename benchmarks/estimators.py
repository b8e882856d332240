"""The variance of the actor's gradient under each estimator, on the critics of trained WPO runs.

python benchmarks/estimators.py RUN_DIR ...

A figure is the variance from the actions, over that of 20 plain samples.
"""

import sys
from itertools import product
from typing import Any

import torch
from timing import report

from torchrl_wpo.runs.run import Run
from torchrl_wpo.runs.saved_run import SavedRun

SAMPLES, WARM_UP, BATCHES, DRAWS = (20, 8), 10, 30, 3


def variances(loss: Any, weights: list[torch.Tensor], batches: list[Any]) -> tuple[float, float]:
    """The variance from the actions, and with the choice of states too."""

    def gradient(batch: Any) -> torch.Tensor:
        parts = torch.autograd.grad(loss.actor_loss(batch)[0], weights)
        return torch.cat([part.flatten() for part in parts])

    torch.manual_seed(0)
    for batch in batches[:WARM_UP]:  # fits the control variate's pooled coefficient
        gradient(batch)
    draws = [torch.stack([gradient(batch) for _ in range(DRAWS)]) for batch in batches[WARM_UP:]]
    within, whole = (float(torch.stack(draws).var(dim).mean(0).sum()) for dim in (1, 0))
    return within, whole


def measure(folder: SavedRun) -> tuple[str, dict[str, float]]:
    run = Run(folder.read_config(), folder)
    learner, loss, weights = (
        run.learner,
        run.learner.loss,
        list(run.learner.agent.network.parameters()),
    )
    torch.manual_seed(0)
    batches = [
        learner.transitions.standardized(learner.replay.sample(128))
        for _ in range(WARM_UP + BATCHES)
    ]
    found = {}
    for samples, pairs, corrected in product(SAMPLES, (False, True), (False, True)):
        loss.control_variate = False  # which forgets the last arm's moments
        loss.num_samples, loss.antithetic, loss.control_variate = samples, pairs, corrected
        name = f"{samples} samples"
        if pairs:
            name += ", antithetic"
        if corrected:
            name += ", control variate"
        found[name] = variances(loss, weights, batches)
    plain, whole = found["20 samples"]
    shares = {name: round(within / plain, 2) for name, (within, _) in found.items()}
    shares["20 samples, with the choice of states"] = round(whole / plain)
    return run.cfg.env.name, shares


if __name__ == "__main__":
    report("estimators", dict(measure(SavedRun(path)) for path in sys.argv[1:]))
