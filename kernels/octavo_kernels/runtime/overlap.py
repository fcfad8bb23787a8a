"""Lets a kernel start while those before it still run, from Hopper on.

CUDA calls this programmatic dependent launch. A kernel launched with `early_launch` must call
`await_inputs` before it writes anything, or reads what another kernel of the step wrote. Until
then it may read weights and work lists. At least one of its programs must make that call, since
the next kernel waits for this one alone.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

from octavo_kernels.runtime.hardware import card_of


@cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """Returns the launch options that let a kernel start early, if the card can."""
    return {"launch_pdl": True} if card_of(device).capability >= 90 else {}


@triton.constexpr_function
def compiles_for_hopper() -> bool:
    return bool(cuda_capability_geq(9) and not cuda_capability_geq(10))


@triton.jit
def await_inputs() -> None:
    """Lets the next kernel start, and waits for the previous one. A second call costs nothing."""
    if cuda_capability_geq(9):
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def await_inputs_first() -> None:
    """Waits for the previous kernel, and only then lets the next one start.

    The next kernel may therefore read this one's inputs without waiting.
    """
    if cuda_capability_geq(9):
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def await_inputs_alone() -> None:
    """Waits for the previous kernel, but does not yet let the next one compete for the SMs.

    The next kernel starts when this one calls `launch_dependents_if`, or else when it ends.
    """
    if cuda_capability_geq(9):
        cuda.gdc_wait()


@triton.jit
def await_in_first_program() -> None:
    """Makes one program wait, in case all find no work. The others free their SMs at once."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        await_inputs()


@triton.jit
def launch_dependents_if(condition: tl.tensor) -> None:
    """Lets the next kernel start from inside a loop, where a branch would prevent pipelining.

    On Blackwell, Triton 3.6 to 3.8 cannot pipeline a loop that holds this instruction.
    """
    if compiles_for_hopper():
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents;}",
            "=r,r",
            [condition.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_lines(ptrs: tl.tensor) -> None:
    """Prefetches 128 bytes into the L2 cache from each pointer, which is aligned to 16 bytes."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], 128;",
            "=r,l",
            [ptrs],
            tl.int32,
            is_pure=False,
            pack=1,
        )
