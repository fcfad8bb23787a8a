"""Biases, penalties and bans, on the device.

Each is worked out afresh from the sequence's tokens in every step, at a cost in proportion to
their number. So nothing has to be restored after a pause or a fork, and the host never waits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpu_worker.batch.attachments import ANY_TOKEN
from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from gpu_worker.sampling.contexts import Contexts
from octavo_api.wire.limits import MAX_WORD_TOKENS
from octavo_kernels.runtime.tensors import SamplingTables

# Bounds the temporary memory of a pass over some rows' tokens.
_MAX_HISTORY_TOKENS = 1 << 21


class History(NamedTuple):
    """Some rows' tokens so far, padded to one length."""

    rows: list[OptionRow]
    numbers: Tensor  # [rows, 1]
    slots: Tensor  # [rows]
    token_ids: Tensor  # [rows, length]
    places: Tensor  # [length] 0, 1, 2 and so on
    lengths: Tensor  # [rows, 1]
    is_known: Tensor  # [rows, length]
    is_output: Tensor  # [rows, length]


def histories(rows: list[OptionRow], contexts: Contexts) -> Iterator[History]:
    """Rows of like length come together, so that a long one costs the others nothing."""
    rows = sorted(rows, key=lambda row: -row.end)
    device = contexts.device
    while rows:
        length = rows[0].end
        count = max(_MAX_HISTORY_TOKENS // length, 1)
        some, rows = rows[:count], rows[count:]
        columns = [(row.row, row.options.slot, row.options.num_prompt_tokens) for row in some]
        numbers, slots, num_prompt_tokens = upload(np.array(columns, np.int64), device).split(1, 1)
        places, lengths = torch.arange(length, device=device), contexts.lengths(numbers, slots)
        is_known = places < lengths
        is_output = is_known & (places >= num_prompt_tokens)
        token_ids = contexts.first(numbers, slots, places)
        yield History(some, numbers, slots[:, 0], token_ids, places, lengths, is_known, is_output)


def decay_top_p(rows: list[OptionRow], contexts: Contexts, sampling: SamplingTables) -> None:
    for history in histories([row for row in rows if row.options.asked.top_p_decay], contexts):
        device, asked = history.slots.device, [row.options.asked for row in history.rows]
        first_top_p = _column([row.options.first_top_p for row in history.rows], device)
        decay = _column([options.top_p_decay for options in asked], device)
        least = _column([options.top_p_min for options in asked], device)
        reset_ids = [o.top_p_reset_id if o.HasField("top_p_reset_id") else -1 for o in asked]
        is_reset = history.token_ids == upload(np.array(reset_ids, np.int64), device)[:, None]
        is_start = history.is_known & (is_reset | ~history.is_output)
        num_decays = history.lengths - 1 - (history.places * is_start).amax(dim=1, keepdim=True)
        decayed = (first_top_p * decay**num_decays).maximum(least)
        sampling.top_p[history.slots] = torch.where(num_decays > 0, decayed, first_top_p)[:, 0]


class Scores:
    """A float32 copy of a step's logits, and the edits to it."""

    def __init__(self, logits: Tensor, contexts: Contexts) -> None:
        self._contexts = contexts
        self._device = logits.device
        self._width = logits.shape[1]
        # Writes that are masked off go to the spare cell at the end: selecting would need a sync.
        self._cells = logits.new_empty(logits.numel() + 1, dtype=torch.float32)
        self._spare = logits.numel()
        self.matrix = self._cells[:-1].view(logits.shape).copy_(logits)

    def add_biases(self, rows: list[OptionRow]) -> None:
        biases = [
            (row.row, *attachment.device_bias)
            for row in rows
            if (attachment := row.options.attachment) and attachment.bias_ids.size
        ]
        if biases:
            numbers, token_ids, values = zip(*biases, strict=True)
            owners = self._repeat(numbers, [len(ids) for ids in token_ids])
            self._cells.index_add_(
                0, owners * self._width + torch.cat(token_ids), torch.cat(values)
            )

    def penalize(self, rows: list[OptionRow]) -> None:
        cells = self._cells
        for history in histories(
            [row for row in rows if row.options.has_penalties], self._contexts
        ):
            penalties = np.array([row.options.penalties for row in history.rows], np.float32)
            repetition, presence, frequency = upload(penalties, self._device).split(1, dim=1)
            if (penalties[:, 0] != 1).any():
                # A token that comes twice writes one value twice.
                seen = self._cells_of(history, history.is_known)
                old = cells[seen]
                cells[seen] = torch.where(old < 0, old * repetition, old / repetition)
            if penalties[:, 1].any():
                seen = self._cells_of(history, history.is_output)
                cells[seen] -= presence
            if penalties[:, 2].any():
                # Adding 0 to scattered cells is quicker than all adding to the spare one.
                token_ids = history.token_ids.clamp(max=self._width - 1)
                seen = history.numbers * self._width + token_ids
                cells.index_add_(0, seen.flatten(), (history.is_output * -frequency).flatten())

    def ban_repeats(self, rows: list[OptionRow]) -> None:
        chosen = [row for row in rows if row.options.asked.no_repeat_ngram_size]
        for history in histories(chosen, self._contexts):
            token_ids = history.token_ids
            own_sizes = [row.options.asked.no_repeat_ngram_size for row in history.rows]
            sizes = upload(np.array(own_sizes, np.int64), self._device)[:, None]
            # Whether the run that ends at each place begins as the sequence now ends.
            repeats = history.is_known & (history.places >= sizes - 1)
            for back in range(1, min(max(own_sizes), token_ids.shape[1])):
                latest = token_ids.gather(1, (history.lengths - back).clamp(min=0).long())
                repeats[:, back:] &= (token_ids[:, :-back] == latest) | (sizes <= back)
            self._cells.index_fill_(0, self._cells_of(history, repeats).flatten(), -torch.inf)

    def ban_words(self, rows: list[OptionRow]) -> None:
        lists = [
            (row.row, row.options.slot, attachment.device_bad_words)
            for row in rows
            if (attachment := row.options.attachment) and attachment.bad_words.size
        ]
        if not lists:
            return
        own_numbers, own_slots, own_words = zip(*lists, strict=True)
        counts, words = [len(words) for words in own_words], torch.cat(own_words)
        numbers, slots = self._repeat(own_numbers, counts), self._repeat(own_slots, counts)
        backs = torch.arange(1 - MAX_WORD_TOKENS, 0, device=self._device)
        places = self._contexts.lengths(numbers[:, None], slots[:, None]) + backs
        latest = self._contexts.at(numbers[:, None], slots[:, None], places)
        starts = words[:, :-1]
        is_due = ((starts == ANY_TOKEN) | ((starts == latest) & (places >= 0))).all(dim=1)
        banned = torch.where(is_due, numbers * self._width + words[:, -1], self._spare)
        self._cells.index_fill_(0, banned, -torch.inf)

    def ban_early_ends(self, rows: list[OptionRow]) -> None:
        bans = [
            (row.row, own.slot, token_id, own.num_prompt_tokens + own.asked.min_tokens)
            for row in rows
            if row.may_be_below_min_tokens and (own := row.options)
            for token_id in own.end_ids
        ]
        if bans:
            numbers, slots, ids, least = upload(np.array(bans, np.int64), self._device).split(1, 1)
            is_early = self._contexts.lengths(numbers, slots) < least
            banned = torch.where(is_early, numbers * self._width + ids, self._spare)
            self._cells.index_fill_(0, banned[:, 0], -torch.inf)

    def keep_typical(self, rows: list[OptionRow], num_valid_ids: int) -> None:
        """Typical acceptance. It narrows the distribution, whether there are drafts or not."""
        if not (rows := [row for row in rows if row.options.asked.posterior_threshold]):
            return
        numbers = upload(np.array([row.row for row in rows], np.int64), self._device)
        most = _column([row.options.asked.posterior_threshold for row in rows], self._device)
        temperatures = _column([row.options.temperature for row in rows], self._device)
        scores = self.matrix[numbers, :num_valid_ids]
        p = ((scores - scores.amax(dim=1, keepdim=True)) / temperatures).softmax(dim=1)
        entropy = torch.special.entr(p).sum(dim=1, keepdim=True)
        least = most.minimum(most.sqrt() * (-entropy).exp()).minimum(p.amax(dim=1, keepdim=True))
        self.matrix[numbers, :num_valid_ids] = scores.masked_fill(p < least, -torch.inf)

    def _cells_of(self, history: History, is_chosen: Tensor) -> Tensor:
        is_real = history.token_ids < self._width  # not a virtual token
        cells = history.numbers * self._width + history.token_ids
        return torch.where(is_chosen & is_real, cells, self._spare)

    def _repeat(self, values: ArrayLike, counts: list[int]) -> Tensor:
        repeated, repeats = upload(np.array([values, counts], np.int64), self._device).unbind()
        return repeated.repeat_interleave(repeats, output_size=sum(counts))


def _column(values: list[float], device: torch.device) -> Tensor:
    return upload(np.array(values, np.float32), device)[:, None]
