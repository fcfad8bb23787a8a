"""Holds a step's rows and attention metadata on the device, at addresses that never change."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.rows import HostRows, Ints
from gpu_worker.device.transfer import staged
from octavo_kernels.runtime.tensors import PADDING, StepRows


class Section(NamedTuple):
    """Reserves a named run of int32 words in a step buffer."""

    name: str
    num_words: int
    # Most steps leave a rare section empty. It goes last, so that their upload stops before it.
    is_rare: bool = False
    # Warm-up and graph capture find the section filled with this.
    idle_value: int = PADDING


class StepBuffer:
    """One buffer serves every step, because a step's upload is queued behind the step before."""

    def __init__(
        self, max_tokens: int, max_rows: int, attention: Sequence[Section], device: torch.device
    ) -> None:
        sections = [
            Section("slots", max_rows),
            Section("nodes", max_rows),
            Section("query_starts", max_rows + 1),
            *(section for section in attention if not section.is_rare),
            Section("token_rows", max_tokens),
            *(section for section in attention if section.is_rare),
        ]
        self._starts, size = {}, 0
        for section in sections:
            self._starts[section.name] = size
            # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
            size += -(-section.num_words // 4) * 4
        self._rare_names = [section.name for section in sections if section.is_rare]
        self._sections = sections
        self._words = torch.empty(size, dtype=torch.int32, device=device)
        self.clear()

    def clear(self) -> None:
        """Describe a step of padding alone, which warm-up and graph capture run on."""
        self._words.fill_(PADDING)
        for section in self._sections:
            self.view(section.name, section.num_words).fill_(section.idle_value)

    def write(
        self, num_tokens: int, num_rows: int, rows: HostRows, attention: Mapping[str, Ints]
    ) -> None:
        """Upload a step in one copy, padded to `num_tokens` and `num_rows`."""
        starts = self._starts
        size = starts["token_rows"] + num_tokens
        for name in self._rare_names:
            if attention[name].size:
                size = starts[name] + attention[name].size
        words = np.full(size, PADDING, np.int32)
        query_starts = np.full(num_rows + 1, rows.query_lens.sum())
        query_starts[: len(rows.slots)] = rows.query_lens.cumsum() - rows.query_lens
        for name, values in (
            ("slots", rows.slots),
            ("nodes", rows.nodes),
            ("query_starts", query_starts),
            ("token_rows", np.arange(len(rows.slots)).repeat(rows.query_lens)),
            *attention.items(),
        ):
            if values.size:
                words[starts[name] : starts[name] + values.size] = values.ravel()
        self._words[: len(words)].copy_(staged(words, self._words.device), non_blocking=True)

    def rows(self, num_rows: int, num_tokens: int) -> StepRows:
        return StepRows(
            self.view("slots", num_rows),
            self.view("query_starts", num_rows + 1),
            self.view("token_rows", num_tokens),
        )

    def nodes(self, num_rows: int) -> Tensor:
        return self.view("nodes", num_rows)

    def view(self, name: str, num_words: int) -> Tensor:
        return self._words[self._starts[name] : self._starts[name] + num_words]
