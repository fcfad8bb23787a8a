"""The kernels of speculation, against their PyTorch versions and against what a tree means."""

import random
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from octavo_kernels.runtime.tensors import MAX_NODES, PADDING, SequenceTables, StepRows, TreeTables
from tests.kernels.attention.test_attention import TOLERANCE, by_formula
from tests.support.attention import paged_batch

#         0  1  2  3  4  5  6  7  8
PARENTS = [0, 0, 0, 1, 2, 4, 2, 5, 0]
DRAFTS = [0, 5, 6, 7, 8, 9, 8, 3, 6]


@pytest.fixture
def ints(device):
    return lambda values: torch.as_tensor(values, dtype=torch.int32, device=device)


def make_trees(ints, num_slots, parents=PARENTS):
    trees = TreeTables(*ints(torch.zeros(3, num_slots, MAX_NODES)))
    trees.token_ids[:, : len(DRAFTS)] = ints(DRAFTS)
    trees.parents[:, : len(parents)] = ints(parents)
    return trees


def path_to(node, parents):
    return [*path_to(parents[node], parents), node] if node else []


@pytest.mark.parametrize(
    ("picks", "failed", "path"),
    [
        # Nodes 2 and 8 are the same token, as are 4 and 6, and the longest branch wins.
        ([6, 7, 8, 0, 9, 3, 1, 11, 8], None, [2, 4, 5, 7]),
        ([6, 7, 8, 0, 9, 3, 1, 11, 8], 5, [2, 4]),
        ([6, 7, 8, 0, 9, 3, 1, 11, 8], 0, []),
        ([5, 7, 8, 4, 9, 3, 1, 11, 8], None, [1, 3]),
        ([4, 7, 8, 4, 9, 3, 1, 11, 8], None, []),
    ],
)
def test_a_step_keeps_the_longest_right_branch_and_closes_up_its_kv(
    kernels, reference, ints, device, picks, failed, path
):
    # Slot 1 is in mid-prompt, slot 2 ends its prompt and has a tree, and slot 0 decodes.
    start = SequenceTables(
        token_ids=ints(torch.randint(20, 99, (4, 41))),
        num_known=ints([9, 30, 14, 0]),
        num_computed=ints([8, 3, 11, 0]),
        block_ids=ints(torch.randperm(40).view(1, 4, 10)),
        position_offsets=ints([0, 0, 100, 0]),
    )
    nodes, query_lens = ints([0, *range(9), 0, PADDING]), ints([0, 2, 3, *[1] * 9, 0])
    token_rows = ints([0, 0, 1, 1, 1, *range(2, 11), PADDING])
    rows = StepRows(ints([1, *[2] * 9, 0, PADDING]), ints(query_lens.cumsum(0)), token_rows)
    samples, logprobs = ints([1, *picks, 2, 0]), -torch.rand(12, device=device)
    if failed is not None:
        logprobs[1 + failed] = torch.inf
    filled = torch.randn(40, 3, 2, 7, 4, 24, device=device)
    outcomes = []
    for each in (kernels, reference):
        tables, pool, trees = deepcopy(start), filled.clone(), make_trees(ints, 4)
        branches = each.trace_branches(trees, rows.slots, nodes)
        inputs = each.gather_inputs(tables, rows, branches, 4)
        depths = [len(path_to(node, PARENTS)) for node in range(9)]
        assert inputs.token_ids[5:13].tolist() == DRAFTS[1:]
        assert inputs.positions[4:13].tolist() == [113 + depth for depth in depths]
        assert inputs.context_lens.tolist() == [5, *(14 + depth for depth in depths), 9, 0]

        outcome = each.accept_drafts(tables, rows, branches, samples, logprobs)
        each.compact_kv(pool, tables.block_ids[0], rows.slots, nodes, outcome)
        assert tables.num_computed.tolist() == [9, 5, 14 + len(path), 0]
        assert tables.num_known.tolist() == [10, 30, 15 + len(path), 0]
        assert tables.token_ids[2, 14 : 15 + len(path)].tolist() == [picks[n] for n in (0, *path)]
        assert trees.picks[2, :9].tolist() == picks
        expected, places = filled.clone(), inputs.slot_mapping[0, 4:13].tolist()
        for depth, node in enumerate(path, 1):
            old, new = divmod(places[node], 4), divmod(places[depth], 4)
            expected[new[0], ..., new[1], :] = filled[old[0], ..., old[1], :]
        assert torch.equal(pool, expected)
        outcomes.append((outcome, vars(tables)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(
    ("known", "window", "sinks", "is_shared"),
    [(150, 0, 0, False), (150, 0, 0, True), (1, 0, 0, False), (40, 3, 0, False), (40, 3, 2, False)],
)
def test_a_draft_attends_to_the_known_tokens_and_its_own_branch(
    kernels, reference, ints, device, dtype, known, window, sinks, is_shared
):
    generator = random.Random(0)
    parents = [0, *(generator.randrange(max(node - 3, 0), node) for node in range(1, 14))]
    paths = [path_to(node, parents) for node in range(len(parents))]
    cache = torch.full((200, 2, 1, 16, 16), torch.nan, dtype=dtype, device=device)
    spans = [(0, 144, range(len(paths)))] if is_shared else ()
    rows = [(1, known + len(paths))] * len(paths)
    batch = paged_batch(
        rows, 2, cache, window, spans=spans, sinks=sinks, sequences=np.zeros(len(rows), np.int32)
    )
    batch.slots[:] = int(batch.slots[0])
    batch = replace(batch, context_lens=ints([known + len(path) for path in paths]))
    places = torch.arange(known - 1 + len(paths), device=device)
    index = (batch.block_ids[batch.slots[0], places // 16], ..., places % 16, slice(None))
    cache[index] = written = torch.randn(len(places), 2, 1, 16).to(cache)
    seen = [[*range(known), *(known - 1 + node for node in path)] for path in paths]
    # The last node's value has overflowed, and no other has it for an ancestor.
    cache[index[0][-1], 1, :, index[2][-1], 0] = torch.inf
    queries = torch.randn(len(paths), 2, 16).to(cache)
    contexts = [written[own].permute(1, 2, 0, 3) for own in seen]
    expected, _ = by_formula(batch, queries, contexts, 0.25, 0)
    for each in (kernels, reference):
        trees = make_trees(ints, len(paths), parents)
        branches = each.trace_branches(trees, batch.slots, ints(range(len(paths))))
        out = each.bind_attention(replace(batch, branches=branches))(queries, cache, 0.25)
        torch.testing.assert_close(out[:-1].double(), expected[:-1], atol=TOLERANCE[dtype], rtol=0)
        assert not out[-1].isfinite().all()


def chains(lengths, heads, cache, first_key=0, **options):
    """A batch of a chain for each (known tokens, rows), and the index of each one's last key."""
    rows = [(1, known + node) for known, count in lengths for node in range(count)]
    owners = np.arange(len(lengths), dtype=np.int32).repeat([count for _, count in lengths])
    batch = paged_batch(rows, heads, cache, sequences=owners, **options)
    lasts = (np.cumsum([count for _, count in lengths]) - 1).tolist()
    batch.slots[:] = batch.slots[lasts][owners]
    if first_key:
        batch = replace(batch, first_keys=torch.full_like(batch.slots, first_key))
        cache[batch.block_ids[batch.slots, 0], :, :, :first_key] = torch.nan
    places = batch.context_lens[lasts] - 1
    return batch, lasts, (batch.block_ids[batch.slots[lasts], places // 16], places % 16)


@pytest.mark.parametrize(
    "options",
    [{}, {"spans": [(0, 64, range(5))]}, {"window": 20, "sinks": 2}, {"first_key": 3}],
    ids=["plain", "cascade", "window", "first key"],
)
def test_a_chain_reads_its_kv_once_and_a_later_drafts_overflow_harms_no_other_row(
    kernels, reference, device, dtype, options
):
    cache = torch.randn(200, 2, 1, 16, 16, device=device).to(dtype)
    batch, lasts, (blocks, offsets) = chains([(190, 5), (30, 1), (4, 11)], 4, cache, **options)
    tiles = batch.tiles.decode
    assert set(tiles[tiles[:, 0] >= 0, 0].tolist()) == {0, 5, 6, 14}
    cache[blocks, 1, :, offsets, 0] = torch.inf
    queries = torch.randn(17, 4, 16).to(cache)
    ours, expected = (it.bind_attention(batch)(queries, cache, 0.25) for it in (kernels, reference))
    sound = [row for row in range(17) if row not in lasts]
    torch.testing.assert_close(ours[sound], expected[sound], atol=2 * TOLERANCE[dtype], rtol=0)
    assert not ours[lasts].flatten(1).isfinite().all(dim=1).any()


@pytest.mark.parametrize("first_key", [0, 3])
def test_a_chain_reads_its_latents_once(kernels, reference, device, dtype, first_key):
    pool = torch.randn(200, 1, 1, 16, 48, device=device).to(dtype)
    batch, lasts, (blocks, offsets) = chains([(190, 5), (30, 1), (4, 11)], 4, pool, first_key)
    pool[blocks, :, :, offsets, 0] = torch.inf
    absorbed, rotary = (torch.randn(17, 4, size).to(pool) for size in (32, 16))
    arguments = (absorbed, rotary, pool[:, 0, 0], batch, 0.15, None)
    ours, expected = (it.attend_latents(*arguments) for it in (kernels, reference))
    sound = [row for row in range(17) if row not in lasts]
    torch.testing.assert_close(ours[sound], expected[sound], atol=2 * TOLERANCE[dtype], rtol=0)


def test_lookup_continues_the_longest_match_and_then_the_latest(kernels, reference, ints):
    far = [*range(100, 112), 77, *range(1000, 4000), 111, 78, *range(100, 112)]
    cases = [
        ([1, 2, 3, 9, 2, 3, 8, 5, 3, 7, 1, 2, 3], [9, 2, 3], 3),
        ([2, 3, 9, 2, 3, 8, 2, 3], [8, 2, 3, 8, 2], 2),
        ([4, 5, 6], [6, 6], 0),
        ([4], [4, 4], 0),
        (far, [77, 1000], 8),
    ]
    token_ids = ints(torch.full((len(cases), len(far) + 3), 3))
    for row, (own, _, _) in zip(token_ids, cases, strict=True):
        row[: len(own)] = ints(own)
    tables = SequenceTables(token_ids, ints([len(own) for own, _, _ in cases]), None, None, None)
    slots = ints([*range(len(cases)), PADDING])
    following, lengths = kernels.continue_ngrams(tables, slots)
    torch.testing.assert_close((following, lengths), reference.continue_ngrams(tables, slots))
    for (_, expected, length), found, own in zip(cases, following, lengths, strict=False):
        assert (found[: len(expected)].tolist(), own) == (expected, length)


def test_a_guess_is_drafted_from_the_sequences_end_if_it_still_holds(kernels, reference, ints):
    own = [1, 2, 3, 9, 1, 2]
    looked_up, long = [3, 9, 1, 2, 3], list(range(100, 350))
    cases = [
        (6, [7, 8], [7, 8, 0]),
        (4, [1, 2, 7, 8], [7, 8, 0]),
        (0, own + long, long[: MAX_NODES - 1]),
        (5, [2, 5000], [999, 0]),
        (4, [1, 5, 7, 8], looked_up),
        (4, [1, 2], looked_up),
        (7, [7, 8], looked_up),
        (0, [], looked_up),
    ]
    tables = SequenceTables(ints([own] * len(cases)), ints([len(own)] * len(cases)), *[None] * 3)
    rows = [[slot, start, *guess] for slot, (start, guess, _) in enumerate(cases)] + [[PADDING]]
    guesses = ints([row + [PADDING] * (258 - len(row)) for row in rows])
    ours, theirs = (
        TreeTables(ints(torch.full((len(rows), MAX_NODES), 4)), None, None) for _ in range(2)
    )
    kernels.place_guesses(tables, ours, guesses, 1000)
    reference.place_guesses(tables, theirs, guesses, 1000)
    torch.testing.assert_close(ours.token_ids, theirs.token_ids)
    for (_, _, expected), tree in zip(cases, ours.token_ids.tolist(), strict=False):
        assert tree[: len(expected) + 1] == [4, *expected]
