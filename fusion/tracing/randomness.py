"""Tells whether a function draws random numbers, which its trace would repeat."""

import contextlib
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy as np

_KINDS = {
    "numpy.random": ("Generator", "RandomState", "BitGenerator", "SeedSequence"),
    "cupy.random": ("Generator", "RandomState"),
    "random": ("Random",),
    "torch": ("Generator",),
}
# Code that uses one of these names may ask the operating system for a seed.
_SEEDING = frozenset(
    {"default_rng", "RandomState", "SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"}
    | {"Random", "SystemRandom", "urandom", "secrets", "uuid4"}
)


def is_random(value: Any) -> bool:
    """A random generator, or a module that is one."""
    modules = {name: sys.modules[name] for name in _KINDS if name in sys.modules}
    kinds = tuple(getattr(module, kind, ()) for name, module in modules.items() for kind in _KINDS[name])
    is_module = any(value is module for name, module in modules.items() if name.endswith("random"))
    return is_module or isinstance(value, kinds)


def stays_put(generator: Any) -> Callable[[], bool]:
    """Returns a test of that. One that does not show how far it has come, such as an iterator, always fails it."""
    before = _position_of(generator)
    return lambda: before is not None and _position_of(generator) == before


def _position_of(generator: Any) -> Any:
    library = type(generator).__module__.partition(".")[0]
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if not is_random(generator) or library not in ("numpy", "torch"):
        return None
    return pickle.dumps(generator) if library == "numpy" else generator.get_state().numpy().tobytes()


def _global_positions() -> dict[str, Any]:
    positions = {"np.random": pickle.dumps(np.random.get_state(legacy=False)), "random": random.getstate()}
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        positions["torch.random"] = _position_of(generator)
    return positions


@contextlib.contextmanager
def global_draws(names: Set[str]) -> Iterator[list[str]]:
    """Lists the global generators that are drawn from meanwhile, and the seeds that code with these names asks for."""
    drawn: list[str] = []
    before = _global_positions()
    with contextlib.nullcontext() if names.isdisjoint(_SEEDING) else _noting_seeds(drawn):
        yield drawn
    after = _global_positions()
    drawn += [f"the state of {name}" for name, position in before.items() if after[name] != position]


@contextlib.contextmanager
def _noting_seeds(drawn: list[str]) -> Iterator[None]:
    """Only a profiler sees the request. Another one must not be disturbed, so under it a request is assumed."""
    label = "the seed of a new generator"

    def note(frame: types.FrameType, event: str, function: Any) -> None:
        is_pythons = event == "call" and frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None
        if is_pythons or (event == "c_call" and function is os.urandom):
            drawn.append(label)

    if sys.getprofile():
        drawn.append(label)
        yield
        return
    try:
        sys.setprofile(note)
        yield
    finally:
        sys.setprofile(None)
