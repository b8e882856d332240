"""The variance of the actor's gradient under each estimator, on a trained run's critic.

python benchmarks/estimators.py outputs/benchmarks/families/diagonal-HalfCheetah-v4-0
"""

import sys

import torch
from timing import report

from torchrl_wpo.geometry.control_variate import ScoreControlVariate
from torchrl_wpo.trainers.run import Run
from torchrl_wpo.trainers.run_folder import RunFolder

folder = RunFolder(sys.argv[1])
run = Run(folder.read_config(), folder)
run.restore()
learner, loss, weights = run.learner, run.learner.loss, list(run.agent.network.parameters())


def draw_batch() -> object:
    return learner.normalized(learner.replay.sample(256))


def gradient(batch: object) -> torch.Tensor:
    parts = torch.autograd.grad(loss.actor_loss(batch)[0], weights)
    return torch.cat([part.flatten() for part in parts])


def variances(samples: int, antithetic: bool, control_variate: bool) -> dict[str, float]:
    torch.manual_seed(0)
    batches = [draw_batch() for _ in range(40)]
    loss.num_samples, loss.antithetic = samples, antithetic
    loss.control_variate = ScoreControlVariate() if control_variate else None
    for _ in range(30 if control_variate else 0):
        gradient(draw_batch())
    draws = torch.stack([torch.stack([gradient(batch) for _ in range(3)]) for batch in batches])
    return {
        "from the actions": round(float(draws.var(1).mean(0).sum()), 3),
        "with the choice of states": round(float(draws.var(0).mean(0).sum()), 3),
    }


settings = [(1, False, False), (1, False, True)]
settings += [(n, pairs, on) for n in (2, 4) for pairs in (False, True) for on in (False, True)]
report(
    "estimators",
    {
        f"{n} samples" + ", antithetic" * pairs + ", control variate" * on: variances(n, pairs, on)
        for n, pairs, on in settings
    },
)
