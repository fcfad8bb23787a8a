"""The errors that the gateway sends to its clients."""

from collections.abc import Mapping
from typing import Any

import grpc

from octavo_api.auth.authenticator import CallerRefusedError
from octavo_api.errors import OctavoError
from octavo_api.v1.executor_pb2 import ERROR_REASON_CONTEXT_LENGTH_EXCEEDED

_Code = grpc.StatusCode
_STATUSES = {
    _Code.INVALID_ARGUMENT: 400,
    _Code.FAILED_PRECONDITION: 400,
    _Code.RESOURCE_EXHAUSTED: 400,
    _Code.PERMISSION_DENIED: 403,
    _Code.NOT_FOUND: 404,
    _Code.UNAVAILABLE: 503,
    _Code.DEADLINE_EXCEEDED: 504,
}
# The HTTP parameter is usually the last part of a gRPC field's path. These are the exceptions, by
# the path's first part.
_PARAMS = {"lora": "model", "prompt": "prompt"}
_RENAMED = {"num_sequences": "n"}
_MAX_PROBLEM_CHARS = 600


def is_unknown_adapter(error: OctavoError) -> bool:
    """Whether an error about an adapter says that it is unknown or invalid, or adapters are off."""
    return error.code in (_Code.NOT_FOUND, _Code.INVALID_ARGUMENT, _Code.FAILED_PRECONDITION)


class ApiError(Exception):
    """A refusal or a failure to send to the client. `param` names the field at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status, self.param, self.code = status, param, code
        # The message may quote the request.
        self.message = message[:_MAX_PROBLEM_CHARS]
        # These are the unsupported or misspelt fields that caused the error, for the log.
        self.refused_fields: list[str] = []
        super().__init__(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets the process that parses large bodies send the error to the gateway."""
        return type(self), (self.status, self.message), vars(self)

    @classmethod
    def invalid(cls, param: str, problem: str) -> "ApiError":
        return cls(400, f"{param}: {problem}", param)

    @classmethod
    def invalid_fields(cls, problems: Mapping[str, str], num_unlisted: int) -> "ApiError":
        errors = [cls.invalid(param, problem) for param, problem in problems.items()]
        lines = [error.message for error in errors]
        if num_unlisted:
            lines.append(f"and {num_unlisted} more")
        errors[0].message = "\n".join(lines)
        return errors[0]

    @classmethod
    def overloaded(cls, message: str) -> "ApiError":
        return cls(429, message, code="rate_limit_exceeded")

    @classmethod
    def no_model(cls, name: str) -> "ApiError":
        message = f"model: {name!r} is neither the served model nor an adapter; see /v1/models"
        return cls(404, message, "model", "model_not_found")

    @classmethod
    def from_grpc(cls, error: OctavoError, params: Mapping[str, str] | None = None) -> "ApiError":
        """Converts a scheduler's error. `params` maps gRPC fields to the HTTP request's names."""
        if error.code == _Code.RESOURCE_EXHAUSTED and not error.field:
            return cls.overloaded(error.message)
        if isinstance(error, CallerRefusedError):
            return cls(401, error.message, code="invalid_api_key")
        status = _STATUSES.get(error.code, 500)
        if not error.field:
            return cls(status, error.message)
        first, last = error.field.partition(".")[0], error.field.rpartition(".")[2]
        names = _PARAMS | dict(params or {})
        param = names.get(error.field) or names.get(first) or _RENAMED.get(last, last)
        problem = error.message.removeprefix(f"{error.field}: ")
        is_too_long = error.reason == ERROR_REASON_CONTEXT_LENGTH_EXCEEDED
        code = "context_length_exceeded" if is_too_long else None
        return cls(status, f"{param}: {problem}", param, code)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def openai_body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": self.message,
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": self.param,
                "code": self.code,
            }
        }
