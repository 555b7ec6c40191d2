import datetime
import json

import openpyxl
import pytest

from worker.capacity.day import read_counts
from worker.errors import UsageError


def read(tmp_path, text, *fields):
    path = tmp_path / "counts.csv"
    path.write_text(text)
    starts_at_s, per_second = read_counts(str(path), *fields)
    return starts_at_s, per_second.reshape(-1, 60).sum(axis=1).round(6).tolist()


@pytest.mark.parametrize(
    "times",
    [
        ("2026-03-01 23:59:00", "2026-03-02 00:00:00", "2026-03-02 00:02:00"),
        ("2026-03-01T23:59+02:00", "2026-03-01T22:00Z", "2026-03-02T00:02+02:00"),
        ("01/03/2026 23:59", "02/03/2026 00:00", "02/03/2026 00:02"),
        ("3/1/26 11:59 PM", "3/2/26 12:00 AM", "3/2/26 12:02 AM"),
        ("31.03.2026 23:59", "01.04.2026 00:00", "01.04.2026 00:02"),
        ("1772409540", "1772409600", "1772409720"),
        ("1772409540000", "1772409600000", "1772409720000"),
        ("46082.999306", "46083", "46083.001389"),
        ("1439", "1440", "1442"),
    ],
)
def test_times_as_people_write_them(tmp_path, times):
    text = "minute,count\n{},5\n{},0\n{},7\n".format(*times)
    assert read(tmp_path, text) == (86340, [5, 0, 0, 7])


@pytest.mark.parametrize("cell", ["22716", "22 716", "22716.0", "22.716,00", "22,716.00"])
def test_counts_as_people_write_them(tmp_path, cell):
    assert read(tmp_path, f"Load report\n\nTime;Count\n09:00;{cell}\nTotal;22716\n")[1] == [22716]


def two_rows(delimiter, cells):
    return "time{0}count\n09:00{0}{1}\n09:01{0}{2}\n".format(delimiter, *cells)


@pytest.mark.parametrize(
    ("delimiter", "cells", "counts"),
    [
        (",", ["12.3", "15.733"], [12.3, 15.733]),
        (";", ["12,3", "15,733"], [12.3, 15.733]),
        (";", ["0.267", "15.733"], [0.267, 15.733]),
        (";", ["1.234.567", "15.733"], [1234567, 15733]),
    ],
)
def test_one_cell_settles_the_decimal_mark_of_its_column(tmp_path, delimiter, cells, counts):
    assert read(tmp_path, two_rows(delimiter, cells))[1] == counts


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (",", ["12.267", "15.733"]),
        (",", ['"12,267"', '"15,733"']),
        (";", ["987", "1.234"]),
        (";", ["2", "1.234"]),
    ],
)
def test_three_digits_after_a_mark_are_never_guessed(tmp_path, delimiter, cells):
    with pytest.raises(UsageError, match=r"ambiguous.*--decimal-mark"):
        read(tmp_path, two_rows(delimiter, cells))


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl"])
def test_a_stored_number_needs_no_mark_and_the_same_as_text_does(tmp_path, suffix):
    def total(count):
        if suffix == "xlsx":
            book = openpyxl.Workbook()
            book.active.append(["time", "count"])
            book.active.append(["09:00", count])
            book.save(path)
        else:
            path.write_text(json.dumps({"time": "09:00", "count": count}))
        return read_counts(str(path)).per_second.sum()

    path = tmp_path / f"counts.{suffix}"
    assert total(12.267) == pytest.approx(12.267)
    with pytest.raises(UsageError, match="ambiguous"):
        total("12.267")


def test_a_mark_that_nothing_explains_must_be_named(tmp_path):
    text = "time;count\n09:00;22.716\n"
    with pytest.raises(UsageError, match=r"row 2 has '22.716'.*ambiguous"):
        read(tmp_path, text)
    assert read(tmp_path, text, "time", "count", "comma")[1] == [22716]
    assert read(tmp_path, text, "time", "count", "point")[1] == [22.716]


@pytest.mark.parametrize(
    "text",
    [
        "Date,Time,Count\n2026-03-04,23:59,5\n2026-03-05,00:00,0\n2026-03-05,00:02,7",
        "Date,Time,Count\n04.03.2026,23.59,5\n05.03.2026,00.00,0\n,00.02,7",
        "Date,Time,Count\n20260304,2359,5\n20260305,0,0\n20260305,2,7",
        "Date,Hour,Minute,Count\n3/4/2026,23,59,5\n3/5/2026,0,0,0\n3/5/2026,0,2,7",
        "Time,Count\n202603042359,5\n202603050000,0\n202603050002,7",
        "Time,Count\n20260304235900,5\n20260305000000,0\n20260305000200,7",
        "Date,Start time,Count\n,,-\n3/4/2026,23:59,5\n3/5/2026,0:00,0\n3/5/2026,0:02,7",
        "Interval,Count\n23:59-00:00,5\n00:00-00:01,0\n00:02 - 00:03,7",
        "Time,Count\n2026-03-04 23:59-05:00,5\n2026-03-05 00:02-05:00,7\n2026-03-05 00:01-05:00,0",
        "Time,Count\n2359,5\n0000,0\n0002,7",
        "Time,Count\n23:59,5\n00:00,\n00:01,N/A\n00:02,7",
    ],
)
def test_times_in_two_columns_or_without_separators_and_gaps(tmp_path, text):
    assert read(tmp_path, text) == (86340, [5, 0, 0, 7])


def test_rows_may_be_newest_first_and_at_a_longer_step(tmp_path):
    assert read(tmp_path, "at,n\n00:02,8\n00:00,2\n", "at", "n") == (0, [1, 1, 4, 4])


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Minute", "Tickets"])
    book.active.append([datetime.datetime(2026, 3, 1, 1), 120])
    book.save(tmp_path / "counts.xlsx")
    starts_at_s, per_second = read_counts(str(tmp_path / "counts.xlsx"))
    assert (starts_at_s, per_second.tolist()) == (3600, [2] * 60)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("", "no rows"),
        ("00:00,1\n00:01,-3", "row 3 has '-3'"),
        ("00:00,1.5.5", "row 2 has '1.5.5'"),
        ("00:00,", "no rows of counts"),
        ("00:00,1\nsoon,1", "row 3 has 'soon'"),
        ("00:00,1\n00:00,2", "came before"),
        ("2026-03-01 00:00,1\n2026-03-20 00:00,1", "more than 8 days"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, rows, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, f"minute,count\n{rows}\n")


def test_a_missing_column_names_the_flag(tmp_path):
    with pytest.raises(UsageError, match="--count-field"):
        read(tmp_path, "minute,hits\n00:00,1\n")
