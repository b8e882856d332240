"""A run's checkpoints: TorchRL's archives, made safe to load and to lose power over."""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torchrl.checkpoint import (
    Checkpoint,
    CheckpointError,
    CheckpointRotation,
    StateDictCheckpointAdapter,
)

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Spaces

FORMAT_VERSION = 3  # migrations.py says what each format changed
_log = logging.getLogger(__name__)


class _TensorsOnly(StateDictCheckpointAdapter):
    """Reads nothing but tensors and plain values. TorchRL's other payloads may hold pickles."""

    def __init__(self) -> None:
        super().__init__("torch")

    def load(self, component: Any, path: Path, **options: Any) -> None:
        component.load_state_dict(torch.load(path / self.state_torch, "cpu", weights_only=True))


class _Durable(Checkpoint):
    """Reaches the disk before the rotation removes an older one. TorchRL does not sync."""

    @staticmethod
    def _publish_path(source: Path, destination: Path) -> None:
        with source.open("r+b") as file:
            os.fsync(file.fileno())
        source.replace(destination)


class Checkpoints:
    """The ``checkpoints`` folder of a run. Components have a ``state_dict``, and go by name."""

    def __init__(self, run_dir: Path) -> None:
        self.folder, self.best = run_dir / "checkpoints", run_dir / "best.torchrl"

    def paths(self) -> list[Path]:
        """Newest first, with the damaged ones that the rotation would pass over in silence."""
        return sorted(self.folder.glob("checkpoint-*.torchrl"), reverse=True)

    def save(self, components: Mapping[str, Any], frames: int, keep: int, spaces: Spaces) -> None:
        """Raises ``OSError`` on failure, and leaves the older checkpoints as they were."""
        for leftover in self.folder.glob(".checkpoint-*"):  # from a save that was killed
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        rotation = CheckpointRotation(self.folder, keep_last=keep)
        with _writing():
            rotation.save(_checkpoint(components), step=frames, metadata=_metadata(spaces))

    def save_best(self, components: Mapping[str, Any], spaces: Spaces, notes: Any) -> None:
        """Replace the best checkpoint. ``notes`` are plain values, for :meth:`best_notes`."""
        with _writing():
            _checkpoint(components).save(self.best, metadata=_metadata(spaces) | {"best": notes})

    def best_notes(self) -> Any:
        """``None`` if there is no best checkpoint, or it is damaged."""
        return Checkpoint.manifest(self.best)["metadata"]["best"] if _is_whole(self.best) else None

    def load_best(self, components: Mapping[str, Any]) -> None:
        if not _is_whole(self.best):
            why = (
                "is damaged"
                if self.best.exists()
                else "is missing: a run writes it as it evaluates"
            )
            raise RunError(f"The best checkpoint, {self.best}, {why}. Use the last one.")
        _load(self.best, components)

    def spaces(self) -> Spaces | None:
        """The spaces that the run saved, or ``None`` if it saved none."""
        for path in self.paths():
            try:
                metadata = Checkpoint.manifest(path).get("metadata", {})
            except Exception:  # it is damaged, which loading will report
                continue
            _check_format(path, metadata)
            return Spaces.from_plain(metadata["spaces"]) if "spaces" in metadata else None
        raise RunError(f"{self.folder} holds no whole checkpoint.")

    def load(self, components: Mapping[str, Any]) -> list[Path]:
        """Load the newest whole checkpoint, and return the damaged ones that were newer."""
        damaged: list[Path] = []
        for path in self.paths():
            if not _is_whole(path):
                _log.warning("%s is damaged, so an older checkpoint is tried.", path)
                damaged.append(path)
                continue
            _load(path, components)
            return damaged
        raise RunError(f"{self.folder} holds no whole checkpoint.")


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # how torch.save reports a full disk
        raise OSError(f"the write failed, so the disk may be full ({error})") from error


def _metadata(spaces: Spaces) -> dict[str, Any]:
    return {"torchrl_wpo_format": FORMAT_VERSION, "spaces": spaces.to_plain()}


def _load(path: Path, components: Mapping[str, Any]) -> None:
    _check_format(path, Checkpoint.manifest(path).get("metadata", {}))
    try:
        _checkpoint(components).load(path)
    except CheckpointError as error:
        raise RunError(f"{path} cannot be loaded. {str(error).splitlines()[0]}") from error


def _check_format(path: Path, metadata: Mapping[str, Any]) -> None:
    version = metadata.get("torchrl_wpo_format")
    if version not in range(1, FORMAT_VERSION + 1):
        raise RunError(f"{path} has format {version}, and we read up to {FORMAT_VERSION}: upgrade.")


def _checkpoint(components: Mapping[str, Any]) -> Checkpoint:
    checkpoint = _Durable(format="archive")
    for name, component in components.items():
        checkpoint.register(name, component, adapter=_TensorsOnly())
    return checkpoint


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None and Checkpoint.is_checkpoint(path)
    except Exception:  # damage to a zip's headers surfaces as nearly any error
        return False
