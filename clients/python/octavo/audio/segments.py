"""Turns the model's outputs for one window of audio into timed segments."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1.executor_pb2 import EncoderConfig
from octavo_api.v1.request_pb2 import GenerateRequest

# A model may write a timestamp even when it is asked for none.
_TIME = re.compile(r"<\|\d+\.\d+\|>")
MAX_PASSES = 8
# A shorter remainder is not transcribed: it holds no word, and Whisper would invent one.
_LEAST_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Segment:
    """The speech between two timestamps, or a whole window without them. Times are in seconds."""

    start: float
    end: float
    text: str
    # These include the timestamps, and leave out the end id.
    token_ids: list[int]
    # This is the mean over the whole output that the segment comes from.
    mean_logprob: float
    # This is the time at which the audio for that output began.
    offset: float


class ModelOutput(Protocol):
    """The parts of a request's result that segments are made from."""

    text: str
    logprobs: list[float]


class Clock(NamedTuple):
    """The token ids from `first_id` up are timestamps, one for each of the encoder's outputs."""

    first_id: int
    tick_seconds: float
    encoder: EncoderConfig


def spoken(text: str) -> str:
    return _TIME.sub("", text)


class Window:
    def __init__(self, request: GenerateRequest, start: float, end: float) -> None:
        self.request, self.start, self.end = request, start, end
        self.segments: list[Segment] = []
        self._num_passes = self._num_heard_ticks = 0

    def take_whole(self, output: ModelOutput, token_ids: list[int]) -> None:
        text, mean = spoken(output.text), _mean_logprob(output)
        self.segments.append(Segment(self.start, self.end, text, token_ids, mean, self.start))

    def take_timed(
        self, output: ModelOutput, token_ids: list[int], clock: Clock
    ) -> GenerateRequest | None:
        """Returns a request for the rest of the window, if the model stopped short of its end.

        Whisper leaves a segment open, or empty, when it doubts that the window holds all of it.
        """
        self._num_passes += 1
        offset = self.start + self._num_heard_ticks * clock.tick_seconds
        text, mean, last_tick = output.text, _mean_logprob(output), 0
        for ids in _split(token_ids, clock.first_id):
            ticks = [i - clock.first_id for i in ids if i >= clock.first_id]
            start, *closing = (min(offset + it * clock.tick_seconds, self.end) for it in ticks)
            unheard = self.end - offset - last_tick * clock.tick_seconds
            can_repeat = self._num_passes < MAX_PASSES and unheard >= _LEAST_SECONDS
            if last_tick and not closing and can_repeat:
                self._num_heard_ticks += last_tick
                return self._rest(clock.encoder)
            _, text = _cut(text, ticks[0] * clock.tick_seconds)
            own, text = _cut(text, ticks[1] * clock.tick_seconds) if closing else (text, "")
            if len(ids) > len(ticks):
                end = closing[0] if closing else self.end
                self.segments.append(Segment(start, end, own, ids, mean, offset))
            last_tick = ticks[-1]
        return None

    def _rest(self, encoder: EncoderConfig) -> GenerateRequest:
        request, features = GenerateRequest(), self.request.encoder.features
        request.CopyFrom(self.request)
        num_bytes = self._num_heard_ticks * (len(features) // encoder.max_tokens)
        request.encoder.features = features[num_bytes:] + bytes(num_bytes)
        if request.request_id:
            request.request_id += f"-pass{self._num_passes + 1}"
        return request


def _split(token_ids: list[int], first_time_id: int) -> list[list[int]]:
    """Splits an output into parts that start with a timestamp. All but the last end with one."""
    parts: list[list[int]] = []
    for token_id in token_ids:
        if not parts or (len(parts[-1]) > 1 and parts[-1][-1] >= first_time_id):
            parts.append([])
        parts[-1].append(token_id)
    return parts


def _cut(text: str, seconds: float) -> tuple[str, str]:
    before, found, after = text.partition(spelling := f"<|{seconds:.2f}|>")
    if not found:
        message = f"timestamps: the model's tokenizer does not write {spelling} as text"
        raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, message, "timestamps")
    return before, after


def _mean_logprob(output: ModelOutput) -> float:
    return sum(output.logprobs) / max(len(output.logprobs), 1)
