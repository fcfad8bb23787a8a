"""The output of one sequence: its tokens, its text and the conditions that stop it."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.limits import MAX_WORD_TOKENS
from octavo_api.wire.multiplex import NewTokens
from scheduler_service.model.served_model import ServedModel
from scheduler_service.output.reasoning import ReasoningTracker
from scheduler_service.output.text_stream import Detokenizer, TextStream

# OpenAI gives this log-probability to a token that could not have been chosen.
_NEVER = -9999.0
# A token and its text add about this much to a response.
PLAIN_TOKEN_BYTES = 16


class Details(NamedTuple):
    """The facts about a token that a request may ask for besides its log-probability."""

    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()
    normalized_logprob: float | None = None


def end_ids_of(request: request_pb2.GenerateRequest, model: ServedModel) -> frozenset[int]:
    if request.HasField("end_id"):
        return frozenset([request.end_id])
    return frozenset() if request.ignore_eos else model.end_token_ids


def bytes_per_token(config: request_pb2.OutputConfig) -> int:
    """Estimates how many bytes one token adds to a response."""
    return PLAIN_TOKEN_BYTES + 8 * config.top_logprobs


class LogprobQueue:
    """Holds the log-probabilities that have not been sent to the client yet."""

    def __init__(self, width: int) -> None:
        self.values, self.top_ids, self.top_values = array("f"), array("i"), array("f")
        self.width = width

    def copy(self) -> "LogprobQueue":
        fork = LogprobQueue(self.width)
        fork.values, fork.top_ids = self.values[:], self.top_ids[:]
        fork.top_values = self.top_values[:]
        return fork

    def move(self, count: int, message: pb.Logprobs) -> None:
        message.SetInParent()
        message.values.extend(self.values[:count])
        del self.values[:count]
        if count := count * self.width:
            message.top_ids.extend(self.top_ids[:count])
            message.top_values.extend(self.top_values[:count])
            del self.top_ids[:count], self.top_values[:count]


class Output:
    """Buffers a sequence's output until its RPC handler takes it, so no step waits for a client."""

    def __init__(
        self,
        request: request_pb2.GenerateRequest,
        model: ServedModel,
        prompt: Sequence[int],
        max_tokens: int,
    ) -> None:
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self.num_tokens = 0
        self._min_tokens, self._max_tokens = request.sampling.min_tokens, max_tokens
        self._end_ids = end_ids_of(request, model)
        self._ending_ids = self._end_ids.union(request.stop_token_ids)
        # The stop words are keyed by their last token.
        self._stop_words: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        for word in request.stop_words:
            self._stop_words[word.ids[-1]].append(tuple(word.ids))
        self._latest = tuple(prompt[-MAX_WORD_TOKENS:]) if self._stop_words else ()
        self._includes_stop = request.output.include_stop
        self._text_stream = None
        self._plain_text_of: Callable[[int], str | None] = lambda _: ""
        self._stop_starts: frozenset[str] = frozenset()
        if model.tokenizer:
            # A chat reply starts a new text, while a completion continues the prompt's text.
            is_reply = request.prompt.HasField("chat")
            preceding = () if is_reply and not request.prompt.chat.continue_last_message else prompt
            if model.encoder and not request.encoder.WhichOneof("kind"):
                preceding = ()
            shown_ids = frozenset(request.output.shown_token_ids)
            if request.output.keep_special_tokens:
                shown_ids = model.tokenizer.special_ids
            detokenizer = Detokenizer(model.tokenizer, preceding, shown_ids)
            self._text_stream = TextStream(
                detokenizer, tuple(request.stop), self._min_tokens, self._includes_stop
            )
            self._plain_text_of = model.tokenizer.plain_text_of
            self._stop_starts = self._text_stream.first_characters
        self.reasoning: ReasoningTracker | None = None
        if model.tokenizer and request.HasField("reasoning"):
            self.reasoning = ReasoningTracker(request, prompt, model.tokenizer)
        self._token_ids = array("i")
        self._num_sent = 0
        self._unsent_text = ""
        self._logprobs = None
        if request.output.logprobs:
            self._logprobs = LogprobQueue(request.output.top_logprobs)
        self._cumulative_logprob = 0.0

    def copy(self) -> "Output":
        fork = copy(self)
        fork._token_ids = self._token_ids[:]
        fork._logprobs = self._logprobs and self._logprobs.copy()
        fork._text_stream = self._text_stream and self._text_stream.copy()
        fork.reasoning = copy(self.reasoning)
        return fork

    def push(self, token_id: int, logprob: float, details: Details | None) -> None:
        self._token_ids.append(token_id)
        self.num_tokens += 1
        if self._logprobs:
            self._push_logprob(self._logprobs, logprob, details or Details())
        if token_id in self._ending_ids:
            reason = pb.FINISH_REASON_END_ID if token_id in self._end_ids else pb.FINISH_REASON_STOP
            return self._finish_with(token_id, reason)
        if self.reasoning:
            self.reasoning.push(token_id)
        if self._text_stream:
            self._unsent_text += self._text_stream.push(token_id)
            if self._text_stream.matched_stop:
                return self.finish(pb.FINISH_REASON_STOP)
        if self._stop_words:
            self._latest = latest = (*self._latest[1 - MAX_WORD_TOKENS :], token_id)
            words = self._stop_words.get(token_id, ()) if self.num_tokens > self._min_tokens else ()
            if any(latest[-len(word) :] == word for word in words):
                return self.finish(pb.FINISH_REASON_STOP)
        if self.num_tokens == self._max_tokens:
            self.finish(pb.FINISH_REASON_LENGTH)
        return None

    @property
    def takes_plain_tokens(self) -> bool:
        """Whether `push_plain` may be called. Only `push` changes this."""
        if self._logprobs or self._stop_words or (self.reasoning and self.reasoning.is_watching):
            return False
        return not self._text_stream or self._text_stream.is_settled

    def push_plain(self, token_id: int) -> bool:
        """Takes a token that only adds its own text, as most do. For any other, returns False."""
        text = self._plain_text_of(token_id)
        if text is None or token_id in self._ending_ids or self.num_tokens + 1 == self._max_tokens:
            return False
        if self._stop_starts and not self._stop_starts.isdisjoint(text):
            return False
        self._token_ids.append(token_id)
        self.num_tokens += 1
        self._unsent_text += text
        return True

    def close_reasoning(self) -> Sequence[int]:
        """Ends the reasoning if its budget is spent, and returns the tokens that were added."""
        if not (self.reasoning and self.reasoning.must_close):
            return ()
        token_ids, width = self.reasoning.closing_ids(), self._logprobs and self._logprobs.width
        for token_id in token_ids:
            if not self.finish_reason:
                top_ids = [token_id, *(it for it in range(width or 0) if it != token_id)]
                self.push(token_id, 0.0, Details(top_ids, [0.0, *[_NEVER] * len(top_ids)]))
        return token_ids

    def replay(self, received: request_pb2.ResumedSequence) -> None:
        """Replays the tokens that a resuming client has, and keeps only the text that it lacks."""
        for token_id in received.token_ids:
            if self.finish_reason:
                raise OctavoError.invalid("resume.sequences", "one has tokens past its end")
            self.push(token_id, 0.0, None)
        if received.has_ended:
            self.finish(pb.FINISH_REASON_CANCELLED)
        self._num_sent = len(self._token_ids)
        self._logprobs = self._logprobs and LogprobQueue(self._logprobs.width)
        self._cumulative_logprob = received.cumulative_logprob
        text, count = self._unsent_text.encode(), received.num_text_bytes
        self._unsent_text = text[count:].decode(errors="ignore")
        if count + len(self._unsent_text.encode()) != len(text):
            raise OctavoError.invalid("resume.sequences", "num_text_bytes does not fit token_ids")

    def count_as_sent(self, received: request_pb2.ResumedSequence) -> None:
        """Takes the place of `replay` when a resumed request ends before it has restarted."""
        self._token_ids = array("i", received.token_ids)
        self.num_tokens = self._num_sent = len(received.token_ids)
        self._cumulative_logprob = received.cumulative_logprob
        if received.has_ended:
            self.finish_reason = pb.FINISH_REASON_CANCELLED

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        if not self.finish_reason:
            self.finish_reason = reason
            if self._text_stream:
                self._unsent_text += self._text_stream.flush()

    @property
    def num_unsent(self) -> int:
        return self.num_tokens - self._num_sent

    @property
    def sent_token_ids(self) -> Sequence[int]:
        return self._token_ids[: self._num_sent]

    @property
    def has_output(self) -> bool:
        return bool(self.num_unsent or self._unsent_text or self.finish_reason)

    def take_tokens(self, max_tokens: int) -> NewTokens | None:
        """Takes all the unsent tokens and their text, if there are from 1 to `max_tokens`."""
        if not 0 < self.num_tokens - self._num_sent <= max_tokens:
            return None
        row = self._token_ids[self._num_sent :].tolist(), self._unsent_text
        self._num_sent, self._unsent_text = self.num_tokens, ""
        return row

    def move(self, message: pb.SequenceOutput, max_tokens: int) -> None:
        """Moves unsent tokens into the message. The text and finish reason go with the last one."""
        token_ids = self._token_ids[self._num_sent : self._num_sent + max_tokens]
        message.token_ids.extend(token_ids)
        self._num_sent += len(token_ids)
        if self._logprobs:
            self._logprobs.move(max_tokens, message.logprobs)
            message.cumulative_logprob = self._cumulative_logprob
        if self._num_sent < self.num_tokens:
            return
        if self._unsent_text:
            message.text, self._unsent_text = self._unsent_text, ""
        if self.finish_reason:
            message.finish_reason = self.finish_reason
            if self._text_stream and self.finish_reason == pb.FINISH_REASON_STOP:
                message.stop_string = self._text_stream.matched_stop

    def _finish_with(self, token_id: int, reason: pb.FinishReason.ValueType) -> None:
        if self._includes_stop and self._text_stream:
            self._unsent_text += self._text_stream.push(token_id)
        self.finish(reason)

    def _push_logprob(self, queue: LogprobQueue, logprob: float, details: Details) -> None:
        self._cumulative_logprob += logprob
        normalized = details.normalized_logprob
        queue.values.append(logprob if normalized is None else normalized)
        queue.top_ids.extend(details.top_ids[: queue.width])
        queue.top_values.extend(details.top_logprobs[: queue.width])
