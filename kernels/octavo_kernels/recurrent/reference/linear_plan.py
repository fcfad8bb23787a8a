import torch
from torch import Tensor

from octavo_kernels.recurrent.linear_tensors import CHUNK_TOKENS, LOG_TOKENS, LinearBatch, Prefills
from octavo_kernels.recurrent.tensors import ROW_WORDS, RecurrentBatch
from octavo_kernels.runtime.tensors import StepRows


def plan_linear_attention(
    num_folded: Tensor, rows: StepRows, nodes: Tensor, context_lens: Tensor, has_prefills: bool
) -> LinearBatch:
    """Lists a step's work for the layers of linear attention. Call it once for each step.

    `num_folded` is [slots]. It counts each sequence's tokens that are folded into its state, and
    is moved to where this step will leave it. `nodes` numbers the rows in their chains of drafts.
    Unless `has_prefills`, no row may have several tokens.
    """
    num_rows, starts, chain = len(nodes), rows.query_starts.tolist(), [*nodes.tolist(), 0]
    decodes, prefills = nodes.new_zeros(2, num_rows, ROW_WORDS + 1)
    num_prefills, chunks = 0, []
    for row, (slot, end) in enumerate(zip(rows.slots.tolist(), context_lens.tolist(), strict=True)):
        if chain[row]:
            continue
        start, count = starts[row], starts[row + 1] - starts[row]
        num_drafts = next(n for n in range(num_rows) if chain[row + n + 1] <= 0)
        earlier = end - count
        logged = earlier - int(num_folded[slot]) if earlier else 0
        if count > 1:
            prefills[num_prefills] = torch.tensor([slot, start, count, earlier, logged])
            num_prefills += 1
            firsts = range(0, count, CHUNK_TOKENS)
            chunks += [(start + first, min(count - first, CHUNK_TOKENS)) for first in firsts]
            start, count, earlier, logged = start + count, 0, end, 0
        count += num_drafts
        decodes[row] = torch.tensor([slot, start, count, earlier, logged])
        num_folded[slot] = earlier if logged + count > LOG_TOKENS else earlier - logged

    own = None
    if has_prefills:
        table = prefills[:, :-1].contiguous()
        own = Prefills(
            RecurrentBatch(table, nodes.new_tensor(num_prefills), rows.token_rows),
            prefills[:, -1].clone(),
            nodes.new_tensor(len(chunks)),
            nodes.new_tensor([*chunks, (0, 0)]),
        )
    return LinearBatch(decodes[:, :-1].contiguous(), decodes[:, -1].clone(), own)
