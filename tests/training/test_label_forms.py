"""Labels as other tools save them."""

import csv

import pytest

from worker.config.settings import MessageSettings
from worker.core.records import Cleaning
from worker.errors import UsageError
from worker.training.dataset import prepare
from worker.training.examples import LabelledFile
from worker.training.label_cells import split_cells

SETS = [["billing"], ["shipping"], ["account"], ["billing", "shipping"], ["account", "billing"]]
CLASSES = ("account", "billing", "shipping")


def words(number):
    return f"ticket {chr(97 + number) * 3}"


@pytest.fixture
def read(write_rows):
    def read(rows, fields=None, settings=None, **options):
        file = LabelledFile(str(write_rows(rows)), settings or MessageSettings(), fields)
        return file.examples(Cleaning(), **options)

    return read


@pytest.fixture
def learned(read):
    """The task, and all that `train` says of it."""

    def learned(labels, flag=(), **options):
        examples = read([{"text": words(n), "label": x} for n, x in enumerate(labels)], **options)
        data = prepare(examples.rows, 0, multi_label=flag)
        return data.tasks[0], "\n".join([*examples.warnings(), *data.warnings])

    return learned


def studio(labels):
    return [{"from_name": "topic", "type": "choices", "value": {"choices": labels}}]


@pytest.mark.parametrize(
    "form",
    [
        *(j.join for j in ("#", ";", " | ", ",", ", ", "/", " / ", "+", " & ", " and ", " ", "\n")),
        *(j.join for j in ("##", "；", "、", "::", "~", " AND ")),
        repr,
        lambda labels: f"array({labels!r}, dtype=object)",
        lambda labels: {"array": labels} if labels[1:] else {"string": labels[0]},
        lambda labels: repr(tuple(labels)),
        lambda labels: repr(set(labels)),
        lambda labels: repr(labels).replace("'", '"'),
        lambda labels: repr(labels).replace(",", ""),  # numpy
        lambda labels: "[" + ", ".join(f"np.str_({x!r})" for x in labels) + "]",
        lambda labels: "c(" + ", ".join(f'"{x}"' for x in labels) + ")",
        lambda labels: "[" + ", ".join(labels) + "]",
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: {"choices": labels} if labels[1:] else labels[0],
        lambda labels: repr({"choices": labels}).replace("'", '"'),
        lambda labels: [{"taxonomy": [[x] for x in labels]}],
        studio,
        lambda labels: {x: x in labels or None for x in CLASSES},
        lambda labels: {x: float(x in labels) for x in CLASSES},
        lambda labels: repr({x: x in labels for x in CLASSES}),
    ],
)
def test_several_labels_in_any_form(learned, form):
    task, said = learned(map(form, SETS))
    assert (task.labels, task.multi_label) == (CLASSES, True) and "multi-label" in said
    assert task.classes[:5] == [(1,), (2,), (0,), (1, 2), (0, 1)]


def test_label_studios_whole_export(read):
    tasks = [{"data": {"text": "Hi"}, "annotations": [{"result": studio([x])} for x in "ab"]}]
    assert read(tasks).rows[0].answers == (("b",),)


@pytest.mark.parametrize(
    "labels",
    [
        ["C", "C#", "C++", "F#", "C#/.NET"],
        ["Returns/Refunds", "Billing/Invoices", "Billing"],
        ["Tier #1", "Tier #2", "Queue#1"],
        ["[Spam]", "(other)", "{internal}", "billing"],
        ["Loans, leases and cards", "Loans"],
        ["None", "Billing", "Shipping"],
        ["None", "low", "high"],
        ["NA", "EMEA", "APAC"],
        ["-1", "0", "1"],
        ["-2", "-1", "0", "1", "2"],
    ],
)
def test_a_real_class_stays_as_it_is(learned, labels):
    task, _ = learned(labels)
    assert (task.labels, task.multi_label) == (tuple(sorted(labels)), False)


@pytest.mark.parametrize(
    ("joiner", "name"), [("#", "C#"), ("/", "Returns/Refunds"), (";", "Loans, leases")]
)
def test_a_name_may_hold_what_looks_like_a_joiner(learned, joiner, name):
    cells = ["a", "b", "c", name, f"a{joiner}b", f"b{joiner}c"]
    cells += [f"{name}{joiner}a"] * (joiner != "/")
    assert learned(cells)[0].labels == (name, "a", "b", "c")
    assert split_cells(cells, {"a", "b", "c", name.lower()})[3:6] == (name, "a", "b")


@pytest.mark.parametrize(
    "blank", ["NULL", "\\N", "nan", "None", "#N/A", "<NA>", "-", -1, ["null"], "--None--", "#NULL!"]
)
def test_a_placeholder_is_no_label_and_is_counted(learned, blank):
    task, said = learned([*CLASSES, blank, blank])
    assert task.labels == CLASSES
    assert "as no label" in said and "Left out 2 for missing_label (lines 4, 5)" in said


def test_minus_one_beside_numbered_classes(learned):
    assert learned([0, 1, 2, -1])[0].labels == ("0", "1", "2")
    assert learned({"value": n} for n in (0, 1, 2, -1))[0].labels == ("0", "1", "2")
    assert learned([0, 1, 2, -1], classes=["-1"])[0].labels == ("-1", "0", "1", "2")
    assert "Read '-1' in label as a class" in learned([0, 1, -1])[1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1, 0, 0], [0, 1, 1]], "one-hot"),
        ([[True, False], [False, True], None], "one-hot"),
        (["[1. 0. 0.]", "[0. 1. 0.]", "NULL"], "one-hot"),
        (["1,0,0", "0,1,0"], "one-hot"),
        (["tensor([1., 0.])", "tensor([0., 1.])"], "one-hot"),
        ([[0.9, 0.1], [0.25, 0.75]], "one-hot lists or scores"),
        (["a;b", "c"], "add --multi-label none"),
        (["a#b", "a#c"], "add --multi-label label"),
        (["a, b", "a, c"], "add --multi-label label"),
    ],
)
def test_what_could_be_read_two_ways_stops(learned, labels, message):
    with pytest.raises(UsageError, match=message):
        learned(labels)


@pytest.mark.parametrize("mark", [{"status": "deleted"}, {"IsDeleted": "TRUE"}, {"deleted": True}])
def test_a_ticket_that_its_row_marks_as_deleted_is_left_out(read, mark):
    rows = [{"id": n, "text": words(n), "label": "a", "deleted": None} for n in (1, 2, 2)]
    rows[2] |= mark
    assert [row.id for row in read(rows).rows] == ["1"]
    assert read(rows[2:], [*mark]).rows  # unless that is its label


def test_subjects_are_not_learned_alone_beside_prose(read):
    row = {"subject": "Hi", "label": "a card was not recognised"}
    assert read([row]).rows[0].text == "Hi"
    with pytest.raises(UsageError, match="story holds text too"):
        read([{"story": "I was charged twice"} | row])


def test_one_hot_columns_are_named(read):
    with pytest.raises(UsageError, match="one-hot columns"):
        read([{"text": "Hi", "billing": 1, "shipping": 0, "account": 0}])


def test_a_label_outside_the_list_of_classes_stops(read):
    rows = read([{"text": "Hi", "label": "biling"}]).rows
    with pytest.raises(UsageError, match=r"not in --classes: 'biling' \(1\)"):
        prepare(rows, 0, listed={"billing": "", "shipping": ""})


def test_a_deleted_ticket_is_not_learned_unless_it_comes_back(read):
    def event(op, number):
        row = {"id": number, "text": words(number), "label": "a"}
        return {"op": op, "before": row, "after": None if op == "d" else row, "source": {}}

    events = [event(*pair) for pair in zip("cccddc", [1, 2, 3, 1, 2, 2], strict=True)]
    examples = read(events, settings=MessageSettings(preset="debezium"))
    assert [row.id for row in examples.rows] == ["3", "2"]
    assert examples.left_out == {"tombstone": [4, 5], "deleted": [1, 2]}


def test_a_models_own_answers_count_only_on_request(tmp_path):
    def answers(header, fields=None, **options):
        with (tmp_path / "a.csv").open("w") as file:
            csv.writer(file).writerows([header, ["Hi", "a", 0.9, "false", "b"][: len(header)]])
        file = LabelledFile(str(tmp_path / "a.csv"), MessageSettings(), fields)
        return file.examples(Cleaning(), **options).rows[0].answers[0]

    header = ["text", "label", "confidence", "needs_review"]
    with pytest.raises(UsageError, match="--label-field label"):
        answers(header)
    assert answers(header, need_labels=False) is None
    assert answers(header, ["label"]) == answers([*header, "model_label"]) == ("a",)


def test_a_stray_period_makes_no_class(learned):
    task, said = learned(["billing", "billing", "billing.", "shipping"])
    assert task.labels == ("billing", "shipping") and "'billing.' as 'billing'" in said


def test_train_refuses_a_sheet_of_guesses_and_names_a_placeholder(cli, write_rows, tmp_path):
    guess = {"confidence": 0.9, "needs_review": False}
    labels = ["billing", "shipping", "NULL"]
    sheet = write_rows({"text": words(n), "label": x} | guess for n, x in enumerate(labels))
    train = ["train", sheet, "--out", tmp_path / "model"]
    status, _, err = cli(*train)
    assert status == 2 and "a model's own answers" in err
    status, out, err = cli(*train, "--label-field", "label")
    assert status == 0 and "Fitted 2 classes" in out
    assert "Read 'NULL' in label as no label" in err
