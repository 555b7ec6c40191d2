"""A file that appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from worker.errors import StopError


@contextlib.contextmanager
def replacing_file(path: str) -> Iterator[BinaryIO]:
    """A draft beside `path`, which takes its place if the block succeeds."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}")
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as pipe_or_device:
                yield pipe_or_device
            return
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)  # it may hold tickets that were kept private
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise StopError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
