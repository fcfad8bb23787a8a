"""What warp-specialised Gluon kernels use to hand tiles from one group of warps to another."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma


def _first_of(owner: object, *names: str) -> Any:
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


# These were renamed after Triton 3.6.
tma_load = _first_of(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first_of(tma, "async_store", "async_copy_shared_to_global")
async_load = _first_of(async_copy, "async_load", "async_copy_global_to_shared")
sync_warps = _first_of(gl, "barrier", "thread_barrier")
reinterpret = _first_of(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


class Ring(NamedTuple):
    """A ring of stages in shared memory. Item n passes through stage n modulo their number."""

    stages: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # a barrier for each stage, which its producers arrive at
    empty: gl.shared_memory_descriptor  # a barrier for each stage, which its consumers arrive at


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def make_ring(
    stages: gl.shared_memory_descriptor, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr
) -> Ring:
    """A partition counts as one arrival, except that each thread of an `async_load` counts."""
    COUNT: gl.constexpr = stages.shape[0]
    return Ring(stages, _barriers(COUNT, PRODUCERS), _barriers(COUNT, CONSUMERS))


@gluon.jit
def wait_until_empty(ring: Ring, item: gl.tensor) -> gl.tensor:
    """Waits until a producer may write the item, and returns its stage's number."""
    COUNT: gl.constexpr = ring.stages.shape[0]
    mbarrier.wait(ring.empty.index(item % COUNT), (item // COUNT & 1) ^ 1)
    return item % COUNT


@gluon.jit
def wait_until_full(ring: Ring, item: gl.tensor) -> Any:
    """Waits until a consumer may read the item, and returns its stage."""
    COUNT: gl.constexpr = ring.stages.shape[0]
    mbarrier.wait(ring.full.index(item % COUNT), item // COUNT & 1)
    return ring.stages.index(item % COUNT)


@gluon.jit
def release_together(ring: Ring, item: gl.tensor) -> None:
    """Tells the producers that all of this partition's warps have finished with the item."""
    # Triton 3.6 may leave out this barrier, and one warp would then arrive for all of them.
    sync_warps()
    mbarrier.arrive(ring.empty.index(item % ring.stages.shape[0]))
