"""Both swaps on vmas's navigation with 3 agents, with equal networks and frames.

    python benchmarks/agents.py SACLoss WPOLoss ClipPPOLoss NPGLoss

Each run adds a line to benchmarks/results/agents.jsonl, and the next call skips finished runs.
"""

import argparse
import json
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from learning import HERE, read_results
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, VmasEnv, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, SACLoss, SoftUpdate

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper

AGENTS, FEATURES, ACTIONS, BATCH = 3, 18, 2, 6000
OBSERVATION, ACTION = ("agents", "observation"), ("agents", "action")
KEYS = {name: ("agents", name) for name in ("reward", "done", "terminated")}
Learn = Callable[[TensorDictBase], Any]


def make_env(count: int, seed: int) -> VmasEnv:
    return VmasEnv("navigation", num_envs=count, max_steps=100, seed=seed, n_agents=AGENTS)


def network(inputs: int, outputs: int, *, centralized: bool) -> MultiAgentMLP:
    return MultiAgentMLP(
        inputs, outputs, AGENTS, centralized=centralized, share_params=True, num_cells=[128, 128]
    )


def minimise(loss: Any, optimizer: torch.optim.Optimizer, rows: TensorDictBase) -> None:
    optimizer.zero_grad()
    sum(value for key, value in loss(rows).items() if key.startswith("loss")).backward()
    nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
    optimizer.step()


def off_policy(kind: Any, actor: ProbabilisticActor) -> Learn:
    value = ("agents", "state_action_value")
    critic = network(FEATURES + ACTIONS, 1, centralized=True)
    loss = kind(
        actor,
        TensorDictModule(critic, [OBSERVATION, ACTION], [value]),
        alpha_init=0.01,
        target_entropy=-float(ACTIONS),
    )
    loss.set_keys(state_action_value=value, **KEYS)
    loss.make_value_estimator(gamma=0.9)
    targets, optimizer = SoftUpdate(loss, tau=0.01), torch.optim.Adam(loss.parameters(), 1e-3)
    replay = ReplayBuffer(storage=LazyTensorStorage(20 * BATCH), batch_size=256)

    def learn(batch: TensorDictBase) -> None:
        replay.extend(batch.reshape(-1))
        for _ in range(300):
            minimise(loss, optimizer, replay.sample())
            targets.step()

    return learn


def on_policy(kind: Any, actor: ProbabilisticActor) -> Learn:
    value = ("agents", "state_value")
    critic = TensorDictModule(network(FEATURES, 1, centralized=True), [OBSERVATION], [value])
    loss = kind(actor, critic, entropy_coeff=1e-4)
    loss.set_keys(value=value, **KEYS)
    loss.make_value_estimator(gamma=0.9, lmbda=0.9)
    stepper = LineSearchStepper(loss, critic_steps=20) if kind is NPGLoss else None
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)

    def learn(batch: TensorDictBase) -> None:
        with torch.no_grad():
            rows = loss.value_estimator(batch).exclude("next").reshape(-1)
        if stepper is not None:
            stepper(rows)
            return
        for index in torch.cat([torch.randperm(BATCH) for _ in range(10)]).view(-1, 400):
            minimise(loss, optimizer, rows[index])

    return learn


ARMS = {
    "SACLoss": (SACLoss, off_policy, 120_000),
    "WPOLoss": (WPOLoss, off_policy, 120_000),
    "ClipPPOLoss": (ClipPPOLoss, on_policy, 180_000),
    "NPGLoss": (NPGLoss, on_policy, 180_000),
}


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def evaluate(actor: ProbabilisticActor) -> float:
    """An agent's mean return in the same 200 episodes."""
    rollout = make_env(200, seed=1000).rollout(100, actor, break_when_any_done=False)
    done = rollout["next", "done"].long()
    first_episode = (done.cumsum(1) - done == 0).unsqueeze(-2)
    return round(float((rollout["next", "agents", "reward"] * first_episode).sum(1).mean()), 3)


def train(arm: str, seed: int) -> dict[str, Any]:
    kind, make, frames = ARMS[arm]
    env = make_env(BATCH // 100, seed)
    torch.manual_seed(seed)
    body = nn.Sequential(network(FEATURES, 2 * ACTIONS, centralized=False), NormalParamExtractor())
    names = [("agents", "loc"), ("agents", "scale")]
    actor = ProbabilisticActor(
        TensorDictModule(body, [OBSERVATION], names),
        in_keys=names,
        out_keys=[ACTION],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    learn, kept, start = make(kind, actor), {0: deepcopy(actor.state_dict())}, time.process_time()
    collector = Collector(
        env,
        actor,
        frames_per_batch=BATCH,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )
    for number, batch in enumerate(collector, 1):
        after = batch["next"]
        for flag in ("done", "terminated"):  # vmas gives one for the team
            after[KEYS[flag]] = after[flag].unsqueeze(-2).expand_as(after[KEYS["reward"]])
        learn(batch)
        if number % 10 == 0:
            kept[number * BATCH] = deepcopy(actor.state_dict())
    seconds = round(time.process_time() - start)
    curve = {}
    for frame, weights in kept.items():  # only now, since all vmas environments share a generator
        actor.load_state_dict(weights)
        curve[frame] = evaluate(actor)
    return {"label": arm, "seed": seed, "seconds": seconds, "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="+", choices=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=HERE / "results" / "agents.jsonl")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for seed in args.seeds:
        for arm in args.arms:
            if not any((r["label"], r["seed"]) == (arm, seed) for r in read_results(args.results)):
                line = json.dumps(train(arm, seed))
                with args.results.open("a") as file:
                    file.write(line + "\n")
                print(line, flush=True)


if __name__ == "__main__":
    main()
