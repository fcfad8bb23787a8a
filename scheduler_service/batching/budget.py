"""A step's token budget, and the chunked prefill policies that share it out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan
from scheduler_service.kv.match import PrefixMatch


@dataclass(eq=False, slots=True)
class Chunk:
    """The part of a prefill that one step computes. It can grow while the step is planned."""

    sequence: Sequence
    start: int
    resources: "list[StepResource]"  # those that apply to the sequence
    is_first: bool  # whether it is the sequence's first since it got its slot
    num_tokens: int = 0

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    @property
    def num_owed(self) -> int:
        """How many of the sequence's known tokens lie beyond the chunk."""
        return len(self.sequence.token_ids) - self.start - self.num_tokens


class StepResource(ABC):
    """Something besides tokens that a step spends. Each hook does nothing unless overridden.

    The hooks that take a sequence or a chunk are called only if `applies_to` the sequence.
    """

    # Only resources that set this are asked about decodes, and only about those with options.
    limits_decodes = False
    # Only resources that set this are asked about drafts.
    limits_drafts = False

    @abstractmethod
    def applies_to(self, sequence: Sequence) -> bool: ...

    def begin_step(self, budget: "TokenBudget") -> None:
        return

    def fits_start(self, match: PrefixMatch) -> bool:
        """Whether a waiting sequence may start. If not, none starts after it in this step."""
        return True

    def spend_on_start(self, step: StepPlan, sequence: Sequence, match: PrefixMatch) -> None:
        return

    def fits_decode(self, sequence: Sequence) -> bool:
        return True

    def spend_on_decode(self, sequence: Sequence) -> None:
        return

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        """Returns how many tokens, up to `most`, may be added to a chunk."""
        return most

    def spend_on_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        """Is called just before so many tokens are added to a chunk."""
        return

    def limit_drafts(self, sequence: Sequence, end: int, most: int) -> int:
        """Returns how many drafts, up to `most`, may follow the known tokens that end at `end`."""
        return most

    def finish_step(self, step: StepPlan) -> None:
        """Adds the resource's own part to a step whose rows are final."""
        return


class TokenBudget(ABC):
    """One step's tokens. A decode gets one, and a subclass decides how long each chunk is."""

    def __init__(
        self,
        max_tokens: int,
        max_prefill_tokens: int,
        tokens_per_block: int,
        resources: list[StepResource],
    ) -> None:
        self.num_left = self._max_tokens = max_tokens
        self.max_prefill_tokens = self._num_prefill_left = max_prefill_tokens
        self.chunks: list[Chunk] = []
        self._decode_resources = [resource for resource in resources if resource.limits_decodes]
        self._tokens_per_block = tokens_per_block
        self._resources = resources
        self._unfinished: list[Chunk] = []  # those that could take more tokens
        for resource in resources:
            resource.begin_step(self)

    @property
    def num_left_for_prefill(self) -> int:
        return max(min(self.num_left, self._num_prefill_left), 0)

    def end_prefills(self) -> None:
        """Gives no more tokens to any prefill, so that one that needs many can find them later."""
        self._num_prefill_left = 0

    def resources_of_decode(self, sequence: Sequence) -> list[StepResource]:
        return [resource for resource in self._decode_resources if resource.applies_to(sequence)]

    def new_chunk(self, sequence: Sequence, start: int) -> Chunk:
        resources = [resource for resource in self._resources if resource.applies_to(sequence)]
        return Chunk(sequence, start, resources, not sequence.is_announced)

    def allowance(self, chunk: Chunk) -> int:
        """Returns how many tokens a new chunk may have."""
        return self.limit(chunk, self._first_allowance(chunk.num_owed))

    def limit(self, chunk: Chunk, most: int) -> int:
        """Returns how many more tokens, up to `most`, the step's resources allow a chunk."""
        most = min(most, chunk.num_owed)
        for resource in chunk.resources:
            most = resource.limit_chunk(chunk, most)
        return most

    def add_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        self._spend(chunk, num_tokens)
        self.chunks.append(chunk)
        if chunk.num_owed:
            self._unfinished.append(chunk)

    def spend_rest(self, tenant: str | None = None) -> None:
        """Gives what nobody else wanted to the chunks that can take it, or to one tenant's."""
        self._share_rest([c for c in self._unfinished if tenant in (None, c.sequence.share.tenant)])

    @abstractmethod
    def _first_allowance(self, num_owed: int) -> int: ...

    def _share_rest(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._top_up(chunk, chunk.num_owed)

    def _top_up(self, chunk: Chunk, most: int) -> int:
        if num_tokens := self.limit(chunk, min(most, self.num_left_for_prefill)):
            self._spend(chunk, num_tokens)
        return num_tokens

    def _spend(self, chunk: Chunk, num_tokens: int) -> None:
        self.num_left -= num_tokens
        self._num_prefill_left -= num_tokens
        for resource in chunk.resources:
            resource.spend_on_chunk(chunk, num_tokens)
        chunk.num_tokens += num_tokens


class FirstCome(TokenBudget):
    """Each prefill takes all that it can, except that long ones leave half the step to the rest.

    A prefill is long while more than a whole step of it remains. Without the exception, a
    short request would wait for all of a 128k-token prompt.
    """

    _num_spent_on_long = 0

    def add_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        if chunk.num_owed > self.max_prefill_tokens:
            self._num_spent_on_long += num_tokens
        super().add_chunk(chunk, num_tokens)

    def _first_allowance(self, num_owed: int) -> int:
        if num_owed <= self.max_prefill_tokens:
            return self.num_left_for_prefill
        half = -(-self.max_prefill_tokens // 2)
        return min(self.num_left_for_prefill, max(half - self._num_spent_on_long, 0))


class EqualProgress(TokenBudget):
    """Prefills take a block's worth of tokens each, in turn."""

    def _first_allowance(self, num_owed: int) -> int:
        return min(self.num_left_for_prefill, self._tokens_per_block)

    def _share_rest(self, chunks: list[Chunk]) -> None:
        unit = self._tokens_per_block
        while self.num_left_for_prefill and chunks:
            most = unit * max(self.num_left_for_prefill // (unit * len(chunks)), 1)
            chunks = [chunk for chunk in chunks if self._top_up(chunk, most) and chunk.num_owed]


class WholePrompts(TokenBudget):
    """A prefill waits for a step that holds all of it. Only one that no step holds is chunked."""

    def _first_allowance(self, num_owed: int) -> int:
        if num_owed > self._max_tokens:
            return self.num_left
        if num_owed > self.num_left:
            self.end_prefills()
        return num_owed if self._num_prefill_left > 0 else 0


CHUNKING: dict[str, type[TokenBudget]] = {
    "first-come": FirstCome,
    "equal-progress": EqualProgress,
    "none": WholePrompts,
}
