"""Partial reuse: continuing from the start of a cached block whose later tokens differ."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from octavo_api.wire.columns import pack_ints, unpack_ints
from scheduler_service.kv.block_pool import BlockPool

# A popular prefix has too many children to compare with, so only the newest are compared.
_MAX_SIBLINGS = 32


class PartialMatch(NamedTuple):
    num_tokens: int
    blocks: list[int]  # by paged cache group


def find_partial(
    pools: list[BlockPool], key: bytes, token_ids: Sequence[int], *, must_take_over: bool
) -> PartialMatch | None:
    """Finds the sibling block that starts with the most of these tokens and is in every pool."""
    best, index, first = None, pools[0].index, pack_ints(token_ids[:1])
    for sibling in islice(index.siblings(key), _MAX_SIBLINGS):
        if not (packed := index.contents[sibling][2]).startswith(first):
            continue
        count = 0
        for ours, theirs in zip(token_ids, unpack_ints(packed).tolist(), strict=False):
            if ours != theirs:
                break
            count += 1
        if count > (best.num_tokens if best else 0):
            block_hash = index.hashes[sibling]
            blocks = [
                block
                for pool in pools
                if (block := pool.index.find(block_hash)) is not None
                and not (must_take_over and _is_needed(pool, block))
            ]
            if len(blocks) == len(pools):
                best = PartialMatch(count, blocks)
    return best


def _is_needed(pool: BlockPool, block: int) -> bool:
    has_children = next(pool.index.siblings(pool.index.hashes[block]), None) is not None
    return has_children or not pool.is_free(block)
