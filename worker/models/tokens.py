"""A batch's token IDs as one flat array with offsets. Importing this loads no torch."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

_typecode = attrgetter("typecode")


class TokenBatch(Sequence[list[int]]):
    """Ticket `i` is `ids[offsets[i] : offsets[i + 1]]`. Nobody writes to either array.

    It also reads as a list of lists, at the cost of making them.
    """

    __slots__ = ("ids", "offsets")

    def __init__(self, ids: NDArray[np.int32], offsets: NDArray[np.int32]) -> None:
        self.ids = ids  # [tokens]
        self.offsets = offsets  # [tickets + 1], from 0

    @classmethod
    def of(cls, tickets: Sequence[Sequence[int]]) -> "TokenBatch":
        """From lists, or from the `rows()` of any batches."""
        if isinstance(tickets, TokenBatch):
            return tickets
        if set(map(type, tickets)) == {array} and set(map(_typecode, tickets)) == {"i"}:
            ids = np.frombuffer(b"".join(tickets), np.int32)  # type: ignore[arg-type]
        else:
            ids = np.fromiter(itertools.chain.from_iterable(tickets), np.int32)
        return cls(ids, _offsets(_lengths(tickets)))

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.offsets[1:] - self.offsets[:-1]

    def rows(self) -> "list[array[int]]":
        """A copy of each ticket's IDs, so that one that waits does not keep the rest in memory."""
        data, bounds = array("i", self.ids.tobytes()), self.offsets.tolist()
        return [data[start:end] for start, end in itertools.pairwise(bounds)]

    def tolist(self) -> list[list[int]]:
        return [row.tolist() for row in self.rows()]

    def take(self, indexes: ArrayLike) -> "TokenBatch":
        """These tickets, in this order."""
        chosen = np.asarray(indexes, np.intp)
        starts = self.offsets[:-1][chosen]
        lengths = self.offsets[1:][chosen] - starts
        offsets = _offsets(lengths)
        places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return TokenBatch(self.ids[places], offsets)

    def padded(self, pad_id: int, width: int = 0) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """IDs and attention mask, each [tickets, `width` or else the longest ticket]."""
        lengths = self.lengths
        mask = np.arange(width or lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, pad_id, np.int64)
        ids[mask] = self.ids
        return ids, mask.astype(np.int64)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.tolist())

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> "TokenBatch": ...
    def __getitem__(self, index: int | slice) -> "list[int] | TokenBatch":
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        ticket: list[int] = self.ids[self.offsets[:-1][index] : self.offsets[1:][index]].tolist()
        return ticket


def _lengths(rows: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    return np.fromiter(map(len, rows), np.int32, len(rows))


def _offsets(lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=offsets[1:])
    return offsets
