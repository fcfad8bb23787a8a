"""The cases of linear attention, in the shapes of Qwen3.5-35B-A3B and Nemotron 3 Nano."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from octavo_kernels.bench.case import Call, Case, Setup, Work
from octavo_kernels.recurrent import gated_delta_net, mamba2, plan_linear_attention
from octavo_kernels.recurrent.linear_tensors import (
    LOG_TOKENS,
    LinearBatch,
    LinearShape,
    LinearState,
    LinearWeights,
)
from octavo_kernels.runtime.tensors import StepRows

_NUM_TAPS = 4
_NUM_DRAFTS = 3


def recurrent_cases(setup: Setup) -> list[Case]:
    sizes = setup.sizes
    few, many, long = sizes.num_rows // 8, sizes.num_rows, sizes.long_tokens
    steps = {
        **{f"decode, rows={rows}": ([1] * rows, 0) for rows in (1, few, many)},
        **{f"{_NUM_DRAFTS} drafts, rows={rows}": ([1] * rows, _NUM_DRAFTS) for rows in (1, few)},
        f"prefill, {sizes.step_tokens // long} x {long}": ([long] * (sizes.step_tokens // long), 0),
        f"prefill, 1 x {sizes.chat_tokens}": ([sizes.chat_tokens], 0),
    }
    return [
        Case(f"{name} {step}", partial(_layer, setup, is_delta, *rows), sizes.num_layers)
        for name, is_delta in (("gated delta net", True), ("Mamba-2", False))
        for step, rows in steps.items()
    ]


def _plan(setup: Setup, counts: list[int], num_drafts: int) -> LinearBatch:
    """The sequences' logs are filled to every level, so the usual share of them is folded."""
    slots = np.arange(len(counts)).repeat(1 + num_drafts)
    nodes = np.arange(len(slots)) % (1 + num_drafts)
    query_lens = np.where(nodes > 0, 1, np.take(counts, slots))
    token_rows = np.arange(len(slots)).repeat(query_lens)
    query_starts = setup.ints([0, *query_lens.cumsum()])
    rows = StepRows(setup.ints(slots), query_starts, setup.ints(token_rows))
    num_earlier = 2 * LOG_TOKENS
    num_folded = num_earlier - 1 - (np.arange(len(counts)) + LOG_TOKENS // 2) % LOG_TOKENS
    context_lens = num_earlier + np.take(counts, slots) + nodes
    return plan_linear_attention(
        setup.ints(num_folded), rows, setup.ints(nodes), setup.ints(context_lens), max(counts) > 1
    )


def _layer(setup: Setup, is_delta: bool, counts: list[int], num_drafts: int) -> Work:
    heads, dim = setup.sizes.num_heads, setup.sizes.head_dim
    shape = LinearShape(heads // 2, heads, dim, dim, _NUM_TAPS)
    if not is_delta:
        shape = LinearShape(heads // 4, 2 * heads, dim, dim // 2, _NUM_TAPS)
    batch, num_tokens = _plan(setup, counts, num_drafts), sum(counts) + num_drafts * len(counts)
    widths = [shape.conv_width, shape.value_width, *[shape.num_value_heads] * (1 + is_delta)]

    layer: Callable[..., object] = gated_delta_net if is_delta else mamba2

    def calls() -> Iterator[Call]:
        while True:
            log_rates, bias, d = (setup.random(shape.num_value_heads).float() for _ in range(3))
            weights = LinearWeights(
                shape,
                setup.random(_NUM_TAPS, shape.conv_width, std=0.5),
                None if is_delta else setup.random(shape.conv_width),
                -log_rates.exp(),
                bias - 3,
                setup.random(shape.value_dim if is_delta else shape.value_width),
                1e-6,
                None if is_delta else d,
            )
            *pools, log_decays = (
                setup.random(len(counts), *sizes, std=0.1).to(
                    torch.float32 if wide else setup.dtype
                )
                for sizes, wide in shape.state_sizes
            )
            state = LinearState._make((*pools, log_decays.zero_()))
            inputs = setup.random(num_tokens, sum(widths)).split(widths, dim=1)
            yield partial(layer, *inputs, weights, state, batch)

    # A decode need only read S. A token takes three matmuls with it, or two in Mamba-2.
    cells = shape.value_width * shape.key_dim
    token_bytes = (sum(widths) + shape.value_width) * setup.dtype.itemsize
    decode_bytes = cells * (2 if setup.dtype == torch.bfloat16 else 4)
    num_bytes = num_tokens * token_bytes + sum(8 * cells if n > 1 else decode_bytes for n in counts)
    return Work(calls(), num_bytes, 2 * (2 + is_delta) * cells * num_tokens)
