"""The messages of the multiplexed stream, for the asyncio client and the Executor alike."""

import grpc
import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.columns import pack_floats, unpack_floats
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from octavo_api.wire.multiplex import MAX_REQUEST_BYTES

_MAX_CAUSE_CHARS = 400


def check_size(request: GenerateRequest) -> None:
    """gRPC would end the whole stream over one message that is too large."""
    if request.ByteSize() > MAX_REQUEST_BYTES:
        message = f"prompt: the request exceeds the message limit of {MAX_MESSAGE_BYTES} bytes"
        raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "prompt")


class LogitsEdit:
    """A callback from the server, with logits that can be edited in place."""

    def __init__(self, tag: int, callback: pb.LogitsCallback) -> None:
        self.tag = tag
        self.token_ids = callback.token_ids[:]
        self.logits = unpack_floats(callback.logits).astype(np.float32)
        self._callback_id = callback.callback_id

    def answer(self, error: BaseException | None = None) -> pb.LogitsCallbackResult:
        result = pb.LogitsCallbackResult(tag=self.tag, callback_id=self._callback_id)
        if error is None:
            result.logits = pack_floats(self.logits)
        else:
            cause = f"{type(error).__name__}: {error}"[:_MAX_CAUSE_CHARS]
            # A lone surrogate, as from a file name, cannot go in a message.
            result.error = cause.encode(errors="replace").decode()
        return result
