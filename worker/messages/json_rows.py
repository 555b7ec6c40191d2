"""Many JSON values of one shape, written from a column for each field."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
import orjson

from worker.speedups import loops

# Bytes that every row has, or a column of one kind: bytes, which go in as they are; strings;
# scores from 0 to 1, which are floats; or integers and None.
Piece: TypeAlias = bytes | Sequence[Any]

_TINY_SCORES = tuple(orjson.dumps(millionths / 1e6) for millionths in range(10))


def json_rows(pieces: Sequence[Piece], count: int) -> list[bytes]:
    """Each row's pieces, joined."""
    if loops:
        return loops.join_rows(tuple(pieces), count, _TINY_SCORES)
    columns = (repeat(p, count) if isinstance(p, bytes) else _written(p) for p in pieces)
    return list(map(b"".join, zip(*columns, strict=True)))


def _written(column: Sequence[Any]) -> Iterable[bytes]:
    if not column or isinstance(column[0], bytes):
        return column
    if isinstance(column[0], str):
        return map(orjson.dumps, column)
    if isinstance(column[0], float):  # six decimals are all that fp32 holds
        column = (np.floor(np.array(column) * 1e6 + 0.5) / 1e6).tolist()
    return orjson.dumps(column)[1:-1].split(b",")
