import csv
import gzip
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files.helpers import table, workbook
from worker.delivery.records import Ticket
from worker.errors import StopError, UsageError
from worker.files import exported, jsontext, read_records
from worker.settings.messages import MessageSettings

HEADER = ["id", "subject", "text"]
ROWS = [["007", "Café – €5", 'He said "no"; twice,\nthen left'], ["8", "", "[a] {b} \\"]]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
TICKETS = [Ticket("007", 'Café – €5\nHe said "no"; twice,\nthen left'), Ticket("8", "[a] {b} \\")]
LINES = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)


SAVED = {
    "lines.jsonl": LINES,
    "crlf.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "unmarked-utf16.jsonl": LINES.encode("utf-16-le"),
    "array.json": json.dumps(OBJECTS),
    "array.jsonl": json.dumps(OBJECTS) + "\n",
    "indented.json": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "pages.json": "\n".join(json.dumps([item]) for item in OBJECTS),
    "jq.json": "\n".join(json.dumps(item, indent=2) for item in OBJECTS),
    "plain.csv": table([HEADER, *ROWS]),
    "excel.csv": "\ufeff" + table([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "german.csv": ("sep=;\r\n" + table([HEADER, *ROWS], delimiter=";")).encode("cp1252"),
    "unicode.txt": table([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "titled.csv": table([["[Export] March"], [], [" ID", "Subject ", "TEXT"], *ROWS, ["", "", ""]]),
    "joined.csv": table([HEADER, ROWS[0], [], HEADER, ROWS[1]]),
    "broken-header.csv": table([[*HEADER, "Two\nlines"], *ROWS]),
    "book.xlsx": workbook([["Notes"]], [["March"], [], ["ID", "Subject", "Text"], *ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_tickets(read, name):
    assert read(SAVED[name], name) == TICKETS


@pytest.mark.parametrize("name", [name for name in SAVED if name != "titled.csv"])
def test_the_name_is_not_needed(read, name):
    assert read(SAVED[name]) == TICKETS


def test_rows_without_an_id_are_numbered_as_a_person_sees_them(read):
    def ids(content):
        return [ticket.id for ticket in read(content)]

    assert ids('{"text":"a"}\n\n{"text":"b"}') == ["1", "3"]
    assert ids('[\n{"text":"a"},\n{"text":"b"}]') == ["1", "2"]
    assert ids('id,text\n,"a\nb"\n\n,c\n') == ["2", "4"]
    assert ids(workbook([["text"], ["a"], [], ["b"]])) == ["2", "4"]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b"oops, no", "invalid_json"),
        (b'{"id":1,"te', "invalid_json"),
        (b'[{"id":1,"text":"a"}]', "not_an_object"),
        (b'{"id":1,"text":"caf\xe9"}', "invalid_encoding"),
        (b'{"id":1,"text":"%b"}' % (b"x" * 3_000_000), "too_large"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_a_bad_line_touches_no_other(read, bad, reason):
    first, *rest, last = read(bad + b"\n" + LINES.encode() + bad, max_value_bytes=1000)
    assert (first.reason, rest, last.reason) == (reason, TICKETS, reason)


def test_items_of_an_array_are_judged_one_by_one(read):
    first, second, third = read('[{"id":123456789012345678901,"text":"a","n":NaN}, 5, [{}]]')
    assert first == Ticket("123456789012345678901", "a")
    assert second.reason == third.reason == "not_an_object"


marks = st.text('[]{},"\\a', max_size=6)


@given(
    st.lists(st.dictionaries(marks, st.lists(marks, max_size=2), max_size=2), max_size=3), st.data()
)
def test_an_array_is_cut_the_same_however_it_arrives(items, data):
    text, size = json.dumps(items), data.draw(st.integers(1, 9))
    pieces = iter(["[\n"] + [text[i : i + size] for i in range(1, len(text), size)])
    found = jsontext.records(pieces, 10_000, expect_lines=False)
    assert [json.loads(record.value) for record in found] == items


def test_cells_that_need_no_quotes(read):
    assert read("text\nHello, again\n") == [Ticket("2", "Hello, again")]
    texts = [ticket.text for ticket in read('id\ttext\n1\t"Great" service\n2\t"Open\n3\tfine\n')]
    assert texts == ['"Great" service', '"Open', "fine"]


def test_columns_for_presets_and_copied_fields(read):
    content = "Summary,Issue key,Description,Issue Type\nLate,S-1,Where?,Bug\n"
    expected = Ticket("S-1", "Late\nWhere?", {"issue_type": "Bug"})
    assert read(content, preset="jira", copy_field=("issue_type",)) == [expected]


def test_numbers_in_a_workbook(read):
    assert read(workbook([["id", "text"], [1042.0, 404]])) == [Ticket("1042", "404")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,memo\n1,Hi\n", r"no column is named subject or text.*found: 'id', 'memo'"),
        ("id,text\n1,Hi\n2,Hello, again\n", "row 3 has 3 cells"),
        ('id,text\n1,"Hi\n2,Hello\n3,"Bye"\n', "row 2 has a quote"),
        ("id,text,text\n1,a,b\n", "two columns are named text"),
        ("id,text\n1.23457E+11,Hi\n", "rounded the ID in row 2"),
        (workbook([["id", "text"], [1.2345678901234567e18, "a"]]), "rounded the ID in row 2"),
        (workbook([["id", "text"], [1234567890123450, "a"]]), "rounded the ID in row 2"),
        (json.dumps(OBJECTS)[:-9], "item 2 of its JSON is cut short"),
        ('[\n{"text":"a},\n{"text":"b"}]', "item 1 of its JSON has a line break"),
        (LINES.encode("utf-16")[:-1], "UTF-16 is broken"),
        (gzip.compress(b"{}"), "gunzip"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old .xls"),
        (SAVED["book.xlsx"][:900], "not a whole xlsx"),
        ('{"dead_letter_export": 2}', "newer release"),
        ('{"dead_letter_export": 1, "value": "{"id"}"}', "line 1 is not JSON"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_says_why(read, content, cause):
    with pytest.raises(StopError, match=cause):
        read(content)


def test_a_named_id_column_must_exist(read):
    with pytest.raises(StopError, match="no column is named ref"):
        read("id,text\n1,Hi\n", id_field="ref")


def test_empty_and_missing_files(read, tmp_path):
    assert read("") == read("\n", "a.csv") == read("[]") == read("id,text\n") == []
    with pytest.raises(UsageError, match="No such file"):
        list(read_records(str(tmp_path / "absent"), MessageSettings()))


@pytest.mark.parametrize(
    "writes", [[b'{"text":"a"}\n'] * 2, [b"id,text\r\n,a\r\n", b",a\r\n"]], ids=["json", "csv"]
)
def test_a_slow_pipe_gives_each_line_as_it_comes(monkeypatch, writes):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # so that reading ahead fails this test, and does not hang it
    with os.fdopen(reading) as source, os.fdopen(writing, "wb", buffering=0) as sink:
        monkeypatch.setattr(sys, "stdin", source)
        records = None
        for data in writes:
            sink.write(data)
            records = records or iter(read_records("-", MessageSettings()))
            assert next(records).value == b'{"text":"a"}'


@given(st.none() | st.binary(), st.none() | st.binary(), st.none() | st.binary())
def test_an_exported_dead_letter_comes_back_byte_for_byte(key, value, header):
    line = exported.line({"reason": "invalid_json"}, key, value, [("h", header)])
    [record] = jsontext.records(iter([line.decode()]), 1 << 20, expect_lines=True)
    assert (record.key, record.value, record.headers) == (key, value, [("h", header)])


def test_a_missing_text_column_lists_the_header_and_no_ticket(read):
    export = ',Ticket ID,Memo\n0,T-1,"My card 4111 was charged twice,\n{pasted: json}"\n'
    with pytest.raises(StopError, match=r"found: 'Ticket ID', 'Memo'\)"):
        read(export, "export.csv")
    with pytest.raises(StopError, match="found: none"):
        read("41,My card 4111 was charged twice\n", "export.csv")


def test_a_named_column_that_is_absent_is_warned_of(read, caplog):
    assert read("id,text\n1,Hi\n", text_field=("Text",), copy_field=("id",))
    assert "WARNING" not in caplog.text
    read("id,text\n1,Hi\n", text_field=("text", "Descripton"), only=(("Stauts", "open"),))
    assert "named Descripton" in caplog.text and "named Stauts" in caplog.text


def test_a_freshdesk_export_keeps_its_ids(read):
    export = "Ticket ID,Subject,Description\n907,Hi,There\n"
    assert read(export, preset="freshdesk") == [Ticket("907", "Hi\nThere")]


def test_a_process_can_exit_while_a_thread_waits_on_its_input():
    script = """if True:
        import threading, time
        from worker.files import read_records
        from worker.settings.messages import MessageSettings
        threading.Thread(target=read_records, args=["-", MessageSettings()], daemon=True).start()
        time.sleep(0.3)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        assert process.wait(60) == 0
