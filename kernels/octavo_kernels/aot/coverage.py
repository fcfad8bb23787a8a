"""Finds the package's Triton functions, and those that a set of kernels use."""

import ast
import pkgutil
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

from triton.runtime.jit import JITFunction

import octavo_kernels


def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}".removeprefix("octavo_kernels.")


def all_functions() -> set[str]:
    """Returns the name of each kernel and device function, in Triton or in Gluon."""
    modules = pkgutil.walk_packages(octavo_kernels.__path__, "octavo_kernels.")
    return {
        name_of(value)
        for module in modules
        if not module.name.endswith("__main__")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, JITFunction) and value.__module__ == module.name
    }


def functions_used_by(kernels: Iterable[Any]) -> set[str]:
    """Returns the names of the kernels, and of all device functions that their source leads to."""
    names, pending = set(), list(kernels)
    while pending:
        function = pending.pop()
        if name_of(function) not in names:
            names.add(name_of(function))
            pending += _mentioned_in(function)
    return names


def _mentioned_in(function: Any) -> Iterator[Any]:
    for node in ast.walk(function.parse()):
        match node:
            case ast.Name(name):
                value = function.__globals__.get(name)
            case ast.Attribute(ast.Name(module), name):
                value = getattr(function.__globals__.get(module), name, None)
            case _:
                continue
        if isinstance(value, JITFunction):
            yield value
