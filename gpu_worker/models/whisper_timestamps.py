"""Holds Whisper's output to the form that it was trained on: time, text, time, time, text, ..."""

from itertools import dropwhile

import numpy as np
import torch
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.loading.config import Config, end_token_ids


class Timestamps:
    """A logits processor. Ids run: text, the end id, other special ones, and then the times."""

    is_batched = True

    def __init__(self, generation: Config, vocab_size: int) -> None:
        self._first_time_id = generation.get("no_timestamps_token_id", int) + 1
        self._time_ids = range(self._first_time_id, vocab_size)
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

    def __call__(
        self, _: list[int], logits: list[Tensor], token_ids: list[list[list[int]]], *unused: object
    ) -> None:
        together = torch.stack(logits)
        scores, first, device = together[:, 0, 0], self._first_time_id, together.device
        others, times = scores[:, :first], scores[:, first:]
        scores.index_fill_(1, upload(self._banned_ids, device), -torch.inf)
        allowed = [self._allowed(self._output(own)) for (own,) in token_ids]
        # An empty range gets bounds that no id lies within.
        bounds = [[(it[0], it[-1]) if it else (-1, -1) for it in pair] for pair in allowed]
        by_part = upload(np.array(bounds, np.int32), device).unbind(1)
        ids = torch.arange(scores.shape[1], dtype=torch.int32, device=device).tensor_split([first])
        for part, own_ids, own in zip((others, times), ids, by_part, strict=True):
            part.masked_fill_(own_ids.clamp(*own.split(1, dim=1)) != own_ids, -torch.inf)
        # The chance of a boundary is spread over neighbouring times, so they count together.
        others.masked_fill_((times.logsumexp(1) > others.amax(1))[:, None], -torch.inf)
        torch._foreach_copy_(logits, together.unbind())

    def _allowed(self, output: list[int]) -> tuple[range, range]:
        """Returns the ids that may come next: those before the times, and the times."""
        first, times, none = self._first_time_id, self._time_ids, range(0)
        if not output:
            return none, times if self._latest_start is None else times[: self._latest_start + 1]
        latest = max(max(output) - first, -1)
        if output[-1] < first:  # Within a segment, which must last some time.
            return range(first), times[latest + 1 :]
        if len(output) == 1 or output[-2] >= first:  # One has opened, and needs text.
            return range(first), none
        # One has closed. The next opens then or later, or the output ends.
        return range(self._end_id, self._end_id + 1), times[latest:]

    def _output(self, token_ids: list[int]) -> list[int]:
        """Returns the tokens that follow the start id and the special ids for language and task."""
        num_after = [*reversed(token_ids), self._start_id].index(self._start_id)
        tail = token_ids[len(token_ids) - num_after :]
        return list(dropwhile(lambda i: self._end_id < i < self._first_time_id, tail))


def _is_index(value: object, size: int) -> bool:
    return type(value) is int and 0 <= value < size
