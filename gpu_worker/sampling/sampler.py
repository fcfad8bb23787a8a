"""The second half of a step, which turns its rows' logits into its sequences' new tokens."""

import torch
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.batch.step_buffer import StepBuffer
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.device.events import DeviceEvent
from gpu_worker.sampling.outputs import StepOutputs
from gpu_worker.sampling.picker import Picker, ReadDrafts
from gpu_worker.sampling.processors import Processors
from octavo_kernels.runtime import advance_sequences
from octavo_kernels.runtime.tensors import Branches
from octavo_kernels.sampling import find_cutoffs, sample
from octavo_kernels.speculation import accept_drafts, compact_kv, trace_branches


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
        self._picker = Picker(tables, processors)

    def warm_up(self, num_rows: int) -> None:
        self.sample(num_rows, True)
        self._picker.warm_up(self._logits, self._buffer.rows(num_rows, 0).slots)

    def sample(self, num_rows: int, has_drafts: bool) -> Tensor:
        """Sample every row with no logits processors, and advance the sequences."""
        # A row in mid-prompt is sampled too, which checks its KV for NaN, but yields nothing.
        slots, branches = self._buffer.rows(num_rows, 0).slots, self._trace(num_rows, has_drafts)
        logits, sampling = self._logits[:num_rows], self._tables.sampling
        positions, depths = self._tables.sequences.num_known, branches.depths if branches else None
        cutoffs = find_cutoffs(logits, slots, sampling)
        picks = sample(logits, None, cutoffs, slots, positions, sampling, depths)
        return self._advance(branches, *picks)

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

    def pick(
        self,
        num_rows: int,
        has_drafts: bool,
        rows: list[OptionRow],
        outputs: StepOutputs,
        read_drafts: ReadDrafts | None,
    ) -> Tensor:
        """Apply those rows' options, sample every row, and advance the sequences."""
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
