"""Remembers which op a filter's arguments come to. On a small array, reading them takes longer than the filter."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from numkern.dispatch.call import dispatch
from numkern.dispatch.options import current
from numkern.dispatch.registry import Op
from numkern.kernels.filters.folding import may_be_too_long
from numkern.kernels.filters.problem import Stage

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_VALUES = 1 << 18  # No filter takes an array of this size in blocks.
_MOST_RECIPES = 256  # of each function
_SIMPLE = frozenset({bool, int, float, str, type(None)})


class _Call(NamedTuple):
    op: Op
    arrays: tuple[Any, ...]
    settings: Any
    result: Any


_calls: contextvars.ContextVar[list[_Call | None] | None] = contextvars.ContextVar("numkern filters", default=None)


def dispatched(op: Op, arrays: tuple[Any, ...], settings: Any, out: Any, stages: Iterable[Stage]) -> Any:
    """Calls the op, and shows the call to a function that is looking for its recipe."""
    result = dispatch(op, arrays, settings, out)
    if (calls := _calls.get()) is not None:
        calls.append(None if any(map(may_be_too_long, stages)) else _Call(op, arrays, settings, result))
    return result


def note_side_effect() -> None:
    """A recipe would not repeat it, so this call gets none."""
    if (calls := _calls.get()) is not None:
        calls.append(None)


def allows_any_kernel() -> bool:
    """Options that choose kernels may change which op a filter comes to."""
    options = current()
    return not (options.exclude or options.require)


def _are_simple(values: Iterable[Any]) -> bool:
    return all(type(each) in _SIMPLE or (type(each) is tuple and _are_simple(each)) for each in values)


def with_recipes(function: Function) -> Function:
    """It is for a filter that looks at a small input's rank and dtype alone.

    A call has a recipe if it has been one call of an op, on the input itself, whose result it has returned as it was.
    """
    recipes: dict[Hashable, tuple[Op, tuple[None, ...], Any] | None] = {}

    def first_call(key: Hashable, x: np.ndarray, args: Any, keywords: Any) -> Any:
        _calls.set(calls := list[_Call | None]())
        result = function(x, *args, **keywords)
        call = calls[0] if len(calls) == 1 else None
        if len(recipes) == _MOST_RECIPES:
            recipes.clear()
        recipes[key] = None
        if call and call.result is result and call.arrays[0] is x and all(each is None for each in call.arrays[1:]):
            recipes[key] = call.op, call.arrays[1:], call.settings
        return result

    @functools.wraps(function)
    def filtering(*args: Any, **keywords: Any) -> Any:
        x, rest = args[0] if args else None, args[1:]
        is_small = type(x) is np.ndarray and 0 < x.size <= _MOST_VALUES and allows_any_kernel()
        if not is_small or ((rest or keywords) and not _are_simple((*rest, *keywords.values()))):
            return function(*args, **keywords)
        key = (x.ndim, x.dtype, repr(rest), repr(keywords))  # type: ignore[union-attr]
        if recipe := recipes.get(key):
            op, others, settings = recipe
            return dispatch(op, (x, *others), settings)
        if key in recipes:
            return function(*args, **keywords)
        return contextvars.copy_context().run(first_call, key, x, rest, keywords)  # type: ignore[arg-type]

    return filtering  # type: ignore[return-value]
