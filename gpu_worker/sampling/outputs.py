"""The results that options add to a step. Each is copied to the host without waiting for it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_floats, pack_ints
from octavo_kernels.runtime.tensors import SamplingTables, SequenceTables

_GROUP = 128
_LEAST = torch.finfo(torch.float32).min


def top_k(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk`. The best values lie in the groups with the best maxima, so it skips the rest."""
    num_groups = matrix.shape[1] // _GROUP
    if num_groups < 8 * count:
        return matrix.topk(count)
    end = num_groups * _GROUP
    groups = matrix[:, :end].unflatten(1, (num_groups, _GROUP)).amax(dim=2).topk(count).indices
    ids = (groups[:, :, None] * _GROUP + torch.arange(_GROUP, device=matrix.device)).flatten(1)
    rest = torch.arange(end, matrix.shape[1], device=matrix.device).expand(len(matrix), -1)
    ids = torch.cat((ids, rest), dim=1)
    values, order = matrix.gather(1, ids).topk(count)
    return values, ids.gather(1, order)


class StepOutputs:
    """Filled on the launch thread, and written out on another once the step has finished."""

    def __init__(self, num_valid_ids: int) -> None:
        self.num_valid_ids = num_valid_ids
        self._rows: dict[int, worker_pb2.RowOutput] = {}
        self._top: tuple[list[int], Tensor, Tensor] | None = None  # rows, ids, log-probabilities
        self._writers: list[Callable[[], None]] = []

    def write(
        self, response: worker_pb2.StepResponse, owners: NDArray[np.intp], yields: NDArray[np.bool_]
    ) -> None:
        """By row, `owners` has its sequence's row in the response, and `yields` if it counts."""
        for writer in self._writers:
            writer()
        for output in self._rows.values():
            output.row = owners[output.row]
        response.row_outputs.extend(self._rows.values())
        if self._top:
            rows, token_ids, logprobs = self._top
            is_kept = yields[rows]
            response.top_rows = pack_ints(owners[rows][is_kept])
            response.top.width = token_ids.shape[1]
            response.top.token_ids = pack_ints(token_ids.numpy()[is_kept])
            response.top.logprobs = pack_floats(logprobs.numpy()[is_kept])

    def add_errors(self, errors: dict[int, str]) -> None:
        for row, cause in errors.items():
            # It may quote a processor's exception, and a message refuses a lone surrogate.
            self._row(row).error = cause.encode(errors="backslashreplace").decode()

    def add_logits(self, rows: list[OptionRow], logits: Tensor) -> None:
        for row in rows:
            if row.options.asked.returns_logits:
                self._add_floats(self._row(row.row), "logits", logits[row.row])

    def add_top_tokens(
        self, rows: list[OptionRow], logits: Tensor, token_ids: Tensor, logprobs: Tensor
    ) -> None:
        widths = {row.row: width for row in rows if (width := row.options.asked.top_logprobs)}
        if not widths:
            return
        numbers = upload(np.array(list(widths), np.int64), logits.device)
        # The sampler has summed each row's exponentials already.
        totals = logits[numbers, token_ids[numbers]].float() - logprobs[numbers]
        own = logits if len(widths) == len(logits) else logits.index_select(0, numbers)
        values, ids = top_k(own[:, : self.num_valid_ids], max(widths.values()))
        values = (values.float() - totals[:, None]).clamp(min=_LEAST)
        self._top = list(widths), _to_host(ids), _to_host(values)

    def add_candidates(self, rows: list[OptionRow], logits: Tensor, scores: Tensor) -> None:
        for row in rows:
            if count := min(row.options.asked.num_candidates, self.num_valid_ids):
                output = self._row(row.row)
                values, ids = scores[row.row, : self.num_valid_ids].topk(count)
                logprobs = logits[row.row].log_softmax(dim=0, dtype=torch.float32)[ids]
                self._add_top(output.candidates, ids[None], logprobs[None])
                self._add_floats(output, "candidate_scores", values)

    def add_normalized(
        self,
        rows: list[OptionRow],
        scores: Tensor,
        cutoffs: Tensor,
        token_ids: Tensor,
        sampling: SamplingTables,
    ) -> None:
        chosen = [(r.row, r.options.slot) for r in rows if r.options.asked.normalize_logprobs]
        if not chosen:
            return
        numbers, slots = upload(np.array(chosen, np.int64), scores.device).unbind(1)
        kept = scores.index_select(0, numbers)[:, : self.num_valid_ids].float()
        kept.masked_fill_(kept < cutoffs[numbers][:, None], -torch.inf)
        temperature = sampling.temperature[slots][:, None]
        scaled = (kept - kept.amax(dim=1, keepdim=True)) / temperature
        drawn = scaled.log_softmax(dim=1).gather(1, token_ids[numbers][:, None].long())
        host = _to_host(torch.where(temperature > 0, drawn, 0.0))
        outputs = [self._row(row) for row, _ in chosen]

        def write() -> None:
            for output, (logprob,) in zip(outputs, host.tolist(), strict=True):
                output.normalized_logprob = logprob

        self._writers.append(write)

    def add_prompt_scores(
        self, rows: list[OptionRow], logits: Tensor, tables: SequenceTables
    ) -> None:
        """`logits` has a row for each of those rows' prompt tokens."""
        parts = logits.split([len(row.prompt_part) for row in rows])
        for row, own in zip(rows, parts, strict=True):
            output, asked = self._row(row.row), row.options.asked
            output.first_scored = row.start
            if asked.returns_context_logits:
                self._add_floats(output, "context_logits", own)
            end = min(row.end + 1, asked.num_prompt_tokens)
            next_ids = tables.token_ids[row.options.slot, row.start + 1 : end]
            logprobs = own[: len(next_ids)].log_softmax(dim=1, dtype=torch.float32)
            # A virtual token has no logit. Such a prompt is scored only for its context logits.
            columns = next_ids.clamp(max=own.shape[1] - 1).long()[:, None]
            self._add_floats(
                output, "prompt_logprobs", logprobs.gather(1, columns).clamp(min=_LEAST)
            )
            if asked.top_logprobs and len(next_ids):
                values, ids = top_k(logprobs[:, : self.num_valid_ids], asked.top_logprobs)
                self._add_top(output.prompt_top, ids, values)

    def add_encoded(self, field: str, rows: Sequence[int | None], values: Tensor) -> None:
        """`values` has an entry for each of `rows`, where None is one that nobody asked for."""
        host = _to_host(values.float())
        outputs = [None if row is None else self._row(row) for row in rows]

        def write() -> None:
            for output, own in zip(outputs, host.numpy(), strict=True):
                if output and np.isfinite(own).all():
                    setattr(output, field, pack_floats(own))
                elif output:
                    output.error = "the encoder's output for this request overflowed or was NaN"

        self._writers.append(write)

    def _row(self, row: int) -> worker_pb2.RowOutput:
        return self._rows.setdefault(row, worker_pb2.RowOutput(row=row))

    def _add_floats(self, output: worker_pb2.RowOutput, field: str, values: Tensor) -> None:
        host = _to_host(values.float())
        self._writers.append(lambda: setattr(output, field, pack_floats(host.numpy())))

    def _add_top(self, top: worker_pb2.TopTokens, token_ids: Tensor, logprobs: Tensor) -> None:
        top.width = token_ids.shape[1]
        host_ids, host_logprobs = _to_host(token_ids), _to_host(logprobs.clamp(min=_LEAST))

        def write() -> None:
            top.token_ids = pack_ints(host_ids.numpy())
            top.logprobs = pack_floats(host_logprobs.numpy())

        self._writers.append(write)


def _to_host(values: Tensor) -> Tensor:
    # A copy on a CPU too: the next step overwrites the logits.
    return values.to("cpu", non_blocking=True, copy=True)
