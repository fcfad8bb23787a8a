"""Compiles kernels in parallel at start-up. Triton would compile each at its first launch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from octavo_kernels.runtime.sequences import INDEXING_KERNEL

_MAX_THREADS = 16


def precompile(
    warm_up: Callable[[], object], device: torch.device, num_cores: int = _MAX_THREADS
) -> None:
    """Compiles and loads all that `warm_up` launches. It must run on padding alone.

    Launches that need a compile are left out, so what it computes is garbage.
    """
    functions: dict[str, Any] = {}  # by variant

    def put_off(fn: Any, compile: dict[str, Any], **_: object) -> bool:
        if fn.jit_function is INDEXING_KERNEL:
            return False
        functions[compile["specialization_data"]] = fn.jit_function
        return True

    def build(variant: str) -> Any:
        torch.cuda.set_device(device)
        kernel = functions[variant].preload(variant)
        # This builds and caches the kernel's launcher, which takes a C compiler in older Tritons.
        # Those load every launcher under one module name, so a thread may get another thread's and
        # must not keep it.
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        return kernel

    triton.knobs.runtime.jit_cache_hook = put_off
    try:
        warm_up()
    finally:
        triton.knobs.runtime.jit_cache_hook = None
    # A function's key in Triton's disk cache depends on which functions got theirs before it. Left
    # to the threads, that order would vary, and the next start would compile some kernels again.
    for function in functions.values():
        _ = function.cache_key
    with ThreadPoolExecutor(min(num_cores, _MAX_THREADS), "compile") as threads:
        kernels = list(threads.map(build, functions))
    for kernel in kernels:
        _ = kernel.run  # Loads it.
