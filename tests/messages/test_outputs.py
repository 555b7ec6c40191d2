import json
from types import SimpleNamespace

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import ValidationError

from tests.messages.helpers import MODEL, PREDICTION, Written, decode, record, write_label
from tests.support.predictions import Row, columns_of
from tests.support.schemas import check_dead_letter, check_label, check_ticket
from worker.config.settings import MessageSettings
from worker.core.ledger import CommitPoint, Ledger
from worker.core.records import (
    Encoded,
    ModelIdentity,
    Record,
    Records,
    Rejection,
    Ticket,
    Tombstone,
)
from worker.files.samples import SAMPLE_TICKETS
from worker.messages.dead_letters import DeadLetterWriter, record_bytes
from worker.messages.labels import LabelWriter

TICKET = Ticket("T-é", "Charged twice")
TRACE = [("traceparent", b"00-ab-cd-01"), ("tracestate", b"a=b")]
REJECTION = Rejection("missing_text", "There is no text; send some.", "T-1")


def label(ticket=TICKET, prediction=PREDICTION, headers=None, **settings):
    writer = LabelWriter(MessageSettings(**settings))
    return write_label(writer, record(headers=headers), ticket, prediction)


def letter(original, max_bytes=1 << 20, **settings):
    writer = DeadLetterWriter(MessageSettings(**settings), "workers")
    return Written(*writer.letter(original, REJECTION, max_bytes, MODEL.digest, attempts=2))


def test_a_label():
    output = label(headers=[("traceparent", b"old"), ("other", b"x"), *TRACE])
    assert output.key == "T-é".encode()
    assert output.headers == [*TRACE, ("label", b"billing")]
    assert check_label(output.value) == {
        "schema": 1,
        "id": "T-é",
        "label": "billing",
        "confidence": 0.97,
        "top": [
            {"label": "billing", "score": 0.97},
            {"label": "account", "score": 0.02},
            {"label": "other", "score": 0.01},
        ],
        "needs_review": False,
        "truncated": False,
        "language": "en",
        "model": {
            "name": "support-tickets",
            "digest": "0123456789ab",
            "engine": "reference",
            "stage": "encoder",
        },
        "source": {"topic": "tickets", "partition": 3, "offset": 7, "timestamp_ms": 1700000000000},
    }


def test_needs_review_is_strictly_under_the_threshold():
    assert not check_label(label(min_confidence=0.97).value)["needs_review"]
    assert check_label(label(min_confidence=0.971).value)["needs_review"]


def test_a_multi_label_model_adds_labels_even_if_none_applies():
    assert check_label(label(prediction=Row([("a", 0.2)], [])).value)["labels"] == []


def test_copied_fields_keep_their_digits_and_survive_odd_values():
    value = b'{"id":1,"text":"Hi","a":{"n":123456789012345678901234},"b":["\\ud83d",NaN]}'
    output = label(decode(value, copy_field=("a.n", "b", "absent")))
    fields = check_label(output.value)["fields"]
    assert fields == {"a.n": 123456789012345678901234, "b": ["\ufffd", None]}


def test_nothing_in_a_ticket_makes_its_label_large():
    deep = json.loads("[" * 300 + "]" * 300)
    value = {"id": 1, "text": "Hi", "big": "x" * 900_000, "deep": deep, "team": "eu"}
    ticket = decode(value, copy_field=("big", "deep", "team"), max_depth=400)
    output = label(ticket, headers=[*TRACE * 5000, ("tracestate", b"x" * 900_000)])
    written = check_label(output.value)
    assert (written["fields"], written["fields_dropped"]) == ({"team": "eu"}, ["big", "deep"])
    assert output.headers == [TRACE[0], ("label", b"billing")]


def test_a_tombstone():
    output = LabelWriter(MessageSettings()).tombstone(record(headers=TRACE), Tombstone("a"))
    assert output == (b"a", None, TRACE)


def test_a_dead_letter_keeps_the_original_and_replaces_an_earlier_failure():
    theirs = [("a", None), ("a", b"\xff"), ("replay.count", b"1")]
    earlier = [("dlq.reason", b"old"), ("dlq.truncated", b"true")]
    output = letter(record(b"\xff\0", b"\0", earlier + theirs))
    assert output[:2] == (b"\0", b"\xff\0")
    assert output.headers[:3] == theirs
    assert check_dead_letter(output.headers) == {
        "dlq.schema": "1",
        "dlq.stage": "rejected",
        "dlq.reason": "missing_text",
        "dlq.detail": REJECTION.detail,
        "dlq.topic": "tickets",
        "dlq.partition": "3",
        "dlq.offset": "7",
        "dlq.timestamp_ms": "1700000000000",
        "dlq.group": "workers",
        "dlq.id": "T-1",
        "dlq.model": "0123456789ab",
        "dlq.attempts": "2",
    }


@pytest.mark.parametrize("large", ["value", "key", "headers"])
def test_a_copy_that_does_not_fit_is_cut_and_says_so(large):
    parts = {"value": b"v", "key": b"k", "headers": [("h", b"h")]}
    parts[large] = [("h", b"h")] * 9000 if large == "headers" else b"x" * 9000
    output = letter(record(**parts), max_bytes=2000)
    facts = check_dead_letter(output.headers)
    assert record_bytes(*output) <= 2000
    assert facts["dlq.truncated"] == "true"
    assert ("dlq.headers_dropped" in facts) == (large != "value")
    assert parts["value"].startswith(output.value)


def test_a_dead_letter_without_its_payload():
    output = letter(record(b"secret", b"secret", [("h", b"secret")]), dlq_payload="none")
    assert "secret" not in repr(output)
    assert check_dead_letter(output.headers)["dlq.payload"] == "none"


def test_the_ticket_schema_and_the_decoder_agree_on_the_samples():
    refused = []
    for line in SAMPLE_TICKETS.read_bytes().splitlines():
        if isinstance(decoded := decode(line), Ticket):
            check_ticket(line)
        else:
            refused.append(decoded.reason)
            with pytest.raises((ValidationError, json.JSONDecodeError)):
                check_ticket(line)
    assert refused == ["invalid_json", "missing_text", "invalid_text", "invalid_id"]


names = st.text(st.characters(codec="utf-8") | st.sampled_from(',"\\'), max_size=6)
ranked = st.tuples(names, st.floats(0, 1))


@given(st.lists(st.tuples(names, ranked, ranked, st.booleans()), min_size=1, max_size=5), names)
def test_labels_written_together_are_the_bytes_that_a_json_library_writes(rows, name):
    model = ModelIdentity(name, "0123456789ab", name)
    records = [Record(name, 3, 7 + n, n or None, None, None) for n in range(len(rows))]
    job = Ledger(name, 3, CommitPoint(0), stored=False).enter(Records.of(records), 0)
    job.ids, job.encoded = [row[0] for row in rows], [Encoded([], row[3]) for row in rows]
    job.languages = [None] * job.size
    job.model = SimpleNamespace(identity=model)
    job.predictions = columns_of([Row(list(row[1:3])) for row in rows])
    jobs = job.split(1) if job.size > 1 else [job]
    written = LabelWriter(MessageSettings(review_on=("none",))).labels(jobs)
    for (ticket_id, *best, truncated), source, found in zip(rows, records, written, strict=True):
        top = [{"label": label, "score": int(score * 1e6 + 0.5) / 1e6} for label, score in best]
        expected = {
            "schema": 1,
            "id": ticket_id,
            "label": top[0]["label"],
            "confidence": top[0]["score"],
            "top": top,
            "needs_review": top[0]["score"] < 0.5,
            **({"review_reasons": ["low_confidence"]} if top[0]["score"] < 0.5 else {}),
            "truncated": truncated,
            "language": None,
            "model": {
                "name": model.name,
                "digest": model.digest,
                "engine": model.engine,
                "stage": "encoder",
            },
            "source": {
                key: getattr(source, key)
                for key in ("topic", "partition", "offset", "timestamp_ms")
            },
        }
        headers = [("label", expected["label"].encode())]
        assert found == (ticket_id.encode(), orjson.dumps(expected), headers)


@pytest.mark.parametrize(
    ("score", "written"),
    [(4e-7, b"0.0"), (1.5e-5, b"0.000015"), (0.1234564, b"0.123456"), (0.9999996, b"1.0")],
)
def test_scores_have_at_most_six_decimals(score, written):
    writer, ticket = LabelWriter(MessageSettings()), Ticket("a", "text")
    label = write_label(writer, record(), ticket, Row([("billing", score)])).value
    assert b'"confidence":%b,' % written in label
