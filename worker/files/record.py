from dataclasses import dataclass

from worker.delivery.records import Headers


@dataclass(frozen=True, slots=True)
class FileRecord:
    line: int  # a line of JSON Lines, a row as a spreadsheet counts them, or a place in an array
    key: bytes | None
    value: bytes | None
    headers: Headers | None = None  # like a key, only in an exported dead letter
    is_exported: bool = False  # then its line is no ID: that would be some other ticket's


class FileError(Exception):
    """What is wrong with a file and what to do. The reader adds the file's name."""
