"""Finds an adapter's vectors in the pages of a `LoraPool`, and a module's place in its layer."""

import triton
import triton.language as tl

# Vectors start at multiples of this many elements.
UNIT = tl.constexpr(16)


@triton.jit
def load_index(ptrs: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Loads from a table that leads to the weights, and keeps it in the L2 cache for next time."""
    return tl.load(ptrs, mask, other, eviction_policy="evict_last")


@triton.jit
def vector_units(
    page_table_ptr: tl.tensor,
    numbers: tl.tensor,
    is_used: tl.tensor,
    width: tl.tensor,
    PAGE_ELEMENTS: tl.constexpr,
) -> tl.tensor:
    """Returns where each numbered vector starts in the pool, in units of UNIT elements."""
    # Unsigned division takes fewer instructions.
    length = tl.cast(width + (UNIT - 1), tl.uint32) // UNIT
    per_page = PAGE_ELEMENTS // UNIT // length
    indices = numbers.to(tl.uint32) // per_page
    pages = load_index(page_table_ptr + indices, is_used, 0).to(tl.int64)
    within = (numbers.to(tl.uint32) - indices * per_page) * length
    return pages * (PAGE_ELEMENTS // UNIT) + within.to(tl.int64)


@triton.jit
def vector_offsets(
    page_table_ptr: tl.tensor,
    numbers: tl.tensor,
    is_used: tl.tensor,
    width: tl.tensor,
    PAGE_ELEMENTS: tl.constexpr,
) -> tl.tensor:
    return vector_units(page_table_ptr, numbers, is_used, width, PAGE_ELEMENTS) * UNIT


@triton.jit
def load_entry(
    directory_ptr: tl.tensor, slot: tl.tensor, module: tl.tensor, MODULES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a module's four words in the directory. A negative slot has no rank and no gains."""
    ptr, is_used = directory_ptr + (slot * MODULES + module) * 4, slot >= 0
    rank, first_a = load_index(ptr, is_used, 0), load_index(ptr + 1, is_used, 0)
    return rank, first_a, load_index(ptr + 2, is_used, 0), load_index(ptr + 3, is_used, -1)


@triton.jit
def find_outputs(
    widths: tl.tuple, program: tl.tensor, run_outputs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Finds a program's outputs, where each of a layer's parts is cut into runs.

    Returns the layer's width, the part, its first column and width, and the run's start within it.
    """
    total, part, part_start, width = widths[0], 0, 0, widths[0]
    for later in tl.static_range(1, len(widths)):
        if program * run_outputs >= width:
            program -= (width + run_outputs - 1) // run_outputs
            part, part_start, width = later, total, widths[later]
        total += widths[later]
    return total, part, part_start, width, program * run_outputs
