"""Every operation's two versions, by name, so that a test can run both on one device."""

import pkgutil
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import octavo_kernels


@cache
def operations():
    packages = (it.name for it in pkgutil.iter_modules(octavo_kernels.__path__) if it.ispkg)
    return {
        name: value
        for package in packages
        for name, value in vars(import_module(f"octavo_kernels.{package}")).items()
        if hasattr(value, "__wrapped__")
    }


@cache
def references():
    return SimpleNamespace(**{name: it.__wrapped__ for name, it in operations().items()})


@cache
def launchers():
    """Triton decides whether to interpret a kernel as it is imported, so this imports them all."""
    return SimpleNamespace(
        **{
            name: getattr(import_module(it.__module__.replace(".reference.", ".")), name)
            for name, it in operations().items()
        }
    )
