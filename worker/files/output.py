"""Where a command may write a file, and writing it whole or not at all."""

import contextlib
import os
import secrets
import shutil
import sqlite3
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from worker.config.load import CONFIG_VARIABLE
from worker.errors import StopError, UsageError

_MARK_WITHIN_BYTES = 512


def check_output(
    path: str | Path | None,
    inputs: Iterable[str | Path | None] = (),
    *,
    overwrite: bool,
    mark: bytes | None = None,
) -> None:
    """Call it before long work. `inputs` are the command's other files; `-` is a standard stream.

    A file with `mark` near its start is this command's own work, of a kind that nobody edits.
    """
    if not path:
        return
    target, found = Path(os.path.realpath(path)), _status(path, sys.stdout)
    if found and not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        return  # a pipe or a device holds nothing to lose
    for name in filter(None, [*inputs, os.environ.get(CONFIG_VARIABLE)]):
        other = _status(name, sys.stdin)
        is_same = found and other and os.path.samestat(found, other)
        if is_same or (path != "-" and os.path.realpath(name) == str(target)):
            shown = "Standard output" if path == "-" else path
            raise UsageError(f"{shown} is also an input, or is named twice. Name another file.")
    if path == "-":
        return
    if os.path.isdir(target) or not os.path.isdir(target.parent):  # noqa: PTH112  # Path's raises
        raise UsageError(f"Cannot write {path}. Name a file in a folder that exists.")
    if not os.access(target.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: its folder is read-only.")
    if found and found.st_size and not overwrite and not (mark and mark in _start_of(target)):
        raise UsageError(
            f"{path} exists, and may hold someone's work. Name a new file, or add --overwrite."
        )


@contextlib.contextmanager
def writing(path: str | Path, *, private: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block succeeds.

    It has no name until then, so not even SIGKILL leaves a part of it behind. A `private` file,
    as one that quotes tickets must be, is readable by its owner alone.
    """
    target = Path(os.path.realpath(path))
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as pipe_or_device:
                yield pipe_or_device
            return
        mode = 0o600 if private else 0o666
        with _unnamed_file(target.parent, mode) as file:
            yield file
            _publish(file, target, mode, keep_mode=not private)
    except OSError as error:
        raise StopError(f"Cannot write {path}: {error.strerror or error}.") from None


def _status(path: str | Path, standard: TextIO) -> os.stat_result | None:
    try:
        return os.fstat(standard.fileno()) if path == "-" else Path(path).stat()
    except (OSError, ValueError):
        return None


def _start_of(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_MARK_WITHIN_BYTES)
    return b""


def _unnamed_file(folder: Path, mode: int) -> BinaryIO:
    """Only one from O_TMPFILE can be given a name later. macOS and NFS have no such thing."""
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, mode), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(dir=folder)


def _publish(file: BinaryIO, target: Path, mode: int, *, keep_mode: bool) -> None:
    file.flush()
    os.fsync(file.fileno())
    if _link(file, target):
        return
    # A link cannot replace a file, so the whole result has another name for a moment.
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        if not _link(file, draft):
            file.seek(0)
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as copy:
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(copy.fileno())
        if keep_mode and target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _link(file: BinaryIO, name: Path) -> bool:
    try:
        # Given a descriptor, which it ignores here, Python calls linkat, which can follow.
        os.link(f"/proc/self/fd/{file.fileno()}", name, src_dir_fd=file.fileno())
    except OSError:
        return False
    return True


@contextlib.contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """For what may outgrow memory. With no name, SQLite spills to a file that it has unlinked."""
    try:
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise StopError(
            f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room."
        ) from None
