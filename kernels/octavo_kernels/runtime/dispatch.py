"""Chooses between an operation's Triton kernels and its PyTorch reference.

The reference `package/reference/module.py` and the Triton launcher `package/module.py` define a
function of the same name and signature. The reference's docstring is the contract for both.
"""

import os
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

# Triton 3.9 warns that its default, which the kernels were tuned with, will change.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def operation(reference: F, placed_by: str | None = None) -> F:
    """Returns a function that runs the version for the device of its first argument.

    If that argument is a group of tensors, `placed_by` names one of them. With TRITON_INTERPRET=1
    the CPU runs the kernels too, in Triton's interpreter.
    """
    is_on_cpu = attrgetter(f"{placed_by}.is_cpu" if placed_by else "is_cpu")
    launcher = None

    @wraps(reference)
    def dispatch(*arguments: Any, **keywords: Any) -> object:
        nonlocal launcher
        if is_on_cpu(arguments[0]) and os.environ.get("TRITON_INTERPRET") != "1":
            return reference(*arguments, **keywords)
        if launcher is None:
            # The import waits until now because Triton exists only on Linux.
            module = import_module(reference.__module__.replace(".reference.", "."))
            launcher = getattr(module, reference.__name__)
        return launcher(*arguments, **keywords)

    return cast(F, dispatch)
