"""Finds and replaces the sizes inside specs and settings."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.kernels.core.sizes.size import Size
from numkern.kernels.core.sizes.terms import Term

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range})


class Sizeless:
    """A class whose objects never hold a size. One of any other class might, and would then keep the example's."""


def replaced(value: Any, change: Callable[[Size], Any]) -> Any:
    """Returns the value with each size changed. A class of ours that can hold sizes has a method `with_sizes`."""
    kind = type(value)
    if kind is Size:
        return change(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, tuple | list):
        items = [each if type(each) in _PLAIN else replaced(each, change) for each in value]
        return items if kind is list else tuple.__new__(kind, items)
    if isinstance(value, np.dtype | np.generic | numbers.Number | type | Sizeless):
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value
    if not hasattr(kind, "with_sizes"):
        raise TypeError(f"a {kind.__name__} may hold sizes that cannot be replaced")
    return value.with_sizes(lambda inner: replaced(inner, change))


def with_terms(value: Any, term_value: Callable[[Term], Any]) -> Any:
    """Returns the value for other terms: numbers, or sizes over other symbols."""

    def change(size: Size) -> Any:
        number = term_value(size.term)
        return number if size.scale == 1 and not size.offset else size.scale * number + size.offset

    return replaced(value, change)


def sizes_in(value: Any) -> list[Size]:
    found: list[Size] = []
    replaced(value, lambda size: found.append(size) or size)  # type: ignore[func-returns-value]
    return found
