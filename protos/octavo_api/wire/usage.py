"""Usage queries as people write them, and reports as JSON and CSV."""

import csv
import io
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

from octavo_api.errors import OctavoError
from octavo_api.v1 import usage_pb2 as pb

Time = datetime | date | float | str
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
DEFAULT_GROUPS = ("tenant", "adapter")
_PERIODS = {
    "hour": pb.USAGE_PERIOD_HOUR,
    "day": pb.USAGE_PERIOD_DAY,
    "month": pb.USAGE_PERIOD_MONTH,
}
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")
# Numbers outside this range are more likely dates or milliseconds than seconds since 1970.
_PLAUSIBLE_SECONDS = (1e8, 1e11)


def usage_query(
    start: Time | None = None,
    end: Time | None = None,
    tenant: str | None = None,
    adapter: str | None = None,
    group_by: str | Iterable[str] = DEFAULT_GROUPS,
) -> pb.GetUsageRequest:
    """Builds a query, or raises OctavoError with the name of the argument at fault."""
    names = group_by if isinstance(group_by, str) else ",".join(group_by)
    groups = set(names.lower().replace(",", " ").split())
    periods = groups - set(DEFAULT_GROUPS)
    if len(periods) > 1 or not periods <= _PERIODS.keys():
        raise OctavoError.invalid(
            "group_by", "takes tenant, adapter, and one of hour, day or month"
        )
    for field, name in (("tenant", tenant), ("adapter", adapter)):
        if name and re.search("[\ud800-\udfff]", name):
            raise OctavoError.invalid(field, "must be UTF-8 text")
    query = pb.GetUsageRequest(
        start_time=_seconds("start", start),
        end_time=_seconds("end", end),
        only_tenant=tenant,
        only_adapter=adapter,
        by_tenant="tenant" in groups,
        by_adapter="adapter" in groups,
        period=_PERIODS[periods.pop()] if periods else pb.USAGE_PERIOD_UNSPECIFIED,
    )
    if query.HasField("end_time") and query.end_time <= query.start_time:
        raise OctavoError.invalid("end", "must be later than start; it is not itself included")
    return query


def columns_of(query: pb.GetUsageRequest) -> list[str]:
    groups = {"start": query.period, "tenant": query.by_tenant, "adapter": query.by_adapter}
    return [*(name for name, is_grouped in groups.items() if is_grouped), *COUNTS]


def json_report(rows: Iterable[pb.UsageRow]) -> dict[str, Any]:
    data = []
    for row in rows:
        item: dict[str, Any] = {}
        if row.HasField("start_time"):
            item["start"] = f"{datetime.fromtimestamp(row.start_time, UTC):%Y-%m-%dT%H:%M:%SZ}"
        if row.HasField("tenant"):
            item["tenant"] = row.tenant
        if row.HasField("adapter"):
            item["adapter"] = row.adapter
        data.append(item | {name: getattr(row, f"num_{name}") for name in COUNTS})
    total = {name: sum(item[name] for item in data) for name in COUNTS}
    return {"object": "list", "data": data, "total": total}


def csv_report(columns: list[str], data: Iterable[dict[str, Any]]) -> str:
    """Writes the `data` of a JSON report as CSV, in which no name can act as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_cell(item[name]) for name in columns] for item in data)
    return text.getvalue()


def _cell(value: str | int) -> str | int:
    # A name's own apostrophe gets another, so that removing one always gives the name back.
    if isinstance(value, str) and value.lstrip().startswith((*_FORMULA_STARTS, "'")):
        return f"'{value}"
    return value


def _seconds(name: str, time: Time | None) -> float | None:
    if time is None or time == "":
        return None
    seconds = math.nan
    with suppress(ValueError, OverflowError):
        time = _parse_time(time.strip()) if isinstance(time, str) else time
        if isinstance(time, date):
            moment = datetime.fromisoformat(time.isoformat())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        seconds = float(time)
    if seconds and not _PLAUSIBLE_SECONDS[0] <= seconds <= _PLAUSIBLE_SECONDS[1]:
        forms = "2027-01, 2027-01-31, 2027-01-31T09:00Z, or seconds since 1970"
        raise OctavoError.invalid(name, f"must be a time like {forms}")
    return seconds


def _parse_time(text: str) -> datetime | float:
    if re.fullmatch(r"\d{4}-\d\d", text):
        text += "-01"
    if re.fullmatch(r"\d{9,}(\.\d*)?|0", text):
        return float(text)
    # A URL's query turns the plus sign of a time zone into a space.
    return datetime.fromisoformat(
        re.sub(r"(:\d\d(\.\d+)?) (?=\d\d(:?\d\d)?$)", r"\1+", text.upper())
    )
