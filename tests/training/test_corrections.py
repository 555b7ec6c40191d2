import json

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support import kafka
from tests.support.schemas import validator
from worker.config.load import load_settings
from worker.core.records import Cleaning
from worker.errors import StopError, UsageError
from worker.files.writer import write_table
from worker.kafka.client.cluster import Cluster
from worker.models.folder import TrainedFields
from worker.models.scores import NamedHead
from worker.training.corrections import corrections_by_head, read_corrections
from worker.training.join import find_tickets


def read(*paths, model=TrainedFields(), **settings):  # noqa: B008
    settings = load_settings({"corrections": list(map(str, paths)), **settings})
    return read_corrections(settings, Cleaning(), model)


def answers(corrections):
    return {c.id: (c.label, dict(c.heads), c.text) for c in corrections.by_id.values()}


def joining(settings, found, **more):
    cluster, wanted = Cluster(settings.kafka), found.moments()
    return find_tickets(settings, cluster, wanted, Cleaning(), (), is_reading_known=False, **more)


def record(key, timestamp=1000, partition=0, **value):
    value = json.dumps(value) if value else None
    return {"key": key, "value": value, "timestamp": timestamp, "partition": partition}


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl"])
def test_a_filled_in_file_of_suggestions_is_one_of_corrections(tmp_path, suffix):
    path = tmp_path / f"next.{suffix}"
    rows = [["7", "=Charged twice", "other", " billing"], ["8", "Where is it?", "shipping", ""]]
    write_table(str(path), [["id", "text", "suggested", "label"], *rows])
    # The settings are those of the tickets' topic, which the file does not follow.
    found = read(path, preset="zendesk", id_field="ticket.id", text_field=["ticket.description"])
    assert answers(found) == {"7": (("billing",), {}, "=Charged twice")}
    assert found.left_out == {"missing_label": 1}


def test_later_rows_and_files_win_and_bad_ones_are_named(tmp_path):
    example = {"id": "T-1", "label": "billing", "heads": {"priority": "high"}}
    validator("correction").validate(example)
    assert not validator("correction").is_valid({"id": "T-1"})
    lines = [example, {"id": 2, "label": "a", "text": "Hello"}, {"id": "T-1", "label": {}}]
    lines += [{"label": "a"}, {"id": 1.5, "label": "a"}, {"id": 3, "heads": "high"}, [1]]
    first, second = tmp_path / "a.jsonl", tmp_path / "b.csv"
    first.write_text("\n".join(map(json.dumps, lines)) + "\n{oops\n")
    second.write_text("Ticket ID;Label;Priority;Comment\n2.0;b;;I moved it\n4;;low;Not urgent\n")
    found = read(first, second, model=TrainedFields(heads=["priority"]))
    assert answers(found) == {
        "T-1": (("billing",), {"priority": ("high",)}, None),
        "2": (("b",), {}, "Hello"),
        "4": (None, {"priority": ("low",)}, None),
    }
    causes = {"missing_id": 1, "invalid_id": 1, "not_an_object": 1, "invalid_json": 1}
    assert found.left_out == {"invalid_label": 2, **causes}
    assert f"2 corrections for invalid_label. The first is in line 3 of {first}" in next(
        found.warnings()
    )


def test_a_repeated_id_column_serves_where_its_cells_agree(tmp_path):
    path = tmp_path / "joined.csv"
    path.write_text("Ref,text,label,Ref\n7.0,One,a,7.0\n,Two,b,8\n9,Three,c,10\n")
    found = read(path, id_field="Ref")
    assert answers(found) == {"7": (("a",), {}, "One"), "8": (("b",), {}, "Two")}
    assert found.left_out == {"invalid_id": 1}
    path.write_text("Ref,text,label,Ref\n1.0,One,a,1.0\n1.5,Two,b,1.5\n")
    assert list(answers(read(path, id_field="Ref"))) == ["1.0", "1.5"]


def test_an_export_without_ids_serves_under_the_models_own_fields(tmp_path):
    path = tmp_path / "export.csv"
    path.write_text("Story,Group\nIt broke,technical\n")
    found = read(path, model=TrainedFields(["Story"], "Group"))
    assert list(answers(found).values()) == [(("technical",), {}, "It broke")]
    with pytest.raises(StopError, match="no column is named label"):
        read(path)


def test_a_correction_with_no_id_is_known_again_in_another_file(tmp_path):
    def taught(name, rows, rolled_back):
        (tmp_path / name).write_text(f"text,label\n{rows}")
        heads = [NamedHead("label", ("a", "b"))]
        return corrections_by_head(heads, read(tmp_path / name), (), {"label": rolled_back})[0]

    monday = taught("monday.csv", "It broke,a\n", set())
    tuesday = taught("tuesday.csv", "It is late,b\nIt broke,a\n", set(monday.fingerprints))
    assert list(tuesday.answers.values()) == [("b",)]


def test_a_subject_alone_is_not_taken_for_the_ticket(tmp_path):
    (path := tmp_path / "export.csv").write_text("id,subject,label\n7,A question,billing\n")
    assert read(path).by_id["7"].text is None
    assert read(path, text_field="subject").by_id["7"].text == "A question"


def test_text_is_found_by_the_workers_rule_record_by_record(tmp_path):
    rows = [{"Subject": "Hi", "Description": "One"}, {"body": {"content": "Two"}}]
    rows += [{"story": "Three", "message": "Unread"}, {"comment": "I moved it"}]
    lines = (json.dumps(row | {"id": n, "label": "a"}) for n, row in enumerate(rows))
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    found = read(path, model=TrainedFields(["story"]))
    assert [one.text for one in found.by_id.values()] == ["Hi\nOne", "Two", "Three", None]


def test_a_correction_gets_the_version_that_was_corrected(brokers, tmp_path):
    tickets, topic = (kafka.make_topic(brokers, name, 2) for name in ("tickets", "corrections"))
    versions = {
        "edited": [(1000, "Early"), (2000, "Corrected"), (4000, "Late")],
        "repeated": [(1000, "Same"), (2000, "Same")],
        "skewed": [(3500, "First"), (4000, "Late")],
        "erased": [(1000, "Private"), (4000, None), (5000, "Anew")],
    }
    sent = [
        record(key, time_ms, **{"text": text} if text else {})
        for key, its in versions.items()
        for time_ms, text in its
    ]
    sent += [record("trimmed", 1000, 1, text="Gone"), record("trimmed", 4000, 1, text="Late")]
    kafka.produce(brokers, tickets, sent)
    admin = AdminClient({"bootstrap.servers": brokers})
    [request] = admin.delete_records([TopicPartition(tickets, 1, 1)]).values()
    request.result()
    kafka.produce(brokers, topic, [record(key, 3000, label="a") for key in [*versions, "trimmed"]])
    (path := tmp_path / "a.csv").write_text("id,label\nedited,a\nrepeated,a\n")

    def joined(**given):
        settings = load_settings({"brokers": brokers, "input_topic": tickets, **given})
        found = read_corrections(settings, Cleaning(), TrainedFields())
        found.join(joining(settings, found))
        return {key: one.text for key, one in found.by_id.items()}, found.left_out

    texts = {"edited": "Corrected", "repeated": "Same", "skewed": "First"}
    assert joined(corrections_topic=topic) == (texts, {"deleted": 1, "changed": 1})
    # A file does not say when its corrections were made.
    assert joined(corrections=[str(path)]) == ({"repeated": "Same"}, {"changed": 1})


def test_the_topics_give_the_last_committed_word_on_each_ticket(brokers):
    tickets, topic = (kafka.make_topic(brokers, name, 2) for name in ("tickets", "corrections"))
    names = ["edited", "deleted", "withdrawn", "expired", "blank"]
    corrections = [record(name, id=name, label="first") for name in names]
    corrections += [record("edited", 3000, 1, label="last"), record("edited", 2000, label="early")]
    corrections += [record("withdrawn"), record("edited", 4000, note="no answer")]
    kafka.produce(brokers, topic, corrections)
    aborting = Producer({"bootstrap.servers": brokers, "transactional.id": kafka.unique()})
    aborting.init_transactions(60)
    aborting.begin_transaction()
    aborting.produce(topic, **record("edited", 5000, 1, label="aborted"))
    aborting.flush(60)
    aborting.abort_transaction(60)
    sent = [record("edited", body="Old"), record("edited", 500, body="<p>New</p>")]
    sent += [
        record("deleted", body="Private"),
        record("deleted", 1000, 1),
        record("blank", body=""),
    ]
    sent += [record(str(n), partition=n % 2, body=f"Other {n}") for n in range(200)]
    sent += [record(str(n), partition=n % 2) for n in range(100)]
    kafka.produce(brokers, tickets, sent)

    given = {"input_topic": tickets, "text_field": "body", "tombstones": "skip"}
    settings = load_settings({"brokers": brokers, "corrections_topic": topic, **given})
    found = read_corrections(settings, Cleaning(), TrainedFields())
    joined = joining(settings, found, others=20)
    found.join(joined)
    assert answers(found) == {"edited": (("last",), {}, "New")}
    assert "withdrawn" not in found.by_id
    assert found.left_out == dict.fromkeys(["missing_label", "deleted", "expired", "refused"], 1)
    assert 0 < len(joined.others) < 20
    assert all(int(key) >= 100 and text == f"Other {key}" for key, text in joined.others.items())


def label_of(ticket_id, tickets, offset, label):
    source = {"topic": tickets, "partition": 0, "offset": offset}
    model = {"name": "m", "digest": "d"}
    fields = {"schema": 1, "id": ticket_id, "label": label, "needs_review": False}
    return record(ticket_id, **fields, model=model, source=source)


def test_a_move_in_the_tickets_own_events_is_a_correction(brokers):
    tickets, labels = (kafka.make_topic(brokers, name, 2) for name in ("tickets", "labels"))
    histories = {  # each event's queue, and the label that it got
        "arrived": [("shipping", "billing"), ("shipping", "billing")],
        "written-back": [("triage", "billing"), ("Billing", "billing")],
        "moved": [("triage", "billing"), ("billing", None), ("returns", None), (None, "billing")],
        "assigned": [(None, "billing"), ("account", "billing")],
        "moved-back": [(None, "billing"), ("account", None), ("billing", None)],
        "emptied": [(None, "billing"), ("account", None), ("", None)],
        "learned-since": [(None, "billing"), ("account", "account")],
        "compacted": [(None, None), ("billing", "billing")],
    }
    events = [(key, *event) for key, history in histories.items() for event in history]
    sent = [record(key, 1000 + n, id=key, group=group) for n, (key, group, _) in enumerate(events)]
    unkeyed = [("account", 3000, 0), ("triage", 1000, 1), ("returns", 2000, 1)]
    sent += [record(None, ms, part, id="unkeyed", group=group) for group, ms, part in unkeyed]
    kafka.produce(brokers, tickets, [*sent, record("deleted"), ("junk", "{")])
    given = [label_of(key, tickets, n, label) for n, (key, _, label) in enumerate(events) if label]
    kafka.produce(brokers, labels, given)

    topics = {"brokers": brokers, "input_topic": tickets, "output_topic": labels}
    found = read(corrections_field="group", **topics)
    assert {key: one.label for key, one in found.by_id.items()} == {
        "moved": ("returns",),
        "assigned": ("account",),
        "learned-since": ("account",),
        "unkeyed": ("account",),
    }
    assert found.by_id["moved"].made.time_ms == 1006
    found = read(corrections_field="group", review_value="account", **topics)
    assert list(found.by_id) == ["moved"]
    with pytest.raises(UsageError, match=r"No ticket has a value in queue.*found: id, group"):
        read(corrections_field="queue", **topics)


def test_a_move_is_found_in_an_event_that_the_worker_skips(brokers):
    tickets, labels = (kafka.make_topic(brokers, name, 1) for name in ("tickets", "labels"))

    def event(kind, group):
        detail = {"id": "7", "subject": "Hi", "description": "Charged twice", "group_id": group}
        return record("7", type=f"zen:event-type:ticket.{kind}", id="e", detail=detail)

    kafka.produce(brokers, tickets, [event("created", 1), event("group_assignment_changed", 2)])
    topics = {"brokers": brokers, "input_topic": tickets, "output_topic": labels}
    for path in ("group_id", "detail.group_id"):
        found = read(corrections_field=path, preset="zendesk", only=["detail.group_id=1"], **topics)
        assert answers(found) == {"7": (("2",), {}, None)}
    topics |= {"corrections_field": "group_id", "preset": "zendesk"}
    kafka.produce(brokers, labels, [label_of("7", tickets, 0, "billing")])
    with pytest.raises(UsageError, match="group_id holds IDs, such as 2"):
        read(**topics)
    assert read(map=["billing=3", "returns=2"], **topics).by_id["7"].label == ("returns",)
    assert not read(map=["billing=2", "returns=2"], **topics).by_id
