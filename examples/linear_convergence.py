"""The optimality gap of log-linear policies on a random MDP: step sizes, features and samples."""

from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.modules import ProbabilisticActor

from torchrl_wpo import NPGLoss
from torchrl_wpo.modules import LogLinearPolicy
from torchrl_wpo.trainers import LineSearchStepper

S, A, GAMMA, STEPS = 20, 4, 0.9, 70
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
P = torch.distributions.Dirichlet(torch.full((S,), 0.3)).sample((S, A))
R = torch.rand(S, A)
TABULAR = torch.eye(S * A).view(S, A, -1)


def q_values(policy: Tensor) -> Tensor:
    chain = torch.einsum("sat,tb->satb", P, policy).reshape(S * A, -1)
    return torch.linalg.solve(torch.eye(S * A) - GAMMA * chain, R.flatten()).view(S, A)


def value(policy: Tensor) -> Tensor:
    return (policy * q_values(policy)).sum(-1).mean()


def policy_iteration() -> list[Tensor]:
    policies = [torch.full((S, A), 1 / A)]
    for _ in range(STEPS):
        policies.append(torch.eye(A)[q_values(policies[-1]).argmax(-1)])
    return policies


def plain_gradient() -> list[Tensor]:
    logits, policies = torch.zeros(S, A, requires_grad=True), []
    for _ in range(STEPS + 1):
        policies.append(logits.detach().softmax(-1))
        logits = logits + torch.autograd.grad(value(logits.softmax(-1)), logits)[0]
    return policies


def exact(policy: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(S * A), q_values(policy).flatten()


def sampled(count: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Uniform pairs, each with its summed rewards until a stop that has probability 1−γ."""

    def estimate(policy: Tensor) -> tuple[Tensor, Tensor]:
        first = torch.randint(S * A, (count,))
        chain = torch.einsum("sat,tb->satb", P, policy).reshape(S * A, -1).cumsum(-1)
        total, pair, going = torch.zeros(count), first, torch.arange(count)
        while len(going):
            total[going] += R.flatten()[pair]
            on = torch.rand(len(going)) < GAMMA
            going = going[on]
            pair = torch.searchsorted(chain[pair[on]], torch.rand(len(going), 1))[:, 0]
        return first, total

    return estimate


def q_npg(features: Tensor, growth: float, estimate: Callable = exact) -> list[Tensor]:
    network = LogLinearPolicy(lambda state: features[state], features.shape[-1])
    actor = ProbabilisticActor(
        TensorDictModule(network, ["state"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
    )
    loss = NPGLoss(actor, regression="q_npg", max_kl=None, entropy_bonus=False)
    stepper = LineSearchStepper(loss, growth=growth, backtrack=False)
    policies = []
    for _ in range(STEPS + 1):
        log_probs = network(torch.arange(S)).detach().log_softmax(-1)
        policies.append(log_probs.exp())
        pair, target = estimate(policies[-1])
        batch = TensorDict(
            state=pair // A, action=pair % A, value_target=target, batch_size=len(pair)
        )
        stepper(batch.set("action_log_prob", log_probs.flatten()[pair]))
    return policies


best = value(policy_iteration()[-1])


def gaps(policies: list[Tensor]) -> Tensor:
    return (best - torch.stack([value(policy) for policy in policies])).clamp_min(1e-14)


figure, (steps, floors, samples) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
steps.semilogy(gaps(plain_gradient()), label="plain gradient, η = 1")
steps.semilogy(gaps(q_npg(TABULAR, 1)), label="NPG, η = 1")
steps.semilogy(gaps(q_npg(TABULAR, 1 / GAMMA)), label="NPG, η grows by 1/γ")
steps.semilogy(gaps(policy_iteration()), label="policy iteration")
steps.set(title="Step sizes", xlabel="iteration", ylabel="optimality gap")
steps.legend()

basis = torch.cat([torch.ones(S, A, 1), torch.randn(S, A, S * A - 1)], -1)
for size in (20, 50, 70, 80):
    floors.semilogy(gaps(q_npg(basis[..., :size], 1 / GAMMA)), label=f"{size} random features")
floors.set(title="Poor features leave a floor (80 pairs)", xlabel="iteration")
floors.legend()

counts = [100, 300, 1000, 3000, 10_000]
finals = [gaps(q_npg(TABULAR, 1, sampled(count)))[-1] for count in counts]
samples.loglog([count * STEPS for count in counts], finals, marker="o")
samples.set(title=f"Sampled Q-NPG, η = 1, after {STEPS} iterations", xlabel="samples")
figure.savefig("linear_convergence.png", dpi=80)
