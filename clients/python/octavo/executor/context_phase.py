"""What a context-only request leaves for a generation-only one."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from octavo.executor.errors import ExecutorError
from octavo_api.v1 import request_pb2

_STATE = struct.Struct("<f")  # the first token's log-probability


@dataclass(slots=True)
class ContextPhaseParams:
    first_gen_tokens: Sequence[int]
    req_id: int  # names the held blocks, and is not the Executor's id of the request
    opaque_state: bytes
    draft_tokens: Sequence[int] | None = None

    @classmethod
    def from_proto(cls, params: request_pb2.ContextPhaseParams) -> Self:
        return cls([params.first_token_id], params.hold_id, _STATE.pack(params.first_logprob))

    def to_proto(self) -> request_pb2.ContextPhaseParams:
        try:
            (token_id,), (logprob,) = self.first_gen_tokens, _STATE.unpack(self.opaque_state)
            return request_pb2.ContextPhaseParams(
                first_token_id=token_id, first_logprob=logprob, hold_id=self.req_id
            )
        except (TypeError, ValueError, struct.error):
            problem = "must be as a context-only request's result had them"
            raise ExecutorError.invalid("context_phase_params", problem) from None
