"""The ops that return more than a row's token: its logits, log-probabilities or beam candidates."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from gpu_worker.batch.errors import require
from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.sampling.logits_op import LogitsOp, Sampled, SamplingStep
from gpu_worker.sampling.outputs import top_k

# This bounds the temporary memory of the beams that are scored together.
_MAX_CHUNK_LOGITS = 1 << 24


class ReturnLogits(LogitsOp):
    def applies(self, options: SlotOptions) -> bool:
        return options.asked.returns_logits

    def report(self, step: SamplingStep, rows: list[OptionRow], sampled: Sampled) -> None:
        for row in rows:
            step.outputs.add_floats(row.row, "logits", step.logits[row.row])


class TopLogprobs(LogitsOp):
    """Returns the likeliest tokens under the model's own logits, before any edit."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.top_logprobs)

    def start(self, options: SlotOptions, num_valid_ids: int) -> None:
        require(0 < options.asked.top_logprobs <= num_valid_ids, "top_logprobs is out of range")

    def report(self, step: SamplingStep, rows: list[OptionRow], sampled: Sampled) -> None:
        logits, host_row_ids = step.logits, [row.row for row in rows]
        row_ids, width = step.ints(host_row_ids), max(it.options.asked.top_logprobs for it in rows)
        # The sampled token's logit minus its log-probability is the row's log-sum-exp.
        lse = logits[row_ids, sampled.token_ids[row_ids]].float() - sampled.logprobs[row_ids]
        own = logits if len(rows) == len(logits) else logits.index_select(0, row_ids)
        values, token_ids = top_k(step.valid_columns(own, rows), width)
        step.outputs.add_top_logprobs(host_row_ids, token_ids, values.float() - lse[:, None])


class NormalizedLogprobs(LogitsOp):
    """Returns a token's log-probability under the distribution that it was drawn from."""

    def applies(self, options: SlotOptions) -> bool:
        return options.asked.normalize_logprobs

    def report(self, step: SamplingStep, rows: list[OptionRow], sampled: Sampled) -> None:
        row_ids, slots = step.ints([(row.row, row.options.slot) for row in rows]).unbind(1)
        kept = step.valid_columns(step.scores.index_select(0, row_ids), rows).float()
        kept.masked_fill_(kept < step.thresholds[row_ids][:, None], -torch.inf)
        temperature = step.parameters.temperature[slots][:, None]
        scaled = (kept - kept.amax(dim=1, keepdim=True)) / temperature
        drawn = scaled.log_softmax(dim=1).gather(1, sampled.token_ids[row_ids][:, None].long())
        logprobs = torch.where(temperature > 0, drawn, 0.0)
        step.outputs.add_normalized_logprobs([row.row for row in rows], logprobs)


class BeamCandidates(LogitsOp):
    """Returns a beam's best next tokens, from which the scheduler chooses the next beams."""

    def applies(self, options: SlotOptions) -> bool:
        return bool(options.asked.num_candidates)

    def start(self, options: SlotOptions, num_valid_ids: int) -> None:
        require(options.asked.num_candidates > 0, "num_candidates is negative")

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        # As in transformers, later ops edit a beam's log-probabilities and not its logits.
        matrix = step.edit().matrix
        for chunk in _chunks(step, [row.row for row in rows]):
            row_ids = step.ints(chunk)
            logprobs = matrix.index_select(0, row_ids).log_softmax(dim=1)
            matrix.index_copy_(0, row_ids, logprobs.nan_to_num_(-torch.inf, neginf=-torch.inf))

    def report(self, step: SamplingStep, rows: list[OptionRow], sampled: Sampled) -> None:
        alike = defaultdict[tuple[int, int], list[int]](list)
        for row in rows:
            alike[row.options.asked.num_candidates, row.options.num_valid_ids].append(row.row)
        for (count, width), own_rows in alike.items():
            for chunk in _chunks(step, own_rows):
                row_ids = step.ints(chunk)
                edited = step.scores.index_select(0, row_ids)[:, :width]
                scores, token_ids = top_k(edited, min(count, width))
                logits = step.logits.index_select(0, row_ids)
                logprobs = logits.log_softmax(dim=1, dtype=torch.float32).gather(1, token_ids)
                step.outputs.add_candidates(chunk, token_ids, logprobs, scores)


def _chunks(step: SamplingStep, row_ids: list[int]) -> Iterator[list[int]]:
    size = max(_MAX_CHUNK_LOGITS // step.logits.shape[1], 1)
    return (row_ids[start : start + size] for start in range(0, len(row_ids), size))
