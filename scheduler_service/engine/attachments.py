"""Uploads the large inputs of requests to one worker, in calls apart from the step stream."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc

from octavo_api.errors import OctavoError
from octavo_api.runtime.fair_budget import FairBudget
from octavo_api.v1 import worker_pb2

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

# A worker holds a request's resized images until the request ends. A file of a hundred bytes can
# come to megabytes of them.
MAX_PIXEL_BYTES = 2 << 30
TENANT_PIXEL_BYTES = 3 * MAX_PIXEL_BYTES // 4
# This covers the wait in the worker's queues. Compiling a grammar has a time limit of its own.
_TIMEOUT_SECONDS = 600


@dataclass
class _Upload:
    task: asyncio.Task[None]
    # This is None while the upload waits for its share of the pixel budget.
    release_pixels: Callable[[], None] | None = None


class Attachments:
    def __init__(
        self,
        stub: "WorkerAsyncStub",
        fencing_token: int,
        max_compile_seconds: float,
        on_change: Callable[[], None],
    ) -> None:
        self._stub = stub
        self._fencing_token = fencing_token
        self._max_compile_seconds = max_compile_seconds
        self._on_change = on_change
        self._pixels = FairBudget(MAX_PIXEL_BYTES, TENANT_PIXEL_BYTES)
        self._uploads: dict[int, _Upload] = {}
        self._released: list[int] = []

    def send(
        self,
        request: worker_pb2.AttachRequest,
        num_pixel_bytes: int,
        on_done: Callable[[OctavoError | None], None],
    ) -> None:
        """The caller must `release` the attachment later. `on_done` is not called after that."""
        request.fencing_token = self._fencing_token
        request.max_compile_seconds = self._max_compile_seconds
        uploading = self._upload(request.attachment_id, request, num_pixel_bytes, on_done)
        self._uploads[request.attachment_id] = _Upload(asyncio.create_task(uploading))

    def release(self, attachment_id: int) -> None:
        """Has the worker drop the attachment, or stop preparing it."""
        upload = self._uploads.pop(attachment_id)
        if not upload.release_pixels:
            upload.task.cancel()
            return
        upload.release_pixels()
        self._announce_release(attachment_id)
        # A call in flight may succeed after the worker has seen that release, so a second one
        # follows it. Cancelling the call would not tell us whether it had succeeded.
        if not upload.task.done():
            upload.task.add_done_callback(lambda _: self._announce_release(attachment_id))

    def take_released(self) -> list[int]:
        """Returns the ids that the next message on the step stream must release."""
        released, self._released = self._released, []
        return released

    def close(self) -> None:
        """Stops every upload, once the worker's lease has ended."""
        for upload in self._uploads.values():
            upload.task.cancel()

    def _announce_release(self, attachment_id: int) -> None:
        self._released.append(attachment_id)
        self._on_change()

    async def _upload(
        self,
        attachment_id: int,
        request: worker_pb2.AttachRequest,
        num_pixel_bytes: int,
        on_done: Callable[[OctavoError | None], None],
    ) -> None:
        upload, error = self._uploads[attachment_id], None
        upload.release_pixels = await self._pixels.reserve(request.tenant, num_pixel_bytes)
        try:
            await self._stub.Attach(request, timeout=_TIMEOUT_SECONDS, wait_for_ready=True)
        except grpc.RpcError as failure:
            error = OctavoError.from_rpc(failure)
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                message = f"the worker could not take the request's inputs: {error.message}"
                error = OctavoError(grpc.StatusCode.UNAVAILABLE, message)
        if attachment_id in self._uploads:
            on_done(error)
