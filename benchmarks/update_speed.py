"""The time of one whole update (loss, gradient, Adam, targets), with 2×256 networks and batch 256.

python benchmarks/update_speed.py sac        # against TorchRL's SACLoss
python benchmarks/update_speed.py discrete   # against its DiscreteSACLoss, also with 2×64 and 128
python benchmarks/update_speed.py cholesky   # full covariance against diagonal
python benchmarks/update_speed.py low_rank   # rank 2 against diagonal, at 100 and 400 actions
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
from torchrl.objectives import DiscreteSACLoss, SACLoss, SoftUpdate

from torchrl_wpo import WPOLoss
from torchrl_wpo.modules import CholeskyHead, LowRankHead, TanhLowRankNormal, TanhMultivariateNormal
from torchrl_wpo.modules.networks import Mlp, Relu
from torchrl_wpo.trainers.update import UpdateStepper, bfloat16_pays

SIZES = {"HalfCheetah": (17, 6), "Humanoid": (376, 17), "100 actions": (200, 100)}
SIZES["400 actions"] = (200, 400)
TASKS = {"sac": list(SIZES)[:2], "cholesky": ["Humanoid"], "low_rank": list(SIZES)[2:]}
TASKS["discrete"] = ["2×64, batch 128", "2×256, batch 256"]
FAMILIES = {
    "diagonal": (lambda size: NormalParamExtractor(), ["loc", "scale"], TanhNormal),
    "cholesky": (CholeskyHead, ["loc", "scale_tril"], TanhMultivariateNormal),
    "low_rank": (partial(LowRankHead, rank=2), ["loc", "scale", "factor"], TanhLowRankNormal),
}


def make_update(
    kind: Callable[..., Any],
    task: str,
    device: str,
    *,
    family: str = "diagonal",
    rows: int = 256,
    width: int = 256,
    **switches: bool,
) -> Callable[[], Any]:
    observations, actions = SIZES[task]
    make_head, names, distribution = FAMILIES[family]
    head = make_head(actions)
    body = Mlp([observations, width, width, getattr(head, "in_features", 2 * actions)], Relu)
    actor = ProbabilisticActor(
        TensorDictModule(nn.Sequential(body, head), ["observation"], names),
        in_keys=names,
        distribution_class=distribution,
    )
    critic = ValueOperator(
        Mlp([observations + actions, width, width, 1], Relu), ["observation", "action"]
    )
    loss = kind(actor.to(device), critic.to(device), target_entropy=-float(actions))
    return update_of(loss, observations, torch.rand(rows, actions), device, **switches)


def make_discrete_update(
    kind: Callable[..., Any], task: str, device: str, **switches: bool
) -> Callable[[], Any]:
    """LunarLander's sizes."""
    width, rows = (64, 128) if task == TASKS["discrete"][0] else (256, 256)
    body, values = (Mlp([8, width, width, 4], Relu).to(device) for _ in range(2))
    actor = ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
    )
    critic = TensorDictModule(values, ["observation"], ["action_value"])
    loss = kind(actor, critic, action_space="categorical", num_actions=4)
    return update_of(loss, 8, torch.randint(4, [rows]), device, **switches)


def update_of(
    loss: Any, observations: int, action: torch.Tensor, device: str, **switches: bool
) -> Callable[[], Any]:
    loss.make_value_estimator(gamma=0.99)
    _, rows = loss.target_entropy, len(action)
    done = torch.zeros(rows, 1, dtype=torch.bool)
    after = {"observation": torch.randn(rows, observations), "reward": torch.randn(rows, 1)}
    batch = TensorDict(
        observation=torch.randn(rows, observations),
        action=action,
        next={**after, "done": done, "terminated": done.clone()},
        batch_size=[rows],
    )
    targets = SoftUpdate(loss, tau=0.005)
    # A rival that cannot be captured is timed without that, and the results say so.
    captures = switches.get("cuda_graph") and "auto"
    options = switches | {"target_updater": targets, "cuda_graph": captures or False}
    return partial(UpdateStepper(loss, lr=3e-4, **options), batch.to(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=TASKS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    tuned = {
        "compile": not args.eager,
        "cuda_graph": args.device == "cuda",
        "bfloat16": bfloat16_pays(torch.device(args.device)),
    }
    rivals: dict[str, Any] = {"WPOLoss": partial(make_update, WPOLoss)}
    if args.against == "sac":
        rivals["SACLoss"] = partial(make_update, SACLoss)
    elif args.against == "discrete":
        kinds = WPOLoss, DiscreteSACLoss
        rivals = {kind.__name__: partial(make_discrete_update, kind) for kind in kinds}
    else:
        rivals[f"WPOLoss, {args.against}"] = partial(make_update, WPOLoss, family=args.against)
    results: dict[str, Any] = {"tuned": [name for name, on in tuned.items() if on]}
    for task in TASKS[args.against]:
        calls = {
            f"{name}, {mode}": make(task, args.device, **switches)
            for mode, switches in {"eager": {}, "tuned": tuned}.items()
            for name, make in rivals.items()
        }
        results[task] = race(calls, rounds=args.rounds, repeats=10)
        if args.device == "cuda":
            for name, call in calls.items():
                results[task][name]["captured"] = call.func.captures
        report(f"update_{args.against}_{machine_kind(args.device)}", results, args.device)


if __name__ == "__main__":
    main()
