"""One run of tokens, as the planner sees it."""

from array import array
from collections import abc
from dataclasses import dataclass, field
from math import inf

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
    """These are fixed at admission, so that a resumed sequence draws the same tokens."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


@dataclass(eq=False, slots=True)
class RequestStats:
    """All of a request's sequences share one of these, so it also identifies their request."""

    # These five describe the request's first start. Blocks are summed over the paged groups.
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

    def count_allocations(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        """Adds the difference between two readings of `KvManager.num_allocations`."""
        self.num_allocated_blocks += after[0] - before[0]
        self.num_new_blocks += after[1] - before[1]


@dataclass(eq=False, slots=True)
class Sequence:
    """Starting and resuming are one thing, since `token_ids` may already hold output."""

    token_ids: "array[int]"
    num_prompt_tokens: int
    max_len: int  # of the prompt and output together
    sampling: Sampling = field(default_factory=Sampling)
    blocks: SequenceBlocks = field(default_factory=SequenceBlocks)
    max_drafts: int = 0  # that the worker may make for it in a step
    min_drafts: int = 0  # that it gets if there is room, whatever they cost
    lookahead: LookaheadConfig | None = None
    max_steps_in_flight: int = MAX_PIPELINE_DEPTH
    adapter: Adapter | None = None
    priority: float = DEFAULT_PRIORITY  # among its tenant's sequences
    share: Share = field(default_factory=Share)  # fixed while it is in the queues
    options: worker_pb2.SequenceOptions | None = None
    encoding: worker_pb2.Encoding | None = None  # without its blocks
    # These are its request's encodings. A batch of prompts may have several, with a sequence each.
    request_encodings: abc.Sequence[worker_pb2.Encoding] = ()
    # On a causal model, such a batch's prompts after the first have a sequence each.
    later_prompts: abc.Sequence["array[int]"] = ()
    # No chunk may end inside one of these, which are images with bidirectional attention.
    whole_spans: tuple[range, ...] = ()
    stats: RequestStats = field(default_factory=RequestStats)
    # For beam search and logits callbacks, the scheduler's side chooses each token. Such a sequence
    # has one step in flight at most, and is held after each until its token has been chosen.
    has_host_chosen_tokens: bool = False
    # A beam is about to fork into this many sequences.
    width: int = 1
    # While a prompt is being scored, only the tokens scored so far may come from the cache.
    num_scored: int | None = None
    edited_logits: bytes = b""  # to sample its next token from
    pin_seconds: float = 0.0
    # If this is given, the pin and the block tables are written to it as the sequence ends.
    kv_result: kv_pb2.KvCacheResult | None = None
    returns_block_ids: bool = False
    traceparent: str = ""
    num_valid_ids: int = 0  # The size of its adapter's vocabulary, or 0 for the model's.

    # The planner owns the remaining fields.
    # The lowest goes first. It has the negated priority, the time of arrival, and that of a fork.
    scheduling_order: tuple[float, int, int] = (0, 0, 0)
    # By how much a conversation's next turn was moved up in that order, from its own arrival.
    num_places_gained: int = 0
    queued_time: float = inf  # by the KV manager's clock, once the planner has seen it
    slot: int = NO_SLOT
    adapter_slot: int | None = None  # valid while the sequence has a slot
    # The epoch changes whenever the sequence leaves its slot, which makes results in flight stale.
    epoch: int = 0
    is_announced: bool = False  # whether the worker has its tokens and blocks
    # It is not scheduled while it has a hold, or waits for its blocks to come from the host.
    num_holds: int = 0
    awaited_transfer: int = 0
    num_idle_ticks: int = 0
    num_computed: int = 0
    num_tokens_in_flight: int = 0
    num_steps_in_flight: int = 0
    last_step: int = 0
    # Before this position the sequence is a steady decode: it has a block for its next token, and
    # a step needs nothing else for it.
    steady_end: int = 0
    draft_gain: float = 0.0  # a running mean of a step's accepted drafts from the worker's drafter
    last_drafted_step: int = 0

    @property
    def arrival(self) -> tuple[int, int]:
        """The order between tenants, in which priorities and conversations count for nothing."""
        _, serial, fork = self.scheduling_order
        return serial + self.num_places_gained, fork

    @property
    def num_scheduled(self) -> int:
        """Returns the most tokens that can have been computed once the steps in flight finish."""
        return self.num_computed + self.num_tokens_in_flight

    @property
    def is_fully_scheduled(self) -> bool:
        """Whether the steps in flight take the sequence to its length limit."""
        return self.num_scheduled >= self.max_len - 1 and not self.num_holds

    @property
    def is_decode(self) -> bool:
        """Whether its prefill is all scheduled, so that it needs one token a step."""
        scheduled = self.num_computed + self.num_tokens_in_flight
        return scheduled >= self.num_prompt_tokens and scheduled >= len(self.token_ids) - 1

    @property
    def is_beam(self) -> bool:
        return bool(self.options and self.options.num_candidates)

    @property
    def must_encode(self) -> bool:
        """Whether the request wants the encoder's output itself, which no cache keeps."""
        options = self.options
        return bool(
            options
            and (
                options.returns_encoder_output
                or options.returns_embedding
                or options.returns_scores
            )
        )

    def shortest_chunk(self, start: int) -> int:
        """Returns the fewest tokens that a step can compute from a position."""
        return next((span.stop - start for span in self.whole_spans if start in span), 1)

    def longest_chunk(self, start: int, most: int) -> int:
        """Returns the most tokens, up to `most`, that a step can compute from a position."""
        end = next((it.start for it in self.whole_spans if start + most in it), start + most)
        return max(end - start, 0)

    def num_owed(self) -> int:
        """The one scheduling rule: the tokens known, or soon known, less those scheduled."""
        if (
            self.num_holds
            or self.awaited_transfer
            or self.num_steps_in_flight >= self.max_steps_in_flight
        ):
            return 0
        scheduled = self.num_computed + self.num_tokens_in_flight
        owed = len(self.token_ids) - scheduled
        if owed <= 0:
            owed = 1
        # The last token is never computed, so the length limit costs no surplus step.
        most = self.max_len - 1 - scheduled
        return owed if owed < most else most
