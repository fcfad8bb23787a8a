"""One run of tokens, as the planner sees it."""

from array import array
from dataclasses import dataclass, field

from octavo_api.v1 import kv_pb2, worker_pb2
from octavo_api.v1.speculation_pb2 import LookaheadConfig
from octavo_api.wire.limits import MAX_PIPELINE_DEPTH
from scheduler_service.adapter import Adapter
from scheduler_service.batching.fairness import Share
from scheduler_service.kv.sequence_blocks import SequenceBlocks

NO_SLOT = -1
DEFAULT_PRIORITY = 0.5


@dataclass(frozen=True, slots=True)
class Sampling:
    """Fixed at admission, so that a resumed sequence draws the same tokens."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


@dataclass(eq=False, slots=True)
class Tally:
    """Shared by all of one request's sequences, and so also what tells whose a sequence is."""

    # These five are of its first start. Blocks are counted over all cache groups.
    num_cached_tokens: int | None = None
    num_reused_blocks: int = 0
    num_missed_blocks: int = 0
    num_onboarded_blocks: int = 0
    num_cached_encoder_tokens: int = 0
    num_allocated_blocks: int = 0
    num_new_blocks: int = 0
    num_preemptions: int = 0
    num_drafts: int = 0
    num_accepted_drafts: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    """Starting and resuming are one thing: `token_ids` may already hold output."""

    token_ids: "array[int]"
    num_prompt_tokens: int
    max_len: int  # of the prompt and output together
    sampling: Sampling = field(default_factory=Sampling)
    blocks: SequenceBlocks = field(default_factory=SequenceBlocks)
    max_drafts: int = 0  # that the worker may make for it in a step
    lookahead: LookaheadConfig | None = None
    max_steps_in_flight: int = MAX_PIPELINE_DEPTH
    adapter: Adapter | None = None
    priority: float = DEFAULT_PRIORITY  # among its tenant's sequences
    share: Share = field(default_factory=Share)  # fixed while it is in a roster
    options: worker_pb2.SequenceOptions | None = None
    encoding: worker_pb2.Encoding | None = None  # without its blocks
    tally: Tally = field(default_factory=Tally)
    # Its owner chooses each token, with one step in flight. The planner holds it meanwhile.
    is_steered: bool = False
    # How many sequences it is about to become.
    width: int = 1
    # If its prompt is being scored, the tokens that are done. No later one may come from the cache.
    num_scored: int | None = None
    edited_logits: bytes = b""  # for its next pick
    pin_seconds: float = 0.0
    # If given, it is told of the pin and the blocks as the sequence ends.
    kv_result: kv_pb2.KvCacheResult | None = None
    returns_block_ids: bool = False
    traceparent: str = ""

    # The planner owns the rest.
    rank: tuple[float, int, int] = (0, 0, 0)  # lowest first
    slot: int = NO_SLOT
    adapter_slot: int | None = None  # holds while it has a slot
    # Changes whenever the sequence leaves its slot, which makes results in flight stale.
    epoch: int = 0
    is_announced: bool = False  # whether the worker has its tokens and blocks
    num_holds: int = 0  # it gets no step while it has any
    awaited_transfer: int = 0  # nor until this has brought its blocks from the host
    num_idle_ticks: int = 0
    num_computed: int = 0
    num_tokens_in_flight: int = 0
    num_steps_in_flight: int = 0
    last_step: int = 0
    draft_gain: float = 0.0  # a running mean of the drafts accepted in a step
    last_drafted_step: int = 0

    @property
    def arrival(self) -> tuple[int, int]:
        """Its rank without its priority, which means nothing to another tenant."""
        return self.rank[1:]

    @property
    def num_granted(self) -> int:
        """An upper bound on the tokens computed once the steps in flight have finished."""
        return self.num_computed + self.num_tokens_in_flight

    @property
    def is_fully_granted(self) -> bool:
        """Whether the steps in flight reach its length limit."""
        return self.num_granted >= self.max_len - 1 and not self.num_holds

    @property
    def is_streaming(self) -> bool:
        """Whether its prompt is done, and all that it is owed is its next tokens."""
        granted = self.num_computed + self.num_tokens_in_flight
        return granted >= self.num_prompt_tokens and granted >= len(self.token_ids) - 1

    @property
    def is_beam(self) -> bool:
        return bool(self.options and self.options.num_candidates)

    @property
    def must_encode(self) -> bool:
        """Whether the encoder's output itself is wanted, which no cache has."""
        options = self.options
        return bool(options and (options.returns_encoder_output or options.returns_embedding))

    def num_owed(self) -> int:
        """The one scheduling rule: tokens known, or soon known, less tokens granted."""
        if (
            self.num_holds
            or self.awaited_transfer
            or self.num_steps_in_flight >= self.max_steps_in_flight
        ):
            return 0
        granted = self.num_computed + self.num_tokens_in_flight
        owed = len(self.token_ids) - granted
        if owed <= 0:
            owed = 1
        # The last token is never computed, so the length limit costs no surplus step.
        most = self.max_len - 1 - granted
        return owed if owed < most else most
