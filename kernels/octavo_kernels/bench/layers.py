"""The cases of a layer's element-wise kernels and matmuls."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from octavo_kernels.attention import rope_and_write_kv
from octavo_kernels.bench.case import TOKENS_PER_BLOCK, Call, Case, Setup, Work
from octavo_kernels.elementwise import add_rms_norm, gated_silu
from octavo_kernels.gemm import linear

_WEIGHT_STD = 0.02


def elementwise_cases(setup: Setup) -> list[Case]:
    kinds = (
        ("rope and KV write", _rope, 1),
        ("add and RMSNorm", _add_norm, 2),
        ("gated SiLU", _gated_silu, 1),
    )
    return [
        Case(f"{name}, tokens={count}", partial(build, setup, count), each * setup.sizes.num_layers)
        for name, build, each in kinds
        for count in setup.sizes.token_counts
    ]


def matmul_cases(setup: Setup) -> list[Case]:
    sizes, cases = setup.sizes, []
    for count in sizes.token_counts:
        for name, (inputs, widths) in sizes.linears.items():
            build = partial(matmul, setup, count, inputs, sum(widths))
            cases.append(Case(f"matmul {name}, tokens={count}", build, sizes.num_layers))
        # The head sees one token of each row.
        if count <= sizes.num_rows:
            build = partial(matmul, setup, count, sizes.hidden, sizes.vocab)
            cases.append(Case(f"matmul head, tokens={count}", build, 1))
    return cases


def matmul(setup: Setup, num_tokens: int, num_inputs: int, num_outputs: int) -> Work:
    def calls() -> Iterator[Call]:
        while True:
            weight = setup.random(num_outputs, num_inputs, std=_WEIGHT_STD)
            yield partial(linear, setup.random(num_tokens, num_inputs), weight, None, None)

    num_values = num_inputs * num_outputs + num_tokens * (num_inputs + num_outputs)
    return Work(
        calls(), num_values * setup.dtype.itemsize, 2 * num_tokens * num_inputs * num_outputs
    )


def _rope(setup: Setup, num_tokens: int) -> Work:
    sizes, indices = setup.sizes, np.arange(num_tokens)
    # A batch of decodes writes to a block for each token, and a prompt fills its blocks.
    per_block = 1 if num_tokens <= sizes.num_rows else TOKENS_PER_BLOCK
    blocks = np.random.default_rng(0).permutation(-(-num_tokens // per_block))
    places = setup.ints(blocks[indices // per_block] * TOKENS_PER_BLOCK + indices % per_block)
    positions = setup.ints(indices)
    angles = setup.random(num_tokens, sizes.head_dim // 2).float()
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)

    def calls() -> Iterator[Call]:
        for cache in setup.kv_layers(len(blocks)):
            qkv = setup.random(num_tokens, sizes.qkv)
            yield partial(rope_and_write_kv, qkv, positions, places, cache, cos_sin, None)

    return Work(calls(), 2 * num_tokens * sizes.qkv * setup.dtype.itemsize)


def _add_norm(setup: Setup, num_tokens: int) -> Work:
    hidden = setup.sizes.hidden

    def calls() -> Iterator[Call]:
        while True:
            x, residual = setup.random(num_tokens, hidden), setup.random(num_tokens, hidden)
            yield partial(add_rms_norm, x, residual, setup.random(hidden), 1e-5)

    return Work(calls(), (4 * num_tokens + 1) * hidden * setup.dtype.itemsize)


def _gated_silu(setup: Setup, num_tokens: int) -> Work:
    def calls() -> Iterator[Call]:
        while True:
            yield partial(gated_silu, setup.random(num_tokens, 2 * setup.sizes.mlp))

    return Work(calls(), 3 * num_tokens * setup.sizes.mlp * setup.dtype.itemsize)
