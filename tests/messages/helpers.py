import json
from types import SimpleNamespace
from typing import NamedTuple

from tests.support.predictions import Row, columns_of
from worker.config.settings import MessageSettings
from worker.core.ledger import CommitPoint, Ledger
from worker.core.records import Cleaning, Encoded, ModelIdentity, Record, Records
from worker.messages.decode import Decoder

MODEL = ModelIdentity("support-tickets", "0123456789ab", "reference")
PREDICTION = Row([("billing", 0.97), ("account", 0.02), ("other", 0.0099999998)])


class Written(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: list | None


def decode(value, key=None, drop_quotes=False, **settings):
    """Decode bytes, or anything else as JSON."""
    data = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
    return Decoder(MessageSettings(**settings), Cleaning(drop_quotes=drop_quotes)).decode(key, data)


def record(value=b"{}", key=None, headers=None, offset=7, **others):
    return Record("tickets", 3, offset, 1_700_000_000_000, key, value, headers, **others)


def write_label(writer, original, ticket, prediction=PREDICTION, model=MODEL):
    """The record that the worker writes for this ticket."""
    ledger = Ledger(original.topic, original.partition, CommitPoint(0), stored=False)
    job = ledger.enter(Records.of([original]), 0)
    job.ids, job.fields, job.encoded = [ticket.id], [ticket.fields], [Encoded([], False)]
    job.languages = ["en"]
    job.model, job.predictions = SimpleNamespace(identity=model), columns_of([prediction])
    return Written(*writer.labels([job])[0])
