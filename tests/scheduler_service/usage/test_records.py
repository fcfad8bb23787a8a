"""The usage records on disk, and the meter that writes them."""

import asyncio
import random
import sqlite3
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from octavo_api.auth.key_files import TenantRules
from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2, response_pb2
from octavo_api.wire.usage import json_report, usage_query
from scheduler_service.batching.sequence import RequestStats
from scheduler_service.usage import meter as meter_module
from scheduler_service.usage.accounting import Attempt, Counts, Ending
from scheduler_service.usage.meter import OTHER, UsageMeter
from scheduler_service.usage.rate_limits import RateLimiter
from scheduler_service.usage.store import MAX_ATTEMPTS, Account, Report, UsageStore
from tests.support.programs import Program
from tests.support.usage import counts_of

ONE = Counts(1, 10, 4, 3)
FINISHED = Attempt(Ending.FINISHED, 10, 4, 0, 3, {}, {})
# Each write adds a request to 200 tenants, half of them through the table of streams.
WRITER = """
import os, sys, time
from pathlib import Path
from scheduler_service.usage.store import *

store, attempt = UsageStore(Path(sys.argv[1]), 1), Attempt(Ending.FINISHED, 10, 4, 0, 3, {}, {})
while True:
    accounts = [Account(0, str(number), "") for number in range(200)]
    reports = [Report(os.urandom(16), "", account, attempt) for account in accounts[100:]]
    store.write(dict.fromkeys(accounts[:100], Counts(1, 10, 4, 3)), reports, 0)
    print("written", flush=True)
    time.sleep(0.002)  # Without this, the other writer might never get the lock.
"""


def hour(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


def requests_of(store, **query):
    data = json_report(store.read(usage_query(**query)).rows)["data"]
    return [tuple(item.values())[:-3] for item in data]


def test_records_are_filtered_and_summed_by_hours_days_and_months(tmp_path):
    store, times = UsageStore(tmp_path, 400), ("2027-01-31T22", "2027-01-31T23", "2027-02-01T00")
    accounts = [Account(hour(it), *names) for it in times for names in (("a", ""), ("b", "x"))]
    store.write(dict.fromkeys(accounts, ONE), [], hour(times[-1]))
    assert requests_of(store) == [("a", "", 3), ("b", "x", 3)]
    assert requests_of(store, group_by="month", adapter="") == [
        ("2027-01-01T00:00:00Z", 2),
        ("2027-02-01T00:00:00Z", 1),
    ]
    assert requests_of(store, group_by="day,tenant", tenant="b", end="2027-02") == [
        ("2027-01-31T00:00:00Z", "b", 2)
    ]
    overlapping = {"start": "2027-01-31T23:30", "end": "2027-02-01T00:01"}
    assert requests_of(store, group_by="", **overlapping) == [(4,)]
    assert requests_of(store, group_by="", tenant="' OR 1 --") == [(0,)]


def test_a_kill_at_any_point_leaves_every_write_whole_or_absent(tmp_path):
    num_confirmed = 0
    for _ in range(2):
        command = sys.executable, "-c", WRITER, tmp_path
        with Program(*command) as first, Program(*command) as second:
            first.wait_for_line("written")
            time.sleep(random.uniform(0, 0.2))
            for writer in (first, second):
                writer.process.kill()
                writer.wait()
                num_confirmed += writer.output.count("written")
        rows = UsageStore(tmp_path, 1).read(usage_query()).rows
        ((count, *tokens),) = set(map(counts_of, rows))
        assert len(rows) == 200 and tokens == [10 * count, 4 * count, 3 * count]
        assert num_confirmed <= count <= num_confirmed + 4


def test_old_records_expire_and_give_their_space_back(tmp_path):
    store = UsageStore(tmp_path, 2)
    accounts = [Account(0, str(number), "") for number in range(5000)]
    store.write({}, [Report(it.tenant.encode(), "", it, FINISHED) for it in accounts], 0)
    size = store.path.stat().st_size
    store.write({}, [], 2 * 86400)
    assert requests_of(store, group_by="") == [(5000,)]
    store.write({}, [], 3 * 86400)
    assert requests_of(store) == [] and store.path.stat().st_size < size / 10


def test_a_stream_that_is_replayed_without_end_counts_each_time_and_stops_growing(tmp_path):
    store, count = UsageStore(tmp_path, 1), 100 * MAX_ATTEMPTS
    store.write({}, [Report(b"s", str(n), Account(0, "", ""), FINISHED) for n in range(count)], 0)
    assert requests_of(store, group_by="") == [(count,)]
    assert store.path.stat().st_size < 64 << 10


def test_records_of_a_later_version_are_refused_and_left_alone(tmp_path):
    store = UsageStore(tmp_path, 1)
    with closing(sqlite3.connect(store.path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = store.path.read_bytes()
    with pytest.raises(sqlite3.Error, match="version 2"):
        store.write({Account(0, "", ""): ONE}, [], 0)
    assert store.path.read_bytes() == before


class Finished(SimpleNamespace):
    __hash__ = object.__hash__


def finish_request(meter, tenant):
    state = Finished(
        request=request_pb2.GenerateRequest(tenant=tenant),
        stats=RequestStats(num_cached_tokens=0),
        sent_usage=response_pb2.Usage(num_prompt_tokens=10, num_output_tokens=3),
        finish_reason=response_pb2.FINISH_REASON_LENGTH,
        num_output_tokens=3,
        was_relayed=False,
        error=None,
    )
    meter.opened(state)
    meter.started(state, "", 10)
    meter.closed(state)


def keyless_meter(folder):
    meter = UsageMeter(RateLimiter(lambda _: TenantRules()), False, 1, lambda *_: None)
    meter.open_store(folder)
    return meter


def test_usage_waits_in_memory_while_the_disk_fails(tmp_path, caplog):
    (folder := tmp_path / "usage").touch()
    meter = keyless_meter(folder)

    async def run():
        writer = asyncio.create_task(meter.run())
        finish_request(meter, "a")
        with pytest.raises(OctavoError, match="cannot be read"):
            await meter.query(usage_query())
        folder.unlink()
        finish_request(meter, "a")
        answer = await meter.query(usage_query())
        writer.cancel()
        return answer.rows

    assert list(map(counts_of, asyncio.run(run()))) == [(2, 20, 0, 6)]
    assert "cannot write the usage records" in caplog.text


def test_made_up_tenants_get_a_bounded_number_of_rows_and_a_stop_loses_none(tmp_path, monkeypatch):
    monkeypatch.setattr(meter_module, "MAX_KEYLESS_ACCOUNTS", 2)
    meter = keyless_meter(tmp_path)
    for tenant in "abcdea":
        finish_request(meter, tenant)
    meter.close()
    assert requests_of(UsageStore(tmp_path, 1), group_by="tenant") == [
        (OTHER, 3),
        ("a", 2),
        ("b", 1),
    ]
