import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import MAX_NODES, SequenceTables

# Matches this long are equally good.
MAX_MATCH_TOKENS = 8


def continue_ngrams(tables: SequenceTables, slots: Tensor) -> tuple[Tensor, Tensor]:
    """What followed the longest earlier run that equals a sequence's end, and that run's length.

    The latest of equal runs wins. A continuation that reaches the end starts again, as the
    sequence would if it were in a loop. With no such run, the last token repeats. Returns
    [rows, MAX_NODES] and [rows], which are 0 for padding.
    """
    following, lengths = slots.new_zeros(len(slots), MAX_NODES), torch.zeros_like(slots)
    offsets = torch.arange(MAX_NODES, device=slots.device)
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        token_ids = tables.token_ids[slot, : tables.num_known[slot]]
        last = len(token_ids) - 1
        starts = torch.arange(1, last + 1, device=slots.device)  # of continuations
        start = last
        for length in range(1, min(MAX_MATCH_TOKENS, last) + 1):
            starts = starts[starts >= length]
            starts = starts[token_ids[starts - length] == token_ids[-length]]
            if not len(starts):
                break
            start, lengths[row] = int(starts[-1]), length
        following[row] = token_ids[start + offsets % (last + 1 - start)]
    return following, lengths
