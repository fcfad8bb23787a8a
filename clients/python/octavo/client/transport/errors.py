"""Turns gRPC's errors into OctavoError, with advice for the usual mistakes in an address."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from octavo_api.errors import OctavoError
from octavo_api.settings.core import DEFAULT_PORT
from octavo_api.v1.executor_pb2 import ERROR_REASON_UNREACHABLE

USE_GRPC_ADDRESS = f"Give the scheduler's gRPC address, such as 127.0.0.1:{DEFAULT_PORT}."
# gRPC tells a failure to connect from a lost connection only in its message, so this is the one
# place that reads it. The group captures the address and the cause.
_UNREACHABLE = re.compile(r"failed to connect to all addresses; last error: \w+: (?:ipv[46]:)?(.*)")


@contextmanager
def octavo_errors() -> Iterator[None]:
    """Raises an OctavoError in place of any gRPC error from the block.

    If no connection could be made, its `reason` is ERROR_REASON_UNREACHABLE.
    """
    try:
        yield
    except grpc.RpcError as error:
        failure = OctavoError.from_rpc(error)
        if unreachable := _UNREACHABLE.match(failure.message):
            message = f"cannot reach a server at {unreachable[1]}. `octavo serve MODEL` starts one."
            if "http1.x server" in failure.message:
                address = unreachable[1].partition(": ")[0]
                message = f"{address} speaks HTTP, as a gateway does. {USE_GRPC_ADDRESS}"
            failure = OctavoError(failure.code, message, reason=ERROR_REASON_UNREACHABLE)
        elif failure.code == grpc.StatusCode.UNIMPLEMENTED:
            message = "the server lacks this call; is the address a worker's, not a scheduler's?"
            failure = OctavoError(failure.code, message)
        raise failure from None
