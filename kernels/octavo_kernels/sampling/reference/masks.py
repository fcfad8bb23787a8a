import torch
from torch import Tensor


def apply_masks(
    scores: Tensor,  # float32 [rows, vocabulary]
    rows: Tensor,  # [n]
    masks: Tensor,  # [n, vocabulary / 32, rounded up]
) -> None:
    """Sets token t of each listed row to -inf, unless bit t % 32 of its word t // 32 is set."""
    shifts = torch.arange(32, dtype=torch.int32, device=masks.device)
    for row, words in zip(rows.tolist(), masks, strict=True):
        bits = (words[:, None] >> shifts) & 1
        scores[row].masked_fill_(bits.flatten()[: scores.shape[1]] == 0, -torch.inf)
