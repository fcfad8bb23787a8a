"""Sends requests' bulky inputs to one worker, beside the step stream."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import worker_pb2

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

# It covers the wait behind other guides, which have time limits of their own.
_TIMEOUT_SECONDS = 600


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
        self._uploads: dict[int, asyncio.Task[None]] = {}
        self._released: list[int] = []

    def send(
        self, request: worker_pb2.AttachRequest, on_done: Callable[[OctavoError | None], None]
    ) -> None:
        """`on_done` is not called once the attachment is released, which it must be."""
        request.fencing_token = self._fencing_token
        request.max_compile_seconds = self._max_compile_seconds
        self._uploads[request.attachment_id] = asyncio.create_task(self._upload(request, on_done))

    def release(self, attachment_id: int) -> None:
        # A call under way is left to finish: cancelled, it might still land after its release.
        upload = self._uploads.pop(attachment_id, None)
        if upload:
            upload.add_done_callback(lambda _: self.release(attachment_id))
        else:
            self._released.append(attachment_id)
            self._on_change()

    def take_released(self) -> list[int]:
        released, self._released = self._released, []
        return released

    async def _upload(
        self, request: worker_pb2.AttachRequest, on_done: Callable[[OctavoError | None], None]
    ) -> None:
        error = None
        try:
            await self._stub.Attach(request, timeout=_TIMEOUT_SECONDS, wait_for_ready=True)
        except grpc.RpcError as failure:
            error = OctavoError.from_rpc(failure)
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                message = f"the worker could not take the request's inputs: {error.message}"
                error = OctavoError(grpc.StatusCode.UNAVAILABLE, message)
        if self._uploads.pop(request.attachment_id, None):
            on_done(error)
