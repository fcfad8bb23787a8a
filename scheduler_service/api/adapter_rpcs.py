"""The Executor RPCs that manage adapters."""

from collections.abc import AsyncIterator

from octavo_api.errors import OctavoError
from octavo_api.v1 import adapter_pb2 as pb
from scheduler_service.adapter import Adapter
from scheduler_service.api.statuses import Context, statuses
from scheduler_service.cluster.fleet import Fleet
from scheduler_service.peft.store.library import AdapterLibrary

_PAGE_SIZE = 500


class AdapterRpcs:
    """Part of the servicer. No RPC takes a path: the server reads only what it is sent."""

    _fleet: Fleet
    _library: AdapterLibrary

    async def AddAdapter(
        self, messages: AsyncIterator[pb.AddAdapterRequest], context: Context
    ) -> pb.AddAdapterResponse:
        messages = aiter(messages)
        first = await anext(messages, pb.AddAdapterRequest())

        async def files() -> AsyncIterator[pb.AdapterFile]:
            for file in first.files:
                yield file
            async for message in messages:
                if message.tenants and set(message.tenants) != set(first.tenants):
                    # Ignoring them could leave the adapter public.
                    raise OctavoError.invalid("tenants", "must be given in the first message")
                for file in message.files:
                    yield file

        async with statuses(context):
            adapter = await self._library.add(first.name, files(), first.tenants)
        self._fleet.prefetch(adapter)
        self._library.release(adapter)
        return pb.AddAdapterResponse(adapter=_info(first, adapter))

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, context: Context
    ) -> pb.ListAdaptersResponse:
        tenant = request.tenant if request.is_for_tenant else None
        async with statuses(context):
            found = await self._library.describe(
                request.after, _PAGE_SIZE + 1, request.name, tenant
            )
        for info in found:
            info.residency.extend(self._fleet.residency(info.digest))
        return pb.ListAdaptersResponse(
            adapters=found[:_PAGE_SIZE], has_more=len(found) > _PAGE_SIZE
        )

    async def RemoveAdapter(
        self, request: pb.RemoveAdapterRequest, context: Context
    ) -> pb.RemoveAdapterResponse:
        async with statuses(context):
            await self._library.remove(request.name)
        return pb.RemoveAdapterResponse()

    async def ResetAdapterDeviceCache(
        self, request: pb.ResetAdapterDeviceCacheRequest, context: Context
    ) -> pb.ResetAdapterDeviceCacheResponse:
        return pb.ResetAdapterDeviceCacheResponse(num_dropped=self._fleet.reset_adapter_devices())


def _info(request: pb.AddAdapterRequest, adapter: Adapter) -> pb.AdapterInfo:
    return pb.AdapterInfo(
        name=request.name,
        tenants=sorted(set(request.tenants)),
        digest=adapter.digest,
        num_bytes=adapter.num_bytes,
        max_rank=adapter.max_rank,
        num_pages=adapter.num_pages,
    )
