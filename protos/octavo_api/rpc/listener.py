"""The gRPC server that each service listens on."""

import asyncio
from collections.abc import Mapping
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator
from octavo_api.auth.interceptor import EXECUTOR, AuthInterceptor
from octavo_api.auth.key_files import TenantRules
from octavo_api.rpc.transport import ListenError, join_address


class Listener:
    """A bound server with the standard health and reflection services.

    Once `values` name any credentials, it refuses every call but health that lacks them.
    """

    def __init__(
        self, service: str, host: str, port: int, max_message_bytes: int, values: Mapping[str, Any]
    ) -> None:
        self.authenticator = authenticator = Authenticator(values, takes_keys=service == EXECUTOR)
        authenticator.check_grpc_host(host)
        authenticator.warn_if_exposed(host)
        self._tls = tls.grpc_server(authenticator.settings, authenticator.mutual_tls.tls_client_ca)
        self.server = grpc.aio.server(
            interceptors=[] if authenticator.is_open else [AuthInterceptor(authenticator)],
            options=[
                ("grpc.max_receive_message_length", max_message_bytes),
                # By default a second server on the port would silently take half the calls.
                ("grpc.so_reuseport", 0),
                # A queued request is quiet for long. Its client may ping as it likes.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.max_ping_strikes", 0),
                # A client that vanishes without closing gives up its requests within two minutes.
                ("grpc.keepalive_time_ms", 60_000),
                ("grpc.keepalive_timeout_ms", 60_000),
                # gRPC would cancel calls in a burst of over 1000, where our own limit gives a
                # reason.
                ("grpc.server.max_pending_requests", 20_000),
                ("grpc.server.max_pending_requests_hard_limit", 30_000),
            ],
        )
        self._service = service
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        names = (service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.server)
        address = join_address(host, port)
        try:
            self.address = join_address(host, self.add_socket(address))
        except RuntimeError:
            raise ListenError(
                f"cannot listen on {address}: the port is in use, or the host is not this "
                "machine's. Choose another with --port or --host."
            ) from None

    def add_socket(self, address: str) -> int:
        if self._tls and not address.startswith("unix:"):
            return self.server.add_secure_port(address, self._tls)
        return self.server.add_insecure_port(address)

    def tenant(self, name: str) -> TenantRules:
        """Returns a tenant's current rules, or the defaults if the keys file does not name it."""
        return self.authenticator.tenant(name)

    async def start(self) -> None:
        await self.set_serving(False)
        await self.server.start()
        self._following = asyncio.create_task(self.authenticator.follow_keys())

    async def set_serving(self, is_serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            await self._health.set(name, statuses.SERVING if is_serving else statuses.NOT_SERVING)
