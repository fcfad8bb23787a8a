"""A request's failure, and its forms on the wire."""

from typing import Any, NoReturn

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from octavo_api.v1 import executor_pb2

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_DETAILS_KEY = "grpc-status-details-bin"
# A status travels in headers, which clients cap at 8 KiB. Messages may quote the request.
_MAX_MESSAGE_CHARS = 400


class OctavoError(Exception):
    """A call failed. `code` is its gRPC status, and `field` the request field at fault."""

    def __init__(self, code: grpc.StatusCode, message: str, field: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.field = field

    @classmethod
    def invalid(cls, field: str, problem: str) -> "OctavoError":
        return cls(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}", field)

    @classmethod
    def from_proto(cls, error: executor_pb2.RequestError) -> "OctavoError":
        return _typed(_CODES[error.code], error.message, error.field)

    @classmethod
    def from_rpc(cls, error: grpc.RpcError) -> "OctavoError":
        field = ""
        for key, value in tuple(error.trailing_metadata() or ()):  # type: ignore[misc]
            if key == _DETAILS_KEY:  # type: ignore[has-type]
                field = _violated_field(status_pb2.Status.FromString(value))  # type: ignore[has-type]
        return _typed(error.code(), error.details() or error.code().name, field)

    def to_proto(self) -> executor_pb2.RequestError:
        return executor_pb2.RequestError(
            code=self.code.value[0], message=self.message[:_MAX_MESSAGE_CHARS], field=self.field
        )

    async def abort(self, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
        status = status_pb2.Status(code=self.code.value[0])
        status.message = self.message[:_MAX_MESSAGE_CHARS]
        if self.field:
            violations = error_details_pb2.BadRequest()
            violations.field_violations.add(field=self.field)
            detail = any_pb2.Any()
            detail.Pack(violations)
            status.details.append(detail)
        wire = rpc_status.to_status(status)
        await context.abort(wire.code, wire.details, wire.trailing_metadata)


class PeftTaskNotCachedException(OctavoError):
    """No adapter is registered under the request's name or task id."""


class LoraCacheFullException(OctavoError):
    """The adapter can never fit the caches. A cache that is only busy makes a request wait."""


def _typed(code: grpc.StatusCode, message: str, field: str) -> OctavoError:
    kinds = {
        (grpc.StatusCode.NOT_FOUND, "lora"): PeftTaskNotCachedException,
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "lora"): LoraCacheFullException,
    }
    return kinds.get((code, field), OctavoError)(code, message, field)


def _violated_field(status: Any) -> str:
    violations = error_details_pb2.BadRequest()
    for detail in status.details:
        if detail.Unpack(violations) and violations.field_violations:
            return str(violations.field_violations[0].field)
    return ""
