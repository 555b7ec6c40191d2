"""What the readers of each format give."""

import pickle
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from worker.core.records import Record

_PACK_SIZE = 1000


class PackedRecords:
    """Records to be read several times, in less memory than their file takes."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._packs: list[bytes] = []
        self._count = 0
        rows = map(attrgetter(*Record.__slots__), records)
        while pack := list(islice(rows, _PACK_SIZE)):
            self._packs.append(zlib.compress(pickle.dumps(pack), 1))
            self._count += len(pack)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        for pack in self._packs:
            yield from (Record(*row) for row in pickle.loads(zlib.decompress(pack)))

    def __getitem__(self, place: int) -> Record:
        return next(islice(self, place, None))


class FileError(Exception):
    """What is wrong with a file and what to do. The reader adds the file's name."""

    def __init__(self, problem: str, *, is_wrong_call: bool = False) -> None:
        super().__init__(problem)
        self.is_wrong_call = is_wrong_call
