"""Follows a model's reasoning through its output tokens, to count them and to keep to a budget.

All of its state follows from the tokens, so a resumed or moved sequence has nothing to restore.
"""

from codecs import getincrementaldecoder
from collections.abc import Sequence

from octavo_api.v1 import request_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.limits import MAX_MARKER_BYTES
from scheduler_service.model.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


def reasoning_state(
    request: request_pb2.GenerateRequest, prompt: Sequence[int], tokenizer: Tokenizer
) -> pb.ReasoningState.ValueType:
    """Says how the output starts. A chat template may open the reasoning, or close it unused."""
    config, chat = request.reasoning, request.prompt.chat
    if chat.continue_last_message and chat.messages:
        last = chat.messages[-1]
        text = last.content + "".join(part.text for part in last.parts)
        is_open = text.rfind(config.opening) > text.rfind(config.closing)
        return pb.REASONING_STATE_OPEN if is_open else pb.REASONING_STATE_CLOSED
    known = [token_id for token_id in prompt[-MAX_MARKER_BYTES:] if token_id < tokenizer.num_ids]
    end = tokenizer.decode(known).rstrip()
    if end.endswith(config.opening):
        return pb.REASONING_STATE_OPEN
    return (
        pb.REASONING_STATE_CLOSED if end.endswith(config.closing) else pb.REASONING_STATE_MAY_OPEN
    )


class ReasoningTracker:
    """Follows one sequence. A shallow copy is independent of the original."""

    def __init__(
        self, request: request_pb2.GenerateRequest, prompt: Sequence[int], tokenizer: Tokenizer
    ) -> None:
        config = request.reasoning
        self.first_state = state = reasoning_state(request, prompt, tokenizer)
        self.num_tokens = 0
        self._config, self._state, self._tokenizer = config, state, tokenizer
        self._opening, self._closing = config.opening.encode(), config.closing.encode()
        self._max_tokens = config.max_tokens if config.HasField("max_tokens") else None
        self._may_reopen = config.may_reopen
        # These are the latest bytes of the output, in which a marker may have begun.
        self._tail = b""

    @property
    def is_watching(self) -> bool:
        """Whether a later token could still open the reasoning, or belong to it."""
        return self._state != pb.REASONING_STATE_CLOSED or self._may_reopen

    def push(self, token_id: int) -> None:
        if not self.is_watching:
            return
        state = self._state
        text = self._tail + self._tokenizer.bytes_of(token_id)
        if state == pb.REASONING_STATE_OPEN:
            if self._closing in text:
                self._state, text = pb.REASONING_STATE_CLOSED, b""
            elif self.num_tokens != self._max_tokens:
                self.num_tokens += 1
        elif self._may_reopen:
            if self._opening in text:
                self._state, text = pb.REASONING_STATE_OPEN, b""
        elif (text := text.lstrip()).startswith(self._opening):
            self._state = pb.REASONING_STATE_OPEN
        elif not self._opening.startswith(text):
            self._state = pb.REASONING_STATE_CLOSED
        self._tail = text[-MAX_MARKER_BYTES:]

    @property
    def must_close(self) -> bool:
        """Whether the budget is spent. A character that spans tokens is finished first."""
        if self.num_tokens != self._max_tokens or self._state != pb.REASONING_STATE_OPEN:
            return False
        decoder = getincrementaldecoder("utf-8")(errors="ignore")
        decoder.decode(self._tail[-_MAX_CHARACTER_BYTES:])
        return not decoder.getstate()[0]

    def closing_ids(self) -> Sequence[int]:
        text = self._config.closing + self._config.forced_start
        return self._tokenizer.encode(text, add_special_tokens=False)
