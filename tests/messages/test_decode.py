import json

import pytest

from tests.messages.helpers import decode
from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Rejection, Skipped, Ticket, Tombstone
from worker.core.scheduler import Lane
from worker.messages.decode import Decoder

PLAIN = b'{"id":"a","text":"Hello"}'
FRAME = b"\0\0\0\0\x07"


def with_extra(raw):
    return PLAIN[:-1] + b',"extra":' + raw + b"}"


def test_text_fields_are_joined_in_order():
    assert decode({"text": "Body", "subject": "Head", "id": "a"}) == Ticket("a", "Head\nBody")
    assert decode({"id": "a", "subject": "Head", "text": None}) == Ticket("a", "Head")
    assert decode({"id": "a", "subject": " ", "text": "Body"}) == Ticket("a", "Body")


@pytest.mark.parametrize(
    "value",
    [
        b"\xef\xbb\xbf" + PLAIN,
        FRAME + PLAIN,
        FRAME + b"\xef\xbb\xbf" + PLAIN,
        b"\r\n " + PLAIN + b"\n",
        with_extra(b"[NaN,Infinity,-Infinity,1e999]"),
        with_extra(b'{"\\udc00":"\\ud83d"}'),
        with_extra(b"[NaN," + b"9" * 5000 + b"]"),
        with_extra(b"[" * 199 + b"]" * 199),
        with_extra(b'"' + b'[{\\"\\\\' * 500 + b'"'),
        with_extra(b"[" + b"[]," * 500 + b"[]]"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_what_real_producers_send_is_a_ticket(value):
    assert decode(value) == Ticket("a", "Hello")


def test_half_an_emoji_is_replaced_and_a_whole_one_is_kept():
    value = b'{"id":"a","text":"\\ude00 \\ud83d\\ude00 \\\\ud83d \\ud83d"}'
    assert decode(value).text == "\ufffd \U0001f600 \\ud83d \ufffd"


@pytest.mark.parametrize("digits", ["0", "-7", str(2**63), str(2**64), str(-(2**70)), "8" * 256])
def test_an_integer_id_is_written_digit_for_digit(digits):
    assert decode(b'{"id":%b,"text":"Hello"}' % digits.encode()).id == digits


@pytest.mark.parametrize(
    ("value", "reason", "names"),
    [
        (b"", "invalid_json", "byte 0"),
        ('{"id":"é",}'.encode(), "invalid_json", "byte 1"),
        (PLAIN + PLAIN, "invalid_json", "byte 25"),
        (FRAME + b'{"id":', "invalid_json", "byte 11"),
        (b'{"id":"a","text":"caf\xe9"}', "invalid_encoding", "byte 21"),
        (PLAIN.decode().encode("utf-16"), "invalid_encoding", "UTF-16"),
        (PLAIN.decode().encode("utf-16-be"), "invalid_encoding", "UTF-16"),
        (FRAME + b"\x02a\x0aHello", "invalid_encoding", "--schema-registry-url"),
        (b"null", "not_an_object", "null"),
        (b'"Hello"', "not_an_object", "a string"),
        ({"ID": "a", "text": "Hello"}, "missing_id", "fields found: ID, text"),
        ({"id": False, "text": "Hello"}, "invalid_id", "a boolean"),
        ({"id": 1.0, "text": "Hello"}, "invalid_id", "a decimal number"),
        (b'{"id":1e30,"text":"Hello"}', "invalid_id", "a decimal number"),
        ({"id": "", "text": "Hello"}, "invalid_id", "0 bytes"),
        ({"id": "é" * 129, "text": "Hello"}, "invalid_id", "258 bytes"),
        ({"id": "\ud83d", "text": "Hello"}, "invalid_id", "surrogate"),
        (b'{"id":%b,"text":"Hello"}' % (b"8" * 5000), "invalid_id", "5000 bytes"),
        ({"id": "a", "text": "\u200b\ufeff\0\xa0\u3164"}, "missing_text", "subject or text"),
        ({"id": "a", "t": {"body": "Hello", "l": [{"x": 1}]}}, "missing_text", "t.body, t.l.0.x"),
        ({"id": "a", "subject": 404, "text": "Hello"}, "invalid_text", "subject is a number"),
        ({"id": "a", "text": ["Hello"]}, "invalid_text", "an array"),
        (with_extra(b"[" * 200 + b"]" * 200), "too_deep", "--max-depth"),
        (with_extra(b'{"a":' * 5000 + b"1" + b"}" * 5000), "too_deep", "200"),
        (PLAIN.ljust((1 << 20) + 1), "too_large", "--max-value-bytes"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_refusal_names_its_cause_and_quotes_no_text(value, reason, names):
    rejection = decode(value)
    assert (rejection.reason, rejection.stage) == (reason, "rejected")
    assert names in rejection.detail
    assert "Hello" not in rejection.detail


def test_the_limits_themselves_are_allowed():
    assert decode(PLAIN.ljust(1 << 20)) == Ticket("a", "Hello")
    assert decode({"id": "é" * 128, "text": "Hello"}).id == "é" * 128
    deep = with_extra(b"[" * 799 + b"NaN" + b"]" * 799)
    assert decode(deep, max_depth=800) == Ticket("a", "Hello")


def test_a_refusal_carries_the_id_but_no_key_that_could_be_prose():
    rejection = decode({"id": 5, "My card was stolen": 1, "me@example.com": 1})
    assert rejection.id == "5"
    assert rejection.detail.endswith("(fields found: id).")


def test_the_id_comes_from_the_value_then_the_key_then_the_row():
    decoder = Decoder(MessageSettings())
    assert decoder.decode(b"key", PLAIN, "9").id == "a"
    assert decoder.decode("clé".encode(), b'{"id":null,"text":"Hi"}', "9").id == "clé"
    assert decoder.decode(None, b'{"text":"Hi"}', "9").id == "9"


@pytest.mark.parametrize("key", [None, b"", b"\xff", b"\0\0\0\x07", (7).to_bytes(8)])
def test_a_binary_key_is_no_id(key):
    assert decode({"text": "Hi"}, key).reason == "missing_id"
    assert decode(None, key).reason == "missing_id"


@pytest.mark.parametrize(
    "key",
    [b'{"no":12}', b'{"schema":{},"payload":{"no":12}}', FRAME + b'{"no":"12"}', b"12"],
)
def test_a_tombstone_is_passed_under_the_id_in_its_key(key):
    assert decode(None, key, key_id_field="no") == Tombstone("12")


def test_tombstones_without_an_id_or_unwanted():
    assert decode(None, b'{"other":12}', key_id_field="no").reason == "missing_id"
    assert decode(None, b"k" * 257).reason == "missing_id"
    assert decode(None, None, tombstones="skip") == Skipped("tombstone")


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("a.notes.0.body", "first"),
        ("a.notes[-1].body", "last"),
        ("$.a.notes[*].body", "first\nlast"),
        ("a.notes.9.body|a.notes.body|flat.name", "flat"),
    ],
)
def test_paths(path, text):
    notes = [{"body": "first"}, {}, {"body": "last"}]
    assert (
        decode({"id": 1, "a": {"notes": notes}, "flat.name": "flat"}, text_field=(path,)).text
        == text
    )


def test_only_wants_every_field_and_any_of_its_values():
    only = (("type", "new"), ("type", "reopened"), ("via.public", "true"), ("tags", "7"))
    event = {"id": 1, "text": "Hi", "type": "reopened", "via": {"public": True}, "tags": [3, 7]}
    assert decode(event, only=only) == Ticket("1", "Hi")
    assert decode(event | {"type": "labelled"}, only=only) == Skipped("filtered")
    assert decode(event | {"tags": []}, only=only) == Skipped("filtered")
    assert decode({"type": "ping"}, only=only) == Skipped("filtered")
    assert decode(None, b"1", only=only) == Tombstone("1")


def test_the_first_matching_lane_wins():
    lanes = [Lane("t", ("x",)), Lane("vip", match=("org.id", "5")), Lane("p", match=("p", "high"))]
    decoder = Decoder(MessageSettings(), lanes=lanes)

    def lane_of(**fields):
        return decoder.decode(None, json.dumps({"id": 1, "text": "Hi", **fields}).encode()).lane

    assert lane_of(org={"id": 5}, p="high") == "vip"
    assert lane_of(org={"id": 6}, p="high") == "p"
    assert lane_of(org="5") is None


@pytest.mark.parametrize(
    "due",
    [
        "2027-01-15T08:00:00Z",
        "2027-01-15t09:00:00.000000000+01:00",
        "2027-01-15 08:00:00",
        1_800_000_000,
        "1800000000",
        1_800_000_000_000,
        1_800_000_000_000_000,
        1_800_000_000_000_000_000,
    ],
)
def test_deadlines(due):
    assert decode({"id": 1, "text": "Hi", "due": due}, deadline_field="due").deadline_s == 1.8e9


def test_a_deadline_may_be_absent_but_not_unreadable():
    assert decode({"id": 1, "text": "Hi"}, deadline_field="due") == Ticket("1", "Hi")
    for due in ("Friday", True, float("nan"), -5, [1], 10**400):
        rejection = decode({"id": 1, "text": "Hi", "due": due}, deadline_field="due")
        assert (rejection.reason, rejection.id) == ("invalid_deadline", "1")


def test_text_is_cleaned_by_the_rules_given():
    value = json.dumps({"id": 1, "text": "<p>New</p><blockquote>Old</blockquote>"}).encode()
    settings = MessageSettings()
    assert Decoder(settings, Cleaning(html=False)).decode(None, value).text.startswith("<p>")
    assert (
        Decoder(settings, Cleaning(html=True, drop_quotes=True)).decode(None, value).text == "New"
    )


def test_the_public_payload_cases(shared):
    cases = [json.loads(line) for line in (shared / "cases/payloads.jsonl").open()]
    assert cases
    for case in cases:
        text = case.get("value")
        value = bytes.fromhex(case["value_hex"]) if "value_hex" in case else text
        value = value.encode() if isinstance(value, str) else value
        match decode(value, bytes.fromhex(case.get("key_hex", ""))):
            case Ticket(id=found):
                outcome = {"id": found}
            case Tombstone(id=found):
                outcome = {"tombstone": found}
            case Rejection(reason=reason):
                outcome = {"reason": reason}
        assert outcome == case["expect"], case["name"]


def test_json_that_every_parser_must_accept(shared):
    files = list((shared / "data/json-must-accept").glob("*.json"))
    assert files
    for file in files:
        for mark in (b"", b"\xef\xbb\xbf"):  # the mark takes it through the second parser
            assert decode(mark + with_extra(file.read_bytes())) == Ticket("a", "Hello"), file.name
