"""Spares Triton's interpreter the work that has no effect, which is most of its time."""

import dataclasses
import functools

import numpy as np

# As a sitecustomize.py, it reaches workers that start in the usual way.
TRIM_IN_WORKERS = f"""
import runpy, sys

if sys.orig_argv[-1].endswith(("gpu_worker", "rigged_worker.py")):
    runpy.run_path({__file__!r})["trim_interpreter"]()
"""


def trim_interpreter():
    import triton
    from triton.runtime import interpreter

    # These are its internals, so another version is left slow and sound.
    if not triton.__version__.startswith("3.9."):
        return

    # It redoes integer arithmetic in 64 bits to find overflows, and only reports them in debug.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It calls Python for each element of a reduction by XOR, of which `tl.sort` is made.
    reduce_slowly = interpreter.ReduceOps.generic_reduce

    def reduce(self, tensors):
        if self.combine_fn is not triton.language.standard._xor_combine:
            return reduce_slowly(self, tensors)
        data = np.bitwise_xor.reduce(tensors[0].handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(data, tensors[0].dtype)

    interpreter.ReduceOps.generic_reduce = reduce

    # Every call of a device function patches the whole language, which only a launch's end undoes.
    patch_once, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*arguments, **options):
        patch_once.cache_clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
