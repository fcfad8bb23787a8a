"""Builds a request's Results out of the server's responses.

The server sends tensors in chunks, apart from their tokens, and includes the id that ended an
output. A Result has whole tensors that match its tokens, and no end id.
"""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from octavo.client.completion import Completion, Logits
from octavo.executor.encoding import encoder_length
from octavo.executor.enums import FinishReason
from octavo.executor.request import ContextPhaseParams, Request
from octavo.executor.result import RequestPerfMetrics, Result
from octavo.executor.tensors import to_torch
from octavo_api.v1.executor_pb2 import GetModelInfoResponse
from octavo_api.v1.request_pb2 import DECODING_MODE_BEAM_SEARCH, GenerateRequest
from octavo_api.v1.response_pb2 import GenerateResponse

if TYPE_CHECKING:
    import torch


@dataclass(slots=True)
class _Matrix:
    """A tensor of the whole request, such as its context logits, that arrives in chunks."""

    num_rows: int
    chunks: list[Logits] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return sum(map(len, self.chunks)) >= self.num_rows

    def tensor(self) -> "torch.Tensor | None":
        if len(self.chunks) > 1:
            self.chunks = [np.concatenate(self.chunks)]
        return to_torch(self.chunks[0]) if self.chunks else None


@dataclass(slots=True)
class _Output:
    """Everything that has arrived for one sequence or beam."""

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    cum_log_prob: float = 0.0
    # These are the logits from token `first_row` on. Rows that were streamed are dropped.
    rows: list[Logits] = field(default_factory=list)
    first_row: int = 0
    reason: FinishReason = FinishReason.NOT_FINISHED
    num_reported: int = 0
    is_closed: bool = False

    @property
    def has_ended(self) -> bool:
        return self.reason is not FinishReason.NOT_FINISHED

    def add(self, piece: Completion) -> None:
        if piece.beam_score is not None:
            self.token_ids, self.log_probs, self.cum_log_prob = [], [], 0.0
        self.token_ids += piece.token_ids
        self.log_probs += piece.logprobs
        if piece.logprobs:
            self.cum_log_prob = piece.cumulative_logprob
        if piece.generation_logits is not None:
            self.rows.extend(piece.generation_logits)
        if reason := piece.finish_reason:
            self.reason = FinishReason["STOP_WORDS" if reason == "stop" else reason.upper()]
            if self.reason is FinishReason.END_ID:
                del self.token_ids[-1:], self.log_probs[-1:]


class ResultBuilder:
    """Collects one request's responses, and turns them into Results."""

    def __init__(
        self, request: Request, message: GenerateRequest, info: GetModelInfoResponse
    ) -> None:
        """Keeps no reference to `request`, which its owner may change and enqueue again."""
        sampling = message.sampling
        # This is copied, because a part of a message would keep the whole message alive.
        self._wanted = copy(message.output)
        self._vocab_size = info.model_config.vocab_size_padded
        self._max_tokens = message.max_tokens
        self._is_streaming = request.streaming
        self._has_beams = bool(
            sampling.beam_width > 1
            or sampling.beam_widths
            or sampling.mode == DECODING_MODE_BEAM_SEARCH
        )
        self._is_incremental = request.streaming and not (
            self._has_beams or request.return_all_generated_tokens
        )
        self._num_sequences = 1 if self._has_beams else max(sampling.num_sequences, 1)
        prompt = message.prompt.token_ids.ids
        has_prompt = not (request.streaming or request.output_config.exclude_input_from_output)
        self._prefix = prompt[:] if has_prompt else []
        self._context = _Matrix(len(prompt) if self._wanted.context_logits else 0)
        self._encoded = _Matrix(encoder_length(request, info) if self._wanted.encoder_output else 0)
        self._pad_id = next(id for id in (request.pad_id, request.end_id, -1) if id is not None)
        self._outputs: dict[int, _Output] = defaultdict(_Output)
        self._adapter_digest = ""

    def add(self, response: GenerateResponse) -> list[Result]:
        """Takes the next response, and returns the results that it completes."""
        self._adapter_digest = self._adapter_digest or response.origin.adapter_digest
        for piece in Completion.split(response):
            self._outputs[piece.index].add(piece)
            if piece.context_logits is not None:
                self._context.chunks.append(piece.context_logits)
            if piece.encoder_output is not None:
                self._encoded.chunks.append(piece.encoder_output)
        is_last = response.HasField("usage")
        if not is_last and not (self._context.is_whole and self._encoded.is_whole):
            return []
        if self._has_beams:
            results = self._beam_results(is_last, bool(response.outputs))
        else:
            results = self._sequence_results(is_last)
        if is_last:
            results[-1].is_final = True
            if response.HasField("metrics"):
                results[-1].request_perf_metrics = RequestPerfMetrics.from_proto(response.metrics)
            results[-1].pin_id = response.kv_cache.pin_id or None
            if response.HasField("context_phase_params"):
                params = ContextPhaseParams.from_proto(response.context_phase_params)
                results[-1].context_phase_params = params
            if tables := response.kv_cache.block_tables:
                results[-1].cache_block_ids = [table.block_ids[:] for table in tables]
        return results

    def add_tokens(self, token_ids: list[int]) -> Result | None:
        """Takes a row of token columns, which continues a lone sequence and does not end it."""
        output = self._outputs[0]
        output.token_ids += token_ids
        return self._report([output], len(output.token_ids), False) if self._is_streaming else None

    def _beam_results(self, is_last: bool, has_outputs: bool) -> list[Result]:
        beams = [self._outputs[index] for index in sorted(self._outputs)]
        # Once a beam has ended they all have, and only their logits are still to come.
        is_searching = not any(beam.has_ended for beam in beams)
        if not (is_last or (self._is_streaming and has_outputs and is_searching)):
            return []
        return [self._report(beams, max(len(beam.token_ids) for beam in beams), is_last)]

    def _sequence_results(self, is_last: bool) -> list[Result]:
        outputs = [self._outputs[index] for index in range(self._num_sequences)]
        num_open = sum(not output.is_closed for output in outputs)
        results = []
        for index, output in enumerate(outputs):
            if output.is_closed:
                continue
            end = len(output.token_ids)
            if self._wanted.generation_logits and not is_last:
                end = min(end, output.first_row + len(output.rows))
            is_whole = output.has_ended and end == len(output.token_ids)
            # The last sequence to close waits for the request's end, so that it can be final.
            closes = is_last or (is_whole and num_open > 1)
            if closes or (self._is_streaming and not is_whole and end > output.num_reported):
                results.append(self._report([output], end, closes))
                results[-1].sequence_index = index
                num_open -= closes
        return results

    def _report(self, outputs: list[_Output], end: int, closes: bool) -> Result:
        """Returns a Result with the outputs' tokens up to `end`, and marks those as reported."""
        start = outputs[0].num_reported if self._is_incremental else 0
        result = Result(
            output_token_ids=[self._prefix + output.token_ids[start:end] for output in outputs],
            finish_reasons=[o.reason if closes else FinishReason.NOT_FINISHED for o in outputs],
            is_sequence_final=closes,
            pad_id=self._pad_id,
            adapter_digest=self._adapter_digest,
        )
        if self._wanted.logprobs:
            result.log_probs = [output.log_probs[start:end] for output in outputs]
            result.cum_log_probs = [output.cum_log_prob for output in outputs]
        if not outputs[0].num_reported:
            result.context_logits = self._context.tensor()
            result.encoder_output = self._encoded.tensor()
        if self._wanted.generation_logits and (closes or not self._has_beams):
            result.generation_logits = to_torch(self._take_logits(outputs, end - start))
        for output in outputs:
            output.num_reported, output.is_closed = end, closes
        return result

    def _take_logits(self, outputs: list[_Output], num_tokens: int) -> Logits:
        if self._is_streaming:
            logits = np.zeros((num_tokens, len(outputs), self._vocab_size), np.float32)
        else:
            logits = np.zeros((len(outputs), self._max_tokens, self._vocab_size), np.float32)
        by_beam: Iterable[Logits] = logits.swapaxes(0, 1) if self._is_streaming else logits
        for target, output in zip(by_beam, outputs, strict=True):
            for step, row in enumerate(output.rows[: min(num_tokens, len(output.token_ids))]):
                target[step] = row
            if self._is_incremental:
                del output.rows[:num_tokens]
                output.first_row += num_tokens
        return logits
