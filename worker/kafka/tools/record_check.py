"""`doctor`'s look at a few records. It shows their fields' names, and none of their text."""

from collections import Counter
from typing import Literal

from worker.delivery.records import Rejection
from worker.errors import RetryError, StopError
from worker.files.hints import hint_for_records
from worker.kafka.tools.sample import sample_records
from worker.messages.decode import Decoder
from worker.settings import Settings

_SAMPLE_SIZE = 100


def check_records(settings: Settings) -> tuple[Literal["ok", "warn"], str]:
    try:
        decoder = Decoder(settings.messages)
        records = sample_records(settings, _SAMPLE_SIZE).records
        decoded = [decoder.decode(record.key, record.value) for record in records]
        hint = hint_for_records(records, settings.messages)
    except (RetryError, StopError) as error:
        return "warn", f"Not checked. {error}"
    if not records:
        return "ok", "There are none to look at yet."
    refused = [content for content in decoded if isinstance(content, Rejection)]
    said = f"{len(refused)} of {len(records)} would be dead letters"
    if 2 * len(refused) > len(records):
        [(reason, _)] = Counter(refusal.reason for refusal in refused).most_common(1)
        detail = hint or next(refusal.detail for refusal in refused if refusal.reason == reason)
        return "warn", f"{said}, most as {reason}. {detail}"
    return ("warn", hint) if hint else ("ok", f"{said}.")
