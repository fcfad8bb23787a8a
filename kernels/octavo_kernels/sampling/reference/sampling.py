import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import SamplingTables
from octavo_kernels.sampling.reference.thresholds import valid_scores

# These are the two multipliers of MurmurHash3's finaliser, as signed words.
MIX_FIRST = 0x85EBCA6B - (1 << 32)
MIX_SECOND = 0xC2B2AE35 - (1 << 32)


def sample(
    logits: Tensor,  # [rows, vocabulary]
    scores: Tensor | None,  # float32, to pick from in place of the logits
    thresholds: Tensor,  # [rows] from `find_thresholds`
    slots: Tensor,  # [rows]
    positions: Tensor,  # [slots] the position that each slot's next token takes
    tables: SamplingTables,
    depths: Tensor | None = None,  # [rows] how far past that position each row picks
) -> tuple[Tensor, Tensor]:
    """Picks a token for each row, and returns it with the model's log-probability of it.

    A sampled row takes the argmax of its scaled scores plus Gumbel noise, which is a draw
    from their softmax. A row whose logits hold NaN or +inf gets token 0 and a NaN, and one
    whose scores are all -inf gets token 0 and +inf. The outputs of padding rows are undefined.
    """
    logits = logits.float()
    scores = valid_scores(logits if scores is None else scores, slots, tables)
    best, token_ids = scores.max(dim=1)
    drawn = ((tables.temperature[slots] > 0) & (slots >= 0)).nonzero()[:, 0]
    if len(drawn):
        slots, scores = slots[drawn], scores[drawn]
        places = positions[slots] if depths is None else positions[slots] + depths[drawn]
        noise = _gumbel_noise(tables.seed[slots], places, scores.shape[1])
        scores.masked_fill_(scores < thresholds[drawn, None], -torch.inf)
        # Scaling the noise, not the scores, keeps a small temperature from overflowing.
        token_ids[drawn] = (scores + tables.temperature[slots, None] * noise).argmax(dim=1)
    lse = logits.logsumexp(dim=1)
    logprobs = logits.gather(1, token_ids[:, None])[:, 0] - lse
    logprobs = torch.where(logprobs.isfinite(), logprobs, torch.nan)
    logprobs = torch.where(best.isneginf() & lse.isfinite(), torch.inf, logprobs)
    return (token_ids * logprobs.isfinite()).int(), logprobs


def _mix(x: Tensor) -> Tensor:
    # The masks make the shifts of signed words logical ones.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_FIRST
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_SECOND
    return x ^ ((x >> 16) & 0xFFFF)


def _gumbel_noise(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    first_key = _mix(_mix(seeds[:, 0] + 1) + positions)[:, None]
    second_key = _mix(_mix(seeds[:, 1] + 2) + _mix(seeds[:, 0] + 3) - positions)[:, None]
    ids = torch.arange(width, dtype=torch.int32, device=seeds.device)
    bits = _mix(_mix(ids ^ first_key) + second_key) & 0x7FFFFFFF
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # Rare tokens win on a tiny `uniform`, where floats are dense, so the tail is faithful.
    return -(-(-uniform).log1p()).log()
