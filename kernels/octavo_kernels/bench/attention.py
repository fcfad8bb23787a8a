"""The cases of paged attention."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo_kernels.attention import bind_attention
from octavo_kernels.attention.tiles import CascadeSpan, Ints, TilePlanner
from octavo_kernels.bench.case import TOKENS_PER_BLOCK, Call, Case, Setup, Sizes, Work
from octavo_kernels.runtime.tensors import AttentionBatch, AttentionTiles, SharedTiles

_NUM_GROUPS = 8
_NUM_LONG_ROWS = 4


class Row(NamedTuple):
    num_queries: int
    num_context_tokens: int


def attention_cases(setup: Setup) -> list[Case]:
    sizes = setup.sizes
    count, short = sizes.num_rows, sizes.short_tokens
    chat, long = sizes.chat_tokens, sizes.long_tokens

    def case(name: str, rows: list[Row], prefix_tokens: int = 0, is_shared: bool = False) -> Case:
        build = partial(_attention, setup, rows, prefix_tokens, is_shared)
        return Case(f"attention {name}", build, sizes.num_layers, rows[0].num_queries > 1)

    num_short = count - _NUM_LONG_ROWS
    uneven = [Row(1, 8 * long)] * _NUM_LONG_ROWS + [Row(1, short)] * num_short
    grouped = [Row(1, long + short)] * count
    groups = f"{_NUM_GROUPS} x {count // _NUM_GROUPS} on prefixes of {long}"
    num_long, num_chat, chunk = sizes.step_tokens // long, sizes.step_tokens // chat, long // 4
    return [
        case(f"decode, 1 x {chat}", [Row(1, chat)]),
        case(f"decode, even, {count} x {chat}", [Row(1, chat)] * count),
        case(f"decode, uneven, {_NUM_LONG_ROWS} x {8 * long} and {num_short} x {short}", uneven),
        case(f"decode, {groups}, sharing off", grouped, long),
        case(f"decode, {groups}, sharing on", grouped, long, is_shared=True),
        case(f"prefill, {num_long} x {long}", [Row(long, long)] * num_long),
        case(f"prefill, {num_chat} x {chat}", [Row(chat, chat)] * num_chat),
        case(f"prefill, 8 x {chunk} after {long} cached", [Row(chunk, long + chunk)] * 8),
    ]


def attention_flops(sizes: Sizes, rows: list[Row]) -> int:
    num_pairs = sum(queries * context - queries * (queries - 1) // 2 for queries, context in rows)
    return 4 * num_pairs * sizes.num_heads * sizes.head_dim


def _attention(setup: Setup, rows: list[Row], prefix_tokens: int, is_shared: bool) -> Work:
    """With `prefix_tokens`, row i starts with the blocks of prefix i mod the number of groups."""
    sizes = setup.sizes
    query_lens, context_lens = np.array(rows, np.int32).T
    table = _block_table(context_lens, prefix_tokens)
    spans = [
        CascadeSpan(0, prefix_tokens, np.arange(group, len(rows), _NUM_GROUPS, dtype=np.int32))
        for group in range(_NUM_GROUPS if is_shared else 0)
    ]
    batch = AttentionBatch(
        slots=setup.ints(np.arange(len(rows))),
        query_starts=setup.ints([0, *query_lens.cumsum()]),
        context_lens=setup.ints(context_lens),
        block_ids=setup.ints(table),
        tiles=_tiles(setup, query_lens, context_lens, spans),
        window_tokens=0,
    )
    attend = bind_attention(batch)
    num_tokens = int(query_lens.sum())

    def calls() -> Iterator[Call]:
        for cache in setup.kv_layers(int(table.max()) + 1):
            heads = setup.random(num_tokens, sizes.qkv).view(num_tokens, -1, sizes.head_dim)
            yield partial(attend, heads[:, : sizes.num_heads], cache, sizes.head_dim**-0.5)

    # A prefix counts once, whether or not the kernel reads it once.
    num_keys = int(context_lens.sum()) - (len(rows) - _NUM_GROUPS) * prefix_tokens
    num_vectors = 2 * (num_keys * sizes.num_kv_heads + num_tokens * sizes.num_heads)
    num_bytes = num_vectors * sizes.head_dim * setup.dtype.itemsize
    return Work(calls(), num_bytes, attention_flops(sizes, rows))


def _block_table(context_lens: Ints, prefix_tokens: int) -> Ints:
    """Returns a table of scattered blocks, as in a pool that has been in use."""
    counts = -(-context_lens // TOKENS_PER_BLOCK)
    # The width is a multiple of 16, as in a worker. Triton compiles another kernel otherwise.
    columns = np.arange(-(-int(counts.max()) // 16) * 16)
    is_own = columns < counts[:, None]
    width = prefix_tokens // TOKENS_PER_BLOCK
    is_own[_NUM_GROUPS:, :width] = False
    table = np.zeros(is_own.shape, np.int32)
    table[is_own] = np.random.default_rng(0).permutation(int(is_own.sum()))
    table[:, :width] = table[np.arange(len(table)) % _NUM_GROUPS, :width]
    return table


def _tiles(
    setup: Setup, query_lens: Ints, context_lens: Ints, spans: list[CascadeSpan]
) -> AttentionTiles:
    sizes = setup.sizes
    planner = TilePlanner(
        sizes.num_heads, [(sizes.num_kv_heads, sizes.head_dim)], setup.dtype, setup.device
    )
    host = planner.plan(query_lens, context_lens, spans)
    shared = None
    if spans:
        shared = SharedTiles(
            num_tiles=setup.ints([len(host.shared)]),
            tiles=setup.ints(host.shared),
            members=setup.ints(host.members),
            max_partials=int(host.shared[:, 1].sum()),
        )
    prefill, decode, merges = map(setup.ints, (host.prefill, host.decode, host.merges))
    return AttentionTiles(
        prefill, decode, merges, shared, planner.queries_per_tile, planner.max_prefill_splits
    )
