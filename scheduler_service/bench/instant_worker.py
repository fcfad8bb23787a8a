"""A stand-in for a worker, which answers each planned step at once with random tokens."""

import numpy as np

from scheduler_service.batching.sequence import Sequence
from scheduler_service.batching.step import StepPlan, StepResult

_VOCAB_SIZE = 128256


class InstantWorker:
    """By default it reports the step times of an 8B model with short contexts on an H200."""

    def __init__(self, seconds_per_step: float = 7e-3, seconds_per_token: float = 22e-6) -> None:
        self._seconds_per_step = seconds_per_step
        self._seconds_per_token = seconds_per_token
        self._random = np.random.default_rng(0)
        self._num_computed: dict[Sequence, int] = {}

    def answer(self, step: StepPlan) -> StepResult:
        for sequence in step.new_sequences:
            self._num_computed[sequence] = sequence.num_computed
        lengths, counts = [], []
        for sequence, num_tokens in step.scheduled_tokens.items():
            self._num_computed[sequence] += num_tokens
            lengths.append(self._num_computed[sequence])
            counts.append(int(lengths[-1] >= len(sequence.token_ids)))
        epochs = [sequence.epoch for sequence in step.scheduled_tokens]
        token_ids = self._random.integers(_VOCAB_SIZE, size=sum(counts)).tolist()
        logprobs = [0.0] * len(token_ids)
        num_tokens = sum(step.scheduled_tokens.values())
        seconds = self._seconds_per_step + self._seconds_per_token * num_tokens
        return StepResult(step.number, epochs, lengths, counts, token_ids, logprobs, seconds)

    def forget(self, sequence: Sequence) -> None:
        del self._num_computed[sequence]
