"""Reading the files of a run's folder."""

import io
import json
import shutil
import zipfile

import torch
import yaml
from tensordict import TensorDict


def result(folder):
    return json.loads((folder / "result.json").read_text())


def config(folder):
    return yaml.safe_load((folder / "config.yaml").read_bytes())


def chosen(folder):
    return json.loads((folder / "chosen.json").read_text())


def metric(folder, name):
    """The rows of a metric's file, as they stand."""
    lines = (folder / "metrics/scalars" / f"{name}.csv").read_text().splitlines()
    return [(int(line.split(",")[0]), float(line.split(",")[1])) for line in lines]


def checkpoints(folder):
    """The path of each checkpoint by its frame, oldest first."""
    paths = sorted(folder.glob("checkpoints/checkpoint-*.torchrl"))
    return {int(path.stem.split("-")[1]): path for path in paths}


def newest(folder):
    """The frame of the newest checkpoint, or −1."""
    return max(checkpoints(folder), default=-1)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def metadata(path):
    return json.loads(members(path)["manifest.json"])["metadata"]


def saved(folder, frames=None):
    """The state of each component in the checkpoint at ``frames``, or in the newest one."""
    files = members(checkpoints(folder)[newest(folder) if frames is None else frames])
    components = json.loads(files["manifest.json"])["components"]
    return {
        name: torch.load(io.BytesIO(files[f"{entry['path']}/state.pt"]), weights_only=True)
        for name, entry in components.items()
    }


def pieces(folder, component):
    """Each piece of a component that the newest checkpoint holds in several."""
    files = members(checkpoints(folder)[newest(folder)])
    entry = json.loads(files["manifest.json"])["components"][component]
    names = ["state.pt", *(f"state-{index}.pt" for index in range(1, len(entry["files"])))]
    return [torch.load(io.BytesIO(files[f"{entry['path']}/{name}"])) for name in names]


def copy_at(folder, frames, destination):
    """A copy of a run whose newest checkpoint is the one at ``frames``."""
    shutil.copytree(folder, destination)
    for later, path in checkpoints(destination).items():
        if later > frames:
            path.unlink()
    return destination


def starting_with(state, *prefixes):
    return {key: value for key, value in state.items() if key.startswith(prefixes)}


def flattened(state):
    return torch.cat([value.flatten() for value in state.values() if torch.is_tensor(value)])


def actor_weights(folder, frames=None):
    """The weights that the optimiser has reached, not their average, as one vector."""
    state = saved(folder, frames)
    agent = state.get("latest_agent", state["agent"])
    return flattened(starting_with(agent, "network.", "encoder."))


def replay(folder):
    """The rows of the replay buffer in the newest checkpoint, oldest first."""
    return torch.cat([TensorDict(x, len(x["action"])) for x in pieces(folder, "replay")])


def by_environment(rows):
    """The rows of ``toy_envs.Numbered``, as ``[environments, steps]``."""
    copy, step = rows["observation"][:, :2].double().unbind(-1)
    return rows[(copy * 1e6 + step).argsort()].reshape(len(copy.unique()), -1)
