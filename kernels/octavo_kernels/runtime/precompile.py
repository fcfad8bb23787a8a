"""Compiles kernels side by side. Triton would compile each as it is first launched."""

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
        # This caches its launcher, which takes a C compiler in older Tritons. They load all
        # launchers under one module's name, so a thread may get another's, and must not keep it.
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        return kernel

    triton.knobs.runtime.jit_cache_hook = put_off
    try:
        warm_up()
    finally:
        triton.knobs.runtime.jit_cache_hook = None
    with ThreadPoolExecutor(min(num_cores, _MAX_THREADS), "compile") as threads:
        kernels = list(threads.map(build, functions))
    for kernel in kernels:
        _ = kernel.run  # Loads it.
