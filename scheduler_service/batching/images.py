"""The step resources of images: the vision encoder's work, and images that cannot be chunked."""

from collections import Counter, deque
from typing import NamedTuple

from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_api.wire.limits import VISION_PATCHES_PER_TOKEN
from scheduler_service.batching.budget import Chunk, StepResource, TokenBudget
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan

# In a piece of about this many patches, attention costs as much as the rest of the encoder.
_EVEN_ATTENTION_PATCHES = 8192
# An encoder can stop only between its blocks, and has no more than this many.
_MAX_STEPS_AHEAD = 32
_MAX_PIECES_REMEMBERED = 64


class _Piece(NamedTuple):
    attachment_id: int
    start: int
    num_patches: int

    @property
    def cost(self) -> int:
        """Returns the encoder's work, as a number of patches in small pieces."""
        return self.num_patches + self.num_patches**2 // _EVEN_ATTENTION_PATCHES


class ImagePatches(StepResource):
    """The vision encoder runs for a piece of an image in the step that has the piece's first token.

    A chunk ends before the first piece that does not fit, and a step's first piece always fits.
    But if a piece is more work than a whole step may hold and there are decodes to hold up, its
    chunk waits while the encoder runs ahead, a few blocks in each step and one piece at a time.
    """

    def __init__(self, queues: RequestQueues) -> None:
        self._queues = queues
        self._by_sequence: Counter[Sequence] = Counter()
        self._waiting: dict[_Piece, Sequence] = {}  # for the encoder to run ahead, in this step
        self._ahead: _Piece | None = None
        self._share_done = 0.0
        # These have had their turn at running ahead, and wait no more.
        self._ready = deque[_Piece](maxlen=_MAX_PIECES_REMEMBERED)

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.options and sequence.options.image_pieces)

    def begin_step(self, budget: TokenBudget) -> None:
        self._budget, self._num_step_tokens = budget, budget.num_left
        self._max_patches = VISION_PATCHES_PER_TOKEN * budget.max_prefill_tokens
        self._waiting.clear()

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        total = self._by_sequence.total()
        for piece in _due_pieces(chunk, most):
            if piece.start >= chunk.end and self._must_run_ahead(piece):
                self._waiting[piece] = chunk.sequence
                return piece.start - chunk.end
            if total and total + piece.num_patches > self._max_patches:
                return max(piece.start - chunk.end, 0)
            total += piece.num_patches
        return most

    def spend_on_chunk(self, chunk: Chunk, num_tokens: int) -> None:
        due = (it for it in _due_pieces(chunk, num_tokens) if it not in self._ready)
        self._by_sequence[chunk.sequence] += sum(piece.num_patches for piece in due)

    def finish_step(self, step: StepPlan) -> None:
        if self._waiting:
            self._run_ahead(step)
        for sequence, num_patches in self._by_sequence.items():
            if num_patches:
                step.encodings[sequence] = num_patches // VISION_PATCHES_PER_TOKEN
        self._by_sequence.clear()

    def _must_run_ahead(self, piece: _Piece) -> bool:
        if piece.cost <= 2 * self._max_patches or piece in self._ready:
            return False
        decodes = [sequence for sequence in self._queues.running if sequence.is_decode]
        # Running ahead needs steps to ride on. Only decodes that advance are sure to bring them.
        has_rows = self._budget.num_left < self._num_step_tokens
        return any(has_rows or sequence.num_steps_in_flight for sequence in decodes)

    def _run_ahead(self, step: StepPlan) -> None:
        piece = self._ahead
        if piece is None or piece not in self._waiting:
            if piece:
                # If it could start again, two pieces might take turns at undoing each other's work.
                self._ready.append(piece)
            piece, self._share_done = next(iter(self._waiting)), 0.0
        share = max(self._max_patches / piece.cost, 1 / _MAX_STEPS_AHEAD)
        self._ahead, self._share_done = piece, min(self._share_done + share, 1.0)
        step.vision_work = worker_pb2.VisionWork(
            attachment_id=piece.attachment_id, piece_start=piece.start, share=self._share_done
        )
        self._by_sequence[self._waiting[piece]] += self._max_patches
        if self._share_done == 1:
            self._ready.append(piece)
            self._ahead = None


def _due_pieces(chunk: Chunk, num_tokens: int) -> list[_Piece]:
    """Returns the pieces that a chunk's next tokens would encode."""
    options = chunk.sequence.options
    assert options
    pieces = unpack_ints(options.image_pieces).reshape(-1, 3)
    # A cached prefix may end inside a piece, which the sequence's first tokens must then encode.
    is_resuming = chunk.is_first and not chunk.num_tokens
    is_due = pieces[:, 1] > chunk.end if is_resuming else pieces[:, 0] >= chunk.end
    due = pieces[is_due & (pieces[:, 0] < chunk.end + num_tokens)].tolist()
    return [_Piece(options.attachment_id, start, num_patches) for start, _, num_patches in due]


class WholeSpans(StepResource):
    """Keeps an image with bidirectional attention in one chunk, by ending a chunk before it.

    A chunk that begins with the image gets all of it, even past the pacer's or the policy's share.
    """

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.whole_spans)

    def begin_step(self, budget: TokenBudget) -> None:
        self._budget = budget

    def limit_chunk(self, chunk: Chunk, most: int) -> int:
        longest = chunk.sequence.longest_chunk(chunk.end, most)
        if longest or chunk.num_tokens or not most:
            return longest
        if (shortest := chunk.sequence.shortest_chunk(chunk.end)) <= self._budget.num_left:
            return shortest
        self._budget.end_prefills()
        return 0
