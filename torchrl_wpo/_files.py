"""Writing a file so that a failure or a kill leaves the old one or the new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STAGED = ".*.staged"
"""The pattern of the files that a kill in the midst of a write leaves behind."""


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of ``path`` once the block has ended well."""
    stage = path.with_name(f".{uuid.uuid4().hex}.staged")
    try:
        yield stage
        with stage.open("r+b") as file:
            os.fsync(file.fileno())
        stage.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        stage.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with staged(path) as stage:
        stage.write_bytes(content.encode() if isinstance(content, str) else content)
