"""Holds Whisper's output to the form that it was trained on: time, text, time, time, text, ..."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.loading.config import Config, end_token_ids


class Timestamps:
    """A logits processor. Ids run: text, the end id, other special ones, and then the times."""

    def __init__(self, generation: Config, vocab_size: int) -> None:
        self._first_time_id = generation.get("no_timestamps_token_id", int) + 1
        self._end_id = min(end_token_ids(generation.values), default=0)
        self._start_id = generation.get("decoder_start_token_id", int, self._end_id + 1)
        # Any time may come first if this is absent.
        self._latest_start = generation.values.get("max_initial_timestamp_index")
        if not (self._latest_start is None or _is_index(self._latest_start, vocab_size)):
            generation.refuse("max_initial_timestamp_index", "expected a count of time steps")
        # A request's own bans come after its processor, too late to count in the last rule.
        if not isinstance(listed := generation.values.get("suppress_tokens") or [], list):
            generation.refuse("suppress_tokens", "expected a list of token ids")
        banned = [*listed, self._start_id, self._first_time_id - 1]
        self._banned_ids = np.array([i for i in banned if _is_index(i, vocab_size)], np.int64)

    def __call__(self, _: int, logits: Tensor, token_ids: list[list[int]], *unused: object) -> None:
        scores, first = logits[0, 0], self._first_time_id
        others, times = scores[:first], scores[first:]
        scores.index_fill_(0, upload(self._banned_ids, scores.device), -torch.inf)
        output = self._output(token_ids[0])
        if not output:
            others.fill_(-torch.inf)
            if self._latest_start is not None:
                times[self._latest_start + 1 :].fill_(-torch.inf)
            return
        latest = max(max(output) - first, -1)
        if output[-1] < first:  # Within a segment, which must last some time.
            times[: latest + 1].fill_(-torch.inf)
        elif len(output) == 1 or output[-2] >= first:  # One has opened, and needs text.
            times.fill_(-torch.inf)
        else:  # One has closed. The next opens then or later, or the output ends.
            others[: self._end_id].fill_(-torch.inf)
            others[self._end_id + 1 :].fill_(-torch.inf)
            times[:latest].fill_(-torch.inf)
        # The chance of a boundary is spread over neighbouring times, so they count together.
        others.masked_fill_(times.logsumexp(0) > others.amax(), -torch.inf)

    def _output(self, token_ids: Sequence[int]) -> list[int]:
        """Returns the tokens that follow the start id and the special ids for language and task."""
        tail = list(takewhile(lambda i: i != self._start_id, reversed(token_ids)))[::-1]
        specials = takewhile(lambda i: self._end_id < i < self._first_time_id, tail)
        return tail[len(list(specials)) :]


def _is_index(value: object, size: int) -> bool:
    return type(value) is int and 0 <= value < size
