"""Head norms, rotary embedding and the KV write, in one pass over the fused projection."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.attention.kv_layout import as_floats, block_tokens
from octavo_kernels.runtime.overlap import await_inputs, early_launch
from octavo_kernels.runtime.tensors import LARGEST_CODES, HeadNorm

_HEADS_PER_PROGRAM = 16


@triton.jit
def _rope_kv_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    floats_ptr: tl.tensor,  # the cache again, if it is quantised
    cos_sin_ptr: tl.tensor,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    eps: float,
    TOKEN_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    LARGEST_CODE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    PAIRS: tl.constexpr,  # that turn
    IS_INTERLEAVED: tl.constexpr,
    PROJECTED_HEADS: tl.constexpr,  # of each token in qkv
    ALL_HEADS: tl.constexpr,  # those, and the values that are taken from the keys
    NORMS_VALUES: tl.constexpr,
) -> None:
    # A program takes a run of one token's heads, whether they are queries, keys or values.
    HALF: tl.constexpr = HEAD_DIM // 2
    TILES: tl.constexpr = (ALL_HEADS + TILE_HEADS - 1) // TILE_HEADS
    token = (tl.program_id(0) // TILES).to(tl.int64)
    heads = (tl.program_id(0) % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pairs = tl.arange(0, TILE_HALF)[None, :]
    in_half = pairs < HALF
    # A pair is at `dims` and `dims + gap`. What does not turn is paired too, at an angle of 0.
    if IS_INTERLEAVED:
        dims, gap = 2 * pairs, 1
    elif PAIRS < HALF:
        dims = tl.where(pairs < PAIRS, pairs, pairs + PAIRS)
        gap = tl.where(pairs < PAIRS, PAIRS, HALF - PAIRS)
    else:
        dims, gap = pairs, HALF
    inside = (heads < ALL_HEADS) & in_half
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS

    await_inputs()
    place = tl.load(slot_mapping_ptr + token)
    sources = heads
    if PROJECTED_HEADS < ALL_HEADS:
        sources = tl.where(is_value, heads - KV_HEADS, heads)
    head_ptrs = qkv_ptr + token * TOKEN_STRIDE + sources * HEAD_DIM + dims
    low = tl.load(head_ptrs, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(head_ptrs + gap, mask=inside, other=0.0).to(tl.float32)

    if query_weight_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        low_weight = tl.where(
            is_query,
            tl.load(query_weight_ptr + dims, mask=in_half, other=0.0),
            tl.load(key_weight_ptr + dims, mask=in_half, other=0.0),
        )
        high_weight = tl.where(
            is_query,
            tl.load(query_weight_ptr + gap + dims, mask=in_half, other=0.0),
            tl.load(key_weight_ptr + gap + dims, mask=in_half, other=0.0),
        )
        value_gain = inverse_rms if NORMS_VALUES else 1.0
        low = tl.where(is_value, low * value_gain, low * inverse_rms * low_weight.to(tl.float32))
        high = tl.where(
            is_value, high * value_gain, high * inverse_rms * high_weight.to(tl.float32)
        )

    if cos_sin_ptr is not None:
        angle_ptrs = cos_sin_ptr + tl.load(positions_ptr + token).to(tl.int64) * (2 * PAIRS) + dims
        cos = tl.load(angle_ptrs, mask=pairs < PAIRS, other=1.0 if PAIRS < HALF else 0.0)
        sin = tl.load(angle_ptrs + gap, mask=pairs < PAIRS, other=0.0)
        turned_low = tl.where(is_value, low, low * cos - high * sin)
        high = tl.where(is_value, high, high * cos + low * sin)
        low = turned_low

    tl.store(head_ptrs, low, mask=inside & is_query)
    tl.store(head_ptrs + gap, high, mask=inside & is_query)

    if place < 0:
        return
    # In a block the value heads follow the key heads, as they do in the projection.
    block, row = (place // TOKENS_PER_BLOCK).to(tl.int64), place % TOKENS_PER_BLOCK
    starts, is_written = block * BLOCK_STRIDE + (heads - HEADS) * HEAD_STRIDE, heads >= HEADS
    if floats_ptr is not None:
        # The sum brings along any NaN, which a maximum would drop.
        peaks = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), axis=1) + 0 * tl.sum(low + high, 1)
        peak_ptrs = floats_ptr + (starts + TOKENS_PER_BLOCK * HEAD_DIM) // 4 + row
        tl.store(peak_ptrs, peaks[:, None], mask=is_written & (heads < ALL_HEADS))
        gains = LARGEST_CODE / tl.maximum(peaks, 1e-30)[:, None]
        low, high = low * gains, high * gains
        if cache_ptr.dtype.element_ty == tl.int8:
            low, high = tl.floor(low + 0.5), tl.floor(high + 0.5)
    tl.store(cache_ptr + starts + row * HEAD_DIM + dims, low, mask=inside & is_written)
    tl.store(cache_ptr + starts + row * HEAD_DIM + gap + dims, high, mask=inside & is_written)


def rope_and_write_kv(
    qkv: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
    cos_sin: Tensor | None,
    head_norm: HeadNorm | None,
    parts: str = "qkv",
    norms_values: bool = False,
) -> Tensor:
    _, _, num_kv_heads, _, head_dim = cache.shape
    num_tokens, projected_heads = qkv.shape[0], qkv.shape[1] // head_dim
    num_heads = projected_heads - (len(parts) - 1) * num_kv_heads
    all_heads = num_heads if parts == "q" else num_heads + 2 * num_kv_heads
    _rope_kv_kernel[(num_tokens * -(-all_heads // _HEADS_PER_PROGRAM),)](
        qkv,
        positions,
        slot_mapping,
        cache,
        as_floats(cache),
        cos_sin,
        head_norm.query_weight if head_norm else None,
        head_norm.key_weight if head_norm else None,
        head_norm.eps if head_norm else 0.0,
        qkv.stride(0),
        cache.stride(0),
        num_heads,
        num_kv_heads,
        head_dim,
        block_tokens(cache),
        cache.stride(2),
        LARGEST_CODES.get(cache.dtype, 1.0),
        _HEADS_PER_PROGRAM,
        1 << (head_dim // 2 - 1).bit_length(),
        (head_dim if cos_sin is None else cos_sin.shape[1:].numel()) // 2,
        cos_sin is not None and cos_sin.ndim == 3,
        projected_heads,
        all_heads,
        norms_values,
        **early_launch(qkv.device),
    )
    return qkv.view(num_tokens, projected_heads, head_dim)[:, :num_heads]
