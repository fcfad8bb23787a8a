"""The Executor RPCs that manage adapters."""

from collections.abc import AsyncIterator

from octavo_api.errors import OctavoError
from octavo_api.v1 import adapter_pb2 as pb
from scheduler_service.api.statuses import Context, statuses
from scheduler_service.cluster.fleet import Fleet
from scheduler_service.peft.store.library import AdapterLibrary, adapter_info
from scheduler_service.peft.store.owners import Ownership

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
                has_other_owners = message.tenants and set(message.tenants) != set(first.tenants)
                if has_other_owners or message.is_public > first.is_public:
                    # Ignoring later owners would open the adapter to tenants that were not asked
                    # for.
                    raise OctavoError.invalid("tenants", "must be given in the first message")
                for file in message.files:
                    yield file

        async with statuses(context):
            adapter, tenants = await self._library.add(first.name, files(), _ownership(first))
        self._fleet.prefetch(adapter)
        self._library.release(adapter)
        return pb.AddAdapterResponse(adapter=adapter_info(first.name, adapter, tenants))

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


def _ownership(request: pb.AddAdapterRequest) -> Ownership:
    if request.is_public and request.tenants:
        raise OctavoError.invalid(
            "tenants", "a public adapter has no owners; give one or the other"
        )
    is_stated = request.is_public or request.tenants
    sender = request.sender if request.HasField("sender") else None
    return Ownership(tuple(request.tenants) if is_stated else None, sender)
