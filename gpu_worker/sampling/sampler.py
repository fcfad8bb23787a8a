"""The sampler, which turns a step's logits into its sequences' new tokens."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow, SlotOp
from gpu_worker.batch.step_buffer import StepBuffer
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.device.events import DeviceEvent
from gpu_worker.sampling.logits_op import LogitsOp, ReadDrafts, Sampled, SamplingStep, Scores
from gpu_worker.sampling.logits_processors import (
    AllowedTokens,
    BadWords,
    LogitBias,
    MinTokens,
    NoRepeatNgram,
    Penalties,
    TopPDecay,
    TypicalAcceptance,
)
from gpu_worker.sampling.logprobs import (
    BeamCandidates,
    NormalizedLogprobs,
    ReturnLogits,
    TopLogprobs,
)
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.processors import LogitsCallback, Processors
from gpu_worker.sampling.rejection import RejectionSampling
from gpu_worker.sampling.structured_output import StructuredOutput
from octavo_kernels.runtime import advance_sequences
from octavo_kernels.runtime.tensors import Branches
from octavo_kernels.sampling import apply_masks, find_thresholds, sample
from octavo_kernels.speculation import accept_drafts, compact_kv, trace_branches


def logits_ops(processors: Processors) -> list[LogitsOp]:
    """Lists every op, in the order in which they run."""
    return [
        processors,
        LogitsCallback(),
        BeamCandidates(),
        LogitBias(),
        AllowedTokens(),
        Penalties(),
        NoRepeatNgram(),
        BadWords(),
        MinTokens(),
        StructuredOutput(),
        TypicalAcceptance(),
        TopPDecay(),
        # This one reads the top-k and top-p thresholds, so no op after it may edit the scores.
        RejectionSampling(),
        ReturnLogits(),
        TopLogprobs(),
        NormalizedLogprobs(),
    ]


def rows_with_ops(rows: list[OptionRow]) -> list[OptionRow]:
    """Selects the rows that have an op to run. With none, the step can replay a sampling graph."""
    return [row for row in rows if row.yields and any(op.is_due(row) for op in row.options.ops)]


def run_ops(ops: Sequence[LogitsOp], step: SamplingStep, rows: list[OptionRow]) -> Sampled:
    """Samples every row of the step, and calls each op once with all the rows that have it."""
    rows_by_op = defaultdict[SlotOp, list[OptionRow]](list)
    for row in rows:
        for op in row.options.ops:
            if op.is_due(row):
                rows_by_op[op].append(row)
    due = [op for op in ops if op in rows_by_op]
    for op in due:
        op.apply(step, rows_by_op[op])
    sampled = step.sample()
    for op in due:
        op.report(step, rows_by_op[op], sampled)
    return sampled


class Sampler:
    """Samples tokens and verifies drafts. A draft's row samples as its sequence would there.

    The methods that advance the sequences return an outcome, int32 [rows, 4]: the tokens computed,
    the tokens yielded, the sampled token, and the bits of its log-probability.
    """

    def __init__(
        self,
        tables: DeviceTables,
        buffer: StepBuffer,
        logits: Tensor,
        processors: Processors,
        pools: list[Tensor],
    ) -> None:
        """`pools` are the KV pools to compact. Drafts in chains never move, and need none."""
        self._tables = tables
        self._buffer = buffer
        self._logits = logits
        self._pools = pools
        self.ops = logits_ops(processors)

    def warm_up(self, num_rows: int) -> None:
        """Compile every sampling kernel, and reach the peak memory of a step with ops."""
        self.sample(num_rows, True)
        logits, slots = self._logits, self._buffer.rows(num_rows, 0).slots
        scores, sampling = Scores(logits).matrix, self._tables.sampling
        apply_masks(scores, slots.new_zeros(1), slots.new_zeros(1, -(-scores.shape[1] // 32)))
        thresholds = find_thresholds(scores, slots, sampling)
        positions = self._tables.sequences.num_known
        for depths in (None, slots):
            sample(logits, scores, thresholds, slots, positions, sampling, depths)

    def sample(self, num_rows: int, has_drafts: bool) -> Tensor:
        """Sample every row with no logits processors, and advance the sequences."""
        # A row in mid-prompt is sampled too, which checks its KV for NaN, but yields nothing.
        slots, branches = self._buffer.rows(num_rows, 0).slots, self._trace(num_rows, has_drafts)
        logits, sampling = self._logits[:num_rows], self._tables.sampling
        positions, depths = self._tables.sequences.num_known, branches.depths if branches else None
        thresholds = find_thresholds(logits, slots, sampling)
        sampled = sample(logits, None, thresholds, slots, positions, sampling, depths)
        return self._advance(branches, *sampled)

    def adopt(self, has_drafts: bool, token_ids: Tensor, logprobs: Tensor) -> Tensor:
        """Advance the sequences by tokens that another rank has sampled."""
        return self._advance(self._trace(len(token_ids), has_drafts), token_ids, logprobs)

    def skip(self, num_rows: int) -> Tensor:
        """Return an encoder-only model's outcome: each row computed its token and yielded none."""
        outcome = self._logits.new_zeros(num_rows, 4, dtype=torch.int32)
        outcome[:, 0] = 1
        return outcome

    def fetch_drafts(self, num_rows: int, rows: list[OptionRow]) -> ReadDrafts | None:
        """Start copying drafts to the host, which runs their grammars during the forward pass."""
        if not any(row.node and row.options.matcher for row in rows):
            return None
        trees = self._tables.trees
        index = (self._buffer.rows(num_rows, 0).slots, self._buffer.nodes(num_rows))
        pairs = torch.stack((trees.token_ids[index], trees.parents[index]), dim=1)
        on_host, copied = pairs.to("cpu", non_blocking=True), DeviceEvent(pairs.device)

        def read() -> list[list[int]]:
            copied.wait()
            return on_host.tolist()

        return read

    def sample_with_ops(
        self,
        num_rows: int,
        has_drafts: bool,
        rows: list[OptionRow],
        outputs: StepOutputs,
        read_drafts: ReadDrafts | None,
    ) -> Tensor:
        """Run those rows' ops, sample every row, and advance the sequences."""
        slots, branches = self._buffer.rows(num_rows, 0).slots, self._trace(num_rows, has_drafts)
        # This waits only for the previous step, which the device finishes before this one's forward
        # pass, so the device never runs out of work.
        new_ids = {row.row: row.options.catch_up() for row in rows if row.options.follows_tokens}
        logits, tables = self._logits[:num_rows], self._tables
        step = SamplingStep(logits, slots, tables, outputs, new_ids, branches, read_drafts)
        return self._advance(branches, *run_ops(self.ops, step, rows))

    def _trace(self, num_rows: int, has_drafts: bool) -> Branches | None:
        if not has_drafts:
            return None
        slots, nodes = self._buffer.rows(num_rows, 0).slots, self._buffer.nodes(num_rows)
        return trace_branches(self._tables.trees, slots, nodes)

    def _advance(self, branches: Branches | None, token_ids: Tensor, logprobs: Tensor) -> Tensor:
        tables, rows = self._tables.sequences, self._buffer.rows(len(token_ids), 0)
        if not branches:
            return advance_sequences(tables, rows, token_ids, logprobs)
        outcome = accept_drafts(tables, rows, branches, token_ids, logprobs)
        for pool, block_ids in zip(self._pools, tables.block_ids, strict=False):
            compact_kv(pool, block_ids, rows.slots, branches.nodes, outcome)
        return outcome
