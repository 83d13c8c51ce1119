"""Tells users' code, whose variables a trace depends on, from that of libraries, which works on what it is given."""

import functools
import sys
import types
from pathlib import PurePath
from typing import Any

_STANDARD = sys.stdlib_module_names | {"numkern", "numpy", "scipy", "numba", "cupy", "cupyx"}
_INSTALLED = {"site-packages", "dist-packages"}


@functools.lru_cache(1024)
def is_standard(module: str | None) -> bool:
    """Whether it is Python's own, ours or one that we build on. The benchmarks use numkern as any program does."""
    return module is not None and module.partition(".")[0] in _STANDARD and not module.startswith("numkern.benchmarks")


@functools.lru_cache(1024)
def is_library(module: str | None) -> bool:
    """An installed package is one too, unless it uses numkern itself."""
    if module is None or module.startswith("numkern."):
        return is_standard(module)
    return is_standard(module) or _is_installed_library(module.partition(".")[0])


@functools.lru_cache(1024)
def _is_installed_library(package: str) -> bool:
    modules = [vars(each) for name, each in list(sys.modules.items()) if name.partition(".")[0] == package and each]
    files = (each["__file__"] for each in modules if isinstance(each.get("__file__"), str))
    if _INSTALLED.isdisjoint(PurePath(next(files, "")).parts) or package == "__main__":
        return False
    return not any(_is_ours(value) for each in modules for value in list(each.values()))


def _is_ours(value: Any) -> bool:
    """It looks only at modules and functions, since other objects may run code when asked for an attribute."""
    kind = type(value)
    name = value.__name__ if kind is types.ModuleType else value.__module__ if kind is types.FunctionType else None
    return str(name).partition(".")[0] == "numkern"
