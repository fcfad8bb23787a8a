"""Calls that reach every kernel, with one published model's shape for each code path.

A new kernel, or a new branch on a constant inside one, needs a case here. The tensors are on the
meta device, so they have shapes and no contents. A case leaves out what start-up would refuse on
the simulated card.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo_kernels import (
    attention,
    elementwise,
    gemm,
    lora,
    mla,
    moe,
    recurrent,
    runtime,
    sampling,
    speculation,
)
from octavo_kernels.attention.kv_layout import KV_DTYPES, quantized_rows
from octavo_kernels.attention.tiles import CascadeSpan, TilePlanner
from octavo_kernels.elementwise.activation_kinds import GEGLU, RELU2, SWIGLU, Activation
from octavo_kernels.gemm.quantized_weight import BLOCK_INPUTS, FP8_BLOCK, QuantizedWeight
from octavo_kernels.lora.tiles import LORA_TILE_SHAPES
from octavo_kernels.mla.tiles import allocate_scratch, can_expand
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.tiles import GroupRule, Routing, is_worth_sorting
from octavo_kernels.recurrent.linear_tensors import LinearShape, LinearState, LinearWeights
from octavo_kernels.recurrent.tensors import ROW_WORDS, LruWeights, RecurrentBatch, ScanWeights
from octavo_kernels.runtime.hardware import (
    MATVEC_TOKEN_COUNTS,
    has_bfloat16,
    has_fp8,
    has_int8_matmul,
    is_hopper,
)
from octavo_kernels.runtime.tensors import (
    MAX_NODES,
    AttentionBatch,
    AttentionTiles,
    Branches,
    ExpandedRows,
    HeadNorm,
    LoraBatch,
    LoraLayer,
    LoraPool,
    NormChanges,
    SamplingTables,
    ScoreBias,
    SequenceTables,
    SharedTiles,
    StepRows,
    TreeTables,
)

META = torch.device("meta")

_SLOTS = 256
_STEP_TOKENS = 8192
_CONTEXT_TOKENS = 8192
_BLOCK_TOKENS = 16
_TABLE_BLOCKS = _CONTEXT_TOKENS // _BLOCK_TOKENS
_POOL_BLOCKS = 1024
_HIDDEN = 4096
_VOCAB = 128256
_TOKEN_COUNTS = (*MATVEC_TOKEN_COUNTS, _STEP_TOKENS)
_FP8, _INT8, _INT4 = torch.float8_e4m3fn, torch.int8, torch.int16
# FP4 values have INT4's type, so these only stand for the two formats.
_MXFP4, _NVFP4 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


class Case(NamedTuple):
    name: str
    launch: Callable[[], None]


def all_cases() -> list[Case]:
    """The model's dtype is the card's usual one, unless a case names another."""
    float16: dict[str, Any] = {"dtype": torch.float16}
    float32: dict[str, Any] = {"dtype": torch.float32}

    def case(name: str, launch: Callable[..., None], **options: Any) -> Case:
        return Case(name, partial(_launch_in_dtype, launch, **options))

    gemma = partial(_attention, head_dim=256, soft_cap=50.0, is_shared=True)
    few_tokens = partial(_quantized_matmul, token_counts=[1, 16, 64])
    few_experts = partial(_experts, token_counts=(1, 32))
    clamped = Activation("clamped_swiglu", 1.702, 7.0)
    return [
        case("attention", _attention, is_shared=True),
        case("attention, float32", _attention, is_shared=True, **float32),
        case("attention, heads of 64", _attention, head_dim=64, has_sink_logits=True),
        case("attention, heads of 512", _attention, head_dim=512, is_shared=True),
        case("attention, heads of 96", _attention, head_dim=96),
        case("attention, heads of 256", gemma),
        case("attention, heads of 256, window", _attention, head_dim=256, window=1024),
        case("attention, heads of 256, float32", gemma, **float32),
        case("attention, window", _attention, window=1024),
        case("attention, window and sinks", _attention, window=1024, sinks=4),
        case("attention, draft trees", _attention, has_trees=True),
        case("attention, drafts", _attention, has_packs=True),
        case("attention, drafts, FP8 cache", _attention, has_packs=True, kv_dtype="fp8"),
        case("attention, drafts, heads of 256", _attention, has_packs=True, head_dim=256),
        case("attention, FP8 cache", _attention, kv_dtype="fp8", is_shared=True),
        case("attention, INT8 cache", _attention, kv_dtype="int8", is_shared=True),
        case("attention, INT8 cache, few rows", _attention, kv_dtype="int8", num_decodes=2),
        case("attention, encoder", _attention, head_dim=64, is_causal=False, bias="relative"),
        case("attention, cross", _attention, head_dim=64, is_causal=False, bias="mask"),
        case("RoPE", _rope),
        case("MLA", _mla),
        case("MLA, float32", _mla, **float32),
        case("MLA, few heads", _mla, num_heads=16),
        case("MLA, few heads, drafts", _mla, num_heads=16, has_packs=True),
        case("MLA, sparse", _mla, is_sparse=True),
        case("MLA, sparse, float32", _mla, is_sparse=True, **float32),
        case("dense matmul", _dense_matmul),
        case("W8A8 matmul", _quantized_matmul, kind=_INT8, quantizes_inputs=True),
        case("FP8 matmul", _quantized_matmul, kind=_FP8, quantizes_inputs=True),
        case("FP8 matmul, static scale, float16", _static_fp8_matmul, **float16),
        case("FP8 weights in blocks", _quantized_matmul, kind=_FP8, group=128),
        case("FP8 matmul in blocks", _block_scaled_matmul),
        case("MXFP4 weights", _quantized_matmul, kind=_MXFP4),
        case("NVFP4 weights", _quantized_matmul, kind=_NVFP4),
        case("NVFP4 weights, float16", few_tokens, kind=_NVFP4, **float16),
        case("INT8 weights", _quantized_matmul, kind=_INT8),
        case("INT8 weights, float16", _quantized_matmul, kind=_INT8, token_counts=[16], **float16),
        case("INT4 weights", _quantized_matmul, kind=_INT4, group=128),
        case("INT4 weights, gated", _gated_four_bit_matmul),
        case("W4A8 matmul, float16", _w4a8_matmul, **float16),
        case("INT4 weights, groups of 32, float16", few_tokens, kind=_INT4, group=32, **float16),
        case("INT4 weights, float32", _quantized_matmul, kind=_INT4, group=128, **float32),
        case("MoE routers", _routers),
        case("MoE", _experts),
        case("MoE, float32", _experts, **float32),
        case("MoE, GELU", few_experts, activation=GEGLU, sizes=(128, 8, 2816, 704)),
        case("MoE, no gate", few_experts, activation=RELU2, sizes=(128, 6, 2688, 1856)),
        case("MoE in INT8", _experts, kind=_INT8),
        case("MoE in INT8, float32", few_experts, kind=_INT8, **float32),
        case("MoE in FP8 blocks", _experts, kind=_FP8, group=128),
        case("MoE in INT4", few_experts, kind=_INT4, group=128),
        case("MoE in INT4, groups of 16", few_experts, kind=_INT4, group=16),
        case("MoE in MXFP4", _experts, kind=_MXFP4, activation=clamped, sizes=(32, 4, 2880, 2880)),
        case("MoE in NVFP4", few_experts, kind=_NVFP4),
        case("MoE, adapters", _expert_lora),
        case("LoRA", _lora),
        case("LoRA, float32", _lora, **float32),
        case("recurrent", _recurrent),
        case("gated delta net", _linear_attention, is_delta=True),
        case("gated delta net, float32", _linear_attention, is_delta=True, **float32),
        case("Mamba-2", _linear_attention, is_delta=False),
        case("recurrent, float32", _recurrent, **float32),
        case("norms and activations", _elementwise),
        case("sampling", _sampling),
        case("step inputs and drafts", _steps),
    ]


def _launch_in_dtype(
    launch: Callable[..., None], dtype: torch.dtype | None = None, **options: Any
) -> None:
    launch(dtype or (torch.bfloat16 if has_bfloat16(META) else torch.float16), **options)


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


_ints, _floats = partial(_empty, torch.int32), partial(_empty, torch.float32)


def _can_store(kind: torch.dtype) -> bool:
    return kind != _FP8 or has_fp8(META)


def _kv_pool(dtype: torch.dtype, head_dim: int = 128) -> Tensor:
    """Returns [blocks, layers, 2, KV heads, rows, head dim]."""
    rows = quantized_rows(_BLOCK_TOKENS, head_dim) if dtype.itemsize == 1 else _BLOCK_TOKENS
    return _empty(dtype, _POOL_BLOCKS, 32, 2, 8, rows, head_dim)


def _trees() -> TreeTables:
    return TreeTables(*(_ints(_SLOTS, MAX_NODES) for _ in range(3)))


def _mixed_batch(
    planner: TilePlanner,
    num_decodes: int = 64,
    is_shared: bool = False,
    has_packs: bool = False,
    **options: Any,
) -> tuple[AttentionBatch, int]:
    """Returns a step of some decodes and one prompt's chunk, and its number of tokens."""
    query_lens = np.array([*[1] * num_decodes, 2048], np.int32)
    context_lens = np.array([_CONTEXT_TOKENS, *[2304] * num_decodes], np.int32)
    spans = [CascadeSpan(0, 2048, np.arange(num_decodes, dtype=np.int32))] if is_shared else []
    host, num_rows = planner.plan(query_lens, context_lens, spans), len(query_lens)
    shared = None
    if spans:
        lists = _ints(*host.shared.shape), _ints(*host.members.shape)
        shared = SharedTiles(_ints(1), *lists, planner.max_shared_partials(num_decodes))
    prefill, decode, merges = (_ints(*it.shape) for it in (host.prefill, host.decode, host.merges))
    tiles = AttentionTiles(
        prefill, decode, merges, shared, planner.queries_per_tile, planner.max_prefill_splits
    )
    tiles = replace(tiles, rows_per_pack=planner.rows_per_pack * has_packs)
    rows = _ints(num_rows), _ints(num_rows + 1), _ints(num_rows), _ints(_SLOTS, _TABLE_BLOCKS)
    return AttentionBatch(*rows, tiles, **options), int(query_lens.sum())


def _attention(
    dtype: torch.dtype,
    head_dim: int = 128,
    kv_dtype: str | None = None,
    num_decodes: int = 64,
    window: int = 0,
    sinks: int = 0,
    soft_cap: float = 0.0,
    is_shared: bool = False,
    is_causal: bool = True,
    has_packs: bool = False,
    has_trees: bool = False,
    bias: str = "",
    has_sink_logits: bool = False,
) -> None:
    cache, num_heads = _kv_pool(KV_DTYPES[kv_dtype] if kv_dtype else dtype, head_dim)[:, 0], 32
    if not _can_store(cache.dtype):
        return
    num_kv_heads, branches = cache.shape[2], None
    if has_trees:
        branches = speculation.trace_branches(_trees(), *_ints(2, _SLOTS))
    batch, num_tokens = _mixed_batch(
        TilePlanner(num_heads, [(num_kv_heads, head_dim)], dtype, META, bool(kv_dtype)),
        num_decodes,
        is_shared,
        has_packs or has_trees,
        first_keys=_ints(_SLOTS) if has_trees else None,
        window_tokens=window,
        sink_tokens=sinks,
        branches=branches,
        is_causal=is_causal,
    )
    queries = _empty(dtype, num_tokens, num_heads + 2 * num_kv_heads, head_dim)[:, :num_heads]
    biases = {
        "relative": ScoreBias(_floats(num_heads, 2 * _CONTEXT_TOKENS - 1), True),
        "mask": ScoreBias(_floats(num_tokens, _CONTEXT_TOKENS), False),
    }
    sink_logits = _floats(num_heads) if has_sink_logits else None
    attention.bind_attention(batch)(
        queries, cache, head_dim**-0.5, None, soft_cap, biases.get(bias), sink_logits
    )


def _rope(dtype: torch.dtype) -> None:
    qkv, places = _empty(dtype, _STEP_TOKENS, 48 * 128), _ints(_STEP_TOKENS)
    norm = HeadNorm(_empty(dtype, 128), _empty(dtype, 128), 1e-6)
    for kind, cos_sin, head_norm in (
        (dtype, _floats(_CONTEXT_TOKENS, 128), norm),
        (dtype, _floats(_CONTEXT_TOKENS, 64), None),  # Only half of each head is rotated.
        (dtype, _floats(_CONTEXT_TOKENS, 32, 2), None),  # The rotated pairs are interleaved.
        (dtype, None, None),
        (_FP8, _floats(_CONTEXT_TOKENS, 128), None),
        (_INT8, _floats(_CONTEXT_TOKENS, 128), None),
    ):
        if _can_store(kind):
            cache = _kv_pool(kind)[:, 0]
            attention.rope_and_write_kv(qkv, places, places, cache, cos_sin, head_norm)
    cache, cos_sin = _kv_pool(dtype)[:, 0], _floats(_CONTEXT_TOKENS, 128)
    for parts in ("qkv", "qk", "q"):
        attention.rope_and_write_kv(qkv, places, places, cache, cos_sin, norm, parts, True)


def _mla(
    dtype: torch.dtype, num_heads: int = 128, is_sparse: bool = False, has_packs: bool = False
) -> None:
    """The sizes are DeepSeek V3's, or V3.2's if it is sparse."""
    latent, rotary, index = 512, 64, 128 * is_sparse
    planner = TilePlanner(num_heads, [(1, latent + rotary + index)], dtype, META)
    batch, num_tokens = _mixed_batch(planner, has_packs=has_packs, window_tokens=0)
    new = partial(_empty, dtype)
    pool = new(_POOL_BLOCKS, 61, _BLOCK_TOKENS, latent + rotary + index)
    rows, index_rows = pool[:, 0].split([latent + rotary, index], 2)
    places, cos_sin, selected = _ints(num_tokens), _floats(_CONTEXT_TOKENS, rotary), None
    if is_sparse:
        keys, norm = new(num_tokens, index), new(index)
        mla.write_index_key(keys, norm, norm, 1e-6, places, cos_sin, places, index_rows)
        queries = mla.rotate_heads(new(num_tokens, 64, index), places, cos_sin, False)
        selected = mla.select_keys(queries, new(num_tokens, 64), index_rows, batch, places, 2048)
    compressed = new(num_tokens, latent + rotary)
    mla.write_latent(compressed, new(latent), 1e-6, places, cos_sin, True, places, rows)
    plain, turning = new(num_tokens, num_heads, 128 + rotary).split([128, rotary], 2)
    absorbed = mla.per_head_matmul(plain, new(num_heads, latent, 128), dtype)
    turned = mla.rotate_heads(turning, places, cos_sin, True)
    mla.attend_latents(absorbed, turned, rows, batch, 0.1, selected)
    if can_expand(dtype, META) and not is_sparse:
        scratch, words = allocate_scratch(num_heads, _CONTEXT_TOKENS, dtype, META), _ints(16)
        expanded = ExpandedRows(words, words, words, words, words, scratch)
        tiles = replace(batch.tiles, expanded=expanded)
        weights, out = (new(num_heads, latent, 128), new(num_heads, 128, latent)), new(*plain.shape)
        mla.attend_expanded(plain, turned, rows, *weights, replace(batch, tiles=tiles), 0.1, out)


def _dense_matmul(dtype: torch.dtype) -> None:
    # These widths take the thin matmul's three tiles, and a router's takes none.
    for num_outputs, has_bias in ((32, True), (4096, False), (6144, True), (28672, False)):
        bias = _empty(dtype, num_outputs) if has_bias else None
        for num_tokens in _TOKEN_COUNTS:
            x = _empty(dtype, num_tokens, _HIDDEN)
            gemm.linear(x, _empty(dtype, num_outputs, _HIDDEN), bias, None)
    for num_tokens in _TOKEN_COUNTS:
        x, gate_up = _empty(dtype, num_tokens, _HIDDEN), _empty(dtype, 28672, _HIDDEN)
        gemm.gated_linear(x, gate_up, None, SWIGLU)


def _quantized_weight(
    dtype: torch.dtype, kind: torch.dtype, shape: tuple[int, int], group: int = 0
) -> QuantizedWeight:
    num_outputs, num_inputs = shape
    if kind in (_MXFP4, _NVFP4):
        scale_type, words = (torch.uint8, 1) if kind == _MXFP4 else (torch.int8, 2)
        fp4_groups = _empty(scale_type, -(-num_inputs // BLOCK_INPUTS) * words, num_outputs, 4)
        return _quantized_weight(dtype, _INT4, shape)._replace(groups=fp4_groups)
    values = _empty(kind, num_outputs, num_inputs // 4 if kind == _INT4 else num_inputs)
    groups = _empty(dtype, num_inputs // group, num_outputs, 2) if group else None
    return QuantizedWeight(num_inputs, values, _floats(num_outputs), groups, False, None)


def _quantized_matmul(
    dtype: torch.dtype,
    kind: torch.dtype,
    group: int = 0,
    quantizes_inputs: bool = False,
    token_counts: Sequence[int] = _TOKEN_COUNTS,
) -> None:
    if not _can_store(kind) or (quantizes_inputs and not has_int8_matmul(META)):
        return
    # With quantised inputs, a narrow weight and a wide one take different tiles.
    for num_outputs in (4096, 28672) if quantizes_inputs else (4096,):
        weight = _quantized_weight(dtype, kind, (num_outputs, _HIDDEN), group)
        weight = weight._replace(quantizes_inputs=quantizes_inputs)
        for num_tokens in token_counts:
            gemm.quantized_linear(_empty(dtype, num_tokens, _HIDDEN), weight, None, None)


def _gated_four_bit_matmul(dtype: torch.dtype) -> None:
    weight = _quantized_weight(dtype, _INT4, (28672, _HIDDEN), 128)
    for num_tokens in (16, 64, 128, _STEP_TOKENS):
        gemm.quantized_gated_linear(_empty(dtype, num_tokens, _HIDDEN), weight, None, SWIGLU, None)


def _w4a8_matmul(dtype: torch.dtype) -> None:
    if _can_store(_FP8):
        weight = _quantized_weight(dtype, _INT4, (4096, _HIDDEN), 128)._replace(is_w4a8=True)
        gemm.quantized_linear(_empty(dtype, _STEP_TOKENS, _HIDDEN), weight, None, None)


def _fused_quantizers(dtype: torch.dtype, weight: QuantizedWeight) -> None:
    x = _empty(dtype, _SLOTS, _HIDDEN)
    gemm.quantize_norm(x, x, x[0], 1e-5, weight)
    halved = weight._replace(num_inputs=len(weight.values) // 2)
    halved = halved._replace(values=weight.values[:, : halved.num_inputs])
    gemm.quantized_gated_linear(x, weight, _empty(dtype, len(weight.values)), SWIGLU, halved)


def _block_scaled_matmul(dtype: torch.dtype) -> None:
    """With a bias, even the largest steps take our kernel and not cuBLAS."""
    if is_hopper(META):
        block_scales = _floats(4096 // FP8_BLOCK, _HIDDEN // FP8_BLOCK)
        weight = _quantized_weight(dtype, _FP8, (4096, _HIDDEN))._replace(block_scales=block_scales)
        for num_tokens in _TOKEN_COUNTS:
            x = _empty(dtype, num_tokens, _HIDDEN)
            gemm.quantized_linear(x, weight, _empty(dtype, 4096), None)
        _fused_quantizers(dtype, weight)


def _static_fp8_matmul(dtype: torch.dtype) -> None:
    """In bfloat16 the largest steps go to PyTorch, so only this case has our widest FP8 tile."""
    if _can_store(_FP8):
        weight = _quantized_weight(dtype, _FP8, (6144, _HIDDEN))
        weight = weight._replace(quantizes_inputs=True, input_scale=_floats(1))
        x = _empty(dtype, _STEP_TOKENS, _HIDDEN)
        gemm.quantized_linear(x, weight, _empty(dtype, 6144), None)
        _fused_quantizers(dtype, weight._replace(input_scale=None))


def _routers(dtype: torch.dtype) -> None:
    for is_normalized in (False, True):
        moe.choose_experts(_empty(dtype, _SLOTS, 128), 8, is_normalized)
    moe.choose_experts(_floats(_SLOTS, 513), 10, True, _empty(dtype, 512), has_shared=True)
    x, weight = _empty(dtype, _SLOTS, 8, 896), _empty(dtype, 8, 256, 896)
    logits = mla.per_head_matmul(x, weight, torch.float32)
    moe.choose_in_groups(logits, _floats(256), GroupRule(8, 4, 8, True, 2.5))
    moe.choose_in_groups(logits, None, GroupRule(1, 1, 6, False, 1.0))


def _experts(
    dtype: torch.dtype,
    kind: torch.dtype | None = None,
    group: int = 0,
    sizes: tuple[int, int, int, int] = (128, 8, 2048, 768),
    activation: Activation = SWIGLU,
    token_counts: Sequence[int] = (1, 32, 256, 512, _STEP_TOKENS),
) -> None:
    """`sizes` are the experts, k, and two widths. With a `kind` the weights are quantised."""
    if kind and not _can_store(kind):
        return
    count, k, hidden, width = sizes
    for num_tokens in token_counts:
        y, ids = _empty(dtype, num_tokens, hidden), _ints(num_tokens, k)
        routing = Routing(count, ids)
        if is_worth_sorting(ids, count):
            routing = moe.group_by_expert(ids, _ints(num_tokens), count, dtype)
        inward, outward = Epilogue(activation=activation), Epilogue(shares=_floats(num_tokens, k))
        for num_outputs, epilogue in ((activation.num_operands * width, inward), (hidden, outward)):
            shape = count * num_outputs, y.shape[1]
            weight = _quantized_weight(dtype, kind, shape, group) if kind else _empty(dtype, *shape)
            if isinstance(weight, QuantizedWeight) and kind == _FP8 and is_hopper(META):
                blocks = _floats(*(size // group for size in shape))
                weight = weight._replace(groups=None, block_scales=blocks)
            bias = _empty(dtype, count, num_outputs) if activation.is_interleaved else None
            y = moe.grouped_matmul(y, weight, routing, epilogue._replace(bias=bias))


def _lora_pool(dtype: torch.dtype) -> LoraPool:
    return LoraPool(_empty(dtype, 1024, 1 << 20), _ints(64, 1024), _ints(64, 226, 4))


def _expert_lora(dtype: torch.dtype) -> None:
    layer = LoraLayer(4, 2048, (768, 768), 256, None)
    for num_tokens in (2, 256, _STEP_TOKENS):
        routing = moe.group_by_expert(_ints(num_tokens, 8), _ints(num_tokens), 128, dtype)
        add = lora.bind_lora(moe.route_lora(_lora_pool(dtype), _ints(num_tokens), routing))
        add(layer, _empty(dtype, num_tokens, 2048), y := _empty(dtype, 8 * num_tokens, 1536))
        moe.mix_experts(elementwise.activate(y, SWIGLU), _floats(num_tokens, 8), routing)


def _lora(dtype: torch.dtype) -> None:
    add = lora.bind_lora(LoraBatch(_lora_pool(dtype), _ints(1), _ints(1024, 4), _ints(1024)))
    qkv = LoraLayer(1, _HIDDEN, (4096, 1024, 1024), 256, _empty(dtype, 6144))
    gate_up = LoraLayer(5, _HIDDEN, (3072, 3072), 256, None)
    for num_tokens in (1, 256, *(min(it.max_tokens, _STEP_TOKENS) for it in LORA_TILE_SHAPES)):
        x, y = _empty(dtype, num_tokens, _HIDDEN), _empty(dtype, num_tokens, 6144)
        add(qkv, x, y, is_x_ready=num_tokens == 1)
        add(gate_up, x, y, activation=SWIGLU)
    embedding = LoraLayer(0, _VOCAB, (_HIDDEN,), _HIDDEN, None)
    add(embedding, _ints(_SLOTS), x := _empty(dtype, _SLOTS, _HIDDEN))
    changes, weight = NormChanges(_lora_pool(dtype), 225, _ints(_SLOTS)), _empty(dtype, _HIDDEN)
    lora.add_adapted_norm(x, x, weight, None, 1e-5, changes)
    lora.add_adapted_norm(x, None, weight, weight, 1e-5, changes)


def _recurrent(dtype: torch.dtype) -> None:
    """The sizes are those of Mamba 1.4B and RecurrentGemma 9B."""
    batch = RecurrentBatch(_ints(_SLOTS, ROW_WORDS), _ints(), _ints(_STEP_TOKENS))
    new, width = partial(_empty, dtype), 4096
    x = new(_STEP_TOKENS, width)
    for has_silu in (False, True):
        recurrent.causal_conv(x, new(4, width), new(width), new(_SLOTS, 3, width), batch, has_silu)
    scan = ScanWeights(_floats(16, width), _floats(width), _floats(width))
    b_c = new(_STEP_TOKENS, 32)
    recurrent.selective_scan(x, x, x, b_c, scan, _floats(_SLOTS, 16, width), batch)
    logits = gemm.block_diagonal_matmul(x, new(16, 256, 512))
    lru = LruWeights(_floats(width, 2), _floats(width))
    recurrent.rg_lru(x, x, logits, lru, _floats(_SLOTS, width), batch)


def _linear_attention(dtype: torch.dtype, is_delta: bool) -> None:
    """The sizes are those of Qwen3.5-27B and Nemotron 3 Nano."""
    shape = LinearShape(16, 48, 128, 128, 4) if is_delta else LinearShape(8, 64, 128, 64, 4)
    new, slots, by_head = partial(_empty, dtype), _ints(_SLOTS), _floats(shape.num_value_heads)
    rows = StepRows(slots, _ints(_SLOTS + 1), _ints(_STEP_TOKENS))
    batch = recurrent.plan_linear_attention(slots, rows, slots, slots, has_prefills=True)
    pools = ((_floats if wide else new)(_SLOTS, *sizes) for sizes, wide in shape.state_sizes)
    widths = [shape.conv_width, shape.value_width, *[len(by_head)] * (1 + is_delta)]
    inputs = new(_STEP_TOKENS, sum(widths)).split(widths, dim=1)
    norm = new(shape.value_dim if is_delta else shape.value_width)
    bias, d = (None, None) if is_delta else (new(shape.conv_width), by_head)
    weights = LinearWeights(shape, new(4, shape.conv_width), bias, by_head, by_head, norm, 1e-6, d)
    layer: Callable[..., object] = recurrent.gated_delta_net if is_delta else recurrent.mamba2
    layer(*inputs, weights, LinearState(*pools), batch)


def _elementwise(dtype: torch.dtype) -> None:
    x, weight = _empty(dtype, _SLOTS, _HIDDEN), _empty(dtype, _HIDDEN)
    elementwise.add_rms_norm(x, None, weight, 1e-5)
    elementwise.add_rms_norm(x, x, weight, 1e-5)
    elementwise.add_layer_norm(x, x, weight, weight, 1e-5)
    gains = _floats(3, _HIDDEN)
    elementwise.sandwich_norm(x, gains[0], x, 1.0, gains, 1e-6)
    elementwise.sandwich_norm(x, gains[0], x, 0.5, gains[:1], 1e-6, (x, gains[1:]))
    elementwise.gated_silu(x)
    elementwise.gated_gelu(x)
    elementwise.sigmoid_gate(x, x)
    elementwise.soft_cap(x, 30.0)


def _sampling(dtype: torch.dtype) -> None:
    slots, numbers = _ints(_SLOTS), _floats(_SLOTS)
    tables = SamplingTables(numbers, slots, numbers, numbers, _ints(_SLOTS, 2), slots)
    logits, edited = _empty(dtype, _SLOTS, _VOCAB), _floats(_SLOTS, _VOCAB)
    sampling.apply_masks(edited, slots, _ints(_SLOTS, _VOCAB // 32))
    for scores, depths in ((None, None), (edited, slots)):
        thresholds = sampling.find_thresholds(logits if scores is None else scores, slots, tables)
        sampling.sample(logits, scores, thresholds, slots, slots, tables, depths)


def _steps(dtype: torch.dtype) -> None:
    slots, logprobs = _ints(_SLOTS), _floats(_SLOTS)
    block_ids = _ints(2, _SLOTS, _TABLE_BLOCKS)
    tables = SequenceTables(_ints(_SLOTS, _CONTEXT_TOKENS), slots, slots, block_ids, slots)
    rows = StepRows(slots, _ints(_SLOTS + 1), _ints(_STEP_TOKENS))
    runtime.gather_inputs(tables, rows, Branches(_trees(), slots, slots), _BLOCK_TOKENS)
    runtime.advance_sequences(tables, rows, slots, logprobs)
    runtime.copy_memory(_empty(torch.int64, _SLOTS, 3), 1 << 21)
    speculation.continue_ngrams(tables, slots)
    speculation.place_guesses(tables, _trees(), _ints(_SLOTS, 9), 1000)
    branches = speculation.trace_branches(_trees(), slots, slots)
    outcome = speculation.accept_drafts(tables, rows, branches, slots, logprobs)
    for kind in (dtype, _INT8):
        speculation.compact_kv(_kv_pool(kind), block_ids[0], slots, slots, outcome)
