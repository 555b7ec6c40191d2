"""Where a ticket's text and ID are found, and the doubts that a record itself gives rise to."""

import json
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.messages.helpers import decode
from tests.messages.test_registry import HELLO, Handler
from tests.support.fake_model import FakeModel, label_of
from tests.support.http_server import serving
from tests.support.schemas import check_label
from worker.cli import checks, main
from worker.config.settings import MessageSettings
from worker.core.records import Rejection, Skipped, Ticket, Tombstone
from worker.messages.decode import Decoder
from worker.runtime import loop
from worker.text.basic import BasicRules

PROSE = "I was charged twice for March"
EXPORT = ("Subject", "Remarks")
CREATED = [("ce_specversion", b"1.0"), ("ce_id", b"e-9"), ("ce_type", b"created")]


def read(fields, trained_on=(), headers=None, **settings):
    decoder = Decoder(MessageSettings(**settings), trained_on=trained_on)
    value = fields if isinstance(fields, bytes) else json.dumps({"id": "1"} | fields).encode()
    return decoder.decode(b"key", value, None, headers)


@pytest.mark.parametrize(
    ("fields", "trained_on", "named", "text"),
    [
        ({"subject": "S", "description": "D"}, (), (), "S\nD"),
        ({"BODY": "B", "Subject": "S", "message": "M"}, (), (), "S\nB"),
        ({"text": " ", "description": None, "Message": "M"}, (), (), "M"),
        ({"Betreff": "S", "Nachricht": "N"}, (), (), "S\nN"),
        ({"fields": {"summary": "S", "description": "D"}}, (), (), "S\nD"),
        ({"title": "Dr", "text": "T", "description": "D"}, (), (), "T"),
        ({"subject": "S", "content": {"pages": 2}, "comment": "ok"}, (), (), "S"),
        ({"body": {"contentType": "html", "content": "<p>B</p>"}}, (), (), "B"),
        ({"Body": {"ContentType": "Text", "Content": {"string": "B"}}}, (), (), "B"),
        ({"subject": {"string": "S"}, "text": {"string": "T"}}, (), (), "S\nT"),
        ({"subject": "S", "remarks": "R", "text": "T"}, EXPORT, (), "S\nR"),
        ({"subject": "S", "text": "T"}, EXPORT, (), "S\nT"),
        ({"title": "S", "remarks": {"string": "R"}}, EXPORT, (), "S\nR"),
        ({"subject": "S", "description": "D"}, ("Description",), (), "D"),
        ({"subject": "S", "body": "B"}, ("Description",), (), "S\nB"),
        ({"short_description": "S", "text": "T"}, ("Short Description",), (), "S"),
        ({"notes": "N", "remarks": "R", "text": "T"}, EXPORT, ("notes",), "N"),
        ({"subject": "S", "description": "D"}, (), ("Subject", "Description"), "S\nD"),
        ({"notes": "n", "Notes": "N"}, (), ("Notes",), "N"),
        ({"subject": "S", "description": PROSE}, (), ("subject",), "S"),
    ],
)
def test_named_fields_then_the_models_then_the_usual(fields, trained_on, named, text):
    assert read(fields, trained_on, text_field=named) == Ticket("1", text)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"subject": "S", "body": {"html": "B"}}, "invalid_text"),
        ({"subject": "S", "Description": ["D"]}, "invalid_text"),
        ({"text": {"string": 5}}, "invalid_text"),
        ({"text": {"string": "T", "int": 5}}, "invalid_text"),
        ({"ticket": {"id": "7", "description": PROSE}}, "missing_text"),  # not under the event's ID
    ],
)
def test_what_is_not_the_tickets_text_is_refused(fields, reason):
    assert read(fields).reason == reason


@pytest.mark.parametrize(
    ("others", "unread"),
    [
        ({"wording": PROSE}, "wording"),
        ({"text": "", "posts": [{"by": "Ann"}, {"said": PROSE}]}, "posts.1.said"),
        ({"wording": "二重に請求されましたので返金してください"}, "wording"),
        ({"wording": PROSE, "text": "<p><br></p>"}, "wording"),
        ({"description": "N/A", "body": PROSE}, "body"),
        ({"wording": PROSE, "text": "It broke"}, ""),
        ({"raw_subject": "Help me with my order", "state": "waiting for customer"}, ""),
        ({"name": "Ann Marie Van Dyke", "at": "Mon, 4 May 2026 09:14", "url": "https://a.b/c"}, ""),
    ],
)
def test_a_lone_subject_beside_prose_is_doubted(others, unread):
    ticket = read({"subject": "Help me with my order"} | others)
    assert (ticket.unread, ticket.doubts) == (unread, ("unread_text",) * bool(unread))


def test_a_model_that_read_only_subjects_doubts_a_ticket_with_a_body():
    assert read({"subject": "S", "description": PROSE}, ("Subject",)).unread == "description"


NAMES = ["subject", "Subject", "title", "text", "TEXT", "body", "remarks", "question", "fields"]
VALUES = [None, "", " ", "a", "b c", PROSE, 7, {"string": "s"}, {"body": "n"}, "<p>h</p>"]
documents = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(VALUES), max_size=4)


@given(
    st.lists(documents, min_size=2, max_size=6),
    st.sampled_from([(), EXPORT, ("Body",), ("Subject",)]),
)
@example([{"subject": "a", "text": PROSE}, {"text": "a"}], ("Subject",))
def test_no_record_changes_how_another_is_read(documents, trained_on):
    values = [json.dumps({"id": "1"} | document).encode() for document in documents]
    chunk = Decoder(MessageSettings(), trained_on=trained_on).decode_all(values, values)
    assert [chunk[n] for n in range(len(values))] == [read(v, trained_on) for v in values]


def test_a_record_with_thousands_of_fields_is_read_like_its_neighbours():
    wide = {"id": 1, "Body": "B"} | dict.fromkeys(map(str, range(3000)))
    values = [b'{"id": 2, "text": "T"}', json.dumps(wide).encode(), b'{"id": 3, "body": "U"}']
    assert Decoder(MessageSettings()).decode_all(values, values).texts == ["T", "B", "U"]


def test_a_cloudevent_reads_the_same_in_both_modes():
    data = {"id": "T-1", "description": PROSE}
    structured = {"specversion": "1.0", "id": "e-9", "type": "created", "data": data}
    for fields, headers in ((data, CREATED), (structured, None)):
        for name in ("ce_type", "type"):
            assert read(fields, (), headers, only=((name, "created"),)) == Ticket("T-1", PROSE)
            assert read(fields, (), headers, only=((name, "closed"),)) == Skipped("filtered")
        named = {"id_field": "ce_id", "text_field": ("data.description",)}
        assert read(fields, (), headers, **named) == Ticket("e-9", PROSE)


def test_a_binary_cloudevents_data_is_what_its_content_type_says():
    as_text = [*CREATED, ("content-type", b"Text/Plain; charset=utf-8")]
    assert read(PROSE.encode(), (), as_text) == Ticket("key", PROSE)
    assert read(b"404", (), as_text) == Ticket("key", "404")
    assert read(b"\xff", (), as_text).reason == "invalid_encoding"
    assert read(PROSE.encode(), (), CREATED).reason == "invalid_json"
    assert Decoder(MessageSettings()).decode(b"key", None, None, CREATED) == Tombstone("key")


@pytest.mark.parametrize("key", [b'{"customer": 7}', b"Struct{customer=7}"])
def test_a_key_with_other_fields_is_no_id(key):
    refused = decode({"text": PROSE}, key)
    assert refused.reason == "missing_id" and "in the key: customer" in refused.detail
    assert decode({"text": PROSE}, key, key_id_field="customer").id == "7"


def test_a_row_with_two_ids_is_labelled_under_the_one_that_its_deletion_names():
    row, mongo_key = {"_id": {"$oid": "65f0"}, "id": 7, "text": PROSE}, {"id": '{"$oid": "65f0"}'}
    table_row = row | {"_id": "65f0"}
    for value, key, expected in [
        ({"op": "c", "after": json.dumps(row)}, mongo_key, "65f0"),
        (table_row, {"id": "65f0"}, "65f0"),
        ({"op": "c", "after": table_row}, {"id": 7}, "7"),
        (table_row, {"id": 7}, "7"),
    ]:
        key = json.dumps(key).encode()
        assert decode(value, key, preset="debezium") == Ticket(expected, PROSE)
        assert decode(None, key, preset="debezium") == Tombstone(expected)
    assert decode({"op": "c", "after": json.dumps(row)}, preset="debezium").id == "65f0"
    assert decode({"op": "c", "after": table_row}, preset="debezium").id == "7"


def test_an_exception_in_opening_one_record_spares_the_rest(monkeypatch):
    monkeypatch.setattr("base64.b64decode", lambda *_, **__: 1 / 0)
    values = [b'{"specversion": "1.0", "data_base64": "e30="}', b'{"id": 2, "text": "Hi"}']
    chunk = Decoder(MessageSettings()).decode_all([None, None], values)
    assert isinstance(chunk[0], Rejection) and "ZeroDivisionError" in chunk[0].detail
    assert chunk[1] == Ticket("2", "Hi")


def test_run_dry_run_and_doctor_agree(rig, monkeypatch, capsys):
    model = FakeModel()
    model.identity = replace(model.identity, text_fields=EXPORT)
    fields = {
        "usual": {"Subject": "Hello", "description": PROSE},
        "own": {"subject": "Hello", "remarks": PROSE},
        "unread": {"subject": "Hello", "wording": PROSE},
        "away": {"text": "Thank you"},
        "other": {"text": PROSE},
    }
    headers = {"away": [*CREATED, ("Auto-Submitted", b"auto-replied")], "other": CREATED[:2]}
    rig.send(
        {"value": json.dumps({"id": n} | f), "headers": headers.get(n, CREATED)}
        for n, f in fields.items()
    )
    only = {"only": "ce_type=created"}
    monkeypatch.setattr(checks, "load_model", lambda _: model)
    assert main(["run", "--dry-run", "9", *rig.flags(**only)]) == 0
    previews = capsys.readouterr().out
    assert main(["doctor", "--skip-model", *rig.flags(**only)]) == 0
    assert "0 of 5 would be dead letters" in (advice := capsys.readouterr().out)
    assert "marked unread_text" in advice

    rig.drain(model, **only)
    labels = {label["id"]: label for label in map(check_label, rig.labels())}
    reasons = {name: label.get("review_reasons") for name, label in labels.items()}
    assert reasons == {"usual": None, "own": None, "unread": ["unread_text"], "away": ["automatic"]}
    assert labels["usual"]["label"] == labels["own"]["label"] == label_of(f"Hello {PROSE}")
    for name, label in labels.items():
        assert f"label {label['label']}: ID {name}," in previews


def test_an_exception_in_cleaning_or_language_detection_is_a_dead_letter(rig, monkeypatch):
    def raising_on(word, step):
        def failing(*arguments):
            if word in str(arguments):
                raise ValueError(arguments)
            return step(*arguments)

        return failing

    monkeypatch.setattr(BasicRules, "clean", raising_on("UNCLEAN", BasicRules.clean))
    monkeypatch.setattr(loop, "languages_of", raising_on("BABEL", loop.languages_of))
    texts = {"1": PROSE, "2": "UNCLEAN", "3": "Hello", "4": "BABEL", "5": "Thanks"}
    rig.send({"value": json.dumps({"id": n, "text": text})} for n, text in texts.items())
    rig.drain()
    labels = {label["id"]: label["label"] for label in rig.labels()}
    assert labels == {n: label_of(texts[n]) for n in "135"}
    letters = {letter["dlq.id"]: letter for letter in rig.dead_letters()}
    assert letters.keys() == {"2", "4"}
    for name, letter in letters.items():
        assert (letter["dlq.stage"], letter["dlq.reason"]) == ("failed", "decoding_failed")
        assert "ValueError" in letter["dlq.detail"] and texts[name] not in letter["dlq.detail"]


def test_the_advice_on_a_topics_id_can_be_followed(rig, capsys):
    rig.send([{"key": "c-7", "value": json.dumps({"Ticket ID": 1, "description": PROSE})}])
    doctor = ["doctor", "--skip-model", *rig.flags()]
    main(doctor)
    assert "`--id-field 'Ticket ID'`" in (advice := capsys.readouterr().out)
    assert "--text-field" not in advice and PROSE not in advice
    main([*doctor, "--id-field", "Ticket ID"])
    assert "ok   records      0 of 1 would be" in capsys.readouterr().out


def test_a_reload_keeps_the_schemas(rig):
    with serving(Handler) as registry:
        registry.requests, registry.fault, registry.authorization = 0, None, None
        models = [FakeModel("a" * 12), FakeModel("b" * 12)]
        url = f"http://127.0.0.1:{registry.server_port}"
        rig.send([{"value": HELLO}])
        worker = rig.start(load=lambda _: models.pop(0), schema_registry_url=url)
        worker.wait_for("labels_total")
        worker.worker.reload()
        worker.wait_for("model_reloads_total", outcome="ok")
        rig.send([{"value": HELLO}])
        worker.wait_for("labels_total", 2)
    assert [label["model"]["digest"] for label in rig.labels()] == ["a" * 12, "b" * 12]
    assert registry.requests == 1
