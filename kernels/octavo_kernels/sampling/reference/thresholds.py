import torch
from torch import Tensor

from octavo_kernels.runtime.tensors import SamplingTables


def valid_scores(scores: Tensor, slots: Tensor, tables: SamplingTables) -> Tensor:
    """Drops the ids that no row may pick, and bans those that only other rows may."""
    widths = tables.num_valid_ids[slots, None]
    scores = scores[:, : int(widths.max())]
    if widths.min() == scores.shape[1]:
        return scores
    ids = torch.arange(scores.shape[1], device=scores.device)
    return scores.masked_fill(ids >= widths, -torch.inf)


def find_thresholds(scores: Tensor, slots: Tensor, tables: SamplingTables) -> Tensor:
    """Returns each row's threshold, a float32 that its kept scores reach and the others do not.

    Top-k comes first, then top-p, then min-p. A greedy row keeps all.
    """
    thresholds = scores.new_full((len(scores),), -torch.inf, dtype=torch.float32)
    is_filtered = (tables.top_k > 0) | (tables.top_p < 1) | (tables.min_p > 0)
    rows = ((is_filtered & (tables.temperature > 0))[slots] & (slots >= 0)).nonzero()[:, 0]
    if not len(rows):
        return thresholds
    scores, slots = valid_scores(scores[rows], slots[rows], tables).float(), slots[rows, None]
    temperature, top_k, top_p = tables.temperature[slots], tables.top_k[slots], tables.top_p[slots]
    width = scores.shape[1]
    num_kept = torch.where(top_k > 0, top_k, width).clamp(max=width).long()
    ranked = scores.topk(int(num_kept.max()), dim=1).values
    peak, kth = ranked[:, :1], ranked.gather(1, num_kept - 1)
    # Ties with the k-th score count towards the mass, and may lie beyond `ranked`.
    total = (((scores - peak) / temperature).exp() * (scores >= kth)).sum(1, keepdim=True)
    mass = ((ranked - peak) / temperature).exp().cumsum(dim=1)
    last = (mass < top_p * total).sum(dim=1, keepdim=True).minimum(num_kept - 1)
    least = torch.where(top_p < 1, ranked.gather(1, last), kth)
    thresholds[rows] = least.maximum(peak + temperature * tables.min_p[slots].log())[:, 0]
    return thresholds
