"""Knowing a command that a scheduler has started again, so that its run goes on."""

import glob
import hashlib
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrl_wpo._files import write_whole
from torchrl_wpo.record.run_folder import RunFolder

_FILE = "job.json"
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d-\d\d-\d\d(-\d{6})?")


class Job:
    """One command, by its composed config ``values``, in the Slurm task that runs it, if any."""

    def __init__(self, values: dict[str, Any], *, in_sweep: bool = False) -> None:
        # A logger's name often holds the time, and each node may have another device.
        lasting = {key: x for key, x in values.items() if key not in ("logger", "device", "resume")}
        self._in_sweep = in_sweep
        self._config = hashlib.sha256(repr(lasting).encode()).hexdigest()
        self._task = None
        if number := os.environ.get("SLURM_JOB_ID"):
            self._task = f"{number}.{os.environ.get('SLURM_PROCID', 0)}"
        self._restarted = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")

    def mark(self, folder: RunFolder, *, warned: bool = False) -> None:
        """Say in its folder which job a run belongs to, and whether a warning has stopped it."""
        if self._task or warned or self._in_sweep or (folder.path / _FILE).exists():
            note = {"config": self._config, "task": self._task, "warned": warned}
            write_whole(folder.path / _FILE, json.dumps(note))

    def folder_in_sweep(self, given: Path) -> Path:
        """Where it ran in an earlier start, whose numbers may differ, or else a free folder."""
        started = given.parent / "multirun.yaml"  # Hydra writes it as each sweep of a grid starts
        for note in [given / _FILE, *sorted(given.parent.glob(f"*/{_FILE}"))]:
            with suppress(OSError):
                is_earlier = note.parent == given or note.stat().st_mtime < started.stat().st_mtime
                if is_earlier and self._config in note.read_text():
                    return note.parent
        return given.with_name(f"{given.name}-{self._config[:8]}") if _read(given) else given

    def result(self, folder: Path) -> dict[str, Any] | None:
        """What this job of a sweep came to, if an earlier start has finished it."""
        is_same = self._in_sweep and _read(folder).get("config") == self._config
        if not (is_same and (path := folder / "result.json").exists()):
            return None
        return {
            key: math.nan if x is None else x for key, x in json.loads(path.read_bytes()).items()
        }

    def earlier_run(self, folder: Path, *, search: bool) -> Path | None:
        """Where this job trained before it was requeued.

        With ``search``, that may be a folder whose name differs only in a date or a time.
        """
        note = _read(folder)
        if note.get("config") == self._config and (
            note["warned"] or self._restarted or self._in_sweep
        ):
            return folder
        if search and self._restarted:
            pattern = _DATE_OR_TIME.sub("*", glob.escape(str(folder)))
            for other in map(Path, sorted(glob.glob(pattern), reverse=True)):
                note = _read(other)
                if (note.get("config"), note.get("task")) == (self._config, self._task):
                    return other
        return None


def _read(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if RunFolder(folder).checkpoints.paths():
            return json.loads((folder / _FILE).read_bytes())
    return {}
