"""Replace a model folder and keep the old one, so that neither is ever seen in part.

One writer at a time works in a hidden folder beside the model's. The draft there trades places
with the model, and then with the previous model. The first trade decides: whoever holds the lock
next finishes a run that was killed after it, and clears away one that was killed before it.
"""

import contextlib
import ctypes
import fcntl
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from worker.errors import StopError
from worker.models.files import state_of

_AT_FDCWD = -2 if sys.platform == "darwin" else -100
_SWAP_CALL = "renameatx_np" if sys.platform == "darwin" else "renameat2"
_SWAP = 2  # RENAME_SWAP on macOS, and RENAME_EXCHANGE on Linux
_LOCK_WAIT_S = 30
# In the hidden folder:
_DRAFT = "draft"
_OUTGOING = "outgoing"  # the state of the model that is being replaced, to know it by
_ASIDE = "aside"  # where the file system cannot swap two folders

log = logging.getLogger(__name__)


def previous_of(out: Path) -> Path:
    return Path(f"{out.resolve()}.previous")


@contextlib.contextmanager
def replacing_model(place: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of the model if the block succeeds."""
    with writing_to(place) as work:
        draft = work / _DRAFT
        draft.mkdir()
        yield draft
        (work / _OUTGOING).write_text(state_of(place))
        _settle(work)
        trade(draft, place, work)


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[Path]:
    """The right to change the model in `place`, and an empty folder to work in."""
    work = _hidden(place, "writing")
    try:
        with _locked(place):
            _finish(place, work)
            work.mkdir()
            try:
                yield work
            finally:
                # A model in place is no failure, and a failure has a cause of its own.
                try:
                    _finish(place, work)
                except OSError as error:
                    log.warning("Cannot clear %s (%s). The next run will.", work, error.strerror)
    except OSError as error:
        raise StopError(f"Cannot write the model to {place}: {error.strerror or error}.") from None


def finish_killed_run(place: Path) -> None:
    if _hidden(place, "writing").exists() or _hidden(place, "lock").exists():
        with writing_to(place):
            pass


def trade(source: Path, target: Path, work: Path) -> None:
    """Put `source` at `target`. What was there is at `source` once `writing_to` has ended."""
    if not target.exists():
        source.rename(target)
    elif not _swap(source, target):
        target.rename(work / _ASIDE)
        source.rename(target)
    _sync(target.parent)


def _hidden(place: Path, role: str) -> Path:
    return place.parent / f".{place.name}.{role}"


@contextlib.contextmanager
def _locked(place: Path) -> Iterator[None]:
    """On a file, since over NFS a folder's lock holds for one machine only."""
    path, deadline = _hidden(place, "lock"), time.monotonic() + _LOCK_WAIT_S
    path.parent.mkdir(parents=True, exist_ok=True)
    while time.monotonic() < deadline:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except (BlockingIOError, FileNotFoundError):  # the last holder removes it
                is_ours = False
            if is_ours:
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                return
        time.sleep(0.05)
    raise StopError(f"Another run is writing {place}, so nothing was written. Run it again.")


def _finish(place: Path, work: Path) -> None:
    """Safe to stop and to repeat at any point."""
    if not work.exists():
        return
    draft, outgoing, previous = work / _DRAFT, work / _OUTGOING, previous_of(place)
    if (work / _ASIDE).exists():
        (work / _ASIDE).rename(next(p for p in (place, previous, draft) if not p.exists()))
    if outgoing.exists():
        if (state := outgoing.read_text()) and state == state_of(draft):
            trade(draft, previous, work)
        outgoing.unlink()
    shutil.rmtree(work)


def _settle(folder: Path) -> None:
    # Some writers make private files, which a worker under another user could not read.
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(mode)
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        else:
            _sync(path)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system syncs a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _swap(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), _SWAP_CALL, None)
    return bool(rename and not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP))
