import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import MAX_NODES, SequenceTables

# Matches of this length or more are equally good.
MAX_MATCH_TOKENS = 8


def continue_ngrams(tables: SequenceTables, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the longest earlier match of each sequence's end, and returns what followed it.

    The latest of equally long matches wins. A continuation that reaches the end starts again, as
    the sequence would if it were in a loop. With no match, the last token repeats. The results are
    the tokens, [rows, MAX_NODES], and the matches' lengths, [rows]. Both are 0 for padding.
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
