"""``WPOLoss`` against TorchRL's ``DiscreteSACLoss``, in one loop and on equal networks.

    python benchmarks/discrete.py [--tasks CartPole-v1] [--seeds 0 1 2] [--arms WPOLoss]

Stop it at any time: the next call skips the runs that are in benchmarks/results/discrete.jsonl.
"""

import argparse
import itertools
import json
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from learning import HERE, read_results
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import DiscreteSACLoss, SoftUpdate

from torchrl_wpo import WPOLoss
from torchrl_wpo.modules.networks import Mlp, Relu
from torchrl_wpo.trainers.update import UpdateStepper

TASKS = ["CartPole-v1", "Acrobot-v1", "LunarLander-v3"]
SMALL_ALPHA = {"alpha_init": 0.05, "target_entropy_weight": 0.3, "loss_function": "l2"}
LOSSES = {
    "WPOLoss": WPOLoss,
    "DiscreteSACLoss": DiscreteSACLoss,
    "DiscreteSACLoss, weight 0.3": partial(DiscreteSACLoss, target_entropy_weight=0.3),
    "WPOLoss, l2": partial(WPOLoss, loss_function="l2"),
    "WPOLoss, small α": partial(WPOLoss, **SMALL_ALPHA),
    "DiscreteSACLoss, small α": partial(DiscreteSACLoss, **SMALL_ALPHA),
}
FRAMES, WARM_UP, FRAMES_PER_UPDATE, BATCH, WIDTH = 30_000, 1000, 2, 128, 64


def make_update(label: str, network: Mlp, size: int, choices: int) -> UpdateStepper:
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=partial(torch.distributions.Categorical, validate_args=False),
    )
    values = Mlp([size, WIDTH, WIDTH, choices], Relu, "layer")
    critic = TensorDictModule(values, ["observation"], ["action_value"])
    loss = LOSSES[label](actor, critic, action_space="categorical", num_actions=choices)
    loss.make_value_estimator(gamma=0.99)
    return UpdateStepper(loss, lr=1e-3, target_updater=SoftUpdate(loss, tau=0.02), compile=True)


@torch.no_grad()
def mean_return(network: Mlp, task: str) -> float:
    env, total = gym.make(task), 0.0
    for seed in range(10):
        observation, done = env.reset(seed=10**6 + seed)[0], False
        while not done:
            action = int(network(torch.from_numpy(observation)).argmax())
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + float(reward), terminated or truncated
    return round(total / 10, 1)


def train(label: str, task: str, seed: int) -> dict[int, float]:
    torch.manual_seed(seed)
    env: Any = gym.make(task)
    size, choices = env.observation_space.shape[0], int(env.action_space.n)
    network = Mlp([size, WIDTH, WIDTH, choices], Relu)
    update, curve = make_update(label, network, size, choices), {}
    rows = np.zeros((FRAMES, 2 * size + 3), np.float32)
    observation = env.reset(seed=seed)[0]
    for frame in range(1, FRAMES + 1):
        with torch.no_grad():
            action = int(network(torch.from_numpy(observation)).softmax(-1).multinomial(1))
        after, reward, terminated, truncated, _ = env.step(action)
        rows[frame - 1] = [*observation, *after, action, reward, terminated]
        observation = env.reset()[0] if terminated or truncated else after
        if frame > WARM_UP and frame % FRAMES_PER_UPDATE == 0:
            drawn = torch.from_numpy(rows)[torch.randint(frame, [BATCH])]
            now, then, chosen, paid, ended = (
                x.clone() for x in drawn.split([size, size, 1, 1, 1], 1)
            )
            outcome = {
                "observation": then,
                "reward": paid,
                "done": ended > 0,
                "terminated": ended > 0,
            }
            update(
                TensorDict(
                    observation=now, action=chosen[:, 0].long(), next=outcome, batch_size=[BATCH]
                )
            )
        if frame % 5000 == 0:
            curve[frame] = mean_return(network, task)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--arms", nargs="+", choices=LOSSES, default=list(LOSSES)[:3])
    args, path = parser.parse_args(), HERE / "results/discrete.jsonl"
    for seed, task, label in itertools.product(args.seeds, args.tasks, args.arms):
        job = {"label": label, "env": task, "seed": seed}
        if any(job.items() <= done.items() for done in read_results(path)):
            continue
        start, curve = time.process_time(), train(label, task, seed)
        seconds = round(time.process_time() - start)
        record = json.dumps(
            job | {"eval_return": curve[FRAMES], "seconds": seconds, "curve": curve}
        )
        with path.open("a") as file:
            file.write(record + "\n")
        print(record, flush=True)


if __name__ == "__main__":
    main()
