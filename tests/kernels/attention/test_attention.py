from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo_kernels.attention import tiles as tiles_module
from octavo_kernels.attention.merge import merge_prefill_splits
from octavo_kernels.attention.tiles import CascadeSpan, TilePlanner
from octavo_kernels.runtime.hardware import is_hopper
from octavo_kernels.runtime.tensors import ScoreBias
from tests.support.attention import paged_batch

# (queries, context): prefills, chunks after a prefix, and decodes from one token to split ones.
ROWS = [(1, 1), (17, 17), (1, 330), (2, 70), (45, 131), (1, 16), (1, 129)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def fill_contexts(batch, cache):
    """Writes random KV for the contexts only, and returns each row's [2, KV heads, tokens, dim]."""
    places, size = [], cache.shape[3]
    for slot, length in zip(batch.slots, batch.context_lens.tolist(), strict=True):
        positions = torch.arange(length, device=cache.device)
        places.append(
            (batch.block_ids[slot, positions // size], ..., positions % size, slice(None))
        )
        cache[places[-1]] = torch.randn(length, *cache.shape[1:3], cache.shape[4]).to(cache)
    return [cache[place].permute(1, 2, 0, 3) for place in places]


def drop_unseen_blocks(batch, cache):
    """Points the entries that a scheduler may release at a block of NaN. Returns how many."""
    size, num_dropped = cache.shape[3], 0
    nan_block = cache.flatten(1).isnan().all(dim=1).nonzero()[-1, 0]
    first_positions = batch.context_lens - batch.query_starts.diff()
    for slot, position in zip(batch.slots, first_positions.tolist(), strict=True):
        first_seen = max(position - batch.window_tokens + 1, 0)
        entries = batch.block_ids[slot, -(-batch.sink_tokens // size) : first_seen // size]
        num_dropped += len(entries.fill_(nan_block))
    return num_dropped


def by_formula(batch, queries, contexts, scale, soft_cap, sink_logits=None):
    outs, lses = [], []
    for q, context in zip(queries.split(batch.query_starts.diff().tolist()), contexts, strict=True):
        keys, values = context.double().repeat_interleave(q.shape[1] // context.shape[1], dim=1)
        scores = q.double().transpose(0, 1) @ keys.mT * scale
        if soft_cap:
            scores = soft_cap * (scores / soft_cap).tanh()
        positions = torch.arange(keys.shape[1], device=q.device)
        behind = positions[-len(q) :, None] - positions
        is_near = behind < (batch.window_tokens or len(positions))
        scores[:, (behind < 0) | ~(is_near | (positions < batch.sink_tokens))] = -torch.inf
        lses.append(scores.logsumexp(-1).T)
        if sink_logits is not None:
            scores = torch.cat([scores, sink_logits.view(-1, 1, 1).expand(-1, len(q), 1)], -1)
        outs.append((scores.softmax(-1)[..., : len(positions)] @ values).transpose(0, 1))
    return torch.cat(outs), torch.cat(lses)


def check(implementations, batch, cache, heads, soft_cap=0.0, sink_logits=None):
    contexts = fill_contexts(batch, cache)
    assert not batch.window_tokens or batch.tiles.shared or drop_unseen_blocks(batch, cache)
    num_tokens, head_dim = int(batch.query_starts[-1]), cache.shape[4]
    # A view of a wider projection, as in a model.
    queries = torch.randn(num_tokens, heads + 2, head_dim).to(cache)[:, :heads]
    scale, tolerance = head_dim**-0.5, TOLERANCE[cache.dtype]
    expected, expected_lse = by_formula(batch, queries, contexts, scale, soft_cap, sink_logits)
    for implementation in implementations:
        lse = torch.full((num_tokens, heads), torch.nan, device=cache.device)
        out = implementation.bind_attention(batch)(
            queries, cache, scale, lse, soft_cap, None, sink_logits
        )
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


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"), [(16, 2, 64, 0), (3, 1, 24, 0), (2, 1, 16, 150)]
)
def test_cascade_spans_change_no_result(
    kernels, reference, device, dtype, heads, kv_heads, head_dim, window
):
    """Two trees, one nested and wider than a tile, beside a prompt and a lone row."""
    rows = [(1, 161 + 9 * i) for i in range(11)] + [(20, 40), (1, 90), (1, 49), (1, 200)]
    spans = [(0, 112, range(11)), (112, 160, [9, 0, 4]), (0, 48, [14, 13]), (112, 144, [1, 2])]
    cache = torch.full((200, 2, kv_heads, 16, head_dim), torch.nan, dtype=dtype, device=device)
    batch = paged_batch(rows, heads, cache, window, spans=spans)
    check((kernels, reference), batch, cache, heads)


@pytest.mark.parametrize(
    ("window", "sinks", "soft_cap"), [(17, 0, 0.0), (1, 1, 0.0), (20, 5, 1.5), (70, 24, 50.0)]
)
def test_a_window_reads_only_its_own_blocks_and_its_sinks(
    kernels, reference, device, dtype, window, sinks, soft_cap
):
    """Rows end within the sinks, before the window leaves them, as it does, and long after."""
    edge = window + sinks
    rows = [(1, 1), (3, 3), (1, edge), (1, edge + 1), (edge + 9, edge + 9), (1, 200), (37, 160)]
    cache = torch.full((100, 2, 1, 8, 16), torch.nan, dtype=dtype, device=device)
    check(
        (kernels, reference), paged_batch(rows, 2, cache, window, sinks=sinks), cache, 2, soft_cap
    )


def test_a_soft_cap_reaches_prompts_splits_and_cascade_spans(kernels, reference, device, dtype):
    cache = torch.full((40, 2, 1, 16, 16), torch.nan, dtype=dtype, device=device)
    batch = paged_batch([(1, 70), (1, 200), (20, 90)], 2, cache, spans=[(0, 48, [0, 1])])
    check((kernels, reference), batch, cache, 2, soft_cap=0.7)


@pytest.mark.parametrize("window", [0, 32])
def test_learned_sinks_take_their_share_once(kernels, reference, device, dtype, window):
    cache = torch.full((40, 2, 1, 16, 64), torch.nan, dtype=dtype, device=device)
    rows = [(1, 70), (1, 200), (20, 90), (1, 3)]
    batch = paged_batch(rows, 4, cache, window, spans=[(0, 48, [0, 1])])
    sink_logits = torch.tensor([-3.0, 1.0, 5.0, 200.0], device=device)
    check((kernels, reference), batch, cache, 4, sink_logits=sink_logits)


def test_tiles_planned_for_layers_of_another_shape_too(kernels, reference, device):
    cache = torch.full((40, 2, 2, 16, 16), torch.nan, device=device)
    rows, spans = [(1, 70), (1, 140), (20, 50)], [(0, 48, [0, 1])]
    check(
        (kernels, reference),
        paged_batch(rows, 4, cache, spans=spans, other_layers=[(1, 32)]),
        cache,
        4,
    )


def test_a_long_cascade_span_is_split(kernels, reference, device):
    cache = torch.full((80, 2, 1, 16, 16), torch.nan, device=device)
    batch = paged_batch([(1, 401), (1, 430)], 2, cache, spans=[(0, 400, [0, 1])])
    assert len(batch.tiles.shared.tiles) > 1
    check((kernels, reference), batch, cache, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_dim"), [(16, 64), (6, 128), (16, 256), (16, 512)])
def test_cascade_spans_that_cut_through_blocks(kernels, device, heads, head_dim):
    cache = torch.full((9000, 2, 2, 16, head_dim), torch.nan, dtype=torch.bfloat16, device=device)
    batch = paged_batch([(1, 2100)] * 60, heads, cache, spans=[(0, 2048, range(60))])
    spans = [(0, 1001, range(60)), (1001, 1003, range(7)), (1003, 2041, range(2, 7))]
    cut = paged_batch([(1, 2100)] * 60, heads, cache, spans=spans)
    check([kernels], replace(batch, tiles=cut.tiles), cache, heads)


@pytest.mark.gpu
def test_many_rows_over_long_shared_prefixes(kernels, device):
    cache = torch.full((30_000, 2, 2, 16, 128), torch.nan, dtype=torch.bfloat16, device=device)
    spans = [(0, 1024, range(100)), *((1024, 4096, range(g, 100, 3)) for g in range(3))]
    batch = paged_batch([(1, 4097 + 3 * i) for i in range(100)], 8, cache, spans=spans)
    check([kernels], batch, cache, 8)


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
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "tokens_per_block", "window", "soft_cap"),
    [
        (32, 8, 128, 16, 0, 0.0),
        (28, 4, 128, 8, 300, 0.0),
        (4, 4, 128, 64, 0, 0.0),
        (9, 3, 64, 16, 0, 0.0),
        (64, 8, 64, 32, 128, 0.0),
        (8, 4, 256, 16, 1024, 0.0),
        (16, 2, 512, 16, 0, 0.0),
        # On Hopper the next two are planned for the Gluon kernel, and run by the Triton one.
        (28, 4, 128, 16, 0, 30.0),
        (9, 3, 64, 128, 0, 0.0),
    ],
)
def test_many_prefills_of_uneven_lengths(
    kernels, device, heads, kv_heads, head_dim, tokens_per_block, window, soft_cap
):
    rows = [(2, 2), (1500, 1503), (77, 2500), (130, 2048), (1, 90), (128, 128), (129, 257)]
    rows += [(2 + 13 * i, 2 + 30 * i) for i in range(20)]
    shape = (16_000 // tokens_per_block + 40, 2, 2, kv_heads, tokens_per_block, head_dim)
    cache = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)[:, 1]
    batch = paged_batch(rows, heads, cache, window)
    check([kernels], batch, cache, heads, soft_cap)
    # A race between the kernel's warps would show as a difference between runs.
    queries = torch.randn(int(batch.query_starts[-1]), heads, head_dim).to(cache)
    first, *others = (kernels.bind_attention(batch)(queries, cache, 0.1) for _ in range(30))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(32, 8, 128, 0), (64, 8, 64, 128), (16, 2, 256, 0)],
)
@pytest.mark.parametrize("rows", [[(9, 20_003)], [(250, 9000), (1, 500), (40, 40), (70, 3001)]])
def test_a_few_queries_on_a_long_context(kernels, device, heads, kv_heads, head_dim, window, rows):
    shape = (1300, 2, kv_heads, 16, head_dim)
    cache = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)
    batch = paged_batch(rows, heads, cache, window)
    assert (batch.tiles.prefill[:, 3] > 1).any() == is_hopper(device)
    check([kernels], batch, cache, heads, sink_logits=torch.randn(heads, device=device) + 5)


@pytest.fixture
def hopper_planner(monkeypatch):
    monkeypatch.setattr(tiles_module, "count_sms", lambda device: 132)
    monkeypatch.setattr(tiles_module, "hopper_prefill_rows", lambda *_: 128)
    monkeypatch.setattr(tiles_module, "tile_shapes", tiles_module.tile_shapes.__wrapped__)
    monkeypatch.setattr(tiles_module, "is_hopper", lambda device: True)
    return TilePlanner(32, [(8, 128)], torch.bfloat16, torch.device("cpu"))


def test_split_prefills_cover_each_tile_and_fit_the_partials(hopper_planner):
    rng, num_split = np.random.default_rng(0), 0
    for _ in range(200):
        query_lens = rng.integers(2, 900, rng.integers(1, 5), np.int32)
        context_lens = query_lens + rng.integers(0, 1 << rng.integers(1, 18), len(query_lens))
        entries = hopper_planner.plan(query_lens, context_lens.astype(np.int32)).prefill
        assert (entries[:, 2] == 0).sum() == (-(-query_lens // 32)).sum()
        splits = entries[entries[:, 3] > 1]
        if len(splits):
            num_split += 1
            partials = splits[:, 4] + splits[:, 2]
            assert len(set(partials)) == len(splits) == splits[splits[:, 2] == 0, 3].sum()
            assert partials.max() < len(entries) <= hopper_planner.max_prefill_splits
    assert 20 < num_split < 180


def test_a_short_turn_on_a_long_context_fills_the_card(hopper_planner):
    entries = hopper_planner.plan(np.array([20], np.int32), np.array([100_000], np.int32)).prefill
    assert 120 <= 8 * len(entries) <= 132


@pytest.mark.parametrize("num_rows", [3, 11, 16, 50, 70, 120])
def test_long_decodes_nearly_fill_their_last_wave(hopper_planner, num_rows):
    contexts = 20_000 + 37 * np.arange(num_rows, dtype=np.int32)
    num_tiles = len(hopper_planner.plan(np.ones_like(contexts), contexts).decode)
    assert num_tiles <= hopper_planner.max_decode_tiles(num_rows)
    assert num_tiles / (-(-num_tiles // 132) * 132) > 0.75


def test_split_prefills_merge_by_their_sums(kernels, device):
    """The kernel that writes these partials runs only on Hopper, so here they are random."""
    batch = paged_batch([(3, 3), (5, 9)], 4, torch.empty(9, 2, 1, 16, 64, device=device))
    entries = [[1, 0, 1, 2, 1, 0, 0], [0, 0, 0, 1, 0, 0, 0], [1, 0, 0, 2, 1, 0, 0]]
    tiles = replace(batch.tiles, prefill=batch.slots.new_tensor(entries))
    partials, sums = torch.randn(3, 8, 4, 64, device=device), torch.randn(3, 8, 4, device=device)
    out = torch.zeros(8, 4, 64, device=device)
    merge_prefill_splits(replace(batch, tiles=tiles), partials, sums, out, None, None)
    weights = (sums[1:, :5] * np.log(2)).softmax(0)
    torch.testing.assert_close(out[3:], (weights[..., None] * partials[1:, :5]).sum(0))
    assert not out[:3].any()


def test_prefill_tiles_larger_than_a_program_takes(kernels, device):
    cache = torch.full((30, 2, 1, 16, 16), torch.nan, device=device)
    batch = paged_batch([(100, 131), (3, 40), (1, 9)], 3, cache, queries_per_tile=42)
    check([kernels], batch, cache, 3)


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
    planner = TilePlanner(8, [(2, 64)], torch.float16, device)
    random = np.random.default_rng(0)
    for num_rows in random.integers(1, 300, 200):
        contexts = (random.pareto(0.7, num_rows).clip(max=2000) * 60 + 1).astype(np.int32)
        tiles = planner.plan(np.ones_like(contexts), contexts)
        assert num_rows <= len(tiles.decode) <= planner.max_decode_tiles(num_rows)
        assert len(tiles.merges) <= min(num_rows, planner.decode_wave)


def test_shared_tiles_stay_within_a_graphs_capacity(device):
    planner = TilePlanner(8, [(2, 64)], torch.float16, device)
    random = np.random.default_rng(0)
    for num_rows in random.integers(2, 300, 200):
        groups = np.array_split(np.arange(num_rows, dtype=np.int32), random.integers(1, num_rows))
        spans = [CascadeSpan(0, int(2 ** random.uniform(4, 16)), rows) for rows in groups]
        ones = np.ones(num_rows, np.int32)
        tiles = planner.plan(ones, ones << 17, spans)
        num_partials = tiles.shared[:, 1].sum()
        assert len(tiles.shared) <= num_partials <= planner.max_shared_partials(num_rows)
        assert tiles.merges[:, 3].sum() == len(tiles.decode) + num_partials


@pytest.mark.parametrize(
    ("is_causal", "kind", "head_dim"),
    [(False, None, 64), (False, "mask", 32), (False, "relative", 64), (True, "relative", 32)],
)
def test_attention_to_a_whole_context_and_with_a_bias(
    kernels, reference, device, dtype, is_causal, kind, head_dim
):
    # Cross-attention may have more queries than keys.
    rows = [(1, 1), (17, 17), (1, 150), (45, 70), *[(40, 3)] * (kind != "relative")]
    cache = torch.full((24, 2, 2, 16, head_dim), torch.nan, dtype=dtype, device=device)
    batch = replace(paged_batch(rows, 4, cache, slack=70), is_causal=is_causal)
    contexts, num_tokens = fill_contexts(batch, cache), int(batch.query_starts[-1])
    queries = torch.randn(num_tokens, 4, head_dim).to(cache)
    table, mask = torch.randn(4, 2 * 150 - 1, device=device), torch.zeros(num_tokens, 160)
    # Whole tiles and splits of keys are hidden from some queries.
    mask[:, 1:][torch.rand(num_tokens, 159) < 0.5] = mask[::3, 1:140] = -torch.inf
    mask, expected, first = mask.to(device), [], 0
    for (count, length), context in zip(rows, contexts, strict=True):
        keys, values = context.double().repeat_interleave(2, dim=1)
        scores = queries[first : first + count].double().transpose(0, 1) @ keys.mT * 0.2
        ahead = (torch.arange(length) - torch.arange(length - count, length)[:, None]).to(device)
        if kind:
            scores += (
                mask[first : first + count, :length] if kind == "mask" else table[:, 149 + ahead]
            )
        scores[:, (ahead > 0) & is_causal] = -torch.inf
        expected.append((scores.softmax(-1) @ values).transpose(0, 1))
        first += count
    bias = kind and ScoreBias(mask if kind == "mask" else table, is_relative=kind != "mask")
    for implementation in (kernels, reference):
        out = implementation.bind_attention(batch)(queries, cache, 0.2, bias=bias)
        torch.testing.assert_close(out.double(), torch.cat(expected), atol=TOLERANCE[dtype], rtol=0)
