import torch
from torch import Tensor

from octavo_kernels.attention.kv_layout import block_tokens, magnitudes
from octavo_kernels.elementwise.reference.norm import rms_norm
from octavo_kernels.runtime.tensors import LARGEST_CODES, HeadNorm


def rope_and_write_kv(
    qkv: Tensor,  # [tokens, (heads + 2 * KV heads) * head dim]
    positions: Tensor,  # [tokens]
    slot_mapping: Tensor,  # [tokens]
    cache: Tensor,  # [blocks, 2, KV heads, tokens per block, head dim]
    cos_sin: Tensor | None,  # float32 [positions, 2 * pairs] or [positions, pairs, 2]
    head_norm: HeadNorm | None,
    parts: str = "qkv",
    norms_values: bool = False,
) -> Tensor:
    """Normalises and rotates queries and keys, and writes keys and values to the cache.

    Only a head's first 2 * pairs dimensions turn. They pair up as the table's cosines and sines
    do: the first half with the second, or if it has three axes, each with its neighbour.
    Returns the queries, [tokens, heads, head dim], as a view of qkv, which it overwrites.

    If `parts` is "qk", qkv has no values, and the keys serve as they were before their norm. If it
    is "q", qkv has only queries, and nothing is written. With `norms_values`, each value gets an
    RMSNorm too, with no weight.
    """
    (_, _, num_kv_heads, _, head_dim), size = cache.shape, block_tokens(cache)
    heads = qkv.view(qkv.shape[0], -1, head_dim)
    num_heads = heads.shape[1] - (len(parts) - 1) * num_kv_heads
    values = heads[:, -num_kv_heads:].clone()
    if norms_values and head_norm is not None:
        values.copy_(rms_norm(values, values.new_ones(()), head_norm.eps))
    queries_keys = heads[:, : num_heads + num_kv_heads]
    x = queries_keys.float()
    if head_norm is not None:
        queries = rms_norm(x[:, :num_heads], head_norm.query_weight, head_norm.eps)
        keys = rms_norm(x[:, num_heads:], head_norm.key_weight, head_norm.eps)
        x = torch.cat((queries, keys), dim=1)
    if cos_sin is not None:
        angles = cos_sin.index_select(0, positions)[:, None]
        turned = x[..., : cos_sin.shape[1:].numel()].unflatten(2, cos_sin.shape[1:])
        (cos, sin), (low, high) = angles.chunk(2, dim=-1), turned.chunk(2, dim=-1)
        turned.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1))
    queries_keys.copy_(x)

    if parts == "q":
        return heads
    keys_values = torch.stack((queries_keys[:, num_heads:], values), dim=1)
    is_live = slot_mapping >= 0
    places = slot_mapping[is_live].long()
    index, written = (places // size, slice(None), slice(None), places % size), keys_values[is_live]
    if largest := LARGEST_CODES.get(cache.dtype):
        magnitudes(cache)[index] = peaks = written.float().abs().amax(dim=-1)
        codes = written.float() * (largest / peaks.clamp(min=1e-30))[..., None]
        codes = (codes + 0.5).floor() if cache.dtype == torch.int8 else codes
        # PyTorch does not index float8 everywhere.
        cache, written = cache.view(torch.int8), codes.to(cache.dtype).view(torch.int8)
    cache[index] = written
    return heads[:, :num_heads]
