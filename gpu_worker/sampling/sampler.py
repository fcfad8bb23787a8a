"""The second half of a step: from its rows' logits to its sequences' new tokens."""

import torch
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.batch.step_buffer import StepBuffer
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.picker import Picker, ReadDrafts
from gpu_worker.sampling.processors import Processors
from gpu_worker.sampling.results import Stamp
from octavo_kernels.runtime import advance_sequences
from octavo_kernels.runtime.tensors import Branches
from octavo_kernels.sampling import find_cutoffs, sample
from octavo_kernels.speculation import accept_drafts, compact_kv, trace_branches


class Sampler:
    """Also the verifier. A draft's row picks as its sequence would if it had come that far."""

    def __init__(
        self,
        tables: DeviceTables,
        buffer: StepBuffer,
        logits: Tensor,
        processors: Processors,
        pools: list[Tensor],
    ) -> None:
        """`pools` are the cache groups', or none if drafts lie in chains and so never move."""
        self._tables = tables
        self._buffer = buffer
        self._logits = logits
        self._pools = pools
        self._picker = Picker(tables, processors)

    def warm_up(self, num_rows: int) -> None:
        self.sample(num_rows, True)
        self._picker.warm_up(self._logits, self._buffer.rows(num_rows, 0).slots)

    def sample(self, num_rows: int, has_drafts: bool) -> Tensor:
        """Returns as `accept_drafts` does."""
        # A row in mid-prompt is sampled too, and not advanced: that checks its KV for NaN.
        slots, branches = self._buffer.rows(num_rows, 0).slots, self._trace(num_rows, has_drafts)
        logits, sampling = self._logits[:num_rows], self._tables.sampling
        positions, depths = self._tables.sequences.num_known, branches.depths if branches else None
        cutoffs = find_cutoffs(logits, slots, sampling)
        picks = sample(logits, None, cutoffs, slots, positions, sampling, depths)
        return self._advance(branches, *picks)

    def adopt(self, token_ids: Tensor) -> Tensor:
        """As `sample`, for a rank that is told the picks."""
        return self._advance(None, token_ids, torch.zeros_like(token_ids, dtype=torch.float32))

    def fetch_drafts(self, num_rows: int, rows: list[OptionRow]) -> ReadDrafts | None:
        """Ahead of the forward pass, so that the host follows grammars through them meanwhile."""
        if not any(row.node and row.options.matcher for row in rows):
            return None
        trees = self._tables.trees
        index = (self._buffer.rows(num_rows, 0).slots, self._buffer.nodes(num_rows))
        pairs = torch.stack((trees.token_ids[index], trees.parents[index]), dim=1)
        on_host, copied = pairs.to("cpu", non_blocking=True), Stamp(pairs.device)

        def read() -> list[list[int]]:
            copied.wait()
            return on_host.tolist()

        return read

    def pick(
        self,
        num_rows: int,
        has_drafts: bool,
        rows: list[OptionRow],
        outputs: StepOutputs,
        read_drafts: ReadDrafts | None,
    ) -> Tensor:
        """As `sample`, for a step in which those rows have options."""
        slots, branches = self._buffer.rows(num_rows, 0).slots, self._trace(num_rows, has_drafts)
        logits = self._logits[:num_rows]
        picks = self._picker.pick(logits, slots, rows, outputs, branches, read_drafts)
        return self._advance(branches, *picks)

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
