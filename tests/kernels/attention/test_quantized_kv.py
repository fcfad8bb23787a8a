"""The KV cache in 8 bits: what is written, and attention over it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo_kernels.attention.kv_layout import KV_DTYPES, magnitudes, quantized_rows
from octavo_kernels.runtime.tensors import LARGEST_CODES, MAX_NODES, TreeTables
from tests.kernels.attention.test_attention import TOLERANCE, by_formula
from tests.support.attention import paged_batch

# The most that a value may be off, as a share of itself and of its vector's largest.
STEPS = {"fp8": (1 / 16, 2**-10 / 448), "int8": (0, 0.5 / 127)}
pytestmark = pytest.mark.parametrize("kind", KV_DTYPES)


def stale_cache(kind, device, size, head_dim, num_tokens=400):
    """All ones is NaN both as a magnitude and as an FP8 code."""
    shape = (num_tokens // size + 9, 3, 2, 2, quantized_rows(size, head_dim), head_dim)
    return torch.full(shape, -1, dtype=torch.int8, device=device).view(KV_DTYPES[kind])[:, 1]


def write(implementation, cache, places, dtype):
    """Returns what was given: [tokens, 2, KV heads, head dim], with magnitudes far apart."""
    shape = (len(places), 3, 2, cache.shape[4])
    heads = (torch.randn(shape) * 3 ** torch.rand(*shape[:3], 1) / 3).to(cache.device, dtype)
    implementation.rope_and_write_kv(heads.clone().flatten(1), places, places, cache, None, None)
    return heads[:, 1:]


def read(cache, places, size):
    index = (places // size, slice(None), slice(None), places % size)
    codes = cache.view(torch.int8)[index].view(cache.dtype).float()
    return codes * magnitudes(cache)[index][..., None] / LARGEST_CODES[cache.dtype]


def context_places(batch, size):
    positions = [torch.arange(n, device=batch.slots.device) for n in batch.context_lens.tolist()]
    return [
        (batch.block_ids[slot, own // size] * size + own % size).int()
        for slot, own in zip(batch.slots, positions, strict=True)
    ]


@pytest.mark.parametrize(("size", "head_dim"), [(16, 128), (1, 24)])
def test_a_written_vector_is_within_half_a_step(
    kernels, reference, device, dtype, kind, size, head_dim
):
    places = torch.randperm(400, dtype=torch.int32, device=device)[:9]
    for each in (kernels, reference):
        if each is kernels and kind == "fp8" and device.type == "cpu":
            continue  # The interpreter loses the carry when it rounds to FP8.
        cache = stale_cache(kind, device, size, head_dim)
        given = write(each, cache, places, dtype).float()
        relative, of_largest = STEPS[kind]
        most = relative * given.abs() + of_largest * given.abs().amax(dim=-1, keepdim=True)
        assert ((read(cache, places, size) - given).abs() <= 1.001 * most).all()
        assert (~magnitudes(cache).isnan()).sum() == given[..., 0].numel()


def test_a_nan_is_not_rounded_away(kernels, reference, device, kind):
    place = torch.zeros(1, dtype=torch.int32, device=device)
    for each in (kernels, reference):
        cache, qkv = stale_cache(kind, device, 16, 16), torch.zeros(1, 6 * 16, device=device)
        qkv[0, -1] = torch.nan
        each.rope_and_write_kv(qkv, place, place, cache, None, None)
        assert read(cache, place, 16).isnan().any(dim=-1).flatten().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("size", "head_dim", "soft_cap", "has_trees"), [(16, 128, 0, False), (4, 24, 3.0, True)]
)
def test_attention_matches_the_formula_on_the_dequantised_cache(
    kernels, reference, device, dtype, kind, size, head_dim, soft_cap, has_trees
):
    cache, rows = stale_cache(kind, device, size, head_dim), [(1, 150), (1, 70), (19, 40), (1, 1)]
    # A wider batch has tiles of another shape.
    rows += [] if has_trees else [(1, 33)]
    like = cache.new_empty(len(cache), 2, 2, size, head_dim, dtype=dtype)
    batch = paged_batch(rows, 4, like, spans=[(0, 64, [0, 1])])
    places = context_places(batch, size)
    write(reference, cache, torch.cat(places).unique(), dtype)
    contexts = [read(cache, own, size).permute(1, 2, 0, 3) for own in places]
    queries = torch.randn(18 + len(rows), 4, head_dim).to(device, dtype)
    expected, _ = by_formula(batch, queries, contexts, head_dim**-0.5, soft_cap)
    for each in (kernels, reference):
        own = batch
        if has_trees:
            trees = TreeTables(*batch.slots.new_zeros(3, 4, MAX_NODES))
            own = replace(batch, branches=each.trace_branches(trees, batch.slots, batch.slots * 0))
        out = each.bind_attention(own)(queries, cache, head_dim**-0.5, soft_cap=soft_cap)
        torch.testing.assert_close(out.double(), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "window"), [(16, 0), (32, 200)])
def test_long_prefills_match_the_formula_on_the_dequantised_cache(
    kernels, reference, device, kind, size, window
):
    rows = [(900, 903), (2, 2), (77, 2500), (130, 2048)]
    cache, dtype = stale_cache(kind, device, size, 128, 5500), torch.bfloat16
    batch = paged_batch(rows, 14, cache.new_empty(len(cache), 2, 2, size, 128, dtype=dtype), window)
    places = context_places(batch, size)
    write(reference, cache, torch.cat(places), dtype)
    contexts = [read(cache, own, size).permute(1, 2, 0, 3) for own in places]
    # Hopper rounds queries to FP8. These are FP8 values already, so that rounding adds no error.
    queries = (torch.randn(int(batch.query_starts[-1]), 14, 128) * 128).clamp(-448, 448)
    queries[..., 5] = 448
    queries = (queries.to(torch.float8_e4m3fn).float() / 128).to(device, dtype)
    expected, _ = by_formula(batch, queries, contexts, 128**-0.5, 0.0)
    first, *others = (kernels.bind_attention(batch)(queries, cache, 128**-0.5) for _ in range(30))
    torch.testing.assert_close(first.double(), expected, atol=TOLERANCE[dtype], rtol=0)
    assert all(torch.equal(first, other) for other in others)


def test_closing_up_a_branch_moves_its_magnitudes_too(kernels, reference, device, kind):
    def ints(values):
        return torch.as_tensor(np.array(values), dtype=torch.int32, device=device)

    # The root is at position 3, and its second child was accepted.
    outcome, slots = ints([[4, 1, 0, 0], [5, 0, 0, 0], [5, 1, 0, 0]]), ints([0, 0, 0])
    for each in (kernels, reference):
        pool = stale_cache(kind, device, 4, 16).contiguous()[:, None]
        write(reference, pool[:, 0], ints(range(8)), torch.float32)
        before = read(pool[:, 0], ints([0, 1, 2, 3, 5, 5, 6, 7]), 4)
        each.compact_kv(pool, ints([[0, 1]]), slots, ints([0, 1, 2]), outcome)
        assert torch.equal(read(pool[:, 0], ints(range(8)), 4), before)
