"""Batched LoRA over paged adapter weights."""

from octavo_kernels.lora.reference import lora as _lora
from octavo_kernels.runtime.dispatch import operation

bind_lora = operation(_lora.bind_lora, placed_by="tiles")
