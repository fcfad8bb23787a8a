"""What a request returns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from octavo_api.v1 import kv_pb2, request_pb2
from octavo_api.v1 import response_pb2 as pb

FinishReason = Literal["end_id", "stop", "length", "cancelled", "timed_out", "no_token_allowed"]
Logits = NDArray[np.float32]

_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_END_ID: "end_id",
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_CANCELLED: "cancelled",
    pb.FINISH_REASON_TIMED_OUT: "timed_out",
    pb.FINISH_REASON_NO_TOKEN_ALLOWED: "no_token_allowed",
}


@dataclass(frozen=True, slots=True)
class Usage:
    """A request's token counts. Cached tokens are those that the prefix cache supplied."""

    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    num_encoder_tokens: int = 0
    num_cached_encoder_tokens: int = 0
    num_reasoning_tokens: int = 0


@dataclass(slots=True)
class Completion:
    """A sequence's whole output, or one piece of it when the request is streamed.

    Only a sequence's last piece has a `finish_reason`, and only the request's last piece has a
    `usage`. A piece with a `beam_score` holds the whole beam so far, and replaces the earlier
    pieces with the same `index`.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    index: int = 0
    # For each token, this maps the likeliest ids to their log-probabilities, likeliest first.
    top_logprobs: Sequence[dict[int, float]] = ()
    cumulative_logprob: float = 0.0
    beam_score: float | None = None
    generation_logits: Logits | None = field(default=None, compare=False)  # [tokens, vocabulary]

    # These belong to the request, and come with sequence 0.
    prompt_token_ids: Sequence[int] = ()
    # The prompt's first token has no log-probability, so these start at the second.
    prompt_logprobs: Sequence[float] = ()
    prompt_top_logprobs: Sequence[dict[int, float]] = ()
    context_logits: Logits | None = field(default=None, compare=False)  # [tokens, vocabulary]
    encoder_output: Logits | None = field(default=None, compare=False)  # [tokens, hidden size]
    embedding: Logits | None = field(default=None, compare=False)
    scores: Logits | None = field(default=None, compare=False)  # [labels]
    # These three arrive with `usage`.
    metrics: pb.RequestMetrics | None = None
    kv_cache: kv_pb2.KvCacheResult | None = None
    context_phase_params: request_pb2.ContextPhaseParams | None = None
    client_id: int | None = None
    # This is the version of the adapter that answered. In a stream, the first piece has it.
    adapter_digest: str = field(default="", compare=False)
    # On a whole result, these are the request's other sequences or beams.
    others: Sequence["Completion"] = ()
    # This is the stop string that ended the sequence, if one did.
    stop_string: str = field(default="", compare=False)

    @property
    def sequences(self) -> list["Completion"]:
        """All the sequences or beams of a whole result, starting with this one."""
        return [self, *self.others]

    @classmethod
    def split(cls, response: pb.GenerateResponse) -> list["Completion"]:
        """Converts a response into one piece for each sequence that it has output for."""
        pieces = {output.index: _piece(output) for output in response.outputs}
        if response.prompt_token_ids or response.HasField("prompt_logprobs"):
            first = pieces.setdefault(0, cls())
            first.prompt_token_ids = response.prompt_token_ids[:]
            first.prompt_logprobs = response.prompt_logprobs.values[:]
            first.prompt_top_logprobs = _top_logprobs(response.prompt_logprobs)
        for chunk in response.logits:
            piece = pieces.setdefault(chunk.index, cls(index=chunk.index))
            name = "generation_logits" if chunk.HasField("index") else "context_logits"
            rows = np.frombuffer(chunk.data, "<f4").reshape(chunk.num_rows, -1)
            setattr(piece, name, _stack([getattr(piece, name), rows]))
        for chunk in response.encoder_output:
            first = pieces.setdefault(0, cls())
            rows = np.frombuffer(chunk.data, "<f4").reshape(chunk.num_rows, -1)
            first.encoder_output = _stack([first.encoder_output, rows])
        if response.embedding:
            pieces.setdefault(0, cls()).embedding = np.frombuffer(response.embedding, "<f4").copy()
        if response.scores:
            pieces.setdefault(0, cls()).scores = np.frombuffer(response.scores, "<f4").copy()
        result = list(pieces.values()) or [cls()]
        if response.HasField("usage"):
            usage = response.usage
            result[-1].usage = Usage(
                usage.num_prompt_tokens,
                usage.num_cached_tokens,
                usage.num_output_tokens,
                usage.num_encoder_tokens,
                usage.num_cached_encoder_tokens,
                usage.num_reasoning_tokens,
            )
            result[-1].metrics = response.metrics if response.HasField("metrics") else None
            result[-1].kv_cache = response.kv_cache if response.HasField("kv_cache") else None
            if response.HasField("context_phase_params"):
                result[-1].context_phase_params = response.context_phase_params
        result[0].adapter_digest = response.origin.adapter_digest
        if response.HasField("client_id"):
            for piece in result:
                piece.client_id = response.client_id
        return result

    @classmethod
    def join(cls, pieces: Sequence["Completion"]) -> "Completion":
        """Joins a request's pieces into its first sequence, with the rest in `others`."""
        by_index = defaultdict(list)
        for piece in pieces:
            by_index[piece.index].append(piece)
        first, *others = (_join_sequence(by_index[index]) for index in sorted(by_index))
        first.usage, first.metrics, first.others = pieces[-1].usage, pieces[-1].metrics, others
        first.kv_cache = pieces[-1].kv_cache
        first.context_phase_params = pieces[-1].context_phase_params
        for sequence in first.sequences:
            sequence.adapter_digest = pieces[0].adapter_digest
        return first


def _piece(output: pb.SequenceOutput) -> Completion:
    piece = Completion(output.text, output.token_ids[:], index=output.index)
    piece.finish_reason = _REASONS.get(output.finish_reason)
    piece.stop_string = output.stop_string
    if output.HasField("logprobs"):
        piece.logprobs = output.logprobs.values[:]
        piece.top_logprobs = _top_logprobs(output.logprobs)
        piece.cumulative_logprob = output.cumulative_logprob
    if output.HasField("beam_score"):
        piece.beam_score = output.beam_score
    return piece


def _top_logprobs(logprobs: pb.Logprobs) -> list[dict[int, float]]:
    if not logprobs.top_ids:
        return []
    pairs = list(zip(logprobs.top_ids[:], logprobs.top_values[:], strict=True))
    width = len(pairs) // len(logprobs.values)
    return [dict(pairs[start : start + width]) for start in range(0, len(pairs), width)]


def _join_sequence(pieces: list[Completion]) -> Completion:
    parts = [piece for piece in pieces if piece.beam_score is not None][-1:] or pieces
    last = next((piece for piece in reversed(parts) if piece.finish_reason), parts[-1])
    return replace(
        last,
        text="".join(piece.text for piece in parts),
        token_ids=[token_id for piece in parts for token_id in piece.token_ids],
        logprobs=[logprob for piece in parts for logprob in piece.logprobs],
        top_logprobs=[top for piece in parts for top in piece.top_logprobs],
        generation_logits=_stack([piece.generation_logits for piece in pieces]),
        prompt_token_ids=[token_id for piece in pieces for token_id in piece.prompt_token_ids],
        prompt_logprobs=[logprob for piece in pieces for logprob in piece.prompt_logprobs],
        prompt_top_logprobs=[top for piece in pieces for top in piece.prompt_top_logprobs],
        context_logits=_stack([piece.context_logits for piece in pieces]),
        encoder_output=_stack([piece.encoder_output for piece in pieces]),
        embedding=next((piece.embedding for piece in pieces if piece.embedding is not None), None),
        scores=next((piece.scores for piece in pieces if piece.scores is not None), None),
        usage=None,
        metrics=None,
        kv_cache=None,
    )


def _stack(parts: list[Logits | None]) -> Logits | None:
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if present else None
