"""How a request runs its sequences: the common interface, and plain sampling."""

from abc import ABC, abstractmethod
from dataclasses import replace

from octavo_api.v1 import response_pb2 as pb
from octavo_api.v1 import worker_pb2
from octavo_api.v1.request_pb2 import Resume
from octavo_api.wire.columns import ROW_STUCK
from scheduler_service.batching.queues import RequestQueues
from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import Progress, RowExtras
from scheduler_service.output.logits import LogitsQueue
from scheduler_service.output.sequence_output import Details, Output


class Decoding(ABC):
    def __init__(self, logits: LogitsQueue | None) -> None:
        """`logits` is the queue for generation logits, if the request returns them."""
        self.live: dict[Sequence, int] = {}  # The queued sequences, and their indices.
        self.outputs: list[Output] = []
        self.unsent: dict[int, None] = {}  # The indices of those with output to send.
        self._logits = logits
        self._queues: RequestQueues
        self._is_between_workers = False

    def start(self, first: Sequence, queues: RequestQueues) -> None:
        self._queues = queues
        self.live[first] = 0
        queues.add(first)

    def leave(self) -> None:
        """Takes its sequences out of the request queues, until `move_to` is called."""
        for sequence in self.live:
            self._queues.remove(sequence)
        self._is_between_workers = True

    def move_to(self, queues: RequestQueues) -> None:
        """Joins another worker's queues, after `leave` or after losing its own worker."""
        was_lost = not self._is_between_workers
        self._queues, self._is_between_workers = queues, False
        for sequence in self.live:
            queues.adopt(sequence, goes_first=was_lost)

    @abstractmethod
    def accept(self, progress: Progress) -> None:
        """Takes the new tokens of a live sequence. The request has ended once none is live."""

    @abstractmethod
    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        """Ends every sequence that is still running, for this reason."""

    @abstractmethod
    def move(self, index: int, message: pb.SequenceOutput, max_tokens: int) -> int:
        """Moves a sequence's unsent output into the message, and returns how many tokens it had."""

    def abandon(self) -> None:
        for sequence in list(self.live):
            self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self.live[sequence]
        if not self._is_between_workers:
            self._queues.remove(sequence)


class Samples(Decoding):
    """Samples independent sequences, which share their prompt through the prefix cache."""

    def __init__(
        self, output: Output, count: int, logits: LogitsQueue | None, resume: Resume | None
    ) -> None:
        super().__init__(logits)
        self.outputs = [output, *(output.copy() for _ in range(count - 1))]
        self._received = resume.sequences if resume else ()
        for received in self._received:
            own = self.outputs[received.index]
            own.replay(received)
            if own.has_output and not received.has_ended:
                self.unsent[received.index] = None

    def begin_with(self, first: Sequence, token_id: int, logprob: float) -> None:
        """Gives a lone sequence the first token that a prefill worker sampled, before `start`."""
        # A client that resumes may have it already.
        if not (self.outputs[0].num_tokens or self.outputs[0].finish_reason):
            first.token_ids.append(token_id)
            self.outputs[0].push(token_id, logprob, None)
            self.unsent[0] = None

    def start(self, first: Sequence, queues: RequestQueues) -> None:
        others = [
            replace(
                first,
                token_ids=first.token_ids[:],
                sampling=replace(first.sampling, seed=(first.sampling.seed + index) % 2**64),
                blocks=first.blocks.without_tables(),
                kv_result=None,
            )
            for index in range(1, len(self.outputs))
        ]
        self._queues, sequences = queues, [first, *others]
        for sequence in others:
            stop_scoring(sequence)
            stop_returning_encodings(sequence)
        for received in self._received:
            sequences[received.index].token_ids.extend(received.token_ids)
            stop_scoring(sequences[received.index])
        for index, sequence in enumerate(sequences):
            if closing_ids := self.outputs[index].close_reasoning():
                sequence.token_ids.extend(closing_ids)
                self.unsent[index] = None
            if not self.outputs[index].finish_reason:
                self.live[sequence] = index
                queues.add(sequence)

    def accept(self, progress: Progress) -> None:
        sequence, token_ids, logprobs, fault, extras = progress
        index = self.live[sequence]
        output, options = self.outputs[index], sequence.options
        if extras and self._logits is not None and token_ids:
            self._logits.reserve(len(extras.output.logits))
            self._logits.put(index, extras.output.logits)
        self.unsent[index] = None
        if fault == ROW_STUCK:
            output.finish(pb.FINISH_REASON_NO_TOKEN_ALLOWED)
        for place, token_id in enumerate(token_ids):
            # Tokens after an ending are dropped.
            if not output.finish_reason:
                output.push(token_id, logprobs[place], extras and _details(progress, extras, place))
            if output.reasoning and output.reasoning.must_close:
                return self._close_reasoning(sequence, output)
        if options and options.draft_token_ids and token_ids:
            output.finish(pb.FINISH_REASON_LENGTH)
        if output.finish_reason:
            self._remove(sequence)
        elif sequence.has_host_chosen_tokens:
            self._queues.choose_token(sequence, token_ids[0])
        return None

    def _close_reasoning(self, sequence: Sequence, output: Output) -> None:
        """Puts the closing in place of whatever was sampled after the last token of the budget."""
        num_kept = sequence.num_prompt_tokens + output.num_tokens
        closing_ids = output.close_reasoning()
        if output.finish_reason:
            self._remove(sequence)
        else:
            self._queues.rewrite(sequence, num_kept, closing_ids)

    def finish(self, reason: pb.FinishReason.ValueType) -> None:
        self.abandon()
        for index, output in enumerate(self.outputs):
            if not output.finish_reason:
                output.finish(reason)
                self.unsent[index] = None

    def move(self, index: int, message: pb.SequenceOutput, max_tokens: int) -> int:
        output = self.outputs[index]
        num_unsent = output.num_unsent
        output.move(message, max_tokens)
        if num_unsent > max_tokens:
            return max_tokens
        del self.unsent[index]
        return num_unsent


def _details(progress: Progress, extras: RowExtras, place: int) -> Details:
    width, options = len(extras.top_ids) // len(progress.token_ids), progress.sequence.options
    own = slice(place * width, (place + 1) * width)
    normalized = (
        extras.output.normalized_logprob if options and options.normalize_logprobs else None
    )
    return Details(extras.top_ids[own], extras.top_logprobs[own], normalized)


def stop_scoring(sequence: Sequence) -> None:
    """Turns prompt scoring off, so that a restart may take the whole prompt from the cache."""
    if sequence.options and sequence.options.scores_prompt:
        options = worker_pb2.SequenceOptions()
        options.CopyFrom(sequence.options)
        options.scores_prompt = options.returns_context_logits = False
        sequence.options, sequence.num_scored = options, None


def stop_returning_encodings(sequence: Sequence) -> None:
    """Turns encoder outputs off, so that a restart may take cross-attention KV from the cache."""
    if sequence.options and sequence.must_encode:
        options = worker_pb2.SequenceOptions()
        options.CopyFrom(sequence.options)
        options.returns_encoder_output = options.returns_embedding = False
        sequence.options = options
