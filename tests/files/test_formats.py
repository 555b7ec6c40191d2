import csv
import gzip
import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files.helpers import table, with_shared_strings, workbook
from worker.config.settings import MessageSettings
from worker.core.records import Cleaning, Record, Ticket
from worker.errors import StopError, UsageError
from worker.files import jsontext, read_records
from worker.messages.dead_letters import DeadLetter
from worker.messages.decode import Decoder
from worker.training.examples import LabelledFile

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
    "excel.xlsx": with_shared_strings(workbook([HEADER, *ROWS])),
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


def test_a_long_workbook_is_read_to_its_end(run, save):
    book = with_shared_strings(workbook([["id", "text"], *([f"T-{n}", "Hi"] for n in range(1500))]))
    labels = map(json.loads, run("classify", save(book)).out.splitlines())
    assert [label["id"] for label in labels] == [f"T-{n}" for n in range(1500)]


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


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"id_field": "ref"}, "--id-field"),
        ({"text_field": ("Text", "ref")}, "--text-field"),
        ({"only": (("ref", "open"),)}, "--only"),
    ],
)
def test_a_named_column_must_exist(read, options, flag):
    with pytest.raises(StopError, match=f"no column is named ref.*Check {flag}"):
        read("id,text\n1,Hi\n", **options)


def test_a_formula_with_no_saved_value_is_never_read_as_written(read):
    link = '=HYPERLINK("https://desk.example/SD-1","SD-1")'
    book = workbook([["id", "text", "age"], [link, "=== help", "=TODAY()"], ['="007"', "Hi"]])
    assert read(book) == [Ticket("SD-1", "=== help"), Ticket("007", "Hi")]
    ids = ("=ROW()", '=HYPERLINK("u"&C2,C2)', '="SD-"&1', "=1000+ROW()")
    for row in (["1", '=C2&" "&D2'], *([formula, "Hi"] for formula in ids)):
        with pytest.raises(StopError, match=r"formulas have no saved values.*row 2"):
            read(workbook([["id", "text"], row]))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "page",
    [
        {"tickets": OBJECTS, "users": [{"id": 1, "details": "Our agent"}], "next_page": None},
        {"@odata.context": "x", "value": OBJECTS},
        {"id": 7, "description": "The open tickets of March", "tickets": OBJECTS},
        {"_links": {}, "_embedded": {"conversations": OBJECTS}},
        {"message": "OK", "request_id": "r1", "data": OBJECTS},
        {"count": 2, "supportRequests": OBJECTS, "errors": []},
        {"data": {"tickets": {"edges": [{"node": item} for item in OBJECTS]}}},
        {"hits": {"hits": [{"_id": item["id"], "_source": item} for item in OBJECTS]}},
    ],
    ids=lambda page: list(page)[-1],
)
def test_a_saved_reply_of_an_api_gives_its_tickets(read, page, indent):
    assert read(json.dumps(page, indent=indent).replace("{\n", "{", 1)) == TICKETS


def test_a_tickets_own_list_is_no_page(read):
    ticket = {"Ticket ID": 4, "subject": "Late", "comments": OBJECTS}
    for document, path in (
        (ticket, "comments.0.text"),
        ({"ticket": ticket}, "ticket.comments.0.text"),
    ):
        expected = Ticket("4", "Late", doubts=("unread_text",), unread=path)
        assert read(json.dumps(document)) == [expected]
    with pytest.raises(StopError, match=r"could be in '\.open', '\.closed'"):
        read(json.dumps({"open": OBJECTS, "closed": OBJECTS}))


@pytest.mark.parametrize(
    ("content", "mark"),
    [
        ("id;text;sum\n1;Hi;1.200,50", ","),
        ("id;text;sum\n1;Hi;-5.25", "."),
        ("id\ttext\tsum\n1\tHi\t5,25 €", ","),
        ("id;text;day\n1;Hi;02.03.2026", ","),
        ('id,text,sum\n1,Hi,"1,200"', "."),
    ],
)
def test_the_decimal_mark_is_that_of_the_files_numbers(save, content, mark):
    assert read_records(save(content), MessageSettings()).decimal_mark == mark


def test_records_that_are_kept_take_little_memory(save):
    content = "id,text\n" + "".join(f"{n},I was charged twice for order {n}\n" for n in range(3000))
    tickets = read_records(save(content), MessageSettings())
    tracemalloc.start()
    kept = list(tickets)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 400 * len(kept)
    rows = (
        LabelledFile(save(content), MessageSettings(), None)
        .examples(Cleaning(), need_labels=False)
        .rows
    )
    assert [(row.line, row.id) for row in rows] == [(n + 2, str(n)) for n in range(3000)]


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


def test_a_damaged_row_in_a_slow_pipe_is_refused_alone(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as source:
        monkeypatch.setattr(sys, "stdin", source)
        os.write(writing, b"id,text\n,a\n")
        tickets = read_records("-", MessageSettings())
        os.write(writing, b",caf\xe9\n7,b\n")
        os.close(writing)
        first, damaged, last = (found for _, found in Decoder(tickets.settings).each(tickets))
    assert (first, damaged.reason, last) == (Ticket("2", "a"), "invalid_encoding", Ticket("7", "b"))


@given(st.none() | st.binary(), st.none() | st.binary(), st.none() | st.binary())
def test_an_exported_dead_letter_comes_back_byte_for_byte(key, value, header):
    line = DeadLetter(Record("dlq", 0, 0, None, key, value, [("h", header)])).exported()
    [record] = jsontext.records(iter([line.decode()]), 1 << 20, expect_lines=True)
    headers = [("h", header), ("replay.count", b"1")]
    assert (record.key, record.value, record.headers) == (key, value, headers)


def test_a_missing_text_column_lists_the_header_and_no_ticket(read):
    export = ',Ticket ID,Memo\n0,T-1,"My card 4111 was charged twice,\n{pasted: json}"\n'
    with pytest.raises(StopError, match=r"found: 'Ticket ID', 'Memo'\)"):
        read(export, "export.csv")
    with pytest.raises(StopError, match="found: none"):
        read("41,My card 4111 was charged twice\n", "export.csv")


def test_a_freshdesk_export_keeps_its_ids(read):
    export = "Ticket ID,Subject,Description\n907,Hi,There\n"
    assert read(export, preset="freshdesk") == [Ticket("907", "Hi\nThere")]


def test_a_process_can_exit_while_a_thread_waits_on_its_input():
    script = """if True:
        import threading, time
        from worker.files import read_records
        from worker.config.settings import MessageSettings
        threading.Thread(target=read_records, args=["-", MessageSettings()], daemon=True).start()
        time.sleep(0.3)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        assert process.wait(60) == 0
