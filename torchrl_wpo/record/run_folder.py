"""The files of a run, apart from its checkpoints."""

import csv
import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from torchrl_wpo._errors import RunError
from torchrl_wpo.record.checkpoints import Checkpoints


def write_whole(path: Path, content: str | bytes) -> None:
    """Write so that a kill leaves the old file or the new one."""
    staged = path.with_name(f".{path.name}.new")
    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    staged.replace(path)


def leaves(path: list[str], value: Any) -> Iterator[tuple[list[str], Any]]:
    """Each value of a plain config that is no dictionary, with its path."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves([*path, str(key)], inner)
    else:
        yield path, value


class RunFolder:
    """It holds no absolute path, so it can be moved."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = Checkpoints(self.path)
        self.scalars = self.path / "metrics" / "scalars"
        self.worker_error = self.path / "worker_error.txt"

    def holds_run(self) -> bool:
        return bool(self.checkpoints.paths()) or (self.path / "result.json").exists()

    def require_checkpoint(self, key: str) -> None:
        if not self.checkpoints.paths():
            raise RunError(f"{key}={self.path} has no checkpoint: give the folder of a run.")

    def read_values(self) -> Any:
        """The saved config, as plain values: nothing in it is interpolated or instantiated."""
        try:
            return yaml.safe_load((self.path / "config.yaml").read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise RunError(f"The config of {self.path} cannot be read: {error}") from error

    def write_values(self, values: dict[str, Any]) -> None:
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_whole(self.path / "config.yaml", text)

    def write_result(self, result: dict[str, Any]) -> None:
        write_whole(self.path / "result.json", json.dumps(result, indent=2) + "\n")

    def write_choices(self, choices: dict[str, Any]) -> None:
        write_whole(self.path / "chosen.json", json.dumps(choices, indent=2) + "\n")

    def read_metric(self, name: str) -> dict[int, float]:
        """A metric's value at each frame."""
        path = self.scalars / f"{name}.csv"
        rows = csv.reader(_whole_lines(path)) if path.exists() else ()
        return {int(frames): float(value) for frames, value in rows}

    def drop_metrics_after(self, frames: int) -> None:
        for path in self.scalars.rglob("*.csv"):
            kept = [line for line in _whole_lines(path) if int(line.split(",")[0]) <= frames]
            write_whole(path, "".join(kept))


def _whole_lines(path: Path) -> list[str]:
    """A kill or a full disk may have cut the last line short."""
    return [line for line in path.read_text("utf-8-sig").splitlines(True) if line.endswith("\n")]
