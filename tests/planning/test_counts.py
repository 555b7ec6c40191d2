import datetime

import openpyxl
import pytest

from worker.errors import UsageError
from worker.planning.counts import read_counts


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


@pytest.mark.parametrize("cell", ["22716", "22,716", "22.716", "22 716", "22716.0", "22.716,00"])
def test_counts_as_people_write_them(tmp_path, cell):
    assert read(tmp_path, f"Load report\n\nTime;Count\n09:00;{cell}\nTotal;22716\n")[1] == [22716]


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
        ("00:00,1.5", "whole number"),
        ("00:00,", "row 2 has ''"),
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
