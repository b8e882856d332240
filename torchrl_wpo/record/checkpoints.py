"""A run's checkpoints, as TorchRL's archives made safe, and the counters that they hold."""

import io
import logging
import os
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchrl.checkpoint import (
    Checkpoint,
    CheckpointError,
    GlobalRNGState,
    StateDictCheckpointAdapter,
)

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.learners.base import Attribute

FORMAT_VERSION = 7  # migrations.py says what each format changed
_log = logging.getLogger(__name__)


@dataclass
class Progress:
    """A run's counters, and its id in W&B."""

    frames: int = 0
    seconds: float = 0.0
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def __post_init__(self) -> None:
        self._clock = time.perf_counter()

    def tick(self) -> float:
        """Bring ``seconds`` up to now, and return it."""
        before, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - before
        return self.seconds

    def crossed(self, interval: int, before: int) -> bool:
        """Whether a multiple of ``interval`` has been reached since frame ``before``."""
        return self.frames // interval > before // interval

    def state_dict(self) -> dict[str, Any]:
        self.tick()
        return asdict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class RandomState(GlobalRNGState):
    """Lets a run move to a machine with fewer GPUs, which TorchRL's refuses."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict.get("torch_cuda", ())) > torch.cuda.device_count():
            del state_dict["torch_cuda"]
        super().load_state_dict(state_dict)


class _TensorsOnly(StateDictCheckpointAdapter):
    """Reads nothing but tensors and plain values. TorchRL's other payloads may hold pickles.

    A large component has ``state_pieces`` and ``load_pieces`` in place of a state dict. Each piece
    is a file, so that only one is in memory at a time.
    """

    def __init__(self) -> None:
        super().__init__("torch")

    def _file(self, path: Path, index: int) -> Path:
        return path / (f"state-{index}.pt" if index else self.state_torch)

    def save(self, component: Any, path: Path, **options: Any) -> None:
        path.mkdir(parents=True)
        in_pieces = hasattr(component, "state_pieces")
        pieces = component.state_pieces() if in_pieces else [component.state_dict()]
        for index, piece in enumerate(pieces):
            torch.save(piece, self._file(path, index))

    def load(self, component: Any, path: Path, **options: Any) -> None:
        files = (self._file(path, index) for index in range(len(os.listdir(path))))
        pieces = (torch.load(file, "cpu", weights_only=True) for file in files)
        if hasattr(component, "load_pieces"):
            component.load_pieces(pieces)
        else:
            component.load_state_dict(next(pieces))


class _Durable(Checkpoint):
    """Reaches the disk before an older one is removed. TorchRL does not sync."""

    @staticmethod
    def _publish_path(source: Path, destination: Path) -> None:
        with source.open("r+b") as file:
            os.fsync(file.fileno())
        source.replace(destination)


def policy_components(agent: Any) -> dict[str, Any]:
    """What every checkpoint holds of the policy that users get."""
    return {"agent": agent, "statistics": Attribute(agent, "statistics")}


class Checkpoints:
    """The ``checkpoints`` folder of a run. Components have a ``state_dict``, and go by name."""

    def __init__(self, run_dir: Path) -> None:
        self.folder, self.best = run_dir / "checkpoints", run_dir / "best.torchrl"
        self.only: Path | None = None  # a file to read in place of the folder's newest

    def paths(self) -> list[Path]:
        """The one with the most frames first. A user may have kept a copy under any name."""
        if self.only is not None:
            return [self.only]
        return sorted(self.folder.glob("checkpoint-*.torchrl"), key=_age, reverse=True)

    def save(self, components: Mapping[str, Any], frames: int, keep: int, spaces: Spaces) -> None:
        """Raises ``OSError`` on failure, and leaves the older checkpoints as they were."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with _writing():
            _checkpoint(components).save(self.folder / _name(frames), metadata=_metadata(spaces))
        # TorchRL's rotation goes by the number in a name, and so would take a copy for the newest.
        ages = sorted(map(_age, self.folder.glob("checkpoint-*.torchrl")))
        for age in [x for x in ages if x.is_ours and x.frames <= frames][:-keep]:
            age.path.unlink()

    def save_best(self, components: Mapping[str, Any], spaces: Spaces, notes: Any) -> None:
        """Replace the best checkpoint. ``notes`` are plain values, for :meth:`best_notes`."""
        with _writing():
            _checkpoint(components).save(self.best, metadata=_metadata(spaces) | {"best": notes})

    def best_notes(self) -> Any:
        """``None`` if there is no best checkpoint, or it is damaged."""
        is_whole = _is_whole(self.best, ["agent", "progress", "statistics"])
        return _manifest(self.best)["metadata"]["best"] if is_whole else None

    def load_best(self, components: Mapping[str, Any]) -> None:
        if not _is_whole(self.best, components):
            missing = "is missing: a run writes it as it evaluates"
            why = "is damaged" if self.best.exists() else missing
            raise RunError(f"The best checkpoint, {self.best}, {why}. Use the last one.")
        _load(self.best, components)

    def spaces(self) -> dict[str, Any] | None:
        """The plain values of the spaces that the run saved, or ``None`` if it saved none."""
        for path in (*self.paths(), self.best):
            if _is_whole(path):  # else loading will report it
                return _manifest(path)["metadata"].get("spaces")
        raise RunError(f"{self.folder} holds no whole checkpoint.")

    def load(self, components: Mapping[str, Any]) -> list[Path]:
        """Load the newest whole checkpoint, and return the damaged ones that were newer."""
        damaged: list[Path] = []
        for path in self.paths():
            if not _is_whole(path, components):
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


def _name(frames: int) -> str:
    return f"checkpoint-{frames:012d}.torchrl"


class _Age(NamedTuple):
    frames: int
    is_ours: bool  # it has the name under which a run saves those frames
    path: Path


def _age(path: Path) -> _Age:
    """A damaged checkpoint has the frames that its name gives. A copy of the best one has none."""
    number = path.stem.removeprefix("checkpoint-")
    frames = int(number) if number.isdecimal() else -1
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # see _is_whole
        records = Checkpoint.manifest(path)["components"]
        progress = io.BytesIO(archive.read(f"{records['progress']['path']}/state.pt"))
        frames = torch.load(progress, weights_only=True)["frames"] if "learner" in records else -1
    return _Age(frames, path.name == _name(frames), path)


def _metadata(spaces: Spaces) -> dict[str, Any]:
    return {"torchrl_wpo_format": FORMAT_VERSION, "spaces": spaces.to_plain()}


def _load(path: Path, components: Mapping[str, Any]) -> None:
    """A component that an earlier format lacks keeps the state that it has."""
    manifest = _manifest(path)
    if manifest["metadata"]["torchrl_wpo_format"] < FORMAT_VERSION:
        components = {
            name: x
            for name, x in components.items()
            if name in (*manifest["components"], "learner")
        }
    try:
        _checkpoint(components).load(path)
    except CheckpointError as error:
        raise RunError(f"{path} cannot be loaded. {str(error).splitlines()[0]}") from error


def _manifest(path: Path) -> dict[str, Any]:
    manifest = Checkpoint.manifest(path)
    version = manifest.get("metadata", {}).get("torchrl_wpo_format")
    if version not in range(1, FORMAT_VERSION + 1):
        raise RunError(f"{path} has format {version}, and we read up to {FORMAT_VERSION}: upgrade.")
    return manifest


def _checkpoint(components: Mapping[str, Any]) -> Checkpoint:
    checkpoint = _Durable(format="archive")
    for name, component in components.items():
        checkpoint.register(name, component, adapter=_TensorsOnly())
    return checkpoint


def _is_whole(path: Path, components: Iterable[str] = ()) -> bool:
    """Whether its manifest and those components pass their checksums. It reads no others."""
    try:
        records = Checkpoint.manifest(path)["components"]
        with zipfile.ZipFile(path) as archive:
            for record in (records[name] for name in components if name in records):
                for name in record["files"]:
                    with archive.open(f"{record['path']}/{name}") as file:
                        while file.read(2**20):
                            pass
    except Exception:  # damage to a zip's headers surfaces as nearly any error
        return False
    return True
