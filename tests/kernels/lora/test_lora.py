from itertools import accumulate

import pytest
import torch

from octavo_kernels.runtime.tensors import LoraLayer
from tests.support.lora import fill_pool, lora_batch

INPUTS, WIDTHS = 600, (304, 40, 24, 16)
# A module before the layer's own, then its four parts.
SHAPES = [(48, 48), *((INPUTS, width) for width in WIDTHS)]
RANKS = [(2, 8, 24, 40, 8), (0, 70, 0, 3, 2), (5, 0, 0, 0, 0), (1, 1, 17, 0, 4)]
RELATIVE_ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def check(implementations, pages, adapter_slots, is_lookup=False, first_page=0):
    pool, weights = fill_pool(pages, SHAPES, RANKS, has_gains=[3], first_page=first_page)
    count = len(adapter_slots)
    y, bias = torch.randn(count, sum(WIDTHS)).to(pages), torch.randn(sum(WIDTHS)).to(pages)
    x = dense = torch.randn(count, INPUTS).to(pages)
    if is_lookup:
        x = torch.randint(INPUTS, (count,), dtype=torch.int32, device=pages.device)
        dense = torch.nn.functional.one_hot(x.long(), INPUTS)

    expected, is_touched = y.double(), torch.zeros_like(y, dtype=torch.bool)
    slots = torch.tensor(adapter_slots, device=pages.device)
    for (slot, module), (a, b, gains, offsets) in weights.items():
        if module:
            ends = [0, *accumulate(WIDTHS)]
            columns = slice(ends[module - 1], ends[module])
            own = (slots == slot, columns)
            adapted = expected[own] + dense[slots == slot].double() @ a.T @ b.T
            expected[own] = (adapted - bias[columns]) * gains + bias[columns] + offsets
            is_touched[own] = True

    for implementation in implementations:
        out = y.clone()
        layer = LoraLayer(1, INPUTS, WIDTHS, 96, bias)
        implementation.bind_lora(lora_batch(pool, adapter_slots))(layer, x, out)
        errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < RELATIVE_ERROR[pages.dtype]
        assert torch.equal(out[~is_touched], y[~is_touched])


@pytest.mark.parametrize("is_lookup", [False, True])
def test_mixed_adapters_and_ranks_in_a_pool_of_nan(kernels, reference, device, dtype, is_lookup):
    pages = torch.full((60, 4096), torch.nan, dtype=dtype, device=device)
    check((kernels, reference), pages, [3, -1, 1, 2, 3, *[0] * 18, -1, 1], is_lookup)


@pytest.mark.parametrize("num_tokens", [300, 2100])
def test_larger_steps(kernels, device, num_tokens):
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float16
    pages = torch.full((60, 4096), torch.nan, dtype=dtype, device=device)
    # The interpreter is slow, so there most tokens have no adapter.
    slots = torch.randint(-1 if on_gpu else -num_tokens // 25, 4, (num_tokens,)).clamp(min=-1)
    check([kernels], pages, slots.tolist())


@pytest.mark.gpu
def test_pages_past_32_bit_offsets(kernels, device):
    pages = torch.empty(530_000, 4096, dtype=torch.bfloat16, device=device)
    for is_lookup in (False, True):
        check([kernels], pages, [0, 1, 2, 3, -1], is_lookup, first_page=529_900)
