from collections.abc import Sequence
from typing import Any

def places_to_check(
    texts: list[str], short_starts: tuple[bytes, ...], long_starts: tuple[bytes, ...], /
) -> list[int]:
    """Those of the texts that `may_have_marks` might be true of.

    The tuples hold, for each ASCII character, the phrases that begin with it, each ending in NUL.
    """

def places_not_plainly_english(texts: list[str], letters: bytes, kinds: bytes, /) -> list[int]:
    """`letters` maps each byte to a lower-case letter or 0, and `kinds` each slot to a weight."""

def join_rows(
    pieces: tuple[bytes | Sequence[Any], ...], count: int, tiny: tuple[bytes, ...], /
) -> list[bytes]:
    """See `json_rows`. `tiny` holds the scores from 0 to 9 millionths, as they are written."""
