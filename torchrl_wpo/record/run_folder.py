"""The files of a run, apart from its checkpoints, and the lock under which they are written."""

import csv
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from torchrl_wpo._errors import RunError
from torchrl_wpo._files import STAGED, write_whole
from torchrl_wpo.record.checkpoints import Checkpoints

_LEFT_BY_A_KILL = (STAGED, f"metrics/**/{STAGED}", ".best.torchrl.*", "checkpoints/.checkpoint-*")


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML takes 1e-4 for text. So it would misread that number, and write that text with no quotes.
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))


def _read_config(path: Path) -> Any:
    """Nothing in the file is interpolated or instantiated."""
    try:
        content = path.read_bytes()
        values = yaml.safe_load(content)
        # A config that lacks this key is from before such text was quoted.
        quotes_text = isinstance(values, dict) and "metric" in (values.get("eval") or ())
        return yaml.load(content, _Loader) if quotes_text else values
    except (OSError, yaml.YAMLError) as error:
        raise RunError(f"The config of {path.parent} cannot be read: {error}") from error


def _write_config(path: Path, values: dict[str, Any]) -> None:
    write_whole(path, yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


class RunFolder:
    """It holds no absolute path, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = Checkpoints(self.path)
        self.scalars = self.path / "metrics" / "scalars"
        self.worker_error = self.path / "worker_error.txt"
        self._config, self._lock = self.path / "config.yaml", self.path / ".lock"
        self._as_found = self._saved_state()

    def _saved_state(self) -> list[Any]:
        """It changes whenever a run starts or saves here."""
        started = self._config.stat().st_mtime_ns if self._config.is_file() else None
        return [started, self.checkpoints.paths()]

    def refuse_if_taken(self) -> None:
        """Refuse to start a new run over another, or over a config that is the user's own."""
        has_results = self.checkpoints.best.exists() or (self.path / "result.json").exists()
        if self.checkpoints.paths() or has_results:
            raise RunError(
                f"{self.path} already holds a run: go on with resume={self.path}, "
                "or choose another folder (hydra.run.dir)."
            )
        if self._config.exists() and not self.scalars.exists():
            raise RunError(f"A run would overwrite {self._config}: choose another folder.")

    def refuse_if_locked(self) -> None:
        if self._lock.exists():
            with self._locked():
                pass

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self._lock, timeout=0))
            except filelock.Timeout:
                raise RunError(f"Another process is training in {self.path}.") from None
            except OSError as error:
                raise RunError(
                    f"The folder {self.path} cannot be written ({error.strerror}). Choose another "
                    "or, to resume the run in it, copy it elsewhere."
                ) from error
            yield

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Within it, this process alone writes the folder, which is as this object first found it.

        Whatever was checked since then therefore still holds.
        """
        with self._locked():
            if self._saved_state() != self._as_found:
                raise RunError(f"Another run has written to {self.path} while this one started.")
            yield

    def remove_leftovers(self) -> None:
        for leftover in [path for pattern in _LEFT_BY_A_KILL for path in self.path.glob(pattern)]:
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()

    def require_checkpoint(self, key: str, checkpoint: str = "last") -> None:
        has_best = checkpoint == "best" and self.checkpoints.best.exists()
        if not (self.checkpoints.paths() or has_best):
            only = "only its best policy" if self.checkpoints.best.exists() else "no checkpoint"
            raise RunError(f"{key}={self.path} has {only}: give the folder of a run.")

    def video(self, frames: int) -> Path:
        return self.path / "videos" / f"{frames}.mp4"

    def read_values(self) -> Any:
        return _read_config(self._config)

    def write_values(self, values: dict[str, Any]) -> None:
        _write_config(self._config, values)

    def write_result(self, result: dict[str, Any]) -> None:
        valid = {key: x if math.isfinite(x) else None for key, x in result.items()}  # as JSON
        write_whole(self.path / "result.json", json.dumps(valid, indent=2) + "\n")

    def write_choices(self, choices: dict[str, Any]) -> None:
        write_whole(self.path / "chosen.json", json.dumps(choices, indent=2) + "\n")

    def read_metric(self, name: str) -> dict[int, float]:
        """A metric's value at each frame."""
        path = self.scalars / f"{name}.csv"
        rows = csv.reader(_whole_lines(path)) if path.exists() else ()
        return {int(frames): float(value) for frames, value in rows}

    def metric_names(self) -> list[str]:
        """macOS keeps a file's attributes in a twin, whose name starts with a dot."""
        paths = sorted(self.scalars.rglob("[!.]*.csv"))
        return [path.relative_to(self.scalars).as_posix().removesuffix(".csv") for path in paths]

    def append_metric(self, name: str, frames: int, value: float) -> None:
        """Add a whole row, or raise ``OSError`` and leave the file as it was."""
        path = self.scalars / f"{name}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(f"{frames},{value}\n")
        except OSError:
            if path.exists():
                os.truncate(path, size)
            raise

    def drop_metrics_after(self, frames: int) -> None:
        for path in (self.scalars / f"{name}.csv" for name in self.metric_names()):
            lines = _whole_lines(path)
            kept = "".join(line for line in lines if int(line.split(",")[0]) <= frames)
            if kept.encode() != path.read_bytes():
                write_whole(path, kept)


def _whole_lines(path: Path) -> list[str]:
    """A kill may have cut the last line short."""
    return [line for line in path.read_text("utf-8-sig").splitlines(True) if line.endswith("\n")]
