"""The built-in logits processors: biases, penalties, bans and filters.

Each is computed again from a sequence's tokens in every step, at a cost in proportion to their
number.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.attachments import ANY_TOKEN
from gpu_worker.batch.errors import require
from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.device.transfer import upload
from gpu_worker.sampling.logits_op import LogitsOp, SamplingStep
from octavo_api.wire.limits import MAX_NGRAM_SIZE, MAX_WORD_TOKENS

_DEFAULT_TOP_P_MIN = 1e-6
_NO_PENALTIES = (1, 0, 0)


class LogitBias(LogitsOp):
    def applies(self, options: SlotOptions) -> bool:
        return bool(options.attachment and options.attachment.bias_ids.size)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores = step.edit()
        biases = [attachment.device_bias for row in rows if (attachment := row.options.attachment)]
        token_ids, values = zip(*biases, strict=True)
        row_ids = _repeat(step, [row.row for row in rows], [len(ids) for ids in token_ids])
        scores.cells.index_add_(0, row_ids * scores.width + torch.cat(token_ids), torch.cat(values))


class AllowedTokens(LogitsOp):
    def applies(self, options: SlotOptions) -> bool:
        return bool(options.attachment and options.attachment.allowed_ids.size)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores, indices = step.edit(), [row.row for row in rows]
        token_ids = [it.device_allowed_ids for row in rows if (it := row.options.attachment)]
        row_ids = _repeat(step, indices, [len(ids) for ids in token_ids])
        cells = row_ids * scores.width + torch.cat(token_ids)
        kept = scores.cells[cells]
        scores.matrix.index_fill_(0, step.ints(indices), -torch.inf)
        scores.cells[cells] = kept


class Penalties(LogitsOp):
    """Applies the repetition, presence and frequency penalties, from one gather of the tokens."""

    def applies(self, options: SlotOptions) -> bool:
        return _penalties(options) != _NO_PENALTIES

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores = step.edit()
        cells = scores.cells
        for history in step.histories.chunks(rows):
            penalties = np.array([_penalties(row.options) for row in history.rows], np.float32)
            repetition, presence, frequency = upload(penalties, step.device).split(1, dim=1)
            if (penalties[:, 0] != 1).any():
                # A repeated token writes the same value twice, and so is penalised once.
                seen = scores.cells_of(history, history.is_known)
                old = cells[seen]
                cells[seen] = torch.where(old < 0, old * repetition, old / repetition)
            if penalties[:, 1].any():
                seen = scores.cells_of(history, history.is_output)
                cells[seen] -= presence
            if penalties[:, 2].any():
                # Adding 0 to scattered cells is faster than contending for the spare one.
                token_ids = history.token_ids.clamp(max=scores.width - 1)
                seen = history.row_ids * scores.width + token_ids
                cells.index_add_(0, seen.flatten(), (history.is_output * -frequency).flatten())


def _penalties(options: SlotOptions) -> tuple[float, float, float]:
    asked = options.asked
    return asked.repetition_penalty or 1.0, asked.presence_penalty, asked.frequency_penalty


class NoRepeatNgram(LogitsOp):
    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.no_repeat_ngram_size)

    def start(self, options: SlotOptions, num_valid_ids: int) -> None:
        size = options.asked.no_repeat_ngram_size
        require(0 < size <= MAX_NGRAM_SIZE, "the n-gram is out of range")

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores = step.edit()
        for history in step.histories.chunks(rows):
            token_ids = history.token_ids
            host_sizes = [row.options.asked.no_repeat_ngram_size for row in history.rows]
            sizes = step.ints(host_sizes)[:, None]
            # A token is banned if the n - 1 tokens before it equal the sequence's last n - 1.
            repeats = history.is_known & (history.indices >= sizes - 1)
            for back in range(1, min(max(host_sizes), token_ids.shape[1])):
                latest = token_ids.gather(1, (history.lengths - back).clamp(min=0).long())
                repeats[:, back:] &= (token_ids[:, :-back] == latest) | (sizes <= back)
            scores.ban(scores.cells_of(history, repeats))


class BadWords(LogitsOp):
    """Bans each word's last token where the sequence ends with the rest of the word."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.attachment and options.attachment.bad_words.size)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores = step.edit()
        lists = [it.device_bad_words for row in rows if (it := row.options.attachment)]
        counts, words = [len(words) for words in lists], torch.cat(lists)
        row_ids = _repeat(step, [row.row for row in rows], counts)[:, None]
        slots = _repeat(step, [row.options.slot for row in rows], counts)[:, None]
        offsets = torch.arange(1 - MAX_WORD_TOKENS, 0, device=step.device)
        indices = step.histories.lengths(row_ids, slots) + offsets
        latest, starts = step.histories.tokens_at(row_ids, slots, indices), words[:, :-1]
        is_banned = ((starts == ANY_TOKEN) | ((starts == latest) & (indices >= 0))).all(dim=1)
        cells = row_ids[:, 0] * scores.width + words[:, -1]
        scores.ban(torch.where(is_banned, cells, scores.spare))


class MinTokens(LogitsOp):
    """Bans the end ids until the output is long enough."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.min_tokens and options.end_ids)

    def is_due(self, row: OptionRow) -> bool:
        # With drafts in flight the host has only a lower bound, so the device makes the decision.
        fewest_generated = row.end - row.num_unsure - row.options.num_prompt_tokens
        return max(fewest_generated, 0) < row.options.asked.min_tokens

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        scores = step.edit()
        bans = [
            (row.row, it.slot, token_id, it.num_prompt_tokens + it.asked.min_tokens)
            for row in rows
            for it in [row.options]
            for token_id in it.end_ids
        ]
        row_ids, slots, token_ids, min_lengths = step.ints(bans).split(1, dim=1)
        is_early = step.histories.lengths(row_ids, slots) < min_lengths
        scores.ban(torch.where(is_early, row_ids * scores.width + token_ids, scores.spare))


class TypicalAcceptance(LogitsOp):
    """Bans tokens below the posterior threshold, whether or not the sequence has drafts."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.posterior_threshold)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        matrix, row_ids = step.edit().matrix, step.ints([row.row for row in rows])
        epsilon = step.float_column([row.options.asked.posterior_threshold for row in rows])
        temperatures = step.float_column([row.options.temperature for row in rows])
        scores = step.valid_columns(matrix[row_ids], rows)
        p = ((scores - scores.amax(dim=1, keepdim=True)) / temperatures).softmax(dim=1)
        entropy = torch.special.entr(p).sum(dim=1, keepdim=True)
        least = epsilon.minimum(epsilon.sqrt() * (-entropy).exp())
        least = least.minimum(p.amax(dim=1, keepdim=True))
        matrix[row_ids, : scores.shape[1]] = scores.masked_fill(p < least, -torch.inf)


class TopPDecay(LogitsOp):
    """Multiplies top-p by the decay once for each token since the prompt or the last reset id."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.top_p_decay)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        for history in step.histories.chunks(rows):
            asked = [row.options.asked for row in history.rows]
            first = step.float_column([row.options.first_top_p for row in history.rows])
            decay = step.float_column([it.top_p_decay for it in asked])
            least = step.float_column([it.top_p_min or _DEFAULT_TOP_P_MIN for it in asked])
            reset_ids = [it.top_p_reset_id if it.HasField("top_p_reset_id") else -1 for it in asked]
            is_reset = history.token_ids == step.ints(reset_ids)[:, None]
            is_start = history.is_known & (is_reset | ~history.is_output)
            last_start = (history.indices * is_start).amax(dim=1, keepdim=True)
            num_decays = history.lengths - 1 - last_start
            decayed = (first * decay**num_decays).maximum(least)
            step.parameters.top_p[history.slots] = torch.where(num_decays > 0, decayed, first)[:, 0]


def _repeat(step: SamplingStep, values: Sequence[int], counts: list[int]) -> Tensor:
    repeated, repeats = step.ints([values, counts]).unbind()
    # Without `output_size`, the host would wait for the device to sum the counts.
    return repeated.repeat_interleave(repeats, output_size=sum(counts))
