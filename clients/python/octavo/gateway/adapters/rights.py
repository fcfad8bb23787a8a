"""Decides whose adapters an HTTP caller may see and change, and serves /v1/whoami."""

from aiohttp import web

from octavo.gateway.errors import ApiError
from octavo.gateway.http.access import key_holder, named_tenant
from octavo.gateway.http.origins import is_from_this_machine
from octavo.gateway.operations.context import Call
from octavo_api.auth.authenticator import managed_tenant
from octavo_api.auth.key_files import Caller, Right
from octavo_api.v1.adapter_pb2 import AdapterManager

_RIGHT_NAMES = {
    Right.USE: "use",
    Right.MANAGE_ADAPTERS: "manage_adapters",
    Right.MONITOR: "monitor",
    Right.ADMIN: "admin",
}


def caller_of(call: Call) -> Caller:
    """Returns the holder of the request's key, or what a gateway without keys grants it.

    Such a gateway may face a network, a proxy or the pages of --allowed-origin. Unless the operator
    says otherwise, it therefore lets adapters be changed only as its own machine could over gRPC.
    """
    if caller := key_holder(call.request):
        return caller
    services = call.services
    is_local = services.authenticator.is_private and is_from_this_machine(call.request)
    is_trusted = services.settings.keyless_adapter_changes or (is_local and not call.tenant)
    right = Right.MANAGE_ADAPTERS if call.tenant else Right.ADMIN
    return Caller(call.tenant, (right if is_trusted else Right.USE) | Right.MONITOR)


def viewer_of(call: Call) -> str | None:
    """Returns the tenant whose view of the adapters a request gets, or None for everything."""
    is_admin = Right.ADMIN in caller_of(call).right
    return None if is_admin and not named_tenant(call.request) else call.tenant


def manager_of(call: Call, right: Right = Right.MANAGE_ADAPTERS) -> AdapterManager:
    """Returns who is changing an adapter, or refuses a keyless request that lacks the right."""
    caller = caller_of(call)
    if right not in caller.right:
        problem = "this change needs --api-keys, or --keyless-adapter-changes on a trusted network"
        raise ApiError(403, problem)
    tenant = managed_tenant(caller, named_tenant(call.request), "tenant")
    identity = caller.identity if caller.key_id else f"HTTP client {call.request.remote}"
    return AdapterManager(tenant=tenant, identity=identity)


async def who_am_i(call: Call) -> web.Response:
    caller = caller_of(call)
    rules = call.services.authenticator.tenant(call.tenant)
    return web.json_response(
        {
            "tenant": call.tenant,
            "key_id": caller.key_id or None,
            "rights": [name for right, name in _RIGHT_NAMES.items() if right in caller.right],
            "limits": {
                "max_open_requests": rules.max_open_requests,
                "max_requests_per_minute": rules.max_requests_per_minute,
                "max_tokens_per_minute": rules.max_tokens_per_minute,
                "max_adapters": rules.max_adapters,
                "max_adapter_bytes": rules.max_adapter_bytes,
            },
        }
    )
