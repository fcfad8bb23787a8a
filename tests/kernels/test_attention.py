import numpy as np
import pytest
import torch

from octavo_kernels.attention_tiles import TilePlanner
from tests.support.attention import paged_batch

# (queries, context): prefills, chunks after a prefix, and decodes from one token to split ones.
ROWS = [(1, 1), (17, 17), (1, 330), (2, 70), (45, 131), (1, 16), (1, 129)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def fill_contexts(batch, cache):
    """Writes random KV for the contexts only, and returns each row's [2, KV heads, tokens, dim]."""
    contexts, size = [], cache.shape[3]
    for slot, length in zip(batch.slots, batch.context_lens.tolist(), strict=True):
        positions = torch.arange(length, device=cache.device)
        values = torch.randn(length, *cache.shape[1:3], cache.shape[4]).to(cache)
        cache[batch.block_ids[slot, positions // size], :, :, positions % size] = values
        contexts.append(values.permute(1, 2, 0, 3))
    return contexts


def by_formula(batch, queries, contexts, scale):
    outs, lses = [], []
    for q, context in zip(queries.split(batch.query_starts.diff().tolist()), contexts, strict=True):
        keys, values = context.double().repeat_interleave(q.shape[1] // context.shape[1], dim=1)
        scores = q.double().transpose(0, 1) @ keys.mT * scale
        positions = torch.arange(keys.shape[1], device=q.device)
        behind = positions[-len(q) :, None] - positions
        scores[:, (behind < 0) | (behind >= (batch.window_tokens or len(positions)))] = -torch.inf
        outs.append((scores.softmax(-1) @ values).transpose(0, 1))
        lses.append(scores.logsumexp(-1).T)
    return torch.cat(outs), torch.cat(lses)


def check(implementations, batch, cache, heads):
    contexts = fill_contexts(batch, cache)
    num_tokens, head_dim = int(batch.query_starts[-1]), cache.shape[4]
    # A view of a wider projection, as in a model.
    queries = torch.randn(num_tokens, heads + 2, head_dim).to(cache)[:, :heads]
    scale, tolerance = head_dim**-0.5, TOLERANCE[cache.dtype]
    expected, expected_lse = by_formula(batch, queries, contexts, scale)
    for implementation in implementations:
        lse = torch.full((num_tokens, heads), torch.nan, device=cache.device)
        out = implementation.bind_attention(batch)(queries, cache, scale, lse)
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)
        torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "tokens_per_block", "window"),
    [(8, 2, 128, 16, 0), (3, 1, 64, 128, 40), (2, 2, 24, 4, 0)],
)
def test_attention_matches_the_formula_in_a_pool_of_nan(
    kernels, reference, device, dtype, heads, kv_heads, head_dim, tokens_per_block, window
):
    shape = (1200 // tokens_per_block + 8, 3, 2, kv_heads, tokens_per_block, head_dim)
    cache = torch.full(shape, torch.nan, dtype=dtype, device=device)[:, 1]
    check((kernels, reference), paged_batch(ROWS, heads, cache, window), cache, heads)


def test_splits_planned_from_an_upper_bound_may_be_empty(kernels, device):
    cache = torch.full((20, 2, 2, 16, 24), torch.nan, device=device)
    batch = paged_batch([(1, 3), (1, 40)], 2, cache, slack=200)
    assert len(batch.tiles.merges) > 1
    check([kernels], batch, cache, 2)


@pytest.mark.gpu
def test_attention_over_long_uneven_contexts(kernels, device):
    cache = torch.full((4000, 3, 2, 2, 16, 128), torch.nan, dtype=torch.bfloat16, device=device)
    rows = [(1, 30_000), (700, 9000), *[(1, 50 + 37 * i) for i in range(30)]]
    check([kernels], paged_batch(rows, 8, cache[:, 1]), cache[:, 1], 8)


@pytest.mark.gpu
def test_blocks_past_32_bit_offsets(kernels, reference, device):
    cache = torch.empty((700_000, 2, 3, 16, 64), dtype=torch.float16, device=device)
    batch = paged_batch(ROWS, 9, cache, first_block=699_100)
    check((kernels, reference), batch, cache, 9)

    qkv = torch.randn(1, 15 * 64).to(cache)
    place = torch.tensor([699_999 * 16 + 5], dtype=torch.int32, device=device)
    kernels.rope_and_write_kv(qkv, place, place, cache, None, None)
    assert torch.equal(cache[699_999, :, :, 5].flatten(), qkv[0, 9 * 64 :])


def test_decode_tiles_stay_within_a_graphs_capacity(device):
    planner = TilePlanner(8, 2, 64, torch.float16, device)
    random = np.random.default_rng(0)
    for num_rows in random.integers(1, 300, 200):
        contexts = (random.pareto(0.7, num_rows).clip(max=2000) * 60 + 1).astype(np.int32)
        tiles = planner.plan(np.ones_like(contexts), contexts)
        assert num_rows <= len(tiles.decode) <= num_rows + planner.max_splits
        assert len(tiles.merges) <= min(num_rows, planner.max_splits)
