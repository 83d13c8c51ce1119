"""Steps that NumPy or CuPy does for a fused function as it would for a plain one, and printing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.kernels.core.conversions import assign, unflushed
from numkern.kernels.core.specs import Prepared, Spec, quietly, xp_of
from numkern.kernels.index import cpu
from numkern.kernels.runtime.cuda.launch import is_cupy


class LibrarySettings(NamedTuple):
    shape: tuple[int, ...]  # of the result
    dtype: np.dtype
    axis: Any = None


def _rule(x: Spec, out: Spec | None, settings: LibrarySettings) -> Outcome:
    return Outcome(result_spec(settings.shape, settings.dtype, out), settings)


def _by_library(name: str, compute: Callable[[Any, LibrarySettings], Any]) -> Op:
    op = Op(name, ("x",), _rule, contracts=True, public=False)
    op.add_reference(lambda settings: Prepared(quietly(lambda y, x: assign(y, compute(unflushed(x), settings)))))
    return op


def _last_positions(places: Any, settings: LibrarySettings) -> Any:
    """For each element of the result, the last position that names it, or -1."""
    xp = xp_of(places)
    found = xp.full(settings.shape, -1, settings.dtype)
    xp.maximum.at(found, places, xp.arange(len(places), dtype=settings.dtype))
    return found


def _order(x: Any, settings: LibrarySettings) -> Any:
    xp = xp_of(x)
    if xp is not np and x.dtype.kind == "f":  # CuPy's radix sort would put a NaN whose sign is set first
        x = xp.where(xp.isnan(x), x.dtype.type(np.nan), x)
    return xp.argsort(x, settings.axis, kind="stable")


ARGMAX = _by_library("argmax", lambda x, settings: x.argmax(settings.axis))
ARGMIN = _by_library("argmin", lambda x, settings: x.argmin(settings.axis))
ARGSORT = _by_library("argsort", _order)
PROD = _by_library("prod", lambda x, settings: x.prod(settings.axis, x.dtype))
LAST_POSITIONS = _by_library("last_positions", _last_positions)


def _long_integers(call: Call) -> str | None:
    return None if all(each and each.dtype == np.int64 for each in (*call.specs, *call.results)) else "needs int64"


def _prepare_last_positions(call: Call) -> Prepared:
    (places,), (y,) = call.specs, call.results
    assert places and y
    return cpu.prepare_last_positions(places, y)


LAST_POSITIONS.add(Kernel("simd", GENERAL, _prepare_last_positions, requires=(_long_integers,), device="cpu"))


class PrintSettings(NamedTuple):
    text: str
    words: tuple[str | None, ...]  # for each argument. An array's is None
    number: int  # among the trace's prints, so that no two are taken for one


def show(text: str, values: Any) -> None:
    try:
        line = text.format(*(each.get() if is_cupy(each) else each for each in values))
    except (LookupError, TypeError, ValueError) as error:
        fits = "a {} for each value, with a format such as {:.2f} only for single numbers"
        raise ValueError(f"debug_print: {text!r} must have {fits} ({error})") from None
    print(line, flush=True)


def _print(settings: PrintSettings, done: np.ndarray, *arrays: np.ndarray) -> None:
    given = iter(arrays)
    show(settings.text, [next(given) if word is None else word for word in settings.words])


def _print_rule(*arguments: Any) -> Outcome:
    *_, out, settings = arguments
    return Outcome(result_spec((), np.dtype(bool), out), settings)


# Its result has no meaning, but makes the step one that the program's outputs need.
PRINT = Op("debug_print", ("arrays",), _print_rule, variadic=True, verdicts=(Exception,), public=False)
PRINT.add(Kernel("print", GENERAL, lambda call: Prepared(lambda *arrays: _print(call.problem, *arrays))))
