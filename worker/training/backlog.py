"""A file's tickets with their corrections applied, and those that still have no label."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from worker.files.corrections import ModelFields
from worker.messages.corrections import Correction
from worker.settings import Settings
from worker.settings.cleaning import Cleaning
from worker.training.corrections import Corrections, read_corrections
from worker.training.examples import Example, LabelledFile, head_name, loose
from worker.training.join import place_of

# More add little to the picture of a desk's tickets, and each costs a pass of the encoder.
MOST_UNLABELLED = 20_000
_OPENING_CHARS = 200


def corrections_of(file: LabelledFile, settings: Settings, cleaning: Cleaning) -> Corrections:
    """Those in --corrections. A topic's are for `learn`, which has their tickets too."""
    first, *further = file.label_fields
    fields = ModelFields(file.text_fields, first, list(map(head_name, further)))
    files_only = replace(settings.corrections, corrections_topic=None)
    return read_corrections(replace(settings, corrections=files_only), cleaning, fields)


def corrected(
    rows: Sequence[Example], corrections: Corrections, file: LabelledFile
) -> list[Example]:
    """A correction whose ticket is not among `rows` adds it, or is left out if it has no text."""
    result = list(rows)
    by_id, by_text = defaultdict(list), defaultdict(list)
    for place, row in enumerate(rows):
        by_id[row.id].append(place)
        by_text[loose(row.text)].append(place)
    for correction in corrections.by_id.values():
        places, text = by_id[correction.id], correction.text
        if text and (file.is_numbered or len(places) != 1):
            # A row's number in another export is another ticket's, and a customer's ID is many's.
            places = [place for place in places if _opening(rows[place].text) == _opening(text)]
            places = places or by_text[loose(text)]
        elif len(places) > 1:
            detail = f"Several tickets in {file.name} have it; add the text."
            corrections.leave_out("repeated_id", f"for ID {correction.id}", detail)
            continue
        if not places and text:
            places = by_text[loose(text)] = [len(result)]
            result.append(Example(0, text, (None,) * len(file.label_fields), id=correction.id))
        if not places:
            detail = f"No ticket in {file.name} has this ID, and the correction has no text."
            corrections.leave_out("unknown_id", f"for ID {correction.id}", detail)
        for place in places:
            result[place] = _with_answers(result[place], correction, file.label_fields)
    return result


def unlabelled(rows: Sequence[Example], most: int = MOST_UNLABELLED) -> list[Example]:
    """Each text that no row gives a first answer, once. A sample is the same in every round."""
    first_of: dict[str, Example] = {}
    for row in rows:
        first_of.setdefault(loose(row.text), row)
    for row in rows:
        if row.answers[0] is not None:
            first_of.pop(loose(row.text), None)
    return [first_of[text] for text in heapq.nsmallest(most, first_of, key=place_of)]


def _opening(text: str) -> str:
    """A spreadsheet may hold only a part of a long ticket."""
    return loose(text)[:_OPENING_CHARS]


def _with_answers(row: Example, correction: Correction, fields: Sequence[str]) -> Example:
    heads = {loose(name): answer for name, answer in correction.heads.items()}
    given = [correction.label, *(heads.get(loose(head_name(field))) for field in fields[1:])]
    pairs = zip(row.answers, given, strict=True)
    return row._replace(answers=tuple(old if new is None else new for old, new in pairs))
