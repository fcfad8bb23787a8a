"""Collects what options add to a step's result, and copies it to the host without waiting."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import pack_floats, pack_ints
from octavo_kernels.runtime.tensors import SequenceTables

_GROUP = 128
# Log-probabilities are raised to this, so that a client gets only finite ones.
_LEAST = torch.finfo(torch.float32).min


def top_k(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Equals `matrix.topk`, but searches only the groups of columns with the highest maxima."""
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
    """The launch thread adds the outputs, and another writes them once the step has finished."""

    def __init__(self) -> None:
        self._rows: dict[int, worker_pb2.RowOutput] = {}
        self._top: tuple[list[int], Tensor, Tensor] | None = None  # rows, ids, log-probabilities
        self._writers: list[Callable[[], None]] = []

    def write(
        self, response: worker_pb2.StepResponse, owners: NDArray[np.intp], yields: NDArray[np.bool_]
    ) -> None:
        """`owners` maps each row to its sequence, and `yields` says whether its token was kept."""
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
            # A processor's exception may hold a lone surrogate, which protobuf would refuse.
            self._row(row).error = cause.encode(errors="backslashreplace").decode()

    def add_floats(self, row: int, field: str, values: Tensor) -> None:
        """Sets a packed column of the row's RowOutput."""
        output, host = self._row(row), _to_host(values.float())
        self._writers.append(lambda: setattr(output, field, pack_floats(host.numpy())))

    def add_candidates(
        self, rows: list[int], token_ids: Tensor, logprobs: Tensor, scores: Tensor
    ) -> None:
        """Sets the beam candidates of these rows, from three tensors of [rows, candidates]."""
        outputs, width = [self._row(row) for row in rows], token_ids.shape[1]
        tables = [_to_host(it) for it in (token_ids.int(), logprobs.clamp(min=_LEAST), scores)]

        def write() -> None:
            for output, *own in zip(outputs, *(it.numpy() for it in tables), strict=True):
                top = output.candidates
                top.width, top.token_ids = width, pack_ints(own[0])
                top.logprobs, output.candidate_scores = map(pack_floats, own[1:])

        self._writers.append(write)

    def add_prompt_top(self, row: int, token_ids: Tensor, logprobs: Tensor) -> None:
        """Sets the alternatives to a row's prompt tokens, from two tensors of [tokens, width]."""
        top = self._row(row).prompt_top
        top.width = token_ids.shape[1]
        host_ids, host_logprobs = _to_host(token_ids), _to_host(logprobs.clamp(min=_LEAST))

        def write() -> None:
            top.token_ids = pack_ints(host_ids.numpy())
            top.logprobs = pack_floats(host_logprobs.numpy())

        self._writers.append(write)

    def add_top_logprobs(self, rows: list[int], token_ids: Tensor, logprobs: Tensor) -> None:
        """Sets the alternatives to these rows' tokens, which the result holds in one table."""
        self._top = rows, _to_host(token_ids), _to_host(logprobs.clamp(min=_LEAST))

    def add_normalized_logprobs(self, rows: list[int], logprobs: Tensor) -> None:
        outputs, host = [self._row(row) for row in rows], _to_host(logprobs)

        def write() -> None:
            for output, (logprob,) in zip(outputs, host.tolist(), strict=True):
                output.normalized_logprob = logprob

        self._writers.append(write)

    def add_prompt_scores(
        self, rows: list[OptionRow], logits: Tensor, tables: SequenceTables
    ) -> None:
        """Adds prompt log-probabilities, given logits for each prompt token that the rows hold."""
        parts = logits.split([len(row.prompt_part) for row in rows])
        for row, own in zip(rows, parts, strict=True):
            asked = row.options.asked
            self._row(row.row).first_scored = row.start
            if asked.returns_context_logits:
                self.add_floats(row.row, "context_logits", own)
            end = min(row.end + 1, asked.num_prompt_tokens)
            next_ids = tables.token_ids[row.options.slot, row.start + 1 : end]
            logprobs = own[: len(next_ids)].log_softmax(dim=1, dtype=torch.float32)
            # A virtual token has no logit. Such a prompt is scored only for its context logits.
            columns = next_ids.clamp(max=own.shape[1] - 1).long()[:, None]
            of_next = logprobs.gather(1, columns).clamp(min=_LEAST)
            self.add_floats(row.row, "prompt_logprobs", of_next)
            if asked.top_logprobs and len(next_ids):
                values, ids = top_k(logprobs[:, : row.options.num_valid_ids], asked.top_logprobs)
                self.add_prompt_top(row.row, ids, values)

    def add_encoded(self, field: str, rows: Sequence[int | None], values: Tensor) -> None:
        """Appends one of an encoder's outputs to each of the rows, and skips any that is None."""
        host = _to_host(values.float())
        # A row that holds several inputs is listed once for each, and gets their values together.
        starts = [at for at, row in enumerate(rows) if not at or row != rows[at - 1]]
        outputs = [None if (row := rows[at]) is None else self._row(row) for at in starts]

        def write() -> None:
            for output, own in zip(outputs, np.split(host.numpy(), starts[1:]), strict=True):
                if output and np.isfinite(own).all():
                    setattr(output, field, getattr(output, field) + pack_floats(own))
                elif output:
                    output.error = "the encoder's output for this request overflowed or was NaN"

        self._writers.append(write)

    def _row(self, row: int) -> worker_pb2.RowOutput:
        return self._rows.setdefault(row, worker_pb2.RowOutput(row=row))


def _to_host(values: Tensor) -> Tensor:
    # This copies on a CPU too, because the next step overwrites the logits.
    return values.to("cpu", non_blocking=True, copy=True)
