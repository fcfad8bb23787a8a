from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU
from octavo_kernels.runtime.tensors import LoraLayer
from tests.support.lora import fill_pool, lora_batch

# Each pair has a layer's inputs and its parts' widths. Hopper's kernels need multiples of 16.
RAGGED, ALIGNED = (600, (304, 40, 24, 16)), (2576, (304, 48, 528, 16))
GATED = (2576, (528, 528))
# Each adapter's first rank is that of a module before the layer's own.
RANKS = [(2, 8, 24, 40, 8), (0, 70, 0, 3, 2), (5, 0, 0, 0, 0), (1, 1, 17, 0, 4)]
RELATIVE_ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def check(
    implementations,
    pages,
    adapter_slots,
    is_lookup=False,
    first_page=0,
    sizes=RAGGED,
    is_x_ready=False,
    activation=None,
):
    num_inputs, widths = sizes
    shapes = [(48, 48), *((num_inputs, width) for width in widths)]
    pool, weights = fill_pool(
        pages, shapes, [it[: len(shapes)] for it in RANKS], has_gains=[3], first_page=first_page
    )
    count = len(adapter_slots)
    y, bias = torch.randn(count, sum(widths)).to(pages), torch.randn(sum(widths)).to(pages)
    x = dense = torch.randn(count, num_inputs).to(pages)
    if is_lookup:
        x = torch.randint(num_inputs, (count,), dtype=torch.int32, device=pages.device)
        dense = F.one_hot(x.long(), num_inputs)

    expected, is_touched = y.double(), torch.zeros_like(y, dtype=torch.bool)
    slots = torch.tensor(adapter_slots, device=pages.device)
    for (slot, module), (a, b, gains, offsets) in weights.items():
        if module:
            ends = [0, *accumulate(widths)]
            columns = slice(ends[module - 1], ends[module])
            own = (slots == slot, columns)
            adapted = expected[own] + dense[slots == slot].double() @ a.T @ b.T
            expected[own] = (adapted - bias[columns]) * gains + bias[columns] + offsets
            is_touched[own] = True

    if activation:
        gates, ups = expected.chunk(2, dim=1)
        expected = ups * (
            F.silu(gates) if activation == SWIGLU else F.gelu(gates, approximate="tanh")
        )

    for implementation in implementations:
        layer = LoraLayer(1, num_inputs, widths, 96, bias)
        add = implementation.bind_lora(lora_batch(pool, adapter_slots))
        out = add(layer, x, y.clone(), is_x_ready, activation)
        errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < RELATIVE_ERROR[pages.dtype]
        assert activation or torch.equal(out[~is_touched], y[~is_touched])


@pytest.mark.parametrize("is_lookup", [False, True])
def test_mixed_adapters_and_ranks_in_a_pool_of_nan(kernels, reference, device, dtype, is_lookup):
    pages = torch.full((60, 4096), torch.nan, dtype=dtype, device=device)
    check((kernels, reference), pages, [3, -1, 1, 2, 3, *[0] * 18, -1, 1], is_lookup)


@pytest.mark.parametrize(
    ("activation", "widths"), [(SWIGLU, (152, 152)), (GEGLU, (40, 40)), (SWIGLU, (80,))]
)
def test_an_activation_follows_the_adapters(kernels, reference, device, dtype, activation, widths):
    pages = torch.full((60, 4096), torch.nan, dtype=dtype, device=device)
    check(
        (kernels, reference), pages, [3, -1, 1, 2, 0, 0], sizes=(96, widths), activation=activation
    )


@pytest.mark.parametrize("num_tokens", [300, 2100])
def test_larger_steps(kernels, device, num_tokens):
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float16
    pages = torch.full((60, 4096), torch.nan, dtype=dtype, device=device)
    # The interpreter is slow, so there most tokens have no adapter.
    slots = torch.randint(-1 if on_gpu else -num_tokens // 25, 4, (num_tokens,)).clamp(min=-1)
    check([kernels], pages, slots.tolist())
    if on_gpu:
        check([kernels], pages, slots.tolist(), sizes=(600, (600, 600)), activation=SWIGLU)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_tokens", "is_x_ready"),
    [(1, True), (2, False), (23, True), (60, False), (300, False)],
)
def test_sizes_that_are_multiples_of_16(kernels, device, num_tokens, is_x_ready):
    pages = torch.full((400, 4096), torch.nan, dtype=torch.bfloat16, device=device)
    # The second pass over the adapters finds the counters as the first has left them.
    for first in [0, 1, 2, 3] * 2:
        slots = [first, *torch.randint(-1, 4, (num_tokens - 1,)).tolist()]
        check([kernels], pages, slots, sizes=ALIGNED, is_x_ready=is_x_ready)
        check([kernels], pages, slots, sizes=GATED, is_x_ready=is_x_ready, activation=SWIGLU)


@pytest.mark.gpu
def test_pages_past_32_bit_offsets(kernels, device):
    pages = torch.empty(530_000, 4096, dtype=torch.bfloat16, device=device)
    for is_lookup in (False, True):
        check([kernels], pages, [0, 1, 2, 3, -1], is_lookup, first_page=529_900)
    check([kernels], pages, [0, 1, 2, 3, -1], first_page=529_500, sizes=ALIGNED)
