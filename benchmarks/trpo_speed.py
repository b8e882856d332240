"""One TRPO policy update against sb3-contrib's: 2×64 tanh, HalfCheetah's sizes, 10 CG iterations.

Neither fits its critic, and both use the whole batch for the Fisher matrix.
"""

import copy
from collections.abc import Callable

import gymnasium as gym
import torch
from sb3_contrib import TRPO
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from timing import race, report
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor

from torchrl_wpo import NPGLoss
from torchrl_wpo.modules.heads import SharedScaleHead
from torchrl_wpo.trainers import LineSearchStepper


def from_the_start(network: nn.Module, update: Callable[[], object]) -> Callable[[], None]:
    """Each call finds the weights that collected the batch."""
    start = [weight.detach().clone() for weight in network.parameters()]

    def call() -> None:
        for weight, value in zip(network.parameters(), start, strict=True):
            weight.data.copy_(value)
        update()

    return call


def rivals(size: int) -> dict[str, Callable[[], None]]:
    peer = TRPO(
        "MlpPolicy",
        gym.make("HalfCheetah-v4"),
        n_steps=size,
        batch_size=size,
        cg_max_steps=10,
        n_critic_updates=0,
        device="cpu",
        seed=0,
    )
    peer.learn(size)  # fills its buffer
    policy, data = peer.policy, next(peer.rollout_buffer.get())
    with torch.no_grad():
        log_prob = policy.evaluate_actions(data.observations, data.actions)[1]
    # Its buffer's log-probabilities predate the update in learn(), so renew them.
    for name, value in {
        "observations": data.observations,
        "actions": data.actions,
        "advantages": data.advantages,
        "log_probs": log_prob,
    }.items():
        setattr(peer.rollout_buffer, name, value.numpy())

    head = SharedScaleHead(6, 0.0)
    head.log_scale.data.copy_(policy.log_std)
    network = copy.deepcopy(
        nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net, head)
    )
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
    )
    stepper = LineSearchStepper(NPGLoss(actor, entropy_bonus=False, normalize_advantage=True))
    batch = TensorDict(
        observation=data.observations.float(),
        action=data.actions,
        action_log_prob=log_prob,
        advantage=data.advantages.unsqueeze(-1),
        batch_size=[size],
    )
    return {
        "NPGLoss": from_the_start(network, lambda: stepper(batch)),
        "sb3-contrib": from_the_start(policy, peer.train),
    }


if __name__ == "__main__":
    report(
        "trpo_speed", {f"batch {size}": race(rivals(size), 25, 2) for size in (1024, 2048, 8192)}
    )
