"""Embeddings to fit on, and a cache that spares each round of labelling from working them out.

An entry is a hash and a row of numbers, with no text. A cache that is missing, read-only, busy or
damaged costs only time.
"""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from worker.config.settings import ModelSettings
from worker.engines.choose import embed
from worker.errors import StopError
from worker.models.checkpoint import Checkpoint
from worker.models.files import cache_folder
from worker.models.model import digest_of
from worker.models.tokens import TokenBatch
from worker.models.weights import Pooling
from worker.progress import begin

FILE_NAME = "embeddings-2.sqlite"  # the number is the format's version
MAX_AGE_S = 7 * 86_400  # so that a row does not long outlast its ticket
MAX_BYTES = 256 << 20  # of rows; the oldest go first
_CHECK_BYTES = 8
_SCHEMA = """CREATE TABLE IF NOT EXISTS embeddings (
    key BLOB UNIQUE NOT NULL, row BLOB NOT NULL, written REAL NOT NULL
)"""
_TRIM = """DELETE FROM embeddings WHERE rowid IN (SELECT place FROM (
    SELECT rowid AS place, sum(length(row)) OVER (ORDER BY rowid DESC) AS bytes FROM embeddings
) WHERE bytes > ?)"""


def embedded(
    checkpoint: Checkpoint,
    pooling: Pooling,
    tickets: TokenBatch,
    settings: ModelSettings,
    *,
    unit: bool = True,
) -> Tensor:
    """[tickets, hidden], pooled and with `unit` of length 1."""
    begin("Embedding", len(tickets))
    rows = embed(checkpoint, tickets, settings.device, settings.threads, pooling, unit=unit)
    if not np.isfinite(rows).all():
        raise StopError(f"The encoder {checkpoint.location.name} gives values that overflow.")
    return torch.tensor(rows)


def embedded_once(
    checkpoint: Checkpoint, pooling: Pooling, tickets: TokenBatch, settings: ModelSettings
) -> Tensor:
    """As `embedded`, which runs only on the tickets that are new."""
    facts = {"pooling": pooling, "device": settings.device}
    encoder = digest_of(checkpoint.tensors, checkpoint.config, b"", facts).encode()
    keys = [_hash(encoder + np.asarray(ticket, "<u4").tobytes(), 16) for ticket in tickets.rows()]
    rows = _read(keys)
    if new := {key: place for place, key in enumerate(keys) if key not in rows}:
        fresh = embedded(checkpoint, pooling, tickets.take(list(new.values())), settings).numpy()
        added = {key: row.tobytes() for key, row in zip(new, fresh.astype("<f4"), strict=True)}
        _write(added)
        rows |= added
    return torch.tensor(np.stack([np.frombuffer(rows[key], "<f4") for key in keys]))


def _read(keys: list[bytes]) -> dict[bytes, bytes]:
    rows = {}
    with _failures_ignored(), contextlib.closing(_connect()) as database:
        for key in keys:
            for (stored,) in database.execute("SELECT row FROM embeddings WHERE key = ?", [key]):
                if isinstance(stored, bytes) and stored == _sealed(key, stored[_CHECK_BYTES:]):
                    rows[key] = stored[_CHECK_BYTES:]
    return rows


def _write(rows: dict[bytes, bytes]) -> None:
    with _failures_ignored(), contextlib.closing(_connect()) as database, database:
        entries = ((key, _sealed(key, row), time.time()) for key, row in rows.items())
        database.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", entries)
        database.execute(_TRIM, [MAX_BYTES])


def _connect() -> sqlite3.Connection:
    cache_folder().mkdir(parents=True, exist_ok=True)
    path = cache_folder() / FILE_NAME
    path.touch(mode=0o600)  # a row still tells something of its ticket
    path.with_name("embeddings-1.sqlite").unlink(missing_ok=True)  # its rows have no age
    database = sqlite3.connect(path)
    database.execute("PRAGMA secure_delete = ON")
    with database:
        database.execute(_SCHEMA)
        database.execute("DELETE FROM embeddings WHERE written < ?", [time.time() - MAX_AGE_S])
    return database


@contextlib.contextmanager
def _failures_ignored() -> Iterator[None]:
    with contextlib.suppress(OSError):
        try:
            yield
        except sqlite3.OperationalError:
            pass  # busy, read-only or out of room
        except sqlite3.DatabaseError:
            (cache_folder() / FILE_NAME).unlink()


def _sealed(key: bytes, row: bytes) -> bytes:
    return _hash(key + row, _CHECK_BYTES) + row


def _hash(content: bytes, size: int) -> bytes:
    return hashlib.blake2b(content, digest_size=size).digest()
