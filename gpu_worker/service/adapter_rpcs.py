"""The Worker RPCs that load adapters."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np

from gpu_worker.service.lease import Leases
from octavo_api.adapter_format import AdapterFormatError
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.wire.columns import unpack_ints

if TYPE_CHECKING:
    from gpu_worker.lora.caches import AdapterCaches
    from gpu_worker.startup.replica import Replica

Context = grpc.aio.ServicerContext[Any, Any]


class AdapterRpcs:
    """Part of the servicer. A load that fails, even for want of memory, fails alone."""

    replica: "Replica | None"
    _leases: Leases

    async def PutAdapter(
        self, pieces: AsyncIterator[pb.PutAdapterRequest], context: Context
    ) -> pb.PutAdapterResponse:
        pieces = aiter(pieces)
        first = await anext(pieces, pb.PutAdapterRequest())
        caches = await self._fenced(first.fencing_token, context)
        if not 0 < first.num_bytes <= caches.max_file_bytes:
            problem = f"num_bytes must be from 1 to {caches.max_file_bytes}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        data, size = np.empty(first.num_bytes, np.uint8), 0
        piece: pb.PutAdapterRequest | None = first
        while piece is not None and size + len(chunk := piece.data) <= len(data):
            # NumPy lets the launch thread run during the copy.
            data[size : size + len(chunk)] = np.frombuffer(chunk, np.uint8)
            size += len(chunk)
            piece = await anext(pieces, None)
        if piece is not None or size != len(data):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "data does not match num_bytes")
        # The lease may have changed hands while the data came.
        await self._fenced(first.fencing_token, context)
        job = caches.put(read_pages(first.host_pages), data.data)
        if self.replica and self.replica.followers:
            job = self.replica.followers.put_adapter(first.host_pages, data, job)
        await _finish(job, context)
        return pb.PutAdapterResponse()

    async def EnsureAdapter(
        self, request: pb.EnsureAdapterRequest, context: Context
    ) -> pb.EnsureAdapterResponse:
        caches = await self._fenced(request.fencing_token, context)
        pages = read_pages(request.host_pages), read_pages(request.device_pages)
        job = caches.ensure(*pages, request.slot)
        if self.replica and self.replica.followers:
            job = self.replica.followers.ensure_adapter(request, job)
        await _finish(job, context)
        return pb.EnsureAdapterResponse()

    async def _fenced(self, fencing_token: int, context: Context) -> "AdapterCaches":
        lease = self._leases.current
        if lease is None or lease.fencing_token != fencing_token:
            problem = "fencing_token is not that of the current lease"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        if self.replica is None or self.replica.adapters is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "adapters are off")
        return self.replica.adapters


def read_pages(column: bytes) -> list[int]:
    pages: list[int] = unpack_ints(column).tolist() if len(column) % 4 == 0 else []
    return pages


async def _finish(job: Future[None], context: Context) -> None:
    try:
        await asyncio.wrap_future(job)
    except AdapterFormatError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except Exception as error:
        await context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"[:400])
