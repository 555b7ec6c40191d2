import json
from collections import Counter

import pytest

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning
from worker.errors import UsageError
from worker.training.dataset import FOLDS, NEVER_HELD_OUT, prepare
from worker.training.examples import Example, LabelledFile


def rows(*pairs):
    return [Example(line, text, ((label,),)) for line, (text, label) in enumerate(pairs, start=1)]


def distinct(count, label):
    return [(f"{label} {'a' * (i // 26)} {chr(97 + i % 26)}", label) for i in range(count)]


def read(path, label_field="label", **settings):
    settings = MessageSettings(**settings)
    return LabelledFile(str(path), settings, [label_field]).examples(Cleaning())


def test_a_spreadsheet_export_gives_the_text_that_the_worker_sees(tmp_path):
    path = tmp_path / "export.csv"
    lines = [
        "Tickets in May",
        "",
        "SUBJECT;Text;Ticket Group",
        'Café;"<p>one\r\ntwo</p>"; billing ',
    ]
    path.write_bytes("\r\n".join(lines).encode("cp1252"))
    [row] = read(path, "ticket_group").rows
    assert (row.text.split(), row.answers[0]) == (["Café", "one", "two"], ("billing",))


def test_of_rows_with_one_id_the_last_counts(tmp_path):
    path = tmp_path / "corrected.csv"
    path.write_text("Ticket ID,text,label\n4,Fee,post\n,One,a\n,Two,a\n4,Fee,post\n4.0,A fee,bill")
    examples = read(path)
    assert [row.line for row in examples.rows] == [3, 4, 6]
    assert examples.left_out == {"repeated_id": [2, 5]}


def test_an_id_that_many_texts_share_replaces_none_of_them(write_rows):
    rows = [{"id": 1, "text": text, "label": "a"} for text in ("One", "Two", "Three", "One")]
    assert [row.line for row in read(write_rows(rows)).rows] == [2, 3, 4]


def test_a_preset_and_a_nested_label(write_rows):
    event = {"ticket": {"id": 1, "subject": "Late", "description": "Still", "tags": ["post", "x"]}}
    [row] = read(write_rows([event]), "ticket.tags.0", preset="zendesk").rows
    assert (row.text, row.answers[0]) == ("Late\nStill", ("post",))


@pytest.mark.parametrize(
    ("value", "label"), [(0, "0"), (3.0, "3"), (False, "false"), (["a"], "a"), ("a\ud83d", "a")]
)
def test_labels_that_are_not_plain_strings(write_rows, value, label):
    [row] = read(write_rows([{"text": "hello", "label": value}])).rows
    assert row.answers[0][0].rstrip("?\ufffd") == label


def test_unusable_records_are_counted_by_reason_and_a_bad_id_is_not_one(write_rows):
    records = [
        {"id": {"odd": 1}, "text": "fine", "label": "a"},
        {"text": " ", "label": "a"},
        {"text": "no label", "label": " "},
        {"text": "no label", "label": {"name": "a"}},
        ["not an object"],
    ]
    examples = read(write_rows(records))
    assert [row.line for row in examples.rows] == [1]
    assert examples.left_out == {"missing_text": [2], "missing_label": [3, 4], "not_an_object": [5]}


def test_a_wrong_field_lists_the_fields_found(write_rows):
    path = write_rows([{"text": "secret", "category": "a"}])
    with pytest.raises(UsageError, match=r"--label-field \(fields found: text, category\)"):
        read(path)
    with pytest.raises(UsageError, match="--text-field"):
        read(path, "category", text_field=("body",))


def test_each_model_gets_the_text_under_its_own_rules(write_rows):
    text = "Still broken\n\nOn 3 May 2026, Sam wrote:\n> Try again"
    file = LabelledFile(
        str(write_rows([{"text": text, "label": "a"}])), MessageSettings(), ["label"]
    )
    assert file.examples(Cleaning()).rows[0].text == text
    assert file.examples(Cleaning(drop_quotes=True)).rows[0].text.strip() == "Still broken"


def test_conflicts_are_reported_by_line_and_settled_by_majority():
    pairs = [("Secret one", "a"), ("secret  ONE", "b"), ("secret one", "b")]
    data = prepare(rows(*pairs, ("secret two", "a"), ("secret two", "b"), ("other", "a")), 0)
    kept = zip(data.texts[: data.ticket_count], data.tasks[0].classes, strict=False)
    assert [(text, data.tasks[0].labels[index]) for text, (index,) in kept] == [
        ("Secret one", "b"),
        ("other", "a"),
    ]
    report = "\n".join(data.warnings)
    assert "lines 1, 2, 3 have one text and labels 'b', 'a'; kept as 'b'" in report
    assert "lines 4, 5 have one text and labels 'a', 'b'; left out" in report
    assert "secret" not in report.lower()


def test_no_held_out_ticket_has_a_twin_in_training():
    plain = distinct(30, "a") + distinct(30, "b")
    templated = [(f"Order #{number} is late!", "b") for number in range(30)]
    data = prepare(rows(*plain, *plain, *templated), 0)
    held = [t for t, fold in zip(data.texts, data.folds, strict=True) if fold != NEVER_HELD_OUT]
    assert sorted(held) == sorted(text for text, _ in plain)
    assert data.ticket_count == 90


def test_folds_are_seeded_and_even_and_spare_a_lone_example():
    examples = rows(*distinct(100, "common"), *distinct(10, "rare"), ("just me", "lone"))
    data = prepare(examples, 1)
    assert data.folds == prepare(examples, 1).folds != prepare(examples, 2).folds
    assert Counter(data.folds[:100]) == dict.fromkeys(range(FOLDS), 10)
    assert sorted(data.folds[100:110]) == list(range(FOLDS))
    assert data.folds[110] == NEVER_HELD_OUT
    assert "'lone' (1)" in data.warnings[-1]


def test_labels_that_differ_in_unicode_form_are_one_class():
    data = prepare(rows(("w", "café"), ("x", "cafe\u0301"), ("y", "ｃａｆé"), ("z", "b")), 0)
    assert data.tasks[0].labels == ("b", "café")


def test_labels_that_differ_in_case_are_one_class():
    data = prepare(rows(("w", "Billing"), ("x", "billing"), ("y", "Billing"), ("z", "b")), 0)
    assert data.tasks[0].labels == ("Billing", "b")
    assert "Read the label 'billing' as 'Billing'." in data.warnings


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (rows(("x", "a"), ("y", "a")), "at least two classes"),
        (rows(*((f"text {i}", f"T-{i}") for i in range(50))), "a label of its own"),
        (rows(*((f"text {i}", str(i // 2)) for i in range(2002))), "limit is 1,000"),
    ],
)
def test_what_cannot_be_learned_is_refused(examples, message):
    with pytest.raises(UsageError, match=message):
        prepare(examples, 0)


def test_an_array_on_one_line_keeps_its_records_apart(tmp_path):
    path = tmp_path / "tickets.json"
    path.write_text(json.dumps([{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]))
    assert [row.record for row in read(path).rows] == [1, 2]
