"""One request's output, from the worker's tokens to the client's responses."""

from array import array
from collections.abc import Callable

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from scheduler_service.batching.sequence import Sequence
from scheduler_service.requests.served_model import ServedModel
from scheduler_service.requests.text_stream import Detokenizer, TextStream


class Generation:
    """Output gathers here until the client's handler takes it, so no step waits for a reader.

    What gathers is bounded by the request's own max_tokens.
    """

    def __init__(
        self, request: pb.GenerateRequest, model: ServedModel, on_news: Callable[[], None]
    ) -> None:
        self.has_ended = False
        self.error: OctavoError | None = None
        # Stops whatever is working on the request. Its setter may rely on one call at most.
        self.on_end: Callable[[], object] = lambda: None
        self._on_news = on_news
        self._model = model
        self._stops = tuple(request.stop)
        self._stop_ids = frozenset(request.stop_token_ids)
        self._end_ids = frozenset() if request.ignore_eos else model.end_token_ids
        self._is_chat = request.prompt.HasField("chat")
        self._wants_logprobs = request.logprobs
        self._sequence: Sequence | None = None
        self._text_stream: TextStream | None = None
        self._max_tokens = 0
        self._num_output_tokens = 0
        self._finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._unsent_ids = array("i")
        self._unsent_logprobs = array("f")
        self._unsent_text = ""

    def begin(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._max_tokens = sequence.max_len - sequence.num_prompt_tokens
        if self._model.tokenizer:
            # A reply is a text of its own, and a completion continues its prompt's.
            preceding = () if self._is_chat else sequence.token_ids
            self._text_stream = TextStream(
                Detokenizer(self._model.tokenizer, preceding), self._stops
            )

    def accept(self, token_ids: list[int], logprobs: list[float]) -> None:
        """Takes one step's tokens. Those after an ending are dropped."""
        for token_id, logprob in zip(token_ids, logprobs, strict=True):
            self._unsent_ids.append(token_id)
            if self._wants_logprobs:
                self._unsent_logprobs.append(logprob)
            self._num_output_tokens += 1
            if token_id in self._end_ids:
                return self.finish(pb.FINISH_REASON_END_ID)
            if token_id in self._stop_ids:
                return self.finish(pb.FINISH_REASON_STOP)
            if self._text_stream:
                self._unsent_text += self._text_stream.push(token_id)
                if self._text_stream.has_stopped:
                    return self.finish(pb.FINISH_REASON_STOP)
            if self._num_output_tokens == self._max_tokens:
                return self.finish(pb.FINISH_REASON_LENGTH)
        return self._on_news()

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        if not self.has_ended:
            self._finish_reason = reason
            if self._text_stream:
                self._unsent_text += self._text_stream.flush()
            self._end()

    def fail(self, error: OctavoError) -> None:
        if not self.has_ended:
            self.error = error
            self._end()

    @property
    def has_response(self) -> bool:
        return bool(self._unsent_ids or self._finish_reason)

    def take_response(self, response: pb.GenerateResponse) -> None:
        """Moves all unsent output into the response."""
        response.token_ids.extend(self._unsent_ids)
        del self._unsent_ids[:]
        if self._unsent_text:
            response.text, self._unsent_text = self._unsent_text, ""
        if self._wants_logprobs:
            response.logprobs.extend(self._unsent_logprobs)
            del self._unsent_logprobs[:]
        if self._finish_reason:
            response.finish_reason = self._finish_reason
            response.usage.num_output_tokens = self._num_output_tokens
            if self._sequence:
                response.usage.num_prompt_tokens = self._sequence.num_prompt_tokens
                response.usage.num_cached_tokens = self._sequence.num_cached_tokens or 0

    def _end(self) -> None:
        self.has_ended = True
        self.on_end()
        self._on_news()
