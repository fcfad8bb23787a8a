"""Batched LoRA over paged adapter weights."""

from octavo_kernels.lora.reference import lora as _lora
from octavo_kernels.lora.reference import norm as _norm
from octavo_kernels.runtime.dispatch import operation

bind_lora = operation(_lora.bind_lora, placed_by="tiles")
add_adapted_norm = operation(_norm.add_adapted_norm)
