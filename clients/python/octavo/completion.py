"""What a request returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from octavo_api.v1 import executor_pb2 as pb

FinishReason = Literal["end_id", "stop", "length", "cancelled"]

_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_END_ID: "end_id",
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_CANCELLED: "cancelled",
}


@dataclass(frozen=True, slots=True)
class Usage:
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int


@dataclass(slots=True)
class Completion:
    """A whole output, or a piece of a stream. Only the last piece has a reason and a usage."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None

    @classmethod
    def from_proto(cls, response: pb.GenerateResponse) -> "Completion":
        piece = cls(response.text, response.token_ids[:], response.logprobs[:])
        if response.finish_reason:
            usage = response.usage
            piece.finish_reason = _REASONS[response.finish_reason]
            piece.usage = Usage(
                usage.num_prompt_tokens, usage.num_cached_tokens, usage.num_output_tokens
            )
        return piece

    @classmethod
    def join(cls, pieces: Sequence["Completion"]) -> "Completion":
        return cls(
            "".join(piece.text for piece in pieces),
            [token_id for piece in pieces for token_id in piece.token_ids],
            [logprob for piece in pieces for logprob in piece.logprobs],
            pieces[-1].finish_reason,
            pieces[-1].usage,
        )
