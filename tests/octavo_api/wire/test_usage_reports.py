"""Usage queries as people write them, and the CSV that spreadsheets open."""

import csv
import io
from datetime import UTC, date, datetime

import pytest

from octavo_api.errors import OctavoError
from octavo_api.wire.usage import csv_report, usage_query

FEBRUARY = datetime(2027, 2, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    "start",
    [
        *("2027-02", " 2027-02-01 ", "20270201", "2027-02-01t00:00z", "2027-02-01 00:00"),
        *("2027-02-01T01:00+01:00", "2027-02-01T01:00:00 01:00", "2027-02-01T00:00:00.000Z"),
        *(FEBRUARY, date(2027, 2, 1), FEBRUARY.timestamp(), str(int(FEBRUARY.timestamp()))),
    ],
)
def test_a_time_may_be_written_in_many_ways(start):
    assert usage_query(start).start_time == FEBRUARY.timestamp()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("start", it) for it in ("02/01/2027", "2027", "nan", "1801440000000", float("inf"))),
        *(("group_by", it) for it in ("hour,day", "model")),
        ("tenant", "\udcff"),
        ("end", "2027-02-01"),
    ],
)
def test_an_unclear_query_is_refused_by_name(field, value):
    with pytest.raises(OctavoError) as caught:
        usage_query(**{"start": FEBRUARY, field: value})
    assert caught.value.field == field


def test_no_name_in_a_csv_is_a_formula_and_each_can_be_recovered():
    names = ["=A1", "+1", "-1", "@t/own", "\t=A1", " =A1", "'", 'a,"b"\n=c', "a\r=c", "é;=1", ""]
    text = csv_report(["tenant"], [{"tenant": name} for name in names])
    cells = [row["tenant"] for row in csv.DictReader(io.StringIO(text, newline=""))]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert [cell.removeprefix("'") for cell in cells] == names
