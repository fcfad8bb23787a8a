"""The residual addition and norm of a step in which adapters may have replaced the norm's weights.

A row that has no such adapter pays for one more word, so every step with adapters can use it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo_kernels.elementwise.norm import row_options
from octavo_kernels.lora.pages import load_entry, vector_offsets
from octavo_kernels.runtime.overlap import await_inputs
from octavo_kernels.runtime.tensors import NormChanges


@triton.jit(do_not_specialize=["module"])
def _adapted_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # only for LayerNorm
    out_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_tables_ptr: tl.tensor,
    directory_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    module: int,
    table_stride: int,
    eps: float,
    MODULES: tl.constexpr,
    PAGE_ELEMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    slot = tl.load(slots_ptr + tl.program_id(0))
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    await_inputs()
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
        total = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + offsets, total, mask=inside)
        x = total.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    out = x * weight
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    _, _, _, gain = load_entry(directory_ptr, slot, module, MODULES)
    if gain >= 0:
        table_ptr = page_tables_ptr + slot * table_stride
        at = vector_offsets(table_ptr, gain, True, WIDTH, PAGE_ELEMENTS)
        out += x * tl.load(pages_ptr + at + columns, inside, 0.0).to(tl.float32)
        if bias_ptr is not None:
            at = vector_offsets(table_ptr, gain + 1, True, WIDTH, PAGE_ELEMENTS)
            out += tl.load(pages_ptr + at + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets, out, mask=inside)


def add_adapted_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    changes: NormChanges,
) -> tuple[Tensor, Tensor]:
    pool, out = changes.pool, torch.empty_like(x)
    _adapted_norm_kernel[(len(x),)](
        x,
        residual,
        weight,
        bias,
        out,
        pool.pages,
        pool.page_tables,
        pool.directory,
        changes.adapter_slots,
        changes.module,
        pool.page_tables.stride(0),
        eps,
        pool.directory.shape[1],
        pool.pages.stride(0),
        **row_options(x),
    )
    return out, x if residual is None else residual
