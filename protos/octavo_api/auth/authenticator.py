"""Authenticates callers and checks their rights, for both gRPC and HTTP."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import grpc

from octavo_api.auth.key_files import (
    KEY_LISTS,
    Caller,
    Keys,
    Right,
    TenantRules,
    admin_keys,
    digest,
    parse_keys,
    read_private,
    read_secrets,
)
from octavo_api.errors import OctavoError
from octavo_api.settings.access import KeySettings, MutualTlsSettings, ServiceAccessSettings
from octavo_api.settings.core import HostSettings, SettingsError, select
from octavo_api.v1.usage_pb2 import GetUsageRequest

SERVICE = Caller("", Right.SERVICE)
_POLL_SECONDS = 0.5
_DEFAULT_RULES = TenantRules()

logger = logging.getLogger(__name__)


class CallerRefusedError(OctavoError):
    """This process refuses its caller, as opposed to having been refused by another."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.UNAUTHENTICATED, message)


class Authenticator:
    """Holds a service's keys and secrets. Use it on the event loop. Refusals raise OctavoError."""

    def __init__(self, values: Mapping[str, Any], *, takes_keys: bool = True) -> None:
        self.settings = select(ServiceAccessSettings, values)
        self.mutual_tls = select(MutualTlsSettings, values)
        self._secrets = set(map(digest, read_secrets(self.settings.service_secret_file)))
        given = select(KeySettings, values if takes_keys else {})
        if given.api_key and given.api_keys:
            raise SettingsError("give --api-key or --api-keys, not both")
        self._path = given.api_keys
        self._text = read_private("--api-keys", self._path) if self._path else ""
        self._keys = parse_keys(self._text) if self._path else admin_keys(given.api_key)
        self._calls: dict[asyncio.Timeout, tuple[bytes, Caller]] = {}
        self.has_keys = bool(self._path or given.api_key)
        self.takes_tokens = self.has_keys or bool(self._secrets)
        self.is_open = not (self.takes_tokens or self.mutual_tls.tls_client_ca)
        # Only this machine can reach the service, and it trusts whoever does.
        self.is_private = self.is_open and is_local(select(HostSettings, values).host)

    def tenant(self, name: str) -> TenantRules:
        return self._keys.tenants.get(name, _DEFAULT_RULES)

    def is_known_tenant(self, name: str) -> bool:
        """Without a keys file, any name can be a tenant."""
        return not self._path or name in self._keys.tenants

    def check_grpc_host(self, host: str) -> None:
        """Raises SettingsError if a service there would serve strangers by accident."""
        remedy = "--api-keys (not on a worker), --service-secret-file or --tls-client-ca"
        self._check_host(host, self.is_open, remedy)

    def check_http_host(self, host: str) -> None:
        self._check_host(host, not self.has_keys, "--api-key or --api-keys")
        if not (self.has_keys or self.is_open or self.settings.allow_unauthenticated):
            raise SettingsError(
                "the gateway would lend a service's rights to anyone: give --api-keys, or "
                "--allow-unauthenticated if something else checks its callers"
            )

    def check_peers(self) -> None:
        """Raises SettingsError if schedulers that are set up like this would refuse each other."""
        if self.has_keys and not (self._secrets or self.mutual_tls.tls_client_ca):
            raise SettingsError(
                "with --api-keys, the schedulers on one --redis would refuse each other: give "
                "every service --service-secret-file, or mutual TLS with --tls-client-ca"
            )

    def warn_if_exposed(self, host: str) -> None:
        if self.takes_tokens and not (is_local(host) or self.settings.tls_cert):
            logger.warning("without --tls-cert, keys and prompts reach %s unencrypted", host)

    def identify(self, authorization: str) -> Caller:
        """Returns the caller that an Authorization header identifies, or refuses it."""
        hashed = _token_digest(authorization)
        if hashed in self._secrets:
            return SERVICE
        if caller := self._keys.callers.get(hashed):
            return caller
        wanted = "API key or service secret" if self.has_keys else "service secret"
        problem = f"the {wanted} is not valid"
        if not self.takes_tokens:
            problem = f"only a certificate for {self.mutual_tls.tls_service_identity} is accepted"
        elif not hashed:
            problem = (
                f"no {wanted} was given: send `Authorization: Bearer KEY`, which clients take "
                "from OCTAVO_API_KEY and services from --service-secret-file"
            )
        raise CallerRefusedError(problem)

    @asynccontextmanager
    async def admit(self, authorization: str, right: Right) -> AsyncIterator[Caller]:
        """Authorises a call, and interrupts it with a refusal if its key is removed or demoted."""
        caller = self.identify(authorization)
        require(caller, right, "this call")
        try:
            async with asyncio.timeout(None) as interruption:
                if caller is not SERVICE:
                    self._calls[interruption] = _token_digest(authorization), caller
                try:
                    yield caller
                finally:
                    self._calls.pop(interruption, None)
        except TimeoutError:
            if not interruption.expired():
                raise
            raise CallerRefusedError("the API key was revoked") from None

    async def follow_keys(self) -> None:
        """Reloads the keys file when its contents change, even if a link or a mount swapped it."""
        previous, reported = self._text, ""
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                text = await asyncio.to_thread(read_private, "--api-keys", self._path)
                # The same text must be read twice, since a half-written file may be valid TOML.
                is_settled, previous = text == previous, text
                if is_settled and text != self._text:
                    self._text = text
                    self._replace(await asyncio.to_thread(parse_keys, text))
                reported = ""
            except SettingsError as error:
                if str(error) != reported:
                    logger.error("keeping the old API keys: %s", error)
                reported = str(error)

    def _replace(self, keys: Keys) -> None:
        self._keys = keys
        for interruption, (hashed, before) in list(self._calls.items()):
            now = keys.callers.get(hashed)
            if not now or now.tenant != before.tenant or before.right not in now.right:
                del self._calls[interruption]
                interruption.reschedule(0)
        logger.info("reloaded %d API keys of %d tenants", len(keys.callers), len(keys.tenants))

    def _check_host(self, host: str, is_open: bool, remedy: str) -> None:
        if is_open and not (is_local(host) or self.settings.allow_unauthenticated):
            raise SettingsError(
                f"--host {host} would let other machines in with no credentials: give {remedy}, "
                "or --allow-unauthenticated on a network that you trust"
            )


def require(caller: Caller, right: Right, action: str, field: str = "") -> None:
    if right not in caller.right:
        lists = " or ".join(name for own, name in KEY_LISTS.items() if right in own)
        message = f"{action} needs one of the {lists}"
        raise OctavoError(
            grpc.StatusCode.PERMISSION_DENIED, f"{field}: {message}" if field else message, field
        )


def acting_tenant(caller: Caller, named: str, field: str = "tenant") -> str:
    """Returns the tenant that a call is for. Only an administrator may name another."""
    if named and named != caller.tenant:
        require(caller, Right.ADMIN, "acting for another tenant", field)
    return named or caller.tenant


def managed_tenant(caller: Caller, named: str, field: str) -> str:
    """Returns the tenant whose own adapters a call may change, or "" for everybody's."""
    require(caller, Right.MANAGE_ADAPTERS, "changing adapters")
    return named if Right.ADMIN in caller.right else acting_tenant(caller, named, field)


def confine_usage(caller: Caller, query: GetUsageRequest) -> None:
    """Limits a query to the caller's own tenant, unless the caller may monitor all."""
    if query.HasField("only_tenant") and query.only_tenant != caller.tenant:
        require(caller, Right.MONITOR, "reading another tenant's usage", "tenant")
    if Right.MONITOR not in caller.right:
        query.only_tenant = caller.tenant


def _token_digest(authorization: str) -> bytes:
    """Hashes a bearer token. No token gives empty bytes, which match no key in any file."""
    scheme, _, token = authorization.partition(" ")
    return digest(token.strip()) if scheme.lower() == "bearer" and token.strip() else b""


def is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.startswith("unix:")
