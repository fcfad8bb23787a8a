"""Lookahead decoding: a window of guesses that each step refines, and n-grams that it yields.

The window has N - 1 levels of W tokens. Level 0 is a chain from the newest token, and each column
hangs from its token there. The model's picks below the columns become a new level and complete W
n-grams, which go into a pool by their first token. A step verifies G of the pool's beside it.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.rows import Ints, SequenceRows
from gpu_worker.device.transfer import upload
from gpu_worker.speculation.drafter import DraftContext, Drafter, Method, Wanted
from octavo_api.v1 import worker_pb2
from octavo_api.v1.speculation_pb2 import LookaheadConfig, SpeculationInfo
from octavo_api.wire.lookahead import lookahead_problem, num_lookahead_drafts
from octavo_kernels.runtime.tensors import MAX_NODES
from octavo_kernels.speculation import continue_ngrams

# A sequence's pool has this many entries for each of its G n-grams. A new n-gram overwrites
# whatever was in its entry.
_POOL_KEYS = 509


class Shape(NamedTuple):
    window: int
    ngram: int
    candidates: int

    @classmethod
    def of(cls, config: LookaheadConfig) -> "Shape":
        return cls(config.window_size, config.ngram_size, config.verification_set_size)


@cache
def lay_out(own: Shape, most: Shape) -> Ints:
    """Lay a request's window and candidates out as a tree.

    The result's three rows hold each node's parent, its token's index in the server-sized window
    and candidates, and each column's lowest node. The first candidate comes before the window,
    since a small step should spend its drafts on that.
    """
    levels, parents, places, feet = most.ngram - 1, [0], [0], [0] * most.window

    def add(parent: int, place: int) -> int:
        parents.append(parent)
        places.append(place)
        return len(parents) - 1

    def add_candidate(index: int) -> None:
        node = 0
        for depth in range(own.ngram - 1):
            node = add(node, levels * (most.window + index) + depth)

    if own.candidates:
        add_candidate(0)
    for level in range(own.ngram - 1):
        for column in range(0 if level else 1, own.window):
            feet[column] = add(feet[column if level else column - 1], level * most.window + column)
    for index in range(1, own.candidates):
        add_candidate(index)
    layout = np.zeros((3, MAX_NODES), np.int32)
    for row, values in zip(layout, (parents, places, feet), strict=True):
        row[: len(values)] = values
    return layout


class LookaheadDrafter(Drafter):
    def __init__(self, context: DraftContext, limit: LookaheadConfig) -> None:
        super().__init__(context)
        self._limit, self._most = limit, Shape.of(limit)
        width, levels, ways = limit.window_size, limit.ngram_size - 1, limit.verification_set_size
        ints = partial(context.zeros, context.num_slots, dtype=torch.int32)
        self._windows = ints(levels, width)
        # The pools hold what followed each first token. The last key takes the masked-off writes.
        self._pools = ints(_POOL_KEYS + 1, ways, levels)
        self._layouts = ints(3, MAX_NODES)
        self._shapes = ints(3)
        self._num_verified = ints()  # drafts, in the sequence's last step with any
        self._levels, self._columns = context.indices(range(levels)), context.indices(range(width))
        self._unseen: dict[int, Shape] = {}
        self._num_drafts = np.zeros(context.limits.max_batch_size, np.int32)

    def follow(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> None:
        for sequence in step.new_sequences:
            # A request was checked against another worker's limit, which may be higher.
            fits = not lookahead_problem(sequence.lookahead, self._limit)
            config = sequence.lookahead if fits else self._limit
            self._unseen[sequence.slot] = Shape.of(config)
            self._num_drafts[sequence.slot] = num_lookahead_drafts(config)

    def prepare(self, wanted: Wanted) -> Ints:
        if slots := sorted(self._unseen.keys() & wanted.slots.tolist()):
            self._start(slots, [self._unseen.pop(slot) for slot in slots])
        return np.minimum(wanted.counts, self._num_drafts[wanted.slots])

    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None:
        context, trees, tables = (
            self._context,
            self._context.tables.trees,
            self._context.tables.sequences,
        )
        parents, places, feet = self._layouts[slots].unbind(1)
        windows = self._advance(slots, feet[:, : self._most.window].long())
        newest = tables.token_ids[slots, tables.num_computed[slots]]
        windows[:, 0, 0] = newest
        self._windows[slots], self._num_verified[slots] = windows, counts

        candidates = self._pools[slots, newest % _POOL_KEYS]
        # The first candidate is the longest match in the prompt and output, if there is one.
        following, lengths = continue_ngrams(tables, slots)
        following = following[:, None, : len(self._levels)]
        candidates[:, :1] = torch.where(lengths[:, None, None] > 0, following, candidates[:, :1])
        tokens = torch.cat((windows.flatten(1), candidates.flatten(1)), dim=1)
        # A prompt may hold virtual tokens, which the embedding lacks.
        trees.token_ids[slots] = tokens.gather(1, places.long()).clamp(
            0, context.spec.vocab_size - 1
        )
        trees.parents[slots] = parents

    def _start(self, slots: list[int], shapes: list[Shape]) -> None:
        tables, device = self._context.tables.sequences, self._windows.device
        index = upload(np.array(slots, np.int64), device)
        self._layouts[index] = upload(np.stack([lay_out(it, self._most) for it in shapes]), device)
        self._shapes[index] = upload(np.array(shapes, np.int32), device)
        self._pools.index_fill_(0, index, 0)
        self._num_verified.index_fill_(0, index, -1)
        # Any start will do, and the sequence's own last tokens are a varied one.
        backs = 1 + self._levels[:, None] * self._most.window + self._columns
        places = (tables.num_known[index, None, None] - backs).clamp(min=0)
        self._windows[index] = tables.token_ids[index[:, None, None], places]

    def _advance(self, slots: Tensor, feet: Tensor) -> Tensor:
        """Update and return the windows, with the picks of each sequence's last drafted step."""
        windows = self._windows[slots]
        width, ngram, ways = self._shapes[slots].T[:, :, None]
        picks = self._context.tables.trees.picks[slots[:, None], feet]
        # Each column drops its first token and gains its pick, [rows, levels, columns].
        is_above = (self._levels < ngram - 2)[:, :, None]
        later = torch.where(is_above, windows.roll(-1, 1), picks[:, None])
        is_done = (feet <= self._num_verified[slots, None]) & (self._columns < width)
        if self._most.candidates:
            keys = torch.where(is_done, windows[:, 0] % _POOL_KEYS, _POOL_KEYS)
            # Equal n-grams get one place, so that no two candidates are the same.
            way = (later * (2 * self._levels[:, None] + 1)).sum(dim=1) % ways.clamp(min=1)
            self._pools[slots[:, None], keys, way] = later.transpose(1, 2)
        return torch.where(is_done[:, None], later, windows)


def lookahead_method(info: SpeculationInfo) -> Method:
    if not info.max_draft_tokens:
        return Method(info)
    return Method(info, partial(LookaheadDrafter, limit=info.lookahead), has_trees=True)
