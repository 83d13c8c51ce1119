"""A routine for each family of functions. It applies one of them to whole vectors, as far as a count of values."""

from collections.abc import Callable

import numpy as np

from numkern.kernels.compiler.simd import Floats, Vector, inline, lanes, load, one_of, store
from numkern.kernels.compiler.translation import operands_of, padded
from numkern.kernels.mapreduce.functions import FAMILIES, Family
from numkern.kernels.runtime.cpu.routines import Routine


def _looped(given: Callable[..., Vector]) -> Callable[..., None]:
    function = inline(padded(inline(given) if given.__name__ == "<lambda>" else given, operands_of(given)))

    @inline
    def loop(y: Floats, a: Floats, b: Floats, c: Floats, count: int) -> None:
        for i in range(0, count, lanes(y)):
            store(y + i, function(load(a + i), load(b + i), load(c + i)))

    return loop


def _routine(name: str, family: Family) -> Routine:
    execute = one_of([_looped(function) for function in family.values()])

    def apply(number: int, y: Floats, a: Floats, b: Floats, c: Floats, count: int) -> None:
        execute(number, y, a, b, c, count)

    apply.__name__ = f"chain_{name}"
    return Routine(apply)


_ROUTINES = {name: _routine(name, family) for name, family in FAMILIES.items()}
_PLACES = {function: (name, i) for name, family in FAMILIES.items() for i, function in enumerate(family)}


def cell_and_number(function: str, dtype: np.dtype) -> tuple[int, int]:
    family, number = _PLACES[function]
    return _ROUTINES[family].cell(dtype), number


def cycles_of(function: str) -> float:
    """For one value, roughly."""
    return {"arithmetic": 0.2, "integers": 0.2, "rounding": 0.5, "exponentials": 1.0}.get(_PLACES[function][0], 4.0)
