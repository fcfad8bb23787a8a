import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.reference.norm import add_layer_norm, add_rms_norm
from octavo_kernels.lora.reference.lora import read_vectors
from octavo_kernels.runtime.tensors import NormChanges


def add_adapted_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    changes: NormChanges,
) -> tuple[Tensor, Tensor]:
    """Is `add_layer_norm`, or with no bias `add_rms_norm`, under each row's own weight and bias."""
    if bias is None:
        out, total = add_rms_norm(x, residual, weight, eps)
    else:
        out, total = add_layer_norm(x, residual, weight, bias, eps)
    pool, slots = changes.pool, changes.adapter_slots[: len(x)]
    for slot in set(slots.tolist()):
        if slot >= 0 and (first := int(pool.directory[slot, changes.module, 3])) >= 0:
            more_weight, more_bias = read_vectors(pool, slot, first, 2, len(weight))
            own = total[slots == slot].float()
            if bias is None:
                own = F.rms_norm(own, weight.shape, weight.float() + more_weight, eps)
            else:
                sums = (weight.float() + more_weight, bias.float() + more_bias)
                own = F.layer_norm(own, weight.shape, *sums, eps)
            out[slots == slot] = own.to(out.dtype)
    return out, total
