"""The time of one whole update (loss, gradient, Adam, targets), with 2×256 networks and batch 256.

python benchmarks/update_speed.py sac        # against TorchRL's SACLoss
python benchmarks/update_speed.py cholesky   # full covariance against diagonal
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from timing import machine_kind, race, report
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_wpo import WPOLoss
from torchrl_wpo.modules import CholeskyHead, TanhMultivariateNormal
from torchrl_wpo.modules.networks import Mlp, Relu
from torchrl_wpo.trainers.steppers.update import UpdateStepper, bfloat16_pays

SIZES = {"HalfCheetah": (17, 6), "Humanoid": (376, 17)}


def make_update(
    kind: Callable[..., Any],
    task: str,
    device: str,
    *,
    cholesky: bool = False,
    rows: int = 256,
    width: int = 256,
    **switches: bool,
) -> Callable[[], Any]:
    observations, actions = SIZES[task]
    head = CholeskyHead(actions) if cholesky else NormalParamExtractor()
    names = ["loc", "scale_tril" if cholesky else "scale"]
    body = Mlp([observations, width, width, getattr(head, "in_features", 2 * actions)], Relu)
    actor = ProbabilisticActor(
        TensorDictModule(nn.Sequential(body, head), ["observation"], names),
        in_keys=names,
        distribution_class=TanhMultivariateNormal if cholesky else TanhNormal,
    )
    critic = ValueOperator(
        Mlp([observations + actions, width, width, 1], Relu), ["observation", "action"]
    )
    loss = kind(actor.to(device), critic.to(device), target_entropy=-float(actions))
    loss.make_value_estimator(gamma=0.99)
    _ = loss.target_entropy
    done = torch.zeros(rows, 1, dtype=torch.bool)
    after = {"observation": torch.randn(rows, observations), "reward": torch.randn(rows, 1)}
    batch = TensorDict(
        observation=torch.randn(rows, observations),
        action=torch.rand(rows, actions),
        next={**after, "done": done, "terminated": done.clone()},
        batch_size=[rows],
    )
    targets = SoftUpdate(loss, tau=0.005)
    return partial(
        UpdateStepper(loss, lr=3e-4, after_step=[targets.step], **switches), batch.to(device)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=["sac", "cholesky"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    tuned = {
        "compile": True,
        "cuda_graph": args.device == "cuda",
        "bfloat16": bfloat16_pays(torch.device(args.device)),
    }
    rivals: dict[str, Any] = {"WPOLoss": partial(make_update, WPOLoss)}
    if args.against == "sac":
        rivals["SACLoss"] = partial(make_update, SACLoss)
    else:
        rivals["WPOLoss, Cholesky"] = partial(make_update, WPOLoss, cholesky=True)
    results = {}
    for task in SIZES if args.against == "sac" else ["Humanoid"]:
        calls = {
            f"{name}, {mode}": make(task, args.device, **switches)
            for mode, switches in {"eager": {}, "tuned": tuned}.items()
            for name, make in rivals.items()
        }
        results[task] = race(calls, rounds=15, repeats=10)
    switches = [name for name, on in tuned.items() if on]
    name = f"update_{args.against}_{machine_kind(args.device)}"
    report(name, {"tuned": switches, **results}, args.device)


if __name__ == "__main__":
    main()
