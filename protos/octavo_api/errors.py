"""The error of a failed call, and its encodings in gRPC statuses and multiplexed streams."""

from typing import Any, NoReturn, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from octavo_api.v1 import executor_pb2, usage_pb2

_Reason: TypeAlias = executor_pb2.ErrorReason.ValueType
_NO_REASON = executor_pb2.ERROR_REASON_UNSPECIFIED
_REASONS = dict(executor_pb2.ErrorReason.items())
_REASON_DOMAIN = "octavo"
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_DETAILS_KEY = "grpc-status-details-bin"
# A status travels in headers, which clients cap at 8 KiB. Messages may quote the request.
_MAX_MESSAGE_CHARS = 400


class OctavoError(Exception):
    """A call failed. `code` is its gRPC status, and `field` the request field at fault.

    `reason` is an ErrorReason, which tells apart some failures that share a code.
    `rate_limits` is set if a tenant's limit for each minute refused the request.
    """

    rate_limits: usage_pb2.RateLimits | None = None
    # If one prompt of a batch is at fault, this is its place. Only a multiplexed stream carries it.
    prompt_index = 0

    def __init__(
        self, code: grpc.StatusCode, message: str, field: str = "", reason: _Reason = _NO_REASON
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.field = field
        self.reason = reason

    @classmethod
    def invalid(cls, field: str, problem: str) -> "OctavoError":
        return cls(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}", field)

    @classmethod
    def too_long(cls, field: str, problem: str) -> "OctavoError":
        """Refuses a request that does not fit the model's context or its encoder."""
        error = cls.invalid(field, problem)
        error.reason = executor_pb2.ERROR_REASON_CONTEXT_LENGTH_EXCEEDED
        return error

    @classmethod
    def from_proto(cls, error: executor_pb2.RequestError) -> "OctavoError":
        failure = _typed(_CODES[error.code], error.message, error.field, error.reason)
        failure.rate_limits = error.rate_limits if error.HasField("rate_limits") else None
        failure.prompt_index = error.prompt_index
        return failure

    @classmethod
    def from_rpc(cls, error: grpc.RpcError) -> "OctavoError":
        field, reason, limits = "", _NO_REASON, None
        for key, value in tuple(error.trailing_metadata() or ()):  # type: ignore[misc]
            if key == _DETAILS_KEY:  # type: ignore[has-type]
                field, reason, limits = _read_details(status_pb2.Status.FromString(value))  # type: ignore[has-type]
        message = error.details() or error.code().name
        # gRPC tells of a failure to connect only in its text, so it gets a typed reason here.
        if error.code() == grpc.StatusCode.UNAVAILABLE and message.startswith("failed to connect"):
            reason = executor_pb2.ERROR_REASON_UNREACHABLE
        failure = _typed(error.code(), message, field, reason)
        failure.rate_limits = limits
        return failure

    def to_proto(self) -> executor_pb2.RequestError:
        return executor_pb2.RequestError(
            code=self.code.value[0],
            message=self.message[:_MAX_MESSAGE_CHARS],
            field=self.field,
            reason=self.reason,
            rate_limits=self.rate_limits,
            prompt_index=self.prompt_index,
        )

    async def abort(self, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
        status = status_pb2.Status(code=self.code.value[0])
        status.message = self.message[:_MAX_MESSAGE_CHARS]
        if self.field:
            violations = error_details_pb2.BadRequest()
            violations.field_violations.add(field=self.field)
            status.details.add().Pack(violations)
        if self.reason:
            name = executor_pb2.ErrorReason.Name(self.reason)
            info = error_details_pb2.ErrorInfo(reason=name, domain=_REASON_DOMAIN)
            status.details.add().Pack(info)
        if self.rate_limits:
            retry = error_details_pb2.RetryInfo()
            retry.retry_delay.FromNanoseconds(round(1e9 * self.rate_limits.retry_seconds))
            status.details.add().Pack(retry)
            status.details.add().Pack(self.rate_limits)
        wire = rpc_status.to_status(status)
        await context.abort(wire.code, wire.details, wire.trailing_metadata)


class PeftTaskNotCachedException(OctavoError):
    """No adapter is registered under the request's name or task id."""


class LoraCacheFullException(OctavoError):
    """The adapter can never fit the caches. A cache that is only busy makes a request wait."""


def _typed(code: grpc.StatusCode, message: str, field: str, reason: _Reason) -> OctavoError:
    kinds = {
        (grpc.StatusCode.NOT_FOUND, "lora"): PeftTaskNotCachedException,
        (grpc.StatusCode.RESOURCE_EXHAUSTED, "lora"): LoraCacheFullException,
    }
    return kinds.get((code, field), OctavoError)(code, message, field, reason)


def _read_details(status: Any) -> tuple[str, _Reason, usage_pb2.RateLimits | None]:
    """Returns the field at fault, the reason and the state of the rate limits."""
    limits = usage_pb2.RateLimits()
    violations, info = error_details_pb2.BadRequest(), error_details_pb2.ErrorInfo()
    for detail in status.details:
        detail.Unpack(violations)
        detail.Unpack(info)
        detail.Unpack(limits)
    field = violations.field_violations[0].field if violations.field_violations else ""
    return field, _REASONS.get(info.reason, _NO_REASON), limits if limits.ByteSize() else None
