"""Picks the Triton kernels or their PyTorch versions."""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TypeVar, cast

import torch
from torch import Tensor

import octavo_kernels
from octavo_kernels.attention.reference import paged as attention
from octavo_kernels.attention.reference import rope_kv
from octavo_kernels.elementwise.reference import activation, norm
from octavo_kernels.gemm.quantized_weight import QuantizedWeight
from octavo_kernels.gemm.reference import matvec, quantized
from octavo_kernels.lora.reference import lora
from octavo_kernels.runtime.reference import sequences
from octavo_kernels.runtime.tensors import (
    AddLora,
    Attend,
    AttentionBatch,
    Branches,
    HeadNorm,
    LoraBatch,
    SamplingTables,
    SequenceTables,
    StepInputs,
    StepRows,
    TreeTables,
)
from octavo_kernels.sampling.reference import cutoffs, masks, sampling
from octavo_kernels.speculation.reference import ngrams, trees

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class Kernels:
    gather_inputs: Callable[[SequenceTables, StepRows, Branches, int], StepInputs]
    linear: Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
    quantized_linear: Callable[[Tensor, QuantizedWeight, Tensor | None, Tensor | None], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    rope_and_write_kv: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor | None, HeadNorm | None], Tensor
    ]
    bind_attention: Callable[[AttentionBatch], Attend]
    gated_silu: Callable[[Tensor], Tensor]
    gated_gelu: Callable[[Tensor], Tensor]
    soft_cap: Callable[[Tensor, float], Tensor]
    bind_lora: Callable[[LoraBatch], AddLora]
    apply_masks: Callable[[Tensor, Tensor, Tensor], None]
    find_cutoffs: Callable[[Tensor, Tensor, SamplingTables], Tensor]
    sample: Callable[
        [Tensor, Tensor | None, Tensor, Tensor, Tensor, SamplingTables, Tensor | None],
        tuple[Tensor, Tensor],
    ]
    advance_sequences: Callable[[SequenceTables, StepRows, Tensor, Tensor], Tensor]
    trace_branches: Callable[[TreeTables, Tensor, Tensor], Branches]
    accept_drafts: Callable[[SequenceTables, StepRows, Branches, Tensor, Tensor], Tensor]
    compact_kv: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    continue_ngrams: Callable[[SequenceTables, Tensor], tuple[Tensor, Tensor]]
    is_triton: bool = False

    def pick(self, operation: F) -> F:
        """For what only some models need. Takes the function in `reference`, and returns it or
        the launcher that has its module's name and its own."""
        return cast(F, _launcher(operation)) if self.is_triton else operation


@cache
def _launcher(operation: Callable[..., object]) -> object:
    module = import_module(operation.__module__.replace(".reference.", "."))
    return getattr(module, operation.__name__)


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        return triton_kernels()
    return torch_kernels()


@cache
def torch_kernels() -> Kernels:
    return Kernels(
        sequences.gather_inputs,
        matvec.linear,
        quantized.quantized_linear,
        norm.add_rms_norm,
        rope_kv.rope_and_write_kv,
        attention.bind_attention,
        activation.gated_silu,
        activation.gated_gelu,
        activation.soft_cap,
        lora.bind_lora,
        masks.apply_masks,
        cutoffs.find_cutoffs,
        sampling.sample,
        sequences.advance_sequences,
        trees.trace_branches,
        trees.accept_drafts,
        trees.compact_kv,
        ngrams.continue_ngrams,
    )


@cache
def triton_kernels() -> Kernels:
    # Triton 3.9 warns that its default, which the kernels were tuned with, will change.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # Imported late, because Triton exists only on Linux.
    from octavo_kernels.attention import paged as attention
    from octavo_kernels.attention import rope_kv
    from octavo_kernels.elementwise import activation, norm
    from octavo_kernels.gemm import matvec, quantized
    from octavo_kernels.lora import lora
    from octavo_kernels.runtime import sequences
    from octavo_kernels.sampling import cutoffs, masks, sampling
    from octavo_kernels.speculation import ngrams, trees

    # Triton decides whether to interpret a kernel as it is imported, so all are imported together.
    for module in pkgutil.walk_packages(octavo_kernels.__path__, "octavo_kernels."):
        if ".reference." in module.name:
            import_module(module.name.replace(".reference.", "."))
    return Kernels(
        sequences.gather_inputs,
        matvec.linear,
        quantized.quantized_linear,
        norm.add_rms_norm,
        rope_kv.rope_and_write_kv,
        attention.bind_attention,
        activation.gated_silu,
        activation.gated_gelu,
        activation.soft_cap,
        lora.bind_lora,
        masks.apply_masks,
        cutoffs.find_cutoffs,
        sampling.sample,
        sequences.advance_sequences,
        trees.trace_branches,
        trees.accept_drafts,
        trees.compact_kv,
        ngrams.continue_ngrams,
        is_triton=True,
    )
