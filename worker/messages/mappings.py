"""A ticket that a Python program holds, as the JSON that a topic would hold."""

import math
from collections.abc import Mapping, Set
from decimal import Decimal
from enum import Enum
from typing import Any

from worker.messages import jsonvalue

_GAPS = ("NAType", "NaTType")  # pandas's, which as text would read "<NA>" and "NaT"
_DEEPER_THAN_ANY_LIMIT = b"[" * 1000


def as_value(ticket: Mapping[Any, Any]) -> bytes:
    try:
        return jsonvalue.dump(_plain(ticket))
    except (RecursionError, TypeError):  # the decoder refuses it, and the other tickets go on
        return _DEEPER_THAN_ANY_LIMIT


def _plain(value: Any) -> Any:
    match value:
        case Enum():
            return _plain(value.value)
        case str():  # two halves of an emoji become one, and a lone half U+FFFD
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case None | bool():
            return value
        case int():
            return Decimal(value)  # of any length
        case float() if not math.isfinite(value):
            return None
        case float():  # a data frame's column of integers with gaps holds floats
            return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
        case Decimal():
            return value if value.is_finite() else None
        case bytes():
            return value.decode(errors="replace")
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple() | Set():
            return list(map(_plain, value))
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return _plain(value.tolist())
    # A date, a UUID or the like is fine as an ID or a label.
    return None if type(value).__name__ in _GAPS else _plain(str(value))
