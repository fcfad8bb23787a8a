"""Finds an adapter's vectors in the pages of a `LoraPool`."""

import triton
import triton.language as tl

# Vectors start at multiples of this many elements.
UNIT = tl.constexpr(16)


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
    pages = tl.load(page_table_ptr + indices, mask=is_used, other=0).to(tl.int64)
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
