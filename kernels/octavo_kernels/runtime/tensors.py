"""The groups of tensors that kernels take. All are on the device, and int32 unless noted.

A *slot* is a sequence's lasting place in the tables. A *row* is its place in one step.
Steps are padded to fixed shapes, and kernels write nothing lasting for the padding.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

PADDING = -1
TILE_WORDS = 7
# A tree of drafts has at most this many nodes, including its root.
MAX_NODES = 128
# These are the largest magnitudes of the 8-bit types, for weights, tokens and KV alike.
LARGEST_CODES = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}


@dataclass(frozen=True)
class SequenceTables:
    token_ids: Tensor  # [slots, max tokens]
    num_known: Tensor  # [slots] tokens in token_ids
    num_computed: Tensor  # [slots] tokens whose KV is written
    block_ids: Tensor  # [cache groups, slots, max blocks]
    position_offsets: Tensor  # [slots] from a token's place in token_ids to its position


@dataclass(frozen=True)
class SamplingTables:
    temperature: Tensor  # [slots] float32; 0 is greedy
    top_k: Tensor  # [slots]; 0 keeps all
    top_p: Tensor  # [slots] float32; 1 keeps all
    min_p: Tensor  # [slots] float32; 0 keeps all
    seed: Tensor  # [slots, 2] low and high words
    num_valid_ids: Tensor  # [slots] ids from here up are never picked


@dataclass(frozen=True)
class StepRows:
    slots: Tensor  # [rows], or PADDING
    query_starts: Tensor  # [rows + 1]; a padding row has no tokens
    token_rows: Tensor  # [tokens] each token's row, or PADDING


@dataclass(frozen=True)
class TreeTables:
    """Each sequence's drafts, [slots, MAX_NODES]. Node 0 is its newest known token.

    A node comes after its parent, so any number of first nodes make a tree.
    """

    token_ids: Tensor
    parents: Tensor
    picks: Tensor  # the model's token after each node, when the tree was last verified


@dataclass(frozen=True)
class Branches:
    """Where a step's rows lie in their trees. A draft is a row of its own, with one token.

    Node n's KV is written n places after the root's, and its position is its depth after.
    """

    trees: TreeTables
    nodes: Tensor  # [rows] 0 for a row of known tokens, or PADDING
    depths: Tensor  # [rows]
    # Both are [rows, MAX_NODES], or None if every tree is a chain. `ancestors` lists a row's node,
    # its parent, and so on, without the root. `backs` has each node's index in that list, or -1.
    ancestors: Tensor | None = None
    backs: Tensor | None = None


@dataclass(frozen=True)
class StepInputs:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [cache groups, tokens] block id * tokens per block + offset, or PADDING
    context_lens: Tensor  # [rows] tokens with KV once this step's is written
    last_tokens: Tensor  # [rows] index of each row's last token in the step


@dataclass(frozen=True)
class SharedTiles:
    """Runs of keys, each read once for several rows, through the first one's block table."""

    num_tiles: Tensor  # [1]
    tiles: Tensor  # [n, TILE_WORDS] first member, number of members, first key, end, split
    members: Tensor  # [n, 2] row, its partial for split 0
    max_partials: int


@dataclass(frozen=True)
class ExpandedRows:
    """The prefills whose MLA contexts are expanded into keys and values, a run at a time."""

    first_runs: Tensor  # [rows], or PADDING for a row that is not expanded
    num_runs: Tensor  # [1]
    runs: Tensor  # [most runs, 2] row, first position
    tiles: Tensor  # [n, TILE_WORDS] row, first query
    run_ids: Tensor  # [most runs] 0, 1, 2...
    # [most runs, 2 * heads + 1, run tokens, head dim] in the model's dtype. A run has each head's
    # keys, then each head's values, and then the rotary keys that all heads share.
    scratch: Tensor


@dataclass(frozen=True)
class AttentionTiles:
    """Work lists made by `TilePlanner`, [n, TILE_WORDS]. A row of PADDING is passed over."""

    # A prefill tile holds its row and first query. If its context is split, then come its split,
    # the number of splits, and the partial result of split 0.
    prefill: Tensor
    # A decode tile holds its row, the row's first key that is not shared, its split, and the number
    # of splits. Then come the partial result of split 0 (PADDING if the row has only this tile),
    # how many rows its pack has, and how many partial results each of those has.
    decode: Tensor
    merges: Tensor  # row, its first partial, how many are from decode tiles, how many in all
    shared: SharedTiles | None
    queries_per_tile: int  # the most in a prefill tile
    max_prefill_splits: int = 0  # Only this many of the first prefill tiles may be splits.
    expanded: ExpandedRows | None = None  # These rows have no other tiles.
    # The most rows in a pack, or 0 if the plan has no packs. Trees of drafts are always packed.
    rows_per_pack: int = 0


@dataclass(frozen=True)
class AttentionBatch:
    """Ragged queries over the paged KV of one cache group.

    A row's queries are the last tokens of its context. Each sees itself and the tokens
    before it, or only the last `window_tokens` of those if that is not 0, and the first
    `sink_tokens`. A table's entries for blocks that none of its queries see are never read.
    A draft's context is the known tokens and then its own branch.

    If it is not causal, each query sees its row's whole context, which may be another sequence's
    tokens, and there is no window, tree or cascade span.
    """

    slots: Tensor  # [rows]
    query_starts: Tensor  # [rows + 1]
    context_lens: Tensor  # [rows]
    block_ids: Tensor  # [slots, max blocks]
    tiles: AttentionTiles
    window_tokens: int
    sink_tokens: int = 0
    branches: Branches | None = None
    is_causal: bool = True
    # [slots] the first key that a sequence's queries see. Every row must then have one query.
    first_keys: Tensor | None = None


@dataclass(frozen=True)
class ScoreBias:
    """A bias that is added to the scaled scores. The batch has no window, tree or cascade span."""

    # The values are float32. A relative bias is [heads, 2 n - 1] for contexts of up to n, and a key
    # that lies d places after its query is at n - 1 + d. Any other is [tokens, keys], for all
    # heads.
    values: Tensor
    is_relative: bool


class Attend(Protocol):
    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        scale: float,
        lse: Tensor | None = None,
        soft_cap: float = 0.0,
        bias: ScoreBias | None = None,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        """One layer's attention, [tokens, heads, head dim] like the queries.

        `cache` is [blocks, 2, KV heads, tokens per block, head dim], contiguous within a
        block, or quantised as in `kv_layout`. Whatever it holds outside the contexts, NaN
        included, has no effect. If given, `lse` (float32 [tokens, heads]) gets the log-sum-exp
        of the scaled scores. A `soft_cap` other than 0 turns each such score s into
        `soft_cap * tanh(s / soft_cap)`. `sink_logits` (float32 [heads]) gives each head a learned
        attention sink: a further score, with no value, that is left out of `lse`. The outputs of
        padding tokens are undefined.
        """


@dataclass(frozen=True)
class HeadNorm:
    """RMSNorm of each query and key head before rotation."""

    query_weight: Tensor  # [head dim]
    key_weight: Tensor  # [head dim]
    eps: float


@dataclass(frozen=True)
class LoraPool:
    """The device's adapter cache. An adapter is a set of vectors in its pages.

    With `length` a vector's width rounded up to 16 and `per_page = page elements // length`,
    vector v starts at `v % per_page * length` in the adapter's page `v // per_page`.
    """

    pages: Tensor  # [pages, page elements] in the model's dtype
    page_tables: Tensor  # [adapter slots, max pages]
    # [adapter slots, modules, 4]: the rank, which may be 0; the vectors of A's first row and of
    # B's first column; and the vector of the outputs' gains less 1, or PADDING. The vector of
    # the outputs' offsets follows that of the gains.
    directory: Tensor


@dataclass(frozen=True)
class LoraBatch:
    """The rows of a matrix, in tiles made by `plan_lora_tiles`."""

    pool: LoraPool
    num_tiles: Tensor  # [1]
    tiles: Tensor  # [n, 4] adapter slot or PADDING, first member, number of members, 0
    members: Tensor  # [n] row numbers, grouped by adapter


@dataclass(frozen=True)
class LoraLayer:
    """Consecutive modules that share an input, with their outputs side by side."""

    first_module: int
    num_inputs: int
    widths: tuple[int, ...]
    max_rank: int
    bias: Tensor | None  # [sum of widths]


@dataclass(frozen=True)
class NormChanges:
    """What adapters add to a norm's weight and bias: its module's gains and offsets."""

    pool: LoraPool
    module: int
    adapter_slots: Tensor  # [rows], or PADDING for a row that keeps the base model's norms
