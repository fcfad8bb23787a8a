"""Chooses, on the host, the rows whose contexts MLA expands, and cuts them into tiles."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_kernels.attention.tiles import Ints, enumerate_tiles, tiles_by_query
from octavo_kernels.runtime.hardware import is_hopper
from octavo_kernels.runtime.tensors import PADDING

# The sizes of a head's plain part, its rotary part and its value that the kernels can expand.
EXPANDED_DIMS = (128, 64, 128)
# The tokens in a run of expanded keys, and the queries in a tile.
RUN_TOKENS = 128
# With fewer queries, expanding a key costs more than its cheaper scores save.
MIN_QUERIES = 64
_MAX_SCRATCH_BYTES = 1 << 30


class ExpansionPlan(NamedTuple):
    """The live entries of `ExpandedRows`."""

    first_runs: Ints
    runs: Ints
    tiles: Ints


def can_expand(dtype: torch.dtype, device: torch.device) -> bool:
    return is_hopper(device) and dtype != torch.float32


def allocate_scratch(
    num_heads: int, max_tokens: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Returns room for up to `max_tokens` tokens of one layer, laid out as in `ExpandedRows`."""
    run = torch.Size((2 * num_heads + 1, RUN_TOKENS, EXPANDED_DIMS[0]))
    most_runs = _MAX_SCRATCH_BYTES // (run.numel() * dtype.itemsize)
    return torch.empty(
        min(-(-max_tokens // RUN_TOKENS), most_runs), *run, dtype=dtype, device=device
    )


def plan_expansion(query_lens: Ints, context_lens: Ints, max_runs: int) -> ExpansionPlan:
    """Takes the rows with the most queries first, and each only if its whole context has room."""
    first_runs, counts = np.full_like(query_lens, PADDING), -(-context_lens // RUN_TOKENS)
    chosen, num_runs = [], 0
    candidates = np.flatnonzero(query_lens >= MIN_QUERIES).tolist()
    for row in sorted(candidates, key=lambda row: -query_lens[row]):
        if num_runs + counts[row] <= max_runs:
            chosen.append(row)
            first_runs[row] = num_runs
            num_runs += counts[row]
    rows = np.array(chosen, np.intp)
    run_rows, numbers = enumerate_tiles(rows, counts[rows])
    runs = np.stack((run_rows, numbers * RUN_TOKENS), axis=1).astype(np.int32)
    return ExpansionPlan(
        first_runs, runs, tiles_by_query(rows, query_lens, context_lens, RUN_TOKENS)
    )
