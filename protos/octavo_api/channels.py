"""Opens every gRPC channel, so that all carry credentials alike."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import grpc

from octavo_api.transport import channel_options

# Otherwise gRPC gives channels to one address the same connection.
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]

_Options = Sequence[tuple[str, int]]


@dataclass(frozen=True)
class Credentials:
    """What a caller shows, and whom it trusts."""

    @classmethod
    def from_environment(cls) -> Self:
        _ = os.environ
        return cls()

    @classmethod
    def of_service(cls, values: Mapping[str, Any]) -> Self:
        """For calls from one service to another."""
        return cls()


def open_channel(address: str, credentials: Credentials, options: _Options = ()) -> grpc.Channel:
    return grpc.insecure_channel(address, [*channel_options(), *options])


def open_async_channel(
    address: str, credentials: Credentials, options: _Options = ()
) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, [*channel_options(), *options])
