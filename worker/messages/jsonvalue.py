"""JSON as real producers write it, and the IDs, deadlines and class names that its values mean."""

import codecs
import json
import math
import re
from collections.abc import Iterable, Mapping, Set
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from itertools import accumulate
from typing import Any
from uuid import UUID

import msgspec
import orjson

from worker.errors import RefusalError

Document = dict[str, Any]

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_INT64_DIGITS = 18  # every integer of this length fits
_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "a boolean",
    str: "a string",
    list: "an array",
    dict: "an object",
    bytes: "binary",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_GAPS = ("NAType", "NaTType")  # pandas's, which as text would read "<NA>" and "NaT"
_parse_strictly = msgspec.json.Decoder().decode

MAX_ID_BYTES = 256
MAX_LABEL_CHARS = 200
_EPOCH = re.compile(r"\d{1,20}(\.\d{1,9})?", re.ASCII)
# As seconds this is the year 5138, and as milliseconds 1973.
_MAX_EPOCH_S = 1e11
_MAX_SCALE = 10_000
_BSON_TYPES = ("$oid", "$numberLong", "$numberInt", "$uuid", "string", "long", "int")


def parse(data: bytes, max_depth: int, skipped_bytes: int = 0) -> Any:
    """The value in `data`, which follows `skipped_bytes` of its record. Raises RefusalError."""
    if _is_deeper(data, max_depth):
        raise too_deep(max_depth)
    try:
        return _parse_strictly(data)
    except (ValueError, RecursionError):
        return _parse_forgivingly(data, max_depth, skipped_bytes)


def strict_objects(
    values: Iterable[bytes | None], max_bytes: int, max_depth: int
) -> list[Document]:
    """What `parse` gives for each value that is a strict JSON object, and {} for any other."""
    objects = []
    too_short_to_be_deep = min(max_bytes, 2 * max_depth)  # each level takes two brackets
    for value in values:
        parsed = None
        if value and (
            len(value) <= too_short_to_be_deep
            or (len(value) <= max_bytes and not _is_deeper(value, max_depth))
        ):
            try:  # noqa: SIM105 (`suppress` would cost as much as the parsing)
                parsed = _parse_strictly(value)
            except (ValueError, RecursionError):
                pass
        objects.append(parsed if type(parsed) is dict else {})
    return objects


def parse_text(text: str, max_depth: int) -> Any:
    """The value that a string spells in JSON, or else the string."""
    try:
        return parse(text.encode(errors="surrogatepass"), max_depth)
    except RefusalError:
        return text


def dump(value: Any) -> bytes:
    """JSON for anything that a record can hold. Raises TypeError if it is too deep."""
    try:
        written = orjson.dumps(value, default=_written)
    except TypeError:
        written = orjson.dumps(_scrubbed(value, levels_left=255), default=_written)
    return bytes(memoryview(written))  # a copy, since orjson's result holds 4 KB however short


def as_value(ticket: Mapping[Any, Any]) -> bytes:
    """A ticket that a Python program holds, as a topic would hold it."""
    try:
        return dump(_from_python(ticket))
    except (RecursionError, TypeError):
        return b"[" * 1000  # the decoder refuses it as too deep, and the other tickets go on


def without_surrogates(text: str) -> str:
    """Text in which an unpaired surrogate is U+FFFD, so that it can be encoded and tokenized."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def kind_of(value: Any) -> str:
    """What a value is, in words that quote none of it."""
    is_number = isinstance(value, int | float | Decimal)
    return _KINDS.get(type(value), "a number" if is_number else f"a {type(value).__name__}")


def too_deep(max_depth: int) -> RefusalError:
    detail = f"The value is nested over {max_depth} deep; flatten it or raise --max-depth."
    return RefusalError("too_deep", detail)


def _is_deeper(data: bytes, max_depth: int) -> bool:
    arrays = data.count(b"[") if b"[" in data else 0  # finding a byte is quicker than counting it
    if arrays + (data.count(b"{") if data.rfind(b"{") > 0 else 1) <= max_depth:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    return max(accumulate(map(_DEPTH_STEP.__getitem__, brackets)), default=0) > max_depth


def _parse_forgivingly(data: bytes, max_depth: int, skipped_bytes: int) -> Any:
    """Also takes a byte-order mark, NaN, Infinity, unpaired surrogates and very long integers."""
    if data.startswith(codecs.BOM_UTF8):
        data, skipped_bytes = data[3:], skipped_bytes + 3
    if data.startswith((b"\xff\xfe", b"\xfe\xff", b"{\0", b"\0{")):
        raise RefusalError("invalid_encoding", "The value is UTF-16 from byte 0; send it as UTF-8.")
    try:
        return json.loads(data.decode(), parse_int=_integer)
    except UnicodeDecodeError as error:
        place = skipped_bytes + error.start
        detail = f"The value is not UTF-8 at byte {place}; send it as UTF-8."
        raise RefusalError("invalid_encoding", detail) from None
    except json.JSONDecodeError as error:
        place = skipped_bytes + len(error.doc[: error.pos].encode())
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        detail = f"The value is not JSON at byte {place} ({cause}); send one whole JSON object."
        raise RefusalError("invalid_json", detail) from None
    except RecursionError:
        raise too_deep(max_depth) from None


def _integer(digits: str) -> int | Decimal:
    # Unlike int, Decimal reads and writes any number of digits in linear time.
    return int(digits) if len(digits) <= _INT64_DIGITS else Decimal(digits)


def _written(value: Any) -> Any:
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value))
    return value.hex() if isinstance(value, bytes) else str(value)


def _scrubbed(value: Any, levels_left: int) -> Any:
    if not levels_left:
        raise TypeError("nested too deep to write")
    if isinstance(value, dict):
        return {without_surrogates(k): _scrubbed(v, levels_left - 1) for k, v in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, levels_left - 1) for item in value]
    if type(value) is int:
        return Decimal(value)  # orjson writes none over 64 bits
    return without_surrogates(value) if isinstance(value, str) else value


def _from_python(value: Any) -> Any:
    match value:
        case Enum():
            return _from_python(value.value)
        case str():  # two halves of an emoji become one, and a lone half U+FFFD
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case None | int():
            return value
        case float() if not math.isfinite(value):
            return None
        case float():  # a data frame's column of integers with gaps holds floats
            return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
        case Decimal():
            return value if value.is_finite() else None
        case bytes():
            return value.decode(errors="replace")
        case Mapping():
            return {str(key): _from_python(item) for key, item in value.items()}
        case list() | tuple() | Set():
            return list(map(_from_python, value))
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return _from_python(value.tolist())
    # A date, a UUID or the like is fine as an ID or a label.
    return None if type(value).__name__ in _GAPS else _from_python(str(value))


class UnsetNumber(int):
    """Protobuf's zero, which it cannot tell from a field left out. It is no ID and no deadline."""


def without_bson_type(value: Any) -> Any:
    """What MongoDB's extended JSON wraps as `{"$oid": "65f0..."}`, or Avro's as `{"long": 7}`."""
    if type(value) is dict and len(value) == 1 and next(iter(value)) in _BSON_TYPES:
        return next(iter(value.values()))
    return value


def to_decimal(unscaled: bytes, scale: int) -> Decimal:
    """Exactly, from two's complement. Raises ValueError past Python's limit on digits."""
    if abs(scale) > _MAX_SCALE:
        raise ValueError("too many places")
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-scale}")


def unsupported(schema_id: int | UUID, problem: str) -> RefusalError:
    return RefusalError("unsupported_schema", f"Schema {schema_id} {problem}.")


def to_id(value: Any, place: object) -> str:
    value = without_bson_type(value)
    is_long_integer = isinstance(value, Decimal) and value.as_tuple().exponent == 0
    if not (isinstance(value, str) or type(value) in (int, UUID) or is_long_integer):
        kind = "a decimal number" if isinstance(value, float | Decimal) else kind_of(value)
        raise RefusalError("invalid_id", f"The ID in {place} is {kind}; send a string or integer.")
    try:
        size = len(str(value).encode())
    except UnicodeEncodeError:
        # Fixing it, as is done for text, could give two tickets one ID.
        detail = f"The ID in {place} holds half a surrogate pair; send whole characters."
        raise RefusalError("invalid_id", detail) from None
    if not 0 < size <= MAX_ID_BYTES:
        detail = f"The ID in {place} has {size} bytes; send 1 to {MAX_ID_BYTES}."
        raise RefusalError("invalid_id", detail)
    return str(value)


def to_deadline_s(value: Any, place: object) -> float | None:
    """Seconds since the epoch. A time with no zone is UTC, so that replicas agree."""
    if value is None or value == "" or type(value) is UnsetNumber:
        return None
    try:
        if isinstance(value, str):
            text = value.strip().upper()
            value = float(text) if _EPOCH.fullmatch(text) else datetime.fromisoformat(text)
        if isinstance(value, datetime):
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        if type(value) in (int, float, Decimal):
            for units_per_second in (1, 1e3, 1e6, 1e9):
                if 0 <= (seconds := float(value) / units_per_second) < _MAX_EPOCH_S:
                    return seconds
    except (ValueError, OverflowError):
        pass
    detail = f"The deadline in {place} is not a time; send RFC 3339 or epoch time."
    raise RefusalError("invalid_deadline", detail)


def to_labels(found: Any) -> tuple[str, ...] | None:
    """The classes that a value or an array names. None if any is not a name."""
    names = [_class_name(item) for item in (found if isinstance(found, list) else [found])]
    if all(0 < len(name) <= MAX_LABEL_CHARS for name in names):
        return tuple(dict.fromkeys(names))
    return None


def _class_name(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return str(value).removesuffix(".0")  # as a data frame writes a column with gaps
    # Half an emoji could not be written to the model's folder.
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""
