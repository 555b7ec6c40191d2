"""Any key, value and headers give a ticket or a rejection, and then a record that can be sent."""

import json
import os
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.messages.helpers import Written, record, write_label
from tests.support.schemas import check_dead_letter, check_label, documented_reasons
from worker.config.settings import FOR_NEW_MODELS, MessageSettings
from worker.core.records import Cleaning, Rejection, Skipped, Ticket, Tombstone
from worker.core.scheduler import Lane
from worker.messages.dead_letters import DeadLetterWriter, record_bytes
from worker.messages.decode import Decoder
from worker.messages.labels import LabelWriter
from worker.messages.presets import PRESETS, UNAVAILABLE

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "15000"))
EVERYTHING = {
    "text_field": ("subject", "text", "after.*.text"),
    "copy_field": ("text", "after", "due"),
    "key_id_field": "id",
    "deadline_field": "due",
}
ALL_RULES = Cleaning(html=True, drop_quotes=True)
DECODERS = [
    Decoder(MessageSettings()),
    Decoder(MessageSettings(**EVERYTHING), ALL_RULES, lanes=[Lane("vip", match=("op", "c"))]),
    Decoder(MessageSettings(only=(("op", "c"),))),
    *(Decoder(MessageSettings(preset=name), ALL_RULES) for name in PRESETS),
]
LABELS = LabelWriter(MessageSettings())
LETTERS = DeadLetterWriter(MessageSettings(), "workers")
SEEDS = [
    b'{"id":"a","subject":"Late","text":"Where is it?\\n> quote","due":1800000000,"op":"c"}',
    b'{"id":7,"text":"<div class=gmail_quote><p>Hi &amp; <b>bye</b><br><svg>x</svg></div>"}',
    b'{"payload":{"op":"d","before":{"id":1},"after":"{\\"id\\":2,\\"text\\":\\"x\\"}"}}',
    b'{"id":1,"text":{"type":"doc","content":[{"type":"text","text":"Hi","attrs":{}}]}}',
    b'\0\0\0\0\1{"id":"e","detail":{"id":3,"description":"Hi"},"after":[{"text":"x"}]}',
]
PIECES = [
    *b'{ } [ ] " \\ : , null NaN -1e999 \\ud83d \\u0000 \xff \xed\xa0\x80 \xef\xbb\xbf'.split(),
    *b'"id": "op":[], "due":"0001-01-01T00:00+23:59",'.split(),
    *b"<!-- <![CDATA[ &#xd800; &#0; <?x </p>".split(),
    b"9" * 30,
    b"[" * 300,
]

texts = st.text(st.characters() | st.sampled_from("\ud83d\udc00<>"), max_size=8)
texts |= st.builds("<p>{}</p>".format, texts) | st.sampled_from(["doc", "c", "d"])
names = st.sampled_from(["id", "text", "subject", "due", "op", "after", "type", "content", "attrs"])
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names | texts, inner, max_size=4),
    max_leaves=8,
)
tickets = st.builds(
    lambda base, changes: json.dumps(base | changes).encode(),
    st.fixed_dictionaries({"id": st.integers() | texts, "text": texts}),
    st.dictionaries(names, documents, max_size=2),
)
payloads = st.none() | st.binary() | tickets
headers = st.lists(
    st.tuples(st.text() | st.sampled_from(["traceparent", "dlq.reason"]), st.none() | st.binary()),
    max_size=3,
)


def outcome(decoder, original):
    """What was decoded, and the record that the worker would write for it."""
    decoded = decoder.decode(original.key, original.value)
    in_bulk = decoder.decode_all([original.key], [original.value])
    assert repr(in_bulk.details.get(0) or Ticket(*in_bulk.ids, *in_bulk.texts)) == repr(decoded)
    match decoded:
        case Ticket():
            assert decoded.text.strip().encode()
            assert 0 < len(decoded.id.encode()) <= 256
            return decoded, write_label(LABELS, original, decoded)
        case Rejection():
            assert decoded.reason in documented_reasons()
            return decoded, Written(*LETTERS.letter(original, decoded, 2000))
        case Tombstone():
            return decoded, Written(*LABELS.tombstone(original, decoded))
    assert isinstance(decoded, Skipped)
    return decoded, None


@settings(max_examples=150)
@given(payloads, payloads, headers)
def test_any_record_gives_output_that_meets_the_schemas(key, value, headers):
    for decoder in (*DECODERS[:2], DECODERS[-1]):
        decoded, output = outcome(decoder, record(value, key, headers))
        if isinstance(decoded, Ticket):
            assert check_label(output.value)["id"] == output.key.decode()
        elif isinstance(decoded, Rejection):
            facts = check_dead_letter(output.headers)
            assert record_bytes(*output) <= 2000
            assert "dlq.truncated" in facts or (output.key, output.value) == (key, value)


@settings(max_examples=100)
@given(documents)
def test_an_unrelated_field_never_changes_the_ticket(extra):
    value = json.dumps({"extra": extra, "id": 2**70, "text": "Hi"}).encode()
    assert DECODERS[0].decode(None, value) == Ticket(str(2**70), "Hi")


def mutated(generator):
    data = bytearray(generator.choice(SEEDS))
    for _ in range(generator.randint(0, 3)):
        start = generator.randrange(len(data) + 1)
        other = generator.choice(SEEDS)[generator.randrange(60) :][: generator.randrange(20)]
        piece = generator.choice([b"", generator.randbytes(1), generator.choice(PIECES), other])
        data[start : start + generator.choice([0, 0, 1, 8])] = piece
    return bytes(data)


def test_mutated_payloads():
    generator, seen = random.Random(1), Counter()
    for _ in range(ROUNDS):
        key = mutated(generator) if generator.random() < 0.3 else None
        decoded, _ = outcome(generator.choice(DECODERS), record(mutated(generator), key))
        seen[getattr(decoded, "reason", type(decoded).__name__)] += 1
    # The run reaches every stage of decoding, and not just the JSON parser.
    assert seen.keys() >= {"Ticket", "Tombstone", "filtered", "too_deep", "invalid_deadline"}
    assert seen.keys() >= {"invalid_encoding", "invalid_id", "invalid_text", "missing_text"}


TEXTS = ["", " ", "Hi", "RE: é", "<p>a</p>", "<p></p>", "-- \nSig", UNAVAILABLE, "x" * 70]
OTHERS = [None, 7, 2**70, 1.5, True, ["a"], {"type": "doc", "content": [{"text": "a"}]}, [[[[1]]]]]
field_values = st.sampled_from(TEXTS) | st.sampled_from(OTHERS)
documents = st.dictionaries(st.sampled_from(["id", "subject", "text", "ticket"]), field_values)


@given(
    st.lists(documents | st.builds(lambda inner: {"ticket": inner}, documents), max_size=6),
    st.sampled_from([{}, {"max_depth": 3}, {"max_value_bytes": 40}, {"preset": "zendesk"}]),
    st.sampled_from([Cleaning(), FOR_NEW_MODELS]),
)
def test_a_chunk_decodes_as_its_records_do_alone(found, given_settings, cleaning):
    decoder = Decoder(MessageSettings(**given_settings), cleaning)
    values = [json.dumps(document).encode() for document in found]
    chunk = decoder.decode_all([b"key"] * len(values), values)
    for place, value in enumerate(values):
        in_bulk = chunk.details.get(place) or Ticket(chunk.ids[place], chunk.texts[place])
        assert in_bulk == decoder.decode(b"key", value)
