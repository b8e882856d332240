"""What some features cost, as CPU time over that without them. The arms take turns in one process.

A frame's time here is the learner's alone, compiled, so a simulator's own would lower the ratios.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from timing import report
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import NPGLoss, fit, load_runs
from torchrl_wpo.learners import OffPolicyLearner


class Goals(gym.Env):
    """It has FetchPush's sizes and its reward."""

    sizes = (("observation", 25), ("achieved_goal", 3), ("desired_goal", 3))
    observation_space = gym.spaces.Dict({key: gym.spaces.Box(-1, 1, (n,)) for key, n in sizes})
    action_space = gym.spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.05)

    def reset(self, **_: Any) -> Any:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        seen = self.observation_space.sample()
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        return seen, reward, False, False, {}


def ratios(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median of each call's time over the first one's in the same round."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    (_, base), *others = times.items()
    return {name: round(statistics.median(np.divide(x, base)), 3) for name, x in others}


def frames(rows: int, folder: Path) -> dict[str, float]:
    env = GymWrapper(gym.wrappers.TimeLimit(Goals(), 50))
    batch = next(iter(Collector(env, frames_per_batch=1000, total_frames=1000)))
    flags = {"terminations": "terminated", "truncations": "truncated", "rewards": "reward"}
    arrays = {name: batch["next", key] for name, key in flags.items()} | {
        "actions": batch["action"]
    }
    for key, _ in Goals.sizes:
        arrays[f"observations/{key}"] = batch[key]
        arrays[f"next_observations/{key}"] = batch["next", key]
    np.savez(folder / "shown.npz", **arrays)
    arms: dict[str, Any] = {"plain": {}, "hindsight": {"hindsight": True}}
    arms["demonstrations"] = {"demonstrations": folder / "shown.npz"}
    calls, many = {}, torch.cat([batch] * 50)
    for name, options in (arms | {"no diagnostics": {}}).items():
        options = {"hindsight": False, "update": {"compile": True}, "device": "cpu"} | options
        learner = OffPolicyLearner(env, total_frames=2 * rows, warmup_frames=rows, **options)
        learner.update.diagnoses = name != "no diagnostics"
        while learner.frames < rows:
            learner.learn(many)
        calls[name] = partial(learner.learn, batch[:100])
    return ratios(calls, 30)


def call_of(kind: Any, **options: Any) -> Callable[[], None]:
    """A loss and its gradient, with the networks and the minibatch of TorchRL's PPO script."""
    network = torch.nn.Sequential(MLP(17, 6, num_cells=[64, 64]), AddStateIndependentNormalScale(6))
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
        default_interaction_type="random",
    )
    options |= {"loss_critic_type": "l2", "entropy_coeff": 0.0, "normalize_advantage": True}
    loss = kind(actor, ValueOperator(MLP(17, 1, num_cells=[64, 64])), **options)
    sizes = {"observation": 17, "advantage": 1, "value_target": 1}
    batch = actor(TensorDict({key: torch.randn(64, n) for key, n in sizes.items()}, 64)).detach()

    def calls() -> None:
        for _ in range(8):  # one of which renews K-FAC's factors
            out = loss(batch)
            (out["loss_objective"] + out["loss_entropy"]).backward()
            out["loss_critic"].backward()

    return calls


def reading(folder: Path) -> dict[str, float]:
    fit(total_frames=1200, log_interval=100, folder=folder / "run", progress=False, summary=False)
    for index in range(400):
        copy = folder / ("many/few" if index < 40 else "many") / str(index)
        shutil.copytree(folder / "run", copy, ignore=shutil.ignore_patterns("*.torchrl"))
    sizes = {"40 runs": "many/few", "400 runs": "many"}
    return ratios({name: partial(load_runs, folder / x) for name, x in sizes.items()}, 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {f"{rows:,} rows": frames(rows, Path(scratch)) for rows in (10**5, 10**6)}
        results["load_runs"] = reading(Path(scratch))
    losses = {name: call_of(NPGLoss, fisher=name) for name in ("exact", "kfac")}
    results["NPGLoss"] = ratios({"ClipPPOLoss": call_of(ClipPPOLoss)} | losses, 40)
    report("overheads", results)
