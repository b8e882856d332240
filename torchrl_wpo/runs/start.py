"""From a composed config to a run that is ready to train. ``train`` and ``fit`` both come here."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.parsing import parse_config
from torchrl_wpo.config.resume import resumed_config
from torchrl_wpo.runs.requeue import Job
from torchrl_wpo.runs.run import Run
from torchrl_wpo.runs.saved_run import SavedRun
from torchrl_wpo.runs.user_objects import ROLES, UserObjects


def open_run(
    values: dict[str, Any],
    overridden: list[list[str]],
    new_folder: str | Path,
    given: UserObjects | None = None,
    watch: Callable[..., bool] | None = None,
) -> Run:
    """A new run, or the one that ``values["resume"]`` names.

    Args:
        values: the composed config.
        overridden: the path to each value that the user set.
        new_folder: the folder of a new run.
        given: the objects that came from Python.
        watch: is called as ``Reporting.watch`` is, with the config first.
    """
    given, resume = given or UserObjects(), values.pop("resume", None)
    folder = SavedRun(new_folder if resume is None else str(resume))
    job = Job(values)
    # The objects from Python are not in the config, so a like run elsewhere may be another's.
    search = (given.env is None or given.env_name is not None) and not given.modules()
    if resume is None and (earlier := job.earlier_run(folder.path, search=search)):
        with suppress(OSError):
            folder.path.rmdir()  # if Hydra has just made it
        folder, resume, overridden = SavedRun(earlier), earlier, [["device"]]
    if resume is not None:
        folder.require_checkpoint("resume")
        cfg = resumed_config(folder.read_config(), values, overridden)
        given.attach(cfg)
        given.warn_if_named_otherwise(cfg)
        folder.read_modules(cfg, ROLES)
    elif folder.holds_run():
        raise RunError(
            f"{folder.path} already holds a run: go on with resume={folder.path}, "
            "or choose another folder (hydra.run.dir)."
        )
    else:
        given.record(values)
        cfg = parse_config(values)
        given.attach(cfg)
    return Run(cfg, folder, partial(watch, cfg) if watch else None, job)
