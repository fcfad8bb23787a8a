import torch
from torch import Tensor

from octavo_kernels.mla.reference.latent_attention import is_ahead, query_runs
from octavo_kernels.runtime.tensors import AttentionBatch


def select_keys(
    queries: Tensor,  # [tokens, heads, width], contiguous
    head_weights: Tensor,  # [tokens, heads], contiguous
    cache: Tensor,  # [blocks, tokens per block, width], a part of the rows
    batch: AttentionBatch,
    token_rows: Tensor,
    count: int,
) -> Tensor:
    """Returns the cache places of each token's best keys, [tokens, count], in context order.

    A key's score is the weighted sum over heads of the ReLU of its dot products, and the earlier
    key wins a tie. If a token sees fewer keys, the rest of its entries are undefined.
    """
    selected, size = token_rows.new_zeros(len(queries), count), cache.shape[1]
    for tokens, places in query_runs(batch, size):
        keys = cache[places // size, places % size].float()
        products = (queries[tokens].float() @ keys.T).relu_()
        scores = (head_weights[tokens, None].float() @ products)[:, 0]
        scores.masked_fill_(is_ahead(len(scores), places), -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
        selected[tokens, : best.shape[1]] = places[best.sort(dim=1).values]
    return selected
