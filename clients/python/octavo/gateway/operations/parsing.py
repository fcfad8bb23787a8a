"""Turns request bodies into operations, without holding up the streams on the event loop.

Parsing and checking JSON hold the GIL, so a thread would stall every stream. Large bodies
therefore go to a child process, which runs this module and starts with the first of them.
"""

import asyncio
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, NamedTuple

from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.http.bodies import parse_form, parse_json
from octavo.gateway.operations.operation import RequestReader
from octavo.gateway.operations.validation import validate
from octavo_api.runtime import process
from octavo_api.runtime.fair_budget import FairBudget

# A body up to this size costs about as much as the rest of its request does, and never waits.
_SHORT_BYTES = 4 << 10
# A body up to this size is parsed on the event loop, one for each of the loop's iterations.
_LOOP_BYTES = 64 << 10


class BodyParser:
    """Parses bodies with fair queuing, so one tenant delays another by at most one body."""

    def __init__(self) -> None:
        self._loop_queue = FairBudget(1, tenant_share=1)
        self._child_queue = FairBudget(1, tenant_share=1)
        self._thread = ThreadPoolExecutor(1, "parse")
        self._child: _Child | None = None

    async def parse(
        self,
        kind: type[RequestReader],
        content_type: str,
        data: bytes,
        model: ServedModel,
        tenant: str,
    ) -> RequestReader:
        if len(data) <= _SHORT_BYTES:
            operation = await _parse(kind, content_type, data, model)
        elif len(data) <= _LOOP_BYTES:
            release = await self._loop_queue.reserve(tenant, 1)
            try:
                await asyncio.sleep(0)
                operation = await _parse(kind, content_type, data, model)
            finally:
                release()
        else:
            ask = partial(self._parse_in_child, kind, content_type, data, model)
            operation = await self._child_queue.run(tenant, 1, self._thread, ask)
        operation.model, operation.tenant = model, tenant
        return operation

    def _parse_in_child(
        self, kind: type[RequestReader], content_type: str, data: bytes, model: ServedModel
    ) -> RequestReader:
        child = self._child
        if child is None or child.process.poll() is not None:
            # In a session of its own it gets no Ctrl-C. It ends when its input closes.
            pipe, command = subprocess.PIPE, process.command(__name__)
            started = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            child = _Child(started, None)
        assert child.process.stdin and child.process.stdout
        self._child = child._replace(model=model)
        try:
            new_model = None if model is child.model else model
            _send((kind, content_type, data, new_model), child.process.stdin)
            outcome: RequestReader | Exception = pickle.load(child.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            child.process.kill()
            child.process.wait()
            raise ApiError(503, "the process that parses large bodies ended; try again") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    # This is the model that the process was last sent.
    model: ServedModel | None


async def _parse(
    kind: type[RequestReader], content_type: str, data: bytes, model: ServedModel
) -> RequestReader:
    values = await parse_form(content_type, data) if kind.takes_form else parse_json(data)
    body, ignored_fields = validate(kind.schema, values)
    operation = kind(body, model)
    operation.ignored_fields[:0] = ignored_fields
    return operation


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


async def _serve_gateway() -> None:
    """Runs in the child process, and parses bodies until its input closes.

    Only the gateway writes these pickles. What a client sent is plain bytes inside them.
    """
    model = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        kind, content_type, data, new_model = pickle.load(sys.stdin.buffer)
        model = new_model or model
        assert model
        try:
            _send(await _parse(kind, content_type, data, model), sys.stdout.buffer)
        except ApiError as refusal:
            _send(refusal, sys.stdout.buffer)
        except Exception:
            _send(RuntimeError(traceback.format_exc()), sys.stdout.buffer)


if __name__ == "__main__":
    asyncio.run(_serve_gateway())
