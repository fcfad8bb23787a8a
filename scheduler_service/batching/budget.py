"""Chunking policies: how a step's tokens are shared out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.tower_budget import TowerBudget


@dataclass(frozen=True, slots=True)
class StepRoom:
    max_tokens: int
    max_prompt_tokens: int
    tokens_per_block: int
    max_scored_tokens: int
    max_logit_rows: int  # that its result may carry; at least 2


class TokenBudget(ABC):
    """Sequences ask in order of rank. A stream gets its token, and a policy decides for prompts."""

    def __init__(self, room: StepRoom) -> None:
        self._room = room
        self._num_left = room.max_tokens
        self._num_left_for_prompts = room.max_prompt_tokens
        self._num_scored_left = room.max_scored_tokens
        self._num_logit_rows_left = room.max_logit_rows
        self._num_encoded = 0
        self.tower = TowerBudget(room.max_prompt_tokens)
        # What each prompt that could take more is still owed.
        self._wanting: dict[Sequence, int] = {}

    @property
    def num_left(self) -> int:
        return self._num_left

    @property
    def num_left_for_prompts(self) -> int:
        return max(min(self._num_left, self._num_left_for_prompts), 0)

    def offer(self, sequence: Sequence, num_owed: int, is_streaming: bool) -> int:
        num_tokens = min(self._num_left, num_owed) if is_streaming else self._offer_prompt(num_owed)
        if options := sequence.options:
            num_logit_rows = self._num_logit_rows_left - options.returns_logits
            if num_logit_rows < 0:
                return 0
            if not is_streaming and options.image_pieces:
                num_tokens = self.tower.offer(sequence, num_owed, num_tokens)
            if options.scores_prompt and not is_streaming:
                num_tokens = min(num_tokens, self._num_scored_left)
                if options.returns_context_logits:
                    if not num_logit_rows:
                        # Were later ones to take the last row, it might never find two.
                        self._num_logit_rows_left = 0
                    num_tokens = min(num_tokens, num_logit_rows)
            # Its last token waits for the next step, unless its caller's drafts can follow it.
            if 1 < num_tokens == num_owed > self._num_left - len(options.draft_token_ids):
                num_tokens -= 1
        return num_tokens

    def spend(self, sequence: Sequence, num_owed: int, num_tokens: int, is_streaming: bool) -> None:
        self._num_left -= num_tokens
        if options := sequence.options:
            self._num_logit_rows_left -= options.returns_logits
        if is_streaming:
            return
        self._spend_prompt(num_owed, num_tokens)
        if options and options.image_pieces:
            self.tower.spend(sequence, num_owed, num_tokens)
        if options and options.draft_token_ids:
            if num_tokens == num_owed:
                self._num_left = max(self._num_left - len(options.draft_token_ids), 0)
            # No top-up may end its prompt, with no room kept for the drafts.
            num_owed -= 1
        if options and options.scores_prompt:
            self._num_scored_left -= num_tokens
            self._num_logit_rows_left -= num_tokens * options.returns_context_logits
        elif num_tokens < num_owed:
            self._wanting[sequence] = num_owed - num_tokens

    def can_encode(self, num_tokens: int) -> bool:
        """The encoder's pass has as many tokens as prompts have. An input cannot be cut, so the
        first always fits."""
        if not (num_tokens and self._num_encoded):
            return True
        return self._num_encoded + num_tokens <= self._room.max_prompt_tokens

    def spend_on_encoder(self, num_tokens: int) -> None:
        self._num_encoded += num_tokens

    def spend_rest(self, grants: dict[Sequence, int], tenant: str | None = None) -> None:
        """What nobody else wanted goes to the prompts that can take it, or to one tenant's."""
        self._share_rest(grants, [s for s in self._wanting if tenant in (None, s.share.tenant)])

    def _share_rest(self, grants: dict[Sequence, int], prompts: list[Sequence]) -> None:
        for sequence in prompts:
            self._top_up(grants, sequence, self._wanting[sequence])

    @abstractmethod
    def _offer_prompt(self, num_owed: int) -> int: ...

    def _spend_prompt(self, num_owed: int, num_tokens: int) -> None:
        self._num_left_for_prompts -= num_tokens

    def _top_up(self, grants: dict[Sequence, int], sequence: Sequence, most: int) -> None:
        num_tokens = min(most, self._wanting[sequence], self.num_left_for_prompts)
        if sequence.options and sequence.options.image_pieces:
            num_tokens = self.tower.top_up(sequence, num_tokens)
            if not num_tokens:
                self._wanting[sequence] = 0
        grants[sequence] += num_tokens
        self._wanting[sequence] -= num_tokens
        self._num_left -= num_tokens
        self._num_left_for_prompts -= num_tokens


class FirstCome(TokenBudget):
    """Each takes all that it can, except that long prompts leave half the step to the rest.

    A prompt is long while more than a whole step of it remains. Without the exception, a
    short request would wait for all of a 128k-token prompt.
    """

    def __init__(self, room: StepRoom) -> None:
        super().__init__(room)
        self._num_left_for_long = -(-room.max_prompt_tokens // 2)

    def _offer_prompt(self, num_owed: int) -> int:
        is_long = num_owed > self._room.max_prompt_tokens
        return min(self.num_left_for_prompts, self._num_left_for_long if is_long else num_owed)

    def _spend_prompt(self, num_owed: int, num_tokens: int) -> None:
        super()._spend_prompt(num_owed, num_tokens)
        if num_owed > self._room.max_prompt_tokens:
            self._num_left_for_long -= num_tokens


class EqualProgress(TokenBudget):
    """Prompts take a block's worth of tokens each, in turn."""

    def _offer_prompt(self, num_owed: int) -> int:
        return min(self.num_left_for_prompts, num_owed, self._room.tokens_per_block)

    def _share_rest(self, grants: dict[Sequence, int], prompts: list[Sequence]) -> None:
        unit = self._room.tokens_per_block
        while self.num_left_for_prompts and (wanting := [s for s in prompts if self._wanting[s]]):
            num_rounds = max(self.num_left_for_prompts // (unit * len(wanting)), 1)
            for sequence in wanting:
                self._top_up(grants, sequence, num_rounds * unit)


class WholePrompts(TokenBudget):
    """A prompt waits for a step that holds all of it. Only one that no step holds is cut."""

    def _offer_prompt(self, num_owed: int) -> int:
        if num_owed > self._room.max_tokens:
            return self._num_left
        if num_owed > self._num_left:
            # Were later ones let past, it might never find room.
            self._num_left_for_prompts = 0
        return num_owed if self._num_left_for_prompts > 0 else 0


CHUNKING: dict[str, type[TokenBudget]] = {
    "first-come": FirstCome,
    "equal-progress": EqualProgress,
    "none": WholePrompts,
}
