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


@cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """Options for a kernel's launch."""
    is_able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"launch_pdl": True} if is_able else {}


@triton.jit
def await_inputs() -> None:
    """Also lets the next kernel start. A second call costs nothing."""
    if cuda_capability_geq(9):
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def await_inputs_alone() -> None:
    """For a long kernel, which the next would crowd. It calls `launch_dependents_if` later."""
    if cuda_capability_geq(9):
        cuda.gdc_wait()


@triton.jit
def await_in_first_program() -> None:
    """For a kernel whose programs may all find no work. The rest leave their places at once."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        await_inputs()


@triton.jit
def launch_dependents_if(condition: tl.tensor) -> None:
    """For a loop, which a branch would keep Triton from pipelining."""
    if cuda_capability_geq(9):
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
    """Asks for 128 bytes from each, which lie on 16, to come into the L2 cache."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], 128;",
            "=r,l",
            [ptrs],
            tl.int32,
            is_pure=False,
            pack=1,
        )
