import torch
from torch import Tensor

from octavo_kernels.tensors import SamplingTables

# The two multipliers of MurmurHash3's finaliser, as signed words.
MIX_FIRST = 0x85EBCA6B - (1 << 32)
MIX_SECOND = 0xC2B2AE35 - (1 << 32)


def sample(
    logits: Tensor,  # [rows, vocabulary]
    slots: Tensor,  # [rows]
    positions: Tensor,  # [slots] the position that each slot's next token takes
    tables: SamplingTables,
) -> tuple[Tensor, Tensor]:
    """Picks a token for each row, and returns it with the model's log-probability of it.

    A sampled row takes the argmax of its scaled logits plus Gumbel noise, which is a draw
    from their softmax. A row whose logits hold NaN or +inf gets token 0 and a NaN.
    The outputs of padding rows are undefined.
    """
    logits = logits.float()
    scores = logits[:, : int(tables.num_valid_ids)]
    token_ids = scores.argmax(dim=1)
    drawn = ((tables.temperature[slots] > 0) & (slots >= 0)).nonzero()[:, 0]
    if len(drawn):
        token_ids[drawn] = _draw(scores[drawn], slots[drawn], positions, tables)
    logprobs = logits.gather(1, token_ids[:, None])[:, 0] - logits.logsumexp(dim=1)
    is_finite = logprobs.isfinite()
    return (token_ids * is_finite).int(), torch.where(is_finite, logprobs, torch.nan)


def _draw(logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables) -> Tensor:
    temperature = tables.temperature[slots, None]
    top_k, top_p = tables.top_k[slots, None], tables.top_p[slots, None]
    if ((top_k > 0) | (top_p < 1)).any():
        cutoffs = _cutoffs(logits, temperature, top_k, top_p)
        logits = logits.masked_fill(logits < cutoffs, -torch.inf)
    noise = _gumbel_noise(tables.seed[slots], positions[slots], logits.shape[1])
    # Scaling the noise, not the logits, keeps a small temperature from overflowing.
    return (logits + temperature * noise).argmax(dim=1)


def _cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least logit that each row keeps, [rows, 1]."""
    width = logits.shape[1]
    num_kept = torch.where(top_k > 0, top_k, width).clamp(max=width).long()
    ranked = logits.topk(int(num_kept.max()), dim=1).values
    kth = ranked.gather(1, num_kept - 1)
    # Ties with the k-th logit count towards the mass, and may lie beyond `ranked`.
    total = (((logits - ranked[:, :1]) / temperature).exp() * (logits >= kth)).sum(1, keepdim=True)
    mass = ((ranked - ranked[:, :1]) / temperature).exp().cumsum(dim=1)
    last = (mass < top_p * total).sum(dim=1, keepdim=True).minimum(num_kept - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), kth)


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
