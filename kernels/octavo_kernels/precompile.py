"""Compiles kernels side by side. Triton would compile each as it is first launched."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from octavo_kernels.sequences import INDEXING_KERNEL

_MAX_THREADS = 16


def precompile(rehearse: Callable[[], object], device: torch.device) -> None:
    """Compiles and loads all that `rehearse` launches. It must run on padding alone.

    Launches that need a compile are left out, so what it computes is garbage.
    """
    functions: dict[str, Any] = {}  # by variant

    def put_off(fn: Any, compile: dict[str, Any], **_: object) -> bool:
        if fn.jit_function is INDEXING_KERNEL:
            return False
        functions[compile["specialization_data"]] = fn.jit_function
        return True

    def load(variant: str) -> object:
        torch.cuda.set_device(device)
        # Asking for the launcher builds it, which takes a C compiler in older Tritons.
        return functions[variant].preload(variant).run

    triton.knobs.runtime.jit_cache_hook = put_off
    try:
        rehearse()
    finally:
        triton.knobs.runtime.jit_cache_hook = None
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "compile") as threads:
        list(threads.map(load, functions))
