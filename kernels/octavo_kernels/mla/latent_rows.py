"""Normalises, rotates and writes the parts of a token's row in a key-only cache."""

import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.runtime.hardware import tile_width
from octavo_kernels.runtime.overlap import await_inputs, early_launch

_HEADS_PER_PROGRAM = 16


@triton.jit
def _pairs(dims: tl.tensor, ROTARY: tl.constexpr, IS_INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Returns where each value of a rotated vector, and its partner, lay before the rotation."""
    HALF: tl.constexpr = ROTARY // 2
    is_high = (dims >= HALF).to(tl.int32)
    if IS_INTERLEAVED:
        own, partner = dims % HALF * 2 + is_high, dims % HALF * 2 + 1 - is_high
    else:
        own, partner = dims, dims % HALF + (1 - is_high) * HALF
    return tl.where(dims < ROTARY, own, dims), partner


@triton.jit
def _turn(
    own: tl.tensor,
    partner: tl.tensor,
    dims: tl.tensor,
    cos_sin_ptr: tl.tensor,
    position: tl.tensor,
    ROTARY: tl.constexpr,
) -> tl.tensor:
    HALF: tl.constexpr = ROTARY // 2
    angle_ptrs = cos_sin_ptr + position.to(tl.int64) * ROTARY + dims % HALF
    cos, sin = tl.load(angle_ptrs), tl.load(angle_ptrs + HALF)
    own = own.to(tl.float32)
    turned = own * cos + partner.to(tl.float32) * tl.where(dims < HALF, -sin, sin)
    return tl.where(dims < ROTARY, turned, own)


@triton.jit
def row_offsets(
    places: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
) -> tl.tensor:
    blocks = (places // TOKENS_PER_BLOCK).to(tl.int64)
    return blocks * BLOCK_STRIDE + places % TOKENS_PER_BLOCK * ROW_STRIDE


@triton.jit
def _rotate_kernel(
    x_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    dims = tl.arange(0, TILE_DIM)[None, :]
    inside = (heads < HEADS) & (dims < WIDTH)
    own_dims, partner_dims = _pairs(dims, ROTARY, IS_INTERLEAVED)
    head_ptrs = x_ptr + token * TOKEN_STRIDE + heads * HEAD_STRIDE
    await_inputs()
    own = tl.load(head_ptrs + own_dims, mask=inside, other=0.0)
    partner = tl.load(head_ptrs + partner_dims, mask=inside, other=0.0)
    turned = _turn(own, partner, dims, cos_sin_ptr, tl.load(positions_ptr + token), ROTARY)
    tl.store(out_ptr + (token * HEADS + heads) * WIDTH + dims, turned, mask=inside)


@triton.jit
def _write_latent_kernel(
    compressed_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    eps: float,
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    await_inputs()
    place = tl.load(slot_mapping_ptr + token)
    if place < 0:
        return
    x_ptr = compressed_ptr + token * (LATENT + ROTARY)
    row_ptr = cache_ptr + row_offsets(place, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK)

    columns = tl.arange(0, TILE_LATENT)
    x = tl.load(x_ptr + columns, mask=columns < LATENT, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=columns < LATENT, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / LATENT + eps) * weight
    tl.store(row_ptr + columns, normed, mask=columns < LATENT)

    dims = tl.arange(0, TILE_ROTARY)
    own_dims, partner_dims = _pairs(dims, ROTARY, IS_INTERLEAVED)
    own = tl.load(x_ptr + LATENT + own_dims, mask=dims < ROTARY, other=0.0)
    partner = tl.load(x_ptr + LATENT + partner_dims)
    turned = _turn(own, partner, dims, cos_sin_ptr, tl.load(positions_ptr + token), ROTARY)
    tl.store(row_ptr + LATENT + dims, turned, mask=dims < ROTARY)


@triton.jit
def _write_index_key_kernel(
    keys_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    eps: float,
    BLOCK_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    await_inputs()
    place = tl.load(slot_mapping_ptr + token)
    if place < 0:
        return
    dims = tl.arange(0, TILE_DIM)
    inside, key_ptr = dims < WIDTH, keys_ptr + token * WIDTH
    x = tl.load(key_ptr + dims, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(x) / WIDTH
    x = tl.where(inside, x - mean, 0.0)
    gain = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    own = x * gain * tl.load(weight_ptr + dims, mask=inside, other=0.0).to(tl.float32)
    own += tl.load(bias_ptr + dims, mask=inside, other=0.0).to(tl.float32)

    _, partner_dims = _pairs(dims, ROTARY, False)
    partner = (tl.load(key_ptr + partner_dims).to(tl.float32) - mean) * gain
    partner *= tl.load(weight_ptr + partner_dims).to(tl.float32)
    partner += tl.load(bias_ptr + partner_dims).to(tl.float32)
    turned = _turn(own, partner, dims, cos_sin_ptr, tl.load(positions_ptr + token), ROTARY)
    row_ptr = cache_ptr + row_offsets(place, BLOCK_STRIDE, ROW_STRIDE, TOKENS_PER_BLOCK)
    tl.store(row_ptr + dims, turned, mask=inside)


def paging(cache: Tensor) -> tuple[int, int, int]:
    """Returns the strides and the block size that `row_offsets` takes."""
    return cache.stride(0), cache.stride(1), cache.shape[1]


def rotate_heads(x: Tensor, positions: Tensor, cos_sin: Tensor, is_interleaved: bool) -> Tensor:
    num_tokens, num_heads, width = x.shape
    out = x.new_empty(x.shape)
    _rotate_kernel[(num_tokens, -(-num_heads // _HEADS_PER_PROGRAM))](
        x,
        positions,
        cos_sin,
        out,
        *x.stride()[:2],
        num_heads,
        width,
        cos_sin.shape[1],
        is_interleaved,
        _HEADS_PER_PROGRAM,
        tile_width(width),
        **early_launch(x.device),
    )
    return out


def write_latent(
    compressed: Tensor,
    norm_weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    slot_mapping: Tensor,
    cache: Tensor,
) -> None:
    sizes = (len(norm_weight), cos_sin.shape[1])
    _write_latent_kernel[(len(compressed),)](
        compressed,
        norm_weight,
        positions,
        cos_sin,
        slot_mapping,
        cache,
        eps,
        *paging(cache),
        *sizes,
        is_interleaved,
        *map(tile_width, sizes),
        num_warps=2,
        **early_launch(cache.device),
    )


def write_index_key(
    keys: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
) -> None:
    num_tokens, width = keys.shape
    _write_index_key_kernel[(num_tokens,)](
        keys,
        norm_weight,
        norm_bias,
        positions,
        cos_sin,
        slot_mapping,
        cache,
        eps,
        *paging(cache),
        width,
        cos_sin.shape[1],
        tile_width(width),
        num_warps=1,
        **early_launch(cache.device),
    )
