"""Sends a batch's rows to a gateway, a limited number at a time."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from octavo.batch.results import Results
from octavo.batch.rows import BatchError, Row
from octavo.openai_api.fields import IGNORED_FIELDS_HEADER
from octavo.openai_api.session import error_message, open_session
from octavo_api.runtime.backoff import Backoff

# A server that answered earlier may be restarting, and gets this long to come back.
_OUTAGE_SECONDS = 120
_RETRY_SECONDS = (0.5, 4.0)


class Sender:
    def __init__(self, url: str, results: Results, on_done: Callable[[Row, str], None]) -> None:
        """`on_done` is called for each row with its error message, which is empty on success."""
        self._url = url
        self._results = results
        self._on_done = on_done
        self._was_reached = False
        # The fields of bodies that the gateway said it ignored, as an ordered set.
        self.ignored_fields: dict[str, None] = {}

    async def run(self, rows: list[Row], concurrency: int) -> None:
        queue = iter(rows)
        try:
            async with open_session() as session, asyncio.TaskGroup() as tasks:
                for _ in range(min(concurrency, len(rows))):
                    tasks.create_task(self._work(session, queue))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _work(self, session: aiohttp.ClientSession, queue: Iterator[Row]) -> None:
        for row in queue:
            response, problem, code = None, row.problem, "invalid_row"
            if not problem:
                response, data = await self._send(session, row)
                if (status := response["status_code"]) != 200 or response["body"] is None:
                    problem, code = error_message(data) or f"status {status}", f"http_{status}"
            self._results.add(
                row, response, {"code": code, "message": problem} if problem else None
            )
            self._on_done(row, problem)

    async def _send(self, session: aiohttp.ClientSession, row: Row) -> tuple[dict[str, Any], bytes]:
        """Sends a row.

        Retries without limit while the server is full, and briefly if it is down.
        """
        headers, deadline = {"Content-Type": "application/json"}, None
        backoff = Backoff(*_RETRY_SECONDS)
        while True:
            try:
                async with session.post(self._url + row.route, data=row.body, headers=headers) as r:
                    data, self._was_reached = await r.read(), True
            except (aiohttp.ClientError, OSError) as error:
                cause = str(error) or type(error).__name__
            else:
                if r.status in (401, 403):
                    raise BatchError(
                        f"{self._url} says: {error_message(data)}. Set OCTAVO_API_KEY."
                    )
                if r.status not in (429, 502, 503):
                    if names := r.headers.get(IGNORED_FIELDS_HEADER):
                        self.ignored_fields |= dict.fromkeys(names.split(", "))
                    request_id = r.headers.get("X-Request-Id")
                    body = _parse(data)
                    return {"status_code": r.status, "request_id": request_id, "body": body}, data
                cause = "" if r.status == 429 else error_message(data) or f"status {r.status}"
            deadline = (deadline or time.monotonic() + _OUTAGE_SECONDS) if cause else None
            if not self._was_reached or (deadline and time.monotonic() > deadline):
                raise BatchError(
                    f"cannot use {self._url}: {cause}. Run the command again to go on."
                )
            await asyncio.sleep(backoff.next_pause())


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None
