"""Opens every gRPC channel, so that all of them carry credentials in the same way."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, partial
from typing import Any, Self, cast

import grpc

from octavo_api.auth import tls
from octavo_api.auth.key_files import read_secrets
from octavo_api.rpc.transport import channel_options
from octavo_api.settings.access import ServiceAccessSettings, TlsSettings
from octavo_api.settings.core import ENV_PREFIX, SettingsError, gather, select

# Without this option, gRPC makes all channels to one address share a connection.
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]

_Options = Sequence[tuple[str, int]]
_Header = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Credentials(TlsSettings):
    """A caller's credentials, and the authorities that it trusts.

    `tls_ca` or `tls_cert` turns TLS on, except over a Unix socket. Bad values and files raise
    SettingsError.
    """

    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # Libraries would refuse such a key as a header, and quote it in their error.
        if self.api_key and not re.fullmatch("[!-~]+", self.api_key):
            raise SettingsError("the API key must be ASCII, with no spaces")

    @cached_property
    def pems(self) -> tls.ClientPems | None:
        """The contents of the TLS files, which are read once, or None without TLS."""
        return tls.grpc_client(self)

    @classmethod
    def from_environment(cls) -> Self:
        variables = {ENV_PREFIX + setting.name.upper() for setting in fields(TlsSettings)}
        values = gather({}, {name: os.environ.get(name, "") for name in variables}, None)
        return cls(**values, api_key=os.environ.get("OCTAVO_API_KEY", "").strip() or None)

    @classmethod
    def of_service(cls, values: Mapping[str, Any]) -> Self:
        """Returns the credentials with which one service calls another."""
        secrets = read_secrets(select(ServiceAccessSettings, values).service_secret_file)
        own = cls(**asdict(select(TlsSettings, values)), api_key=secrets[0] if secrets else None)
        # The files are read now, because they may be changed or gone when a later channel opens.
        _ = own.pems
        return own


def open_channel(address: str, credentials: Credentials, options: _Options = ()) -> grpc.Channel:
    return cast(grpc.Channel, _open(grpc, address, credentials, options))


def open_async_channel(
    address: str, credentials: Credentials, options: _Options = ()
) -> grpc.aio.Channel:
    return cast(grpc.aio.Channel, _open(grpc.aio, address, credentials, options))


def _open(api: Any, address: str, credentials: Credentials, options: _Options) -> object:
    # The dict lets the caller's options win, where gRPC would keep the first of two values.
    all_options = list(dict[str, int | str]([*channel_options(), *options]).items())
    if not address.startswith("unix:") and (pems := credentials.pems):
        if credentials.tls_server_name:
            all_options.append(("grpc.ssl_target_name_override", credentials.tls_server_name))
        channel = api.secure_channel(address, grpc.ssl_channel_credentials(*pems), all_options)
    else:
        channel = api.insecure_channel(address, all_options)
    if not credentials.api_key:
        return channel
    return _KeyedChannel(channel, ("authorization", f"Bearer {credentials.api_key}"))


class _KeyedChannel:
    """Adds a header to each call of a blocking or an async channel, and returns gRPC's own call.

    gRPC's call credentials need TLS and start a thread for each call, and its async interceptors
    pass every message through Python.
    """

    def __init__(self, channel: Any, header: _Header) -> None:
        self._channel = channel
        self._header = header

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._channel, name)
        if name not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return attribute
        return lambda *args, **kwargs: _KeyedMethod(attribute(*args, **kwargs), self._header)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()


class _KeyedMethod:
    def __init__(self, method: Any, header: _Header) -> None:
        self._method = method
        self._header = header

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Adds the header to the method's `future` and `with_call` forms too."""
        return partial(self._call, getattr(self._method, name))

    def _call(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metadata = (*(kwargs.pop("metadata", None) or ()), self._header)
        return call(*args, metadata=metadata, **kwargs)
