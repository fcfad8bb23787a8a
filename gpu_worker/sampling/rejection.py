"""Verifies external drafts that come with the distribution that they were drawn from."""

from hashlib import blake2b
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload


def force_ratio_picks(
    scores: Tensor, cutoffs: Tensor, rows: list[OptionRow], num_valid_ids: int
) -> None:
    """Leaves one token open in each row that a draft follows: that draft, or its replacement.

    The verifier then goes by matching, as it does for any other draft.
    """
    for options, own in groupby((r for r in rows if r.options.tests_ratios), lambda r: r.options):
        first, *drafts = own
        if not drafts or not options.attachment:
            continue
        count, device, numbers = len(drafts), scores.device, slice(first.row, drafts[-1].row)
        kept = scores[numbers, :num_valid_ids]
        kept = kept.masked_fill(kept < cutoffs[numbers, None], -torch.inf)
        peaks = kept.amax(dim=1, keepdim=True)
        p = ((kept - peaks) / options.temperature).softmax(dim=1)
        q = upload(options.attachment.draft_logits[:count], device).softmax(dim=1)[
            :, :num_valid_ids
        ]
        token_ids = upload(np.array(options.asked.draft_token_ids[:count])[:, None], device)

        # Not the sampler's noise: the caller may have drawn its drafts with that very seed.
        name = blake2b(f"{options.seed}/{first.end}".encode(), digest_size=8).digest()
        generator = torch.Generator(device).manual_seed(int.from_bytes(name))
        draws = torch.rand(count, 1, generator=generator, device=device)
        drafted = p.gather(1, token_ids)
        least = (options.asked.acceptance_threshold or draws) * q.gather(1, token_ids)
        excess = (p - q).clamp(min=0)
        excess = torch.where(excess.any(dim=1, keepdim=True), excess, p)
        race = torch.empty_like(p).exponential_(generator=generator).clamp(min=1e-30)
        others = (excess / race).nan_to_num().argmax(dim=1, keepdim=True)
        picks = torch.where((drafted >= least) & (drafted > 0), token_ids, others)
        # A row that allows no token stays that way.
        scores[numbers].fill_(-torch.inf).scatter_(1, picks, peaks)
        cutoffs[numbers].fill_(-torch.inf)
