"""Beam search. Each beam is a sequence with host-chosen tokens, whose row returns candidates."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from operator import attrgetter
from typing import NamedTuple

from octavo_api.v1 import request_pb2
from octavo_api.v1 import response_pb2 as pb
from octavo_api.wire.columns import unpack_floats, unpack_ints
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import Progress
from scheduler_service.output.decoding import Decoding
from scheduler_service.output.logits import LogitsQueue
from scheduler_service.output.sequence_output import Details, Output

# These are values of SamplingConfig.early_stopping.
_STOPS_WHEN_UNLIKELY, _STOPS_WHEN_FULL = 0, 1

_score, _merit = attrgetter("score"), attrgetter("merit")


def beam_width(config: request_pb2.SamplingConfig) -> int:
    """Returns the most beams that run at once, or 0 if the request is not a beam search."""
    width = max(config.beam_width, 1, *config.beam_widths)
    is_asked = config.mode == request_pb2.DECODING_MODE_BEAM_SEARCH or config.beam_widths
    return width if width > 1 or is_asked else 0


@dataclass(frozen=True, slots=True)
class _Beam:
    output: Output
    score: float
    logits: tuple[bytes, ...] = ()


class _Candidate(NamedTuple):
    merit: float
    score: float
    parent: Sequence
    token_id: int
    logprob: float


class BeamSearch(Decoding):
    """Runs a beam search in rounds, each of which ends when every live beam has its candidates.

    The beams may run in different steps, so preempting one delays the search and changes no result.
    """

    def __init__(
        self,
        output: Output,
        request: request_pb2.GenerateRequest,
        max_tokens: int,
        logits: LogitsQueue | None,
    ) -> None:
        super().__init__(logits)
        config = request.sampling
        self._skips_partial_beams = request.output.in_bulk
        self._width = beam_width(config)
        self._widths = list(config.beam_widths) or [self._width]
        self._num_returned = config.num_sequences or self._width
        self._length_penalty = config.length_penalty
        self._diversity_rate = config.diversity_rate
        self._early_stopping = config.early_stopping if config.HasField("early_stopping") else 1
        self._max_tokens = max_tokens
        self._num_rounds = 0
        self._empty = output.copy()
        self._beams = [_Beam(output, 0.0)]  # These are the live beams, by index.
        self._finished: list[_Beam] = []  # The best comes first.
        self._shown: list[_Beam] = []
        self._reports: dict[Sequence, Progress] = {}

    def start(self, first: Sequence, queues: RequestQueues) -> None:
        first.width = max(self._widths)
        super().start(first, queues)

    def accept(self, progress: Progress) -> None:
        self._reports[progress.sequence] = progress
        if len(self._reports) < len(self.live):
            return
        chosen = self._choose()
        self._num_rounds += 1
        if chosen and not self._is_settled(chosen[0][1].score):
            self._go_on(chosen)
            # The first round is always sent, so that the client hears that its request runs.
            self._show(self._beams, self._num_rounds == 1 or not self._skips_partial_beams)
        else:
            # If no beam has finished, those that had no allowed token are all that can be returned.
            self._beams = [] if self._finished else self._beams
            self.finish(pb.FINISH_REASON_NO_TOKEN_ALLOWED)
        self._reports = {}

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        self.abandon()
        for beam in self._beams:
            beam.output.finish(reason)
            self._add_finished(beam)
        self._beams = []
        # If too few beams were ever possible, the remaining outputs are empty.
        self._empty.finish(reason)
        self._show(self._finished + [_Beam(self._empty, -inf)] * self._num_returned, is_sent=True)
        if self._logits is not None:
            for index, beam in enumerate(self._shown):
                self._logits.put(index, b"".join(beam.logits))

    def move(self, index: int, message: pb.SequenceOutput, max_tokens: int) -> int:
        beam = self._shown[index]
        beam.output.copy().move(message, beam.output.num_tokens)
        message.beam_score = beam.score
        del self.unsent[index]
        return beam.output.num_tokens

    def _choose(self) -> list[tuple[_Candidate, _Beam]]:
        """Returns the beams that go on, best first.

        One that ends is kept if it is within the width.
        """
        width = self._widths[min(self._num_rounds, len(self._widths) - 1)]
        chosen: list[tuple[_Candidate, _Beam]] = []
        for position, candidate in enumerate(self._candidates()):
            is_last = self._num_rounds + 1 == self._max_tokens
            if len(chosen) == width or (is_last and position == width):
                break
            parent = self._beams[self.live[candidate.parent]]
            extras = self._reports[candidate.parent].extras
            assert extras
            output = parent.output.copy()
            details = Details(extras.top_ids, extras.top_logprobs)
            output.push(candidate.token_id, candidate.logprob, details)
            logits = () if self._logits is None else (*parent.logits, extras.output.logits)
            beam = _Beam(output, candidate.score, logits)
            if not output.finish_reason:
                chosen.append((candidate, beam))
            elif position < width:
                self._add_finished(beam)
        return sorted(chosen, key=lambda pair: -pair[1].score)

    def _candidates(self) -> Iterable[_Candidate]:
        """Merges the candidates lazily, best first. A wide search reads few of its thousands."""
        return heapq.merge(*map(self._candidates_of, self.live), key=_merit, reverse=True)

    def _candidates_of(self, sequence: Sequence) -> Iterator[_Candidate]:
        """Yields one beam's candidates, which the worker has sorted best first."""
        report, index = self._reports[sequence], self.live[sequence]
        if report.fault or not report.extras:
            return
        row, start = report.extras.output, self._beams[index].score
        for token_id, logprob, gain in zip(
            unpack_ints(row.candidates.token_ids).tolist(),
            unpack_floats(row.candidates.logprobs).tolist(),
            unpack_floats(row.candidate_scores).tolist(),
            strict=True,
        ):
            if gain > -inf:
                merit = start + gain + self._diversity_rate * index
                yield _Candidate(merit, start + gain, sequence, token_id, logprob)

    def _add_finished(self, beam: _Beam) -> None:
        score = beam.score / max(beam.output.num_tokens, 1) ** self._length_penalty
        ranked = sorted([*self._finished, replace(beam, score=score)], key=_score, reverse=True)
        self._finished = ranked[: self._width]

    def _is_settled(self, best_score: float) -> bool:
        if len(self._finished) < self._width:
            return False
        if self._early_stopping == _STOPS_WHEN_FULL:
            return True
        length = self._num_rounds
        if self._early_stopping != _STOPS_WHEN_UNLIKELY and self._length_penalty > 0:
            length = self._max_tokens
        return bool(best_score / length**self._length_penalty <= self._finished[-1].score)

    def _go_on(self, chosen: list[tuple[_Candidate, _Beam]]) -> None:
        children = defaultdict(list)
        for index, (candidate, _) in enumerate(chosen):
            children[candidate.parent].append((index, candidate.token_id))
        # Beams without children are removed first, which frees their slots for the forks.
        for sequence in [sequence for sequence in self.live if sequence not in children]:
            self._remove(sequence)
        live = {}
        for parent, own in children.items():
            sequences = [parent, *(self._queues.fork(parent) for _ in own[1:])]
            for sequence, (index, token_id) in zip(sequences, own, strict=True):
                self._queues.choose_token(sequence, token_id)
                live[index] = sequence
        self.live = {live[index]: index for index in sorted(live)}
        self._beams = [beam for _, beam in chosen]
        # The best beam reserves room for the beams that later rounds will add.
        live[0].width += max([len(live), *self._widths[self._num_rounds :]]) - len(live)

    def _show(self, beams: list[_Beam], is_sent: bool) -> None:
        self._shown = beams[: self._num_returned]
        self.outputs = [beam.output for beam in self._shown]
        if is_sent or self.unsent:
            self.unsent = dict.fromkeys(range(len(self._shown)))
