"""The usage records: one SQLite file, which all schedulers with the same state folder write.

`usage` has the counts of each hour, tenant and adapter. `streams` has the attempts at the recent
streams that a client might resume. One transaction changes both, so a kill never parts them.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from octavo_api.errors import OctavoError
from octavo_api.v1 import usage_pb2 as pb
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from scheduler_service.usage.accounting import Attempt, Counts, Ending, count_stream

FORMAT_VERSION = 1
HOUR_SECONDS = 3600
MAX_ROWS = 100_000
MAX_ATTEMPTS = 32
RESUME_SECONDS = 3600
# A stream that finished at its first attempt is kept only until its client would notice a loss.
_FINISHED_SECONDS = 300
_LOCK_WAIT_SECONDS = 5
_SCHEMA = (
    # This gives the space of expired records back to the disk.
    "PRAGMA auto_vacuum = FULL",
    "BEGIN IMMEDIATE",
    """CREATE TABLE IF NOT EXISTS usage (
        hour INTEGER, tenant TEXT, adapter TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
        PRIMARY KEY (hour, tenant, adapter)
    ) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS usage_by_tenant ON usage (tenant, hour)",
    """CREATE TABLE IF NOT EXISTS streams (
        stream BLOB PRIMARY KEY, hour INTEGER, tenant TEXT, adapter TEXT,
        attempts TEXT, updated REAL
    )""",
    "CREATE INDEX IF NOT EXISTS streams_by_age ON streams (updated)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "COMMIT",
)
_ADD = """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (hour, tenant, adapter)
    DO UPDATE SET
        requests = requests + excluded.requests,
        prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        output_tokens = output_tokens + excluded.output_tokens"""
_PERIOD_STARTS = {
    pb.USAGE_PERIOD_HOUR: "hour",
    pb.USAGE_PERIOD_DAY: "hour - hour % 86400",
    pb.USAGE_PERIOD_MONTH: "CAST(strftime('%s', hour, 'unixepoch', 'start of month') AS INTEGER)",
}


class Account(NamedTuple):
    """The row that a request counts in. `hour` is when that hour began, in seconds since 1970."""

    hour: int
    tenant: str
    adapter: str


class Report(NamedTuple):
    """The latest state of an attempt, which replaces what was reported of it before."""

    stream: bytes
    attempt_id: str
    account: Account
    attempt: Attempt


class UsageStore:
    """Its methods block, and raise sqlite3.Error or OSError if the file cannot be used."""

    def __init__(self, folder: Path | None, retention_days: int) -> None:
        """Without a folder, the records are kept in memory."""
        self.path = folder and folder / "usage.sqlite"
        self._in_memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._retention_seconds = retention_days * 24 * HOUR_SECONDS

    def write(self, totals: dict[Account, Counts], reports: Sequence[Report], now: float) -> None:
        """Adds the totals and the reports, and drops what has expired. It does all or nothing."""
        changes = defaultdict(Counts, totals)
        with self._connect() as database:
            database.execute("BEGIN IMMEDIATE")
            for report in reports:
                account, change = _record(database, report, now)
                changes[account] = changes[account].plus(change)
            database.executemany(_ADD, [(*it, *counts) for it, counts in changes.items()])
            database.execute("DELETE FROM streams WHERE updated < ?", [now - RESUME_SECONDS])
            oldest = now - self._retention_seconds - HOUR_SECONDS
            database.execute("DELETE FROM usage WHERE hour < ?", [oldest])
            database.execute("COMMIT")

    def read(self, query: pb.GetUsageRequest) -> pb.GetUsageResponse:
        groups = {}
        if query.period:
            if query.period not in _PERIOD_STARTS:
                raise OctavoError.invalid("period", "must be an hour, a day or a month")
            groups["start_time"] = _PERIOD_STARTS[query.period]
        groups |= {name: name for name in ("tenant", "adapter") if getattr(query, f"by_{name}")}
        filters = {
            condition: getattr(query, field)
            for field, condition in (
                ("start_time", f"hour > ? - {HOUR_SECONDS}"),
                ("end_time", "hour < ?"),
                ("only_tenant", "tenant = ?"),
                ("only_adapter", "adapter = ?"),
            )
            if query.HasField(field)  # type: ignore[arg-type]
        }
        columns = groups | {f"num_{name}": f"COALESCE(SUM({name}), 0)" for name in Counts._fields}
        statement = f"SELECT {', '.join(columns.values())} FROM usage"
        statement += f" WHERE {' AND '.join(filters) or 'TRUE'}"
        if keys := ", ".join(groups.values()):
            statement += f" GROUP BY {keys} ORDER BY {keys} LIMIT {MAX_ROWS + 1}"
        with self._connect() as database:
            rows = database.execute(statement, list(filters.values())).fetchall()
        response = pb.GetUsageResponse()
        for row in rows:
            response.rows.add(**dict(zip(columns, row, strict=True)))
        if len(rows) > MAX_ROWS or response.ByteSize() > MAX_MESSAGE_BYTES:
            problem = f"the answer exceeds {MAX_ROWS} rows or {MAX_MESSAGE_BYTES} bytes"
            raise OctavoError.invalid("period", f"{problem}; ask for less time or fewer groups")
        return response

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Opens the file, with a rollback journal, as a write-ahead log works on one host only."""
        with ExitStack() as stack:
            if self.path:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                db = sqlite3.connect(self.path, _LOCK_WAIT_SECONDS, isolation_level=None)
                stack.callback(db.close)
            else:
                # Leaving this context rolls back whatever a failed write has begun.
                db = stack.enter_context(self._in_memory)
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if not version:
                for statement in _SCHEMA:
                    db.execute(statement)
            elif version != FORMAT_VERSION:
                problem = f"they have version {version}, and this release reads {FORMAT_VERSION}"
                raise sqlite3.NotSupportedError(problem)
            yield db


def _record(database: sqlite3.Connection, report: Report, now: float) -> tuple[Account, Counts]:
    """Stores an attempt, and returns its stream's account and the change in the stream's counts."""
    found = database.execute(
        "SELECT hour, tenant, adapter, attempts FROM streams WHERE stream = ?", [report.stream]
    ).fetchone()
    account = Account(*found[:3]) if found else report.account
    attempts = {id_: Attempt(*it) for id_, it in json.loads(found[3]).items()} if found else {}
    if len(attempts) >= MAX_ATTEMPTS and report.attempt_id not in attempts:
        has_ended = report.attempt.ending != Ending.NONE
        return report.account, count_stream([report.attempt] if has_ended else [])
    before = count_stream(attempts.values())
    attempts[report.attempt_id] = report.attempt
    if len(attempts) == 1 and report.attempt.ending == Ending.FINISHED:
        now -= RESUME_SECONDS - _FINISHED_SECONDS
    database.execute(
        "REPLACE INTO streams VALUES (?, ?, ?, ?, ?, ?)",
        [report.stream, *account, json.dumps(attempts), now],
    )
    return account, count_stream(attempts.values()).minus(before)
