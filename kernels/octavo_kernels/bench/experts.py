"""The cases of a whole mixture-of-experts (MoE) block, from its router to its weighted sum."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.bench.case import Call, Case, Setup, Work
from octavo_kernels.elementwise.activation_kinds import SWIGLU, Activation
from octavo_kernels.gemm import linear
from octavo_kernels.gemm.quantized_weight import (
    FP8_BLOCK,
    RUN_INPUTS,
    QuantizedWeight,
    pack_mxfp4_groups,
)
from octavo_kernels.moe import choose_experts, group_by_expert, grouped_matmul
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.tiles import Routing, is_worth_sorting
from octavo_kernels.runtime.hardware import is_hopper

# The calls take this many layers in turn, so that an expert has left the L2 cache by its next use.
_NUM_COPIES = 3
_FP4_BYTES = 0.5 + 1 / RUN_INPUTS


class _Model(NamedTuple):
    name: str
    num_layers: int
    num_routed: int
    k: int
    hidden: int
    width: int
    form: str = "plain"
    activation: Activation = SWIGLU
    has_shared: bool = False


_MODELS = (
    _Model("Qwen3-30B-A3B", 48, 128, 8, 2048, 768),
    _Model("Qwen3-30B-A3B in FP8 blocks", 48, 128, 8, 2048, 768, "fp8"),
    _Model("Qwen3.5-35B-A3B", 40, 256, 8, 2048, 512, has_shared=True),
    _Model("gpt-oss-20b", 24, 32, 4, 2880, 2880, "mxfp4", Activation("clamped_swiglu", 1.702, 7.0)),
)


def expert_cases(setup: Setup) -> list[Case]:
    rows, tokens = setup.sizes.num_rows, setup.sizes.step_tokens
    counts = sorted({1, max(rows // 32, 1), rows // 8, rows, tokens // 4, tokens})
    models = [it for it in _MODELS if it.form != "fp8" or is_hopper(setup.device)]
    if setup.device.type == "cpu":
        small = setup.sizes.hidden
        models = [it._replace(num_routed=2 * it.k, hidden=small, width=small) for it in models]
    return [
        Case(f"experts of {it.name}, tokens={n}", partial(_block, setup, it, n), it.num_layers)
        for it in models
        for n in counts
    ]


def _random_weight(setup: Setup, form: str, rows: int, inputs: int) -> Tensor | QuantizedWeight:
    std, device = inputs**-0.5, setup.device
    if form == "plain":
        return setup.random(rows, inputs, std=std)
    if form == "fp8":
        values, ones = setup.random(rows, inputs).to(torch.float8_e4m3fn), torch.ones(rows)
        blocks = torch.full((rows // FP8_BLOCK, inputs // FP8_BLOCK), std, device=device)
        return QuantizedWeight(inputs, values, ones.to(device), None, False, None, blocks)
    codes = torch.randint(256, (rows, inputs // 2), dtype=torch.uint8, device=device)
    scales = pack_mxfp4_groups(torch.full((rows, inputs // RUN_INPUTS), std / 2, device=device))
    return QuantizedWeight(inputs, codes.view(torch.int16), *scales, False, None)


def _block(setup: Setup, model: _Model, num_tokens: int) -> Work:
    _, _, num_routed, k, hidden, width, form, activation, has_shared = model
    count = num_routed + has_shared

    def run(x: Tensor, router: Tensor, *weights: Tensor | QuantizedWeight) -> Tensor:
        logits = linear(x, router, None, None)[:, :count]
        ids, shares = choose_experts(logits, k, True, None, has_shared)
        routing = Routing(count, ids)
        if is_worth_sorting(ids, count):
            routing = group_by_expert(ids, None, count, x.dtype)
        inner = grouped_matmul(x, weights[0], routing, Epilogue(activation=activation))
        return grouped_matmul(inner, weights[1], routing, Epilogue(shares=shares))

    def calls() -> Iterator[Call]:
        shapes = (count * 2 * width, hidden), (count * hidden, width)
        layers = ([_random_weight(setup, form, *it) for it in shapes] for _ in range(_NUM_COPIES))
        for weights in cycle(layers):
            # A worker pads the router's outputs to a multiple of 8 too.
            router = setup.random(-(-count // 8) * 8, hidden, std=hidden**-0.5)
            yield partial(run, setup.random(num_tokens, hidden), router, *weights)

    # Each token passes over an expert with the same chance.
    num_used = num_routed * (1 - (1 - k / num_routed) ** num_tokens) + has_shared
    value_bytes = {"plain": setup.dtype.itemsize, "fp8": 1, "mxfp4": _FP4_BYTES}[form]
    num_bytes = int(num_used * 3 * hidden * width * value_bytes)
    return Work(calls(), num_bytes, 2 * num_tokens * (k + has_shared) * 3 * hidden * width)
