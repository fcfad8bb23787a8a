"""Rejection sampling, for external drafts that come with the distribution they were drawn from."""

from hashlib import blake2b
from itertools import groupby

import torch

from gpu_worker.batch.slot_options import OptionRow, SlotOptions
from gpu_worker.device.transfer import upload
from gpu_worker.sampling.logits_op import LogitsOp, SamplingStep


class RejectionSampling(LogitsOp):
    """In each row that a draft follows, bans every token but that draft or its replacement.

    The draft is then verified like any other, by comparing it with the token that the row samples.
    """

    def applies(self, options: SlotOptions) -> bool:
        # For a greedy sequence, that comparison is already the whole test.
        attachment = options.attachment
        return bool(attachment and attachment.draft_logits.size and options.temperature)

    def apply(self, step: SamplingStep, rows: list[OptionRow]) -> None:
        for _, of_sequence in groupby(rows, lambda row: row.options):
            root, *drafts = of_sequence
            if drafts:
                _decide(step, root, len(drafts))


def _decide(step: SamplingStep, root: OptionRow, num_drafts: int) -> None:
    """Accepts a draft with probability p / q, and otherwise draws from the excess of p over q."""
    options, own_rows = root.options, slice(root.row, root.row + num_drafts)
    assert options.attachment
    scores, thresholds = step.edit().matrix[own_rows], step.thresholds[own_rows]
    kept = scores[:, : options.num_valid_ids]
    kept = kept.masked_fill(kept < thresholds[:, None], -torch.inf)
    peaks = kept.amax(dim=1, keepdim=True)
    p = ((kept - peaks) / options.temperature).softmax(dim=1)
    draft_logits = upload(options.attachment.draft_logits[:num_drafts], step.device)
    q = draft_logits.softmax(dim=1)[:, : options.num_valid_ids]
    draft_ids = step.ints(options.asked.draft_token_ids[:num_drafts])[:, None]

    # The sampler's own noise will not do, since the caller may have drawn its drafts with it.
    key = blake2b(f"{options.seed}/{root.end}".encode(), digest_size=8).digest()
    generator = torch.Generator(step.device).manual_seed(int.from_bytes(key))
    draws = torch.rand(num_drafts, 1, generator=generator, device=step.device)
    p_of_drafts = p.gather(1, draft_ids)
    least = (options.asked.acceptance_threshold or draws) * q.gather(1, draft_ids)
    excess = (p - q).clamp(min=0)
    excess = torch.where(excess.any(dim=1, keepdim=True), excess, p)
    noise = torch.empty_like(p).exponential_(generator=generator).clamp(min=1e-30)
    replacements = (excess / noise).nan_to_num().argmax(dim=1, keepdim=True)
    token_ids = torch.where((p_of_drafts >= least) & (p_of_drafts > 0), draft_ids, replacements)
    # The peak of a row that allows no token is minus infinity, so it still allows none.
    scores.fill_(-torch.inf).scatter_(1, token_ids, peaks)
    thresholds.fill_(-torch.inf)
