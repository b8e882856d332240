"""The variance of the actor's gradient under each estimator, on the critic of a trained WPO run.

python benchmarks/estimators.py RUN_DIR
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from timing import report

from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.runs.run import Run
from torchrl_wpo.runs.saved_run import SavedRun

folder = SavedRun(sys.argv[1])
run = Run(folder.read_config(), folder)
learner, loss, weights = run.learner, run.learner.loss, list(run.agent.network.parameters())
torch.manual_seed(0)
batches = [learner.normalized(learner.replay.sample(128)) for _ in range(130)]
warm_up, batches = batches[:30], batches[30:]


def variances(actor_loss: Callable[[Any], Any]) -> dict[str, float]:
    def gradient(batch: Any) -> torch.Tensor:
        parts = torch.autograd.grad(actor_loss(batch)[0], weights)
        return torch.cat([part.flatten() for part in parts])

    torch.manual_seed(0)
    for batch in warm_up:  # fits the control variate
        gradient(batch)
    draws = torch.stack([torch.stack([gradient(batch) for _ in range(3)]) for batch in batches])
    return {
        "from the actions": round(float(draws.var(1).mean(0).sum()), 2),
        "with the choice of states": round(float(draws.var(0).mean(0).sum()), 2),
    }


results = {"SAC, 1 sample": variances(lambda batch: SoftCriticLoss.actor_loss(loss, batch))}
for samples, pairs in ((1, False), (2, False), (2, True), (4, False), (4, True)):
    for corrected in (False, True):
        loss.num_samples, loss.antithetic = samples, pairs
        loss.control_variate = corrected
        name = "WPO, 1 sample" if samples == 1 else f"WPO, {samples} samples"
        if pairs:
            name += ", antithetic"
        if corrected:
            name += ", control variate"
        results[name] = variances(loss.actor_loss)
report("estimators", results)
