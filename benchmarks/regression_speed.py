"""One eager update of a plain actor, against the same update at an earlier commit.

python benchmarks/regression_speed.py COMMIT
"""

import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from learning import HERE
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from timing import race, report
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from update_speed import make_update


def unpack(commit: str, folder: Path) -> None:
    """Write that commit's package into ``folder`` as ``earlier``, so that both can be imported."""
    archive = subprocess.check_output(["git", "archive", commit, "torchrl_wpo"], cwd=HERE.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for path in (folder / "torchrl_wpo").rename(folder / "earlier").rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"torchrl_wpo", b"earlier"))


def natural_update(package: str, line_search: bool) -> Callable[[], Any]:
    """2×64 networks at HalfCheetah's sizes, on 2,048 rows. Each call starts from the same actor."""
    torch.manual_seed(0)
    network = nn.Sequential(MLP(17, 12, num_cells=[64, 64]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    batch = TensorDict(observation=torch.randn(2048, 17), batch_size=[2048])
    batch["action"] = actor.get_dist(batch).sample()
    batch["action_log_prob"] = actor.get_dist(batch).log_prob(batch["action"])
    batch["advantage"] = batch["value_target"] = torch.randn(2048, 1)
    batch = batch.detach()
    loss = importlib.import_module(package).NPGLoss(
        actor, ValueOperator(MLP(17, 1, num_cells=[64, 64]))
    )
    stepper = importlib.import_module(f"{package}.trainers").LineSearchStepper(loss)
    start = [weight.detach().clone() for weight in actor.parameters()]

    def update() -> None:
        for weight, value in zip(actor.parameters(), start, strict=True):
            weight.data.copy_(value)
        if line_search:
            stepper(batch)
        else:
            sum(value for key, value in loss(batch).items() if key.startswith("loss")).backward()

    return update


def wpo_update(package: str, **options: Any) -> Callable[[], Any]:
    torch.manual_seed(0)
    kind = importlib.import_module(package).WPOLoss
    return make_update(lambda *args, **given: kind(*args, **given, **options), "HalfCheetah", "cpu")


UPDATES: dict[str, Callable[[str], Callable[[], Any]]] = {
    "WPOLoss": wpo_update,
    "WPOLoss without vmap": lambda package: wpo_update(package, deactivate_vmap=True),
    "NPGLoss": lambda package: natural_update(package, line_search=False),
    "NPGLoss with the line search": lambda package: natural_update(package, line_search=True),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        unpack(sys.argv[1], Path(folder))
        sys.path.insert(0, folder)
        results = {
            name: race({"now": make("torchrl_wpo"), sys.argv[1]: make("earlier")}, 300, 1)
            for name, make in UPDATES.items()
        }
    report("regression_speed", results)
