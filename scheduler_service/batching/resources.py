"""The things besides tokens that a step spends, each a `StepResource`."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from scheduler_service.batching.budget import Chunk, StepResource, TokenBudget
from scheduler_service.batching.images import ImagePatches, WholeSpans
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan
from scheduler_service.kv.kinds.state import StateCache
from scheduler_service.kv.match import PrefixMatch

# A prefill stops for a snapshot where a waiting prompt forks from it, if that saves so many tokens.
MIN_FORK_TOKENS = 256
# It looks at so many of its tenant's waiting sequences, and follows so many that share its prefix.
_MAX_WAITING_COMPARED = 256
_MAX_FORKS = 8


def step_resources(
    queues: RequestQueues, max_scored_tokens: int, max_logit_rows: int
) -> list[StepResource]:
    """Lists a worker's resources. Each limits a chunk that those before it have limited."""
    state = queues.kv.kind(StateCache)
    return [
        *([StateSnapshots(state, queues)] if state else []),
        EncoderTokens(),
        ImagePatches(queues),
        ScoredTokens(max_scored_tokens),
        LogitRows(max_logit_rows),
        ExternalDrafts(),
        WholeSpans(),
    ]


class StateSnapshots(StepResource):
    """Ends chunks where snapshots are due, and adds the copies of recurrent state to each step."""

    limits_drafts = True

    def __init__(self, cache: StateCache, queues: RequestQueues) -> None:
        self._cache = cache
        self._queues = queues
        # This maps the slot of each beam that has forked since the last step to its parent's.
        self._parent_slots: dict[int, int] = {}
        queues.on_fork = self._note_fork

    def applies_to(self, sequence: Sequence) -> bool:
        return True

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        blocks = chunk.sequence.blocks
        looks = not chunk.num_tokens and self._cache.take_look(blocks, chunk.start)
        if looks and (forks := list(islice(self._forks(chunk), _MAX_FORKS))):
            self._cache.add_stops(blocks, forks, chunk.start)
        stop = self._cache.next_stop(blocks)
        return most if stop is None else min(most, stop - chunk.end)

    def limit_drafts(self, sequence: Sequence, end: int, most: int) -> int:
        """Ends drafts early enough that all are settled when the step that saves is planned.

        While drafts are in flight, only a bound on the sequence's position is known.
        """
        save = self._cache.next_output_save(sequence.blocks, end)
        if save is None or not sequence.is_decode:
            return most
        return max(min(most, save - end - sequence.num_steps_in_flight - 1), 0)

    def finish_step(self, step: StepPlan) -> None:
        step.state_copies = [(parent, child) for child, parent in self._parent_slots.items()]
        self._parent_slots.clear()
        for sequence in step.new_sequences:
            if (block := self._cache.restore(sequence.blocks, step.number)) is not None:
                step.state_restores.append((block, sequence.slot))
        for sequence, num_tokens in step.scheduled_tokens.items():
            if sequence in step.drafts:
                continue
            end = sequence.num_scheduled + num_tokens
            if (block := self._cache.save(sequence.blocks, end, step.number)) is not None:
                step.state_saves.append((sequence.slot, block))

    def _forks(self, chunk: Chunk) -> Iterator[int]:
        """Yields, in blocks, the prefix that each waiting sequence shares with a prefill.

        The sequence will wait for that prefix, and could not use it without a snapshot there.
        """
        kv, sequence = self._queues.kv, chunk.sequence
        size, hashes = kv.tokens_per_block, sequence.blocks.hashes
        least = kv.blocks_for(chunk.start + MIN_FORK_TOKENS)
        if least > len(hashes):
            return
        # Comparing one block's tokens rules out most sequences without hashing their prompts.
        probe = slice((least - 1) * size, least * size)
        tokens = sequence.token_ids[probe]
        for other in self._queues.tenants.of(sequence).waiting[:_MAX_WAITING_COMPARED]:
            if other.token_ids[probe] == tokens:
                most = min(len(hashes), (len(other.token_ids) - 1) // size)
                other.blocks.extend_hashes(kv.root_hash, other.token_ids, most, size)
                if (length := _num_equal(hashes, other.blocks.hashes, most)) >= least:
                    yield length

    def _note_fork(self, parent: Sequence, child: Sequence) -> None:
        self._parent_slots[child.slot] = parent.slot


def _num_equal(hashes: list[bytes], others: list[bytes], most: int) -> int:
    """Counts the blocks that two prompts share. Hashes are chained, so a bisection finds that."""
    return bisect_left(range(most), True, key=lambda index: hashes[index] != others[index])


class EncoderTokens(StepResource):
    """An encoder runs as its sequence starts, and may take as many tokens a step as prefills do.

    An encoder's input cannot be chunked, so a step's first input always fits.
    """

    def applies_to(self, sequence: Sequence) -> bool:
        return sequence.blocks.num_encoder_tokens > 0

    def begin_step(self, budget: TokenBudget) -> None:
        self._max_tokens, self._num_spent = budget.max_prefill_tokens, 0

    def fits_start(self, match: PrefixMatch) -> bool:
        spent, wanted = self._num_spent, match.num_encoder_tokens
        return not (spent and wanted) or spent + wanted <= self._max_tokens

    def spend_on_start(self, step: StepPlan, sequence: Sequence, match: PrefixMatch) -> None:
        if match.num_encoder_tokens:
            self._num_spent += match.num_encoder_tokens
            step.encodings[sequence] = match.num_encoder_tokens


class ScoredTokens(StepResource):
    """The worker has room for the logits of only so many prompt tokens, for prompt logprobs."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.options and sequence.options.scores_prompt)

    def begin_step(self, budget: TokenBudget) -> None:
        self._num_left = self._max_tokens

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        return min(most, self._num_left)

    def spend_on_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        self._num_left -= num_tokens


class LogitRows(StepResource):
    """A step's result carries only so many rows of logits, and at least two."""

    limits_decodes = True

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows

    def applies_to(self, sequence: Sequence) -> bool:
        options = sequence.options
        return bool(options and (options.returns_logits or options.returns_context_logits))

    def begin_step(self, budget: TokenBudget) -> None:
        self._num_left = self._max_rows

    def fits_decode(self, sequence: Sequence) -> bool:
        return self._num_left >= _rows(sequence)[0]

    def spend_on_decode(self, sequence: Sequence) -> None:
        self._num_left -= _rows(sequence)[0]

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        for_sample, for_each_token = _rows(chunk.sequence)
        num_left = self._num_left - (0 if chunk.num_tokens else for_sample)
        if num_left < 0:
            return 0
        if for_each_token and not num_left:
            # If later sequences could take the last row, this one might never find two.
            self._num_left = 0
        return min(most, num_left) if for_each_token else most

    def spend_on_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        for_sample, for_each_token = _rows(chunk.sequence)
        self._num_left -= (0 if chunk.num_tokens else for_sample) + for_each_token * num_tokens


def _rows(sequence: Sequence) -> tuple[int, int]:
    """Returns the rows of logits that a sequence's sample takes, and each of its prompt tokens."""
    assert sequence.options
    return sequence.options.returns_logits, sequence.options.returns_context_logits


class ExternalDrafts(StepResource):
    """Keeps tokens for a request's own drafts, which are verified with its prompt's last token."""

    def applies_to(self, sequence: Sequence) -> bool:
        return _num_drafts(sequence) > 0

    def begin_step(self, budget: TokenBudget) -> None:
        self._budget = budget

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        """Leaves the last token to a later step if the drafts would not fit behind it."""
        fits = most + _num_drafts(chunk.sequence) <= self._budget.num_left
        if fits or most < chunk.num_owed or chunk.num_tokens + most == 1:
            return most
        return max(most - 1, 0)

    def spend_on_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        if num_tokens == chunk.num_owed:
            self._budget.num_left = max(self._budget.num_left - _num_drafts(chunk.sequence), 0)


def _num_drafts(sequence: Sequence) -> int:
    return len(sequence.options.draft_token_ids) if sequence.options else 0
