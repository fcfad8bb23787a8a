"""How much of a step goes to the vision tower, which runs for a piece with its first token."""

from collections import Counter

from octavo_api.wire.columns import unpack_ints
from octavo_api.wire.limits import TOWER_PATCHES_PER_TOKEN
from scheduler_service.batching.sequence import Sequence


class TowerBudget:
    """A chunk ends before the first piece that does not fit. A step's first piece always fits."""

    def __init__(self, max_prompt_tokens: int) -> None:
        self._max_patches = TOWER_PATCHES_PER_TOKEN * max_prompt_tokens
        self._num_patches = 0
        self._by_sequence: Counter[Sequence] = Counter()
        self._ends: dict[Sequence, int] = {}  # of the chunks granted so far
        # These have yet to run a piece that their cached tokens end in.
        self._joining: set[Sequence] = set()

    def offer(self, sequence: Sequence, num_owed: int, most: int) -> int:
        if not sequence.is_announced:
            self._joining.add(sequence)
        return self._fit(sequence, len(sequence.token_ids) - num_owed, most)[0]

    def spend(self, sequence: Sequence, num_owed: int, num_tokens: int) -> None:
        start = len(sequence.token_ids) - num_owed
        self._charge(sequence, sum(it[2] for it in self._pieces(sequence, start, num_tokens)))
        self._joining.discard(sequence)
        self._ends[sequence] = start + num_tokens

    def top_up(self, sequence: Sequence, most: int) -> int:
        """Lengthens its chunk, and says by how much."""
        num_tokens, total = self._fit(sequence, self._ends[sequence], most)
        self._charge(sequence, total - self._num_patches)
        self._ends[sequence] += num_tokens
        return num_tokens

    def spent(self) -> dict[Sequence, int]:
        """In tokens' worth."""
        return {it: n // TOWER_PATCHES_PER_TOKEN for it, n in self._by_sequence.items() if n}

    def _charge(self, sequence: Sequence, num_patches: int) -> None:
        self._num_patches += num_patches
        self._by_sequence[sequence] += num_patches

    def _fit(self, sequence: Sequence, start: int, most: int) -> tuple[int, int]:
        """The tokens that fit, and the step's patches with theirs."""
        total = self._num_patches
        for place, _, num_patches in self._pieces(sequence, start, most):
            if total and total + num_patches > self._max_patches:
                return max(place - start, 0), total
            total += num_patches
        return most, total

    def _pieces(self, sequence: Sequence, start: int, count: int) -> list[list[int]]:
        """The start, end and patches of each that the tower runs for those tokens."""
        assert sequence.options
        pieces = unpack_ints(sequence.options.image_pieces).reshape(-1, 3)
        is_due = pieces[:, 1] > start if sequence in self._joining else pieces[:, 0] >= start
        due: list[list[int]] = pieces[is_due & (pieces[:, 0] < start + count)].tolist()
        return due
