"""Labelled tickets from a file, decoded and cleaned exactly as the worker would."""

import dataclasses
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from worker.delivery.records import Rejection, Skipped, Ticket
from worker.errors import UsageError
from worker.files import read_records
from worker.messages.decode import Decoder
from worker.messages.paths import fields_found
from worker.messages.values import ValueReader
from worker.settings.cleaning import Cleaning
from worker.settings.messages import MessageSettings

MAX_LABEL_CHARS = 200
_LINES_LISTED = 5
# No record has this field, so a strange ID never costs an example.
_NO_ID = "\0"


class Example(NamedTuple):
    line: int
    text: str
    labels: tuple[str, ...]
    record: int = 0  # its place in the file, since a JSON array may have them all on one line


@dataclass(frozen=True)
class Examples:
    rows: list[Example]
    left_out: dict[str, list[int]]  # lines, by reason


class LabelledFile:
    """Read once, since it may be a pipe, and decoded for each model by that model's rules."""

    def __init__(self, path: str, settings: MessageSettings, label_field: str) -> None:
        self.name = "standard input" if path == "-" else path
        self._label_field = label_field
        tickets = read_records(path, settings, [label_field])
        settings, self._records = tickets.settings, list(tickets)
        self._settings = dataclasses.replace(settings, id_field=_NO_ID, copy_field=(label_field,))
        if not self._records:
            raise UsageError(f"There are no tickets in {self.name}.")

    def has_labels(self) -> bool:
        return any(row.labels for row in self.examples(Cleaning(), need_labels=False).rows)

    def examples(self, cleaning: Cleaning, *, need_labels: bool = True) -> Examples:
        decoder = Decoder(self._settings, cleaning)
        rows, left_out = [], defaultdict(list)
        first_problem = None
        for place, record in enumerate(self._records, start=1):
            match decoder.decode(None, record.value, str(record.line)):
                case Ticket(text=text, fields=fields):
                    labels = _labels((fields or {}).get(self._label_field))
                    if labels is not None or not need_labels:
                        rows.append(Example(record.line, text, labels or (), place))
                    else:
                        left_out["missing_label"].append(record.line)
                        first_problem = first_problem or self._no_label(record.line, record.value)
                case Rejection(reason, detail):
                    left_out[reason].append(record.line)
                    first_problem = first_problem or f"Line {record.line}: {detail}"
                case Skipped("filtered"):
                    left_out["filtered"].append(record.line)
                case _:
                    left_out["tombstone"].append(record.line)
        if not rows:
            cause = first_problem or "Each is a deletion, or is passed over by --only."
            raise UsageError(f"No record in {self.name} can be used. {cause}")
        return Examples(rows, dict(left_out))

    def _no_label(self, line: int, value: bytes | None) -> str:
        document = ValueReader(self._settings).read(value or b"{}", False)
        return (
            f"Line {line} has no label of up to {MAX_LABEL_CHARS} characters in "
            f"{self._label_field}; set --label-field (fields found: {fields_found(document)})."
        )


def describe_left_out(left_out: dict[str, list[int]]) -> list[str]:
    return [
        f"Left out {len(lines):,} for {reason} ({list_lines(lines)})."
        for reason, lines in left_out.items()
    ]


def list_lines(lines: Sequence[int]) -> str:
    listed = ", ".join(map(str, lines[:_LINES_LISTED]))
    more = " and more" if len(lines) > _LINES_LISTED else ""
    return f"line{'s' if len(lines) > 1 else ''} {listed}{more}"


def loose(text: str) -> str:
    """What stays the same when only case, spacing and Unicode's form differ."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """From each label to its commonest spelling, so that `Billing` and `billing` are one class."""
    usual: dict[str, str] = {}
    counts = Counter(labels).most_common()
    return {label: usual.setdefault(loose(label), label) for label, _ in counts}


def _labels(found: Any) -> tuple[str, ...] | None:
    """None when there is no usable label. An empty array says that no class applies."""
    names = [_name(item) for item in (found if isinstance(found, list) else [found])]
    if all(0 < len(name) <= MAX_LABEL_CHARS for name in names):
        return tuple(dict.fromkeys(names))
    return None


def _name(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return str(value).removesuffix(".0")  # as a data frame writes a column with gaps
    # Half an emoji could not be written to the model's folder.
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""
