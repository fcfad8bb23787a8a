"""What a request returns."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import numpy as np

from octavo.executor.enums import FinishReason
from octavo.executor.errors import ExecutorError
from octavo.executor.request import ContextPhaseParams
from octavo.executor.tensors import to_torch
from octavo_api.errors import OctavoError
from octavo_api.v1.response_pb2 import RequestMetrics

if TYPE_CHECKING:
    import torch


@dataclass(slots=True)
class TimingMetrics:
    """Times since 1970 on the server's clock. One is 0 if its event never happened."""

    arrival_time: timedelta
    first_scheduled_time: timedelta
    first_token_time: timedelta
    last_token_time: timedelta


@dataclass(slots=True)
class KvCacheMetrics:
    num_total_allocated_blocks: int
    num_reused_blocks: int
    num_missed_blocks: int
    num_new_allocated_blocks: int
    num_onboarded_blocks: int

    @property
    def kv_cache_hit_rate(self) -> float:
        return self.num_reused_blocks / max(self.num_reused_blocks + self.num_missed_blocks, 1)


@dataclass(slots=True)
class SpeculativeDecodingMetrics:
    total_draft_tokens: int
    total_accepted_draft_tokens: int

    @property
    def acceptance_rate(self) -> float:
        return self.total_accepted_draft_tokens / max(self.total_draft_tokens, 1)


@dataclass(slots=True)
class RequestPerfMetrics:
    timing_metrics: TimingMetrics
    kv_cache_metrics: KvCacheMetrics
    speculative_decoding: SpeculativeDecodingMetrics
    first_iter: int
    last_iter: int
    iter: int
    avg_decoded_tokens_per_iter: float
    num_preemptions: int

    @classmethod
    def from_proto(cls, metrics: RequestMetrics) -> Self:
        return cls(
            TimingMetrics(
                timedelta(seconds=metrics.arrival_time),
                timedelta(seconds=metrics.first_scheduled_time),
                timedelta(seconds=metrics.first_token_time),
                timedelta(seconds=metrics.last_token_time),
            ),
            KvCacheMetrics(
                metrics.num_allocated_blocks,
                metrics.num_reused_blocks,
                metrics.num_missed_blocks,
                metrics.num_new_blocks,
                metrics.num_onboarded_blocks,
            ),
            SpeculativeDecodingMetrics(metrics.num_draft_tokens, metrics.num_accepted_draft_tokens),
            first_iter=metrics.first_step,
            last_iter=metrics.last_step,
            iter=metrics.last_step,
            avg_decoded_tokens_per_iter=metrics.tokens_per_step,
            num_preemptions=metrics.num_preemptions,
        )


@dataclass(slots=True)
class Result:
    """A request's output. Each list has an entry for each beam, or one without beam search."""

    is_final: bool = False
    output_token_ids: list[list[int]] = field(default_factory=list)
    cum_log_probs: list[float] | None = None
    log_probs: list[list[float]] | None = None
    context_logits: "torch.Tensor | None" = None  # [prompt, vocabulary]
    # [beams, max_new_tokens, vocabulary], or if streaming [tokens, beams, vocabulary]
    generation_logits: "torch.Tensor | None" = None
    encoder_output: "torch.Tensor | None" = None  # [encoder's tokens, hidden size]
    finish_reasons: list[FinishReason] = field(default_factory=list)
    sequence_index: int = 0
    is_sequence_final: bool = False
    request_perf_metrics: RequestPerfMetrics | None = None
    pad_id: int = -1
    # This is None if nothing was pinned.
    pin_id: int | None = None
    # This has a list of block ids for each cache group.
    cache_block_ids: list[list[int]] | None = None
    # Only the result of a context-only request has these.
    context_phase_params: ContextPhaseParams | None = None
    # This is the version of the adapter that answered, and is empty for the base model.
    adapter_digest: str = ""

    @property
    def output_ids(self) -> "torch.Tensor":
        """`output_token_ids` as an int32 tensor [beams, longest], padded with `pad_id`."""
        beams = self.output_token_ids
        ids = np.full((len(beams), max(map(len, beams), default=0)), self.pad_id, np.int32)
        for row, beam in zip(ids, beams, strict=True):
            row[: len(beam)] = beam
        return to_torch(ids)


class Response:
    """A request's Result or its error. Reading the one that it lacks raises ExecutorError."""

    __slots__ = ("_error_msg", "_result", "client_id", "error", "request_id")

    def __init__(
        self,
        request_id: int,
        error_msg: str | Result | None = None,
        client_id: int | None = None,
        *,
        result: Result | None = None,
    ) -> None:
        """The second argument is a result or an error, as in TensorRT-LLM's two constructors."""
        if (error_msg is None) == (result is None):
            raise TypeError("a response takes either an error_msg or a result")
        self.request_id = request_id
        self.client_id = client_id
        # If the Executor made this response, the error has the gRPC code and the field at fault.
        self.error: OctavoError | None = None
        self._error_msg = error_msg if isinstance(error_msg, str) else None
        self._result = error_msg if isinstance(error_msg, Result) else result

    @classmethod
    def from_error(cls, request_id: int, error: OctavoError, client_id: int | None = None) -> Self:
        response = cls(request_id, error.message, client_id)
        response.error = error
        return response

    def has_error(self) -> bool:
        return self._result is None

    @property
    def error_msg(self) -> str:
        if self._error_msg is None:
            raise ExecutorError.invalid("error_msg", f"request {self.request_id} did not fail")
        return self._error_msg

    @property
    def result(self) -> Result:
        if self._result is None:
            problem = f"request {self.request_id} failed: {self._error_msg}"
            raise ExecutorError.invalid("result", problem)
        return self._result

    def __repr__(self) -> str:
        return f"Response({self.request_id}, {self._result or self._error_msg!r})"
