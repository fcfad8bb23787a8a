"""The kernels of latent attention, its indexer and its router, against their PyTorch versions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo_kernels.mla.reference.head_matmul import per_head_matmul
from octavo_kernels.mla.reference.indexer import select_keys
from octavo_kernels.mla.reference.latent_attention import attend_latents, query_runs
from octavo_kernels.mla.tiles import allocate_scratch, can_expand, plan_expansion
from octavo_kernels.moe.reference.expert_groups import choose_in_groups
from octavo_kernels.moe.tiles import GroupRule
from octavo_kernels.runtime.tensors import ExpandedRows
from tests.support.attention import paged_batch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# (queries, context): prefills, a chunk after a prefix, and decodes from one token to a split one.
ROWS = [(1, 1), (5, 5), (1, 200), (3, 42), (1, 16)]
NUM_PADDING = 2


def close(ours, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def stale_pool(width, dtype, device, num_blocks=40):
    """The second of two layers, with NaN in every row."""
    return torch.full((num_blocks, 2, 1, 1, 16, width), torch.nan, dtype=dtype, device=device)[:, 1]


def filled_batch(rows, heads, pool, make=torch.randn):
    """Also returns each token's row, and then some padding."""
    batch = paged_batch(rows, heads, pool, slack=3)
    for _, places in query_runs(batch, 16):
        pool[places // 16, 0, 0, places % 16] = make(len(places), pool.shape[-1]).to(pool)
    token_rows = [row for row, (count, _) in enumerate(rows) for _ in range(count)]
    return batch, batch.slots.new_tensor(token_rows + [-1] * NUM_PADDING)


def small_integers(*shape):
    """Their products are exact, so every order of summing gives the same scores, and many tie."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize(
    ("latent", "rotary", "index", "is_interleaved"), [(512, 64, 128, True), (24, 6, 10, False)]
)
def test_rows_are_rotated_and_written(
    kernels, reference, device, dtype, latent, rotary, index, is_interleaved
):
    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    positions, places = torch.tensor([[7, 0, 3, 8], [37, -1, 0, 15]], device=device).int()
    cos_sin = torch.randn(9, rotary, device=device)
    compressed, norm, keys = random(4, latent + rotary), random(latent), random(4, index)
    key_norm, queries = (random(index), random(index)), random(4, 18, index + 4)[..., 4:]
    results = []
    for each in (kernels, reference):
        rows = stale_pool(latent + rotary + index, dtype, device, 3)[:, 0, 0]
        rope = (positions, cos_sin, is_interleaved)
        each.write_latent(compressed, norm, 1e-2, *rope, places, rows[..., :-index])
        each.write_index_key(keys, *key_norm, 1e-2, *rope[:2], places, rows[..., -index:])
        assert rows.isfinite().sum() == 3 * rows.shape[2]
        results.append((rows, each.rotate_heads(queries, *rope)))
    close(*results, dtype)


def test_expanded_rows_get_the_answers_of_the_absorbed_form(kernels, reference, device):
    """The rows that are too short, or find no room, are left alone."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    rows = [(1, 90), (300, 300), (63, 70), (64, 1200), (70, 1111), (129, 129), (1, 1)]
    pool = stale_pool(576, dtype, device, 200)
    (batch, token_rows), cache = filled_batch(rows, 3, pool), pool[:, 0, 0]
    query_lens, context_lens = np.array(rows, np.int32).T
    scratch = allocate_scratch(3, 16 * 128, dtype, device).fill_(torch.nan)
    plan = plan_expansion(query_lens, context_lens + 20, len(scratch))
    assert (plan.first_runs >= 0).tolist() == [False, True, False, False, True, True, False]
    lists = (plan.first_runs, [len(plan.runs)], plan.runs, plan.tiles, np.arange(len(scratch)))
    expanded = ExpandedRows(*(batch.slots.new_tensor(np.array(it)) for it in lists), scratch)
    batch = replace(batch, tiles=replace(batch.tiles, expanded=expanded))
    plain, rotary = torch.randn(query_lens.sum(), 3, 192).to(pool).split([128, 64], dim=2)
    key_weight, value_weight = (torch.randn(2, 3, 512, 128) / 512**0.5).to(pool)
    weights, rotary = (key_weight, value_weight.mT.contiguous()), rotary.contiguous()

    absorbed = per_head_matmul(plain.float(), weights[0].float(), torch.float32)
    latents = attend_latents(absorbed, rotary.float(), cache, batch, 0.07, None)
    expected = per_head_matmul(latents, weights[1].float(), torch.float32).to(dtype)
    expected[expanded.first_runs[token_rows[:-NUM_PADDING]] < 0] = torch.nan
    for each in [reference, *[kernels] * can_expand(dtype, device)]:
        out = torch.full_like(expected, torch.nan).contiguous()
        each.attend_expanded(plain, rotary, cache, *weights, batch, 0.07, out)
        close(out, expected, dtype)


def test_each_head_has_its_own_matmul(kernels, device, dtype):
    x = torch.randn(70, 3, 90).to(device, dtype)[..., :72]
    weight = (torch.randn(3, 66, 72) / 8).to(device, dtype)
    for out_dtype in {dtype, torch.float32}:
        expected = per_head_matmul(x, weight, out_dtype)
        close(kernels.per_head_matmul(x, weight, out_dtype), expected, out_dtype)


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "count"),
    [(16, 512, 64, None), (16, 512, 64, 40), (6, 24, 6, None), (20, 24, 6, 4)],
)
def test_attention(kernels, device, dtype, heads, latent, rotary, count):
    check_attention(kernels, device, dtype, ROWS, heads, latent, rotary, count)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [None, 2048])
@pytest.mark.parametrize("heads", [16, 128])
def test_attention_at_real_sizes(kernels, device, dtype, heads, count):
    rows = [*ROWS, (1, 9000), (131, 2100)]
    check_attention(kernels, device, dtype, rows, heads, 512, 64, count)


def check_attention(kernels, device, dtype, rows, heads, latent, rotary, count):
    pool = stale_pool(latent + rotary + 16, dtype, device, sum(n // 16 + 2 for _, n in rows))
    batch, token_rows = filled_batch(rows, heads, pool)
    assert len(batch.tiles.merges)
    absorbed, turned, index_queries = (
        torch.randn(len(token_rows), heads, size).to(pool) for size in (latent, rotary, 16)
    )
    absorbed[-NUM_PADDING:] = torch.nan
    cache, index_cache = pool[:, 0, 0].split((latent + rotary, 16), dim=2)
    selected = count and select_keys(
        index_queries, index_queries[..., 0], index_cache, batch, token_rows, count
    )
    arguments = (absorbed, turned, cache, batch, latent**-0.5, selected)
    expected = attend_latents(*arguments)[:-NUM_PADDING]
    assert expected.isfinite().all()
    close(kernels.attend_latents(*arguments)[:-NUM_PADDING], expected, dtype)


@pytest.mark.parametrize(("heads", "width", "count"), [(64, 128, 40), (3, 10, 4)])
def test_selection(kernels, device, dtype, monkeypatch, heads, width, count):
    # The tokens take turns at the scores, and a context takes several tiles.
    monkeypatch.setattr("octavo_kernels.mla.indexer.MAX_SCORE_BYTES", 5 * 4 * 1024)
    monkeypatch.setattr("octavo_kernels.mla.indexer._TILE_SCORES", 128)
    check_selection(kernels, device, dtype, ROWS, heads, width, count)


@pytest.mark.gpu
def test_selection_at_real_sizes(kernels, device, dtype):
    check_selection(kernels, device, dtype, [*ROWS, (1, 160_000), (600, 2400)], 64, 128, 2048)


def check_selection(kernels, device, dtype, rows, heads, width, count):
    pool = stale_pool(16 + width, dtype, device, sum(n // 16 + 2 for _, n in rows))
    batch, token_rows = filled_batch(rows, heads, pool, small_integers)
    queries = small_integers(len(token_rows), heads, width).to(pool)
    weights = small_integers(len(token_rows), heads).to(pool)
    weights[6], weights[7] = 0, -weights[7].abs()
    arguments = (queries, weights, pool[:, 0, 0, :, 16:], batch, token_rows, count)
    ours, expected = kernels.select_keys(*arguments), select_keys(*arguments)
    seen = [n for size, end in rows for n in range(end - size + 1, end + 1)] + [0] * NUM_PADDING
    is_defined = (torch.arange(count) < torch.tensor(seen)[:, None]).to(device)
    assert torch.equal(ours[is_defined], expected[is_defined])


def test_a_token_of_nan_selects_keys_of_its_own(kernels, device):
    pool = stale_pool(16, torch.float32, device)
    batch, token_rows = filled_batch([(1, 50)], 2, pool)
    queries, weights = torch.randn(3, 2, 16).to(pool), pool.new_full((3, 2), torch.nan)
    selected = kernels.select_keys(queries, weights, pool[:, 0, 0], batch, token_rows, 9)
    ((_, places),) = query_runs(batch, 16)
    assert len(set(selected[0].tolist()) & set(places.tolist())) == 9


@pytest.mark.parametrize(
    ("num_experts", "has_bias", "rule"),
    [
        (64, False, GroupRule(1, 1, 6, False, 1.0)),
        (160, False, GroupRule(8, 3, 6, False, 16.0)),
        (256, True, GroupRule(8, 4, 8, True, 2.5)),
        (9, True, GroupRule(3, 2, 5, False, 1.0)),
    ],
)
def test_experts_are_chosen_in_groups(kernels, device, num_experts, has_bias, rule):
    logits = torch.randn(8, 2, num_experts, device=device)
    bias = torch.randn(num_experts, device=device) - 1 if has_bias else None
    logits[0], logits[1] = torch.nan, 0
    ids, shares = kernels.choose_in_groups(logits, bias, rule)
    close((ids[1:], shares[1:]), choose_in_groups(logits[1:], bias, rule), torch.float32)
    assert set(ids[0].tolist()) <= set(range(num_experts)) and shares[0].isnan().all()
