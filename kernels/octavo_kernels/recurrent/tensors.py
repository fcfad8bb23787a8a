"""The groups of tensors that the kernels with recurrent state take."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import StepRows

ROW_WORDS = 4


@dataclass(frozen=True)
class RecurrentBatch:
    """The rows of a step. One with no earlier tokens starts from zeros, whatever its slot holds.

    The outputs of padding tokens are undefined.
    """

    # [rows, ROW_WORDS], the longest first: slot, first token, tokens, earlier tokens.
    rows: Tensor
    num_long_rows: Tensor  # [] those with several tokens
    token_rows: Tensor  # [tokens] equal within a row, or PADDING

    @classmethod
    def of(cls, rows: StepRows, context_lens: Tensor) -> "RecurrentBatch":
        counts = rows.query_starts.diff()
        table = torch.stack((rows.slots, rows.query_starts[:-1], counts, context_lens - counts), 1)
        table = table.index_select(0, counts.argsort(descending=True))
        return cls(table, (counts > 1).sum(dtype=torch.int32), rows.token_rows)

    def with_states(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields each live row's tokens and a view of its state, for the PyTorch references."""
        for slot, start, count, num_earlier in self.rows.tolist():
            if count:
                state = states[slot]
                yield slice(start, start + count), state if num_earlier else state.zero_()


@dataclass(frozen=True)
class ScanWeights:
    """The weights of a selective scan, in float32."""

    a: Tensor  # [state size, channels], negative
    d: Tensor  # [channels]
    time_step_bias: Tensor  # [channels]


@dataclass(frozen=True)
class LruWeights:
    """The weights of an RG-LRU, in float32."""

    biases: Tensor  # [channels, 2] of the input gate and the recurrence gate
    log_decay: Tensor  # [channels] with the recurrence gate fully open
