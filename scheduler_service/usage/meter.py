"""Meters the requests that clients send to this scheduler, and writes their usage to the store."""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.usage_pb2 import GetUsageRequest, GetUsageResponse, RateLimits
from scheduler_service.output.request_state import RequestState
from scheduler_service.usage.accounting import Counts, Ending, count_stream
from scheduler_service.usage.metered_request import MeteredRequest, stream_id_for
from scheduler_service.usage.rate_limits import RateLimiter
from scheduler_service.usage.store import HOUR_SECONDS, Account, Report, UsageStore

OTHER = "(other)"
# Without API keys, callers can make up tenants. An hour then gets at most this many accounts.
MAX_KEYLESS_ACCOUNTS = 10_000
_SAMPLE_SECONDS = 2.0
# What has been sent gets this long to reach its client before it is recorded. A scheduler that is
# killed therefore leaves no record of a response that died with it.
_DELIVERY_SECONDS = 0.5
# While the store cannot be written, ended requests beyond this many are kept only as sums.
_MAX_UNWRITTEN_REPORTS = 100_000
_STORE_ERRORS = (sqlite3.Error, OSError)

logger = logging.getLogger(__name__)


@dataclass
class _Batch:
    """Usage that has not been written yet. Requests that nobody can resume are only summed."""

    totals: defaultdict[Account, Counts] = field(default_factory=lambda: defaultdict(Counts))
    reports: dict[str, Report] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.totals or self.reports)

    def add(self, account: Account, counts: Counts) -> None:
        self.totals[account] = self.totals[account].plus(counts)

    def take_from(self, later: "_Batch") -> None:
        for account, counts in later.totals.items():
            self.add(account, counts)
        self.reports |= later.reports


class UsageMeter:
    """Use it only on the event loop. A relayed request is metered where it came in, not here."""

    def __init__(
        self,
        limiter: RateLimiter,
        has_keys: bool,
        retention_days: int,
        on_ended: Callable[[str, str, Counts], None],
    ) -> None:
        """`on_ended` is given the tenant, the adapter and the counts of each request that ends."""
        # Once this is set, a call that ends was not ended by its client.
        self.is_stopping = False
        self._limiter = limiter
        self._has_keys = has_keys
        self._retention_days = retention_days
        self._on_ended = on_ended
        self._open: dict[RequestState, MeteredRequest] = {}
        self._accounts_by_hour: dict[int, set[Account]] = {}
        self._collected, self._unwritten = _Batch(), _Batch()
        self._store: UsageStore | None = None
        # One thread uses the store, so that queries cannot keep its writes from getting the lock.
        self._thread = ThreadPoolExecutor(1, "usage")
        self._is_write_wanted = asyncio.Event()
        self._next_write = asyncio.Event()
        self._reading = asyncio.Lock()
        self._problem = ""

    def open_store(self, folder: Path | None) -> None:
        """Keeps the records in the folder. Without one, they last only until `close`."""
        if folder:
            logger.info("usage records are kept in %s", folder)
        self._store = UsageStore(folder, self._retention_days)

    def admit(self, request: GenerateRequest) -> RateLimits | None:
        return None if request.is_relayed else self._limiter.admit(request)

    def opened(self, state: RequestState) -> None:
        """Names a request's stream, which an engine process needs before it writes a response."""
        if not state.request.is_relayed:
            state.stream_id = stream_id_for(state.request)

    def started(self, state: RequestState, adapter: str, num_input_tokens: int) -> None:
        """Begins to meter a request that has passed every check."""
        if not state.request.is_relayed:
            account = self._account(state, adapter)
            self._open[state] = metered = MeteredRequest(state, account, num_input_tokens)
            self._limiter.spend(account.tenant, metered.take_unspent_tokens())

    def closed(self, state: RequestState) -> None:
        if not (metered := self._open.pop(state, None)):
            return
        account, batch = metered.account, self._collected
        self._limiter.spend(account.tenant, metered.take_unspent_tokens())
        if not (attempt := metered.attempt(metered.ending(self.is_stopping))):
            return
        counts = count_stream([attempt])
        if attempt.ending != Ending.NONE:
            self._on_ended(account.tenant, account.adapter, counts)
        # Even a finished request is tried again if its last response never arrives.
        is_final = not (metered.is_continuation or metered.may_be_retried)
        is_whole = attempt.ending == Ending.FINISHED and is_final
        if (is_whole or self._is_backed_up) and not metered.has_reported:
            batch.add(account, counts)
        else:
            report = metered.report(attempt)
            batch.reports[report.attempt_id] = report

    async def query(self, request: GetUsageRequest) -> GetUsageResponse:
        """Reads the records, once they include all that this scheduler has sent so far."""
        if not self._store:
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, "no worker has been ready yet")
        self._is_write_wanted.set()
        await self._next_write.wait()
        try:
            # Queries queue here and not at the thread, where a write would wait for them all.
            async with self._reading:
                return await asyncio.wrap_future(self._thread.submit(self._store.read, request))
        except _STORE_ERRORS as error:
            message = f"the usage records cannot be read: {error}"
            raise OctavoError(grpc.StatusCode.INTERNAL, message) from None

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_write_wanted.wait(), _SAMPLE_SECONDS)
            self._is_write_wanted.clear()
            written, self._next_write = self._next_write, asyncio.Event()
            self._sample()
            if self._unwritten:
                await asyncio.sleep(_DELIVERY_SECONDS)
                await asyncio.wrap_future(self._thread.submit(self._write))
            written.set()

    def close(self) -> None:
        """Writes all that is left. Call it once `run` has been cancelled and no call is open."""
        self._thread.shutdown()
        self._sample()
        self._write()

    @property
    def _is_backed_up(self) -> bool:
        return len(self._unwritten.reports) > _MAX_UNWRITTEN_REPORTS

    def _sample(self) -> None:
        """Adds the ended requests, and the progress of the open ones, to what will be written."""
        self._unwritten.take_from(self._collected)
        self._collected = _Batch()
        for metered in self._open.values():
            self._limiter.spend(metered.account.tenant, metered.take_unspent_tokens())
            if not self._is_backed_up and (attempt := metered.attempt(Ending.NONE)):
                report = metered.report(attempt)
                self._unwritten.reports[report.attempt_id] = report

    def _write(self) -> None:
        """Writes what has been sampled. After a failure it stays in memory for the next try."""
        if not (self._store and (batch := self._unwritten)):
            return
        try:
            self._store.write(batch.totals, list(batch.reports.values()), time.time())
            self._unwritten, self._problem = _Batch(), ""
        except _STORE_ERRORS as error:
            if str(error) != self._problem:
                logger.error("cannot write the usage records %s: %s", self._store.path, error)
            self._problem = str(error)

    def _account(self, state: RequestState, adapter: str) -> Account:
        hour = int(time.time()) // HOUR_SECONDS * HOUR_SECONDS
        account = Account(hour, state.request.tenant, adapter)
        if self._has_keys:
            return account
        if hour not in self._accounts_by_hour:
            self._accounts_by_hour = {hour: set()}
        if len(accounts := self._accounts_by_hour[hour]) < MAX_KEYLESS_ACCOUNTS:
            accounts.add(account)
        return account if account in accounts else Account(hour, OTHER, OTHER)
