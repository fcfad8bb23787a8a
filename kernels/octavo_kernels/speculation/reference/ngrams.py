import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import MAX_NODES, SequenceTables, TreeTables

# Matches of this length or more are equally good.
MAX_MATCH_TOKENS = 8
# A row of guesses has a slot and a position before its tokens, of which it has at most so many.
GUESS_HEADER_WORDS = 2
MAX_GUESS_WORDS = 256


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


def place_guesses(
    tables: SequenceTables, trees: TreeTables, guesses: Tensor, vocab_size: int
) -> None:
    """Writes a chain of drafts for each guess, which may have been made before the newest tokens.

    A row of `guesses` has a slot, a position, and the tokens expected from that position on, with
    PADDING after them. If they agree with the sequence and go beyond its end, the rest are the
    drafts, followed by zeros. Otherwise the drafts are those of `continue_ngrams`. Drafts are
    clamped to the vocabulary, since a prompt may hold virtual tokens.
    """
    for row, (slot, start, *words) in enumerate(guesses.tolist()):
        if slot < 0:
            continue
        num_known = int(tables.num_known[slot])
        newest = tables.token_ids[slot, start:num_known].tolist()
        rest = words[len(newest) :]
        if start <= num_known and words[: len(newest)] == newest and rest and rest[0] >= 0:
            drafts = guesses.new_tensor(rest + [0] * MAX_NODES)
        else:
            drafts = continue_ngrams(tables, guesses[row, :1])[0][0]
        trees.token_ids[slot, 1:] = drafts[: MAX_NODES - 1].clamp(0, vocab_size - 1)
