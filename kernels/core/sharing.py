"""Frozen weights have many forms: copied, folded, packed. Each is made once, however many programs hold it."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from numkern.kernels.core.specs import read_only

_made: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def made_once(key: Hashable, sources: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
    """The array for this key, while anything still holds it.

    The key may name the `sources` by their ids or addresses, since they never change and live as long as the array.
    """
    array = _made.get(key)
    if array is None:
        array = read_only(make())
        weakref.finalize(array, _let_go, sources).atexit = False
        _made[key] = array  # last, so that Ctrl-C cannot leave a key whose sources may die
    return array


def _let_go(sources: Any) -> None:
    pass


def owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base  # type: ignore[assignment]
    return array


def holdings_of(arrays: Iterable[np.ndarray | None]) -> dict[int, int]:
    """The bytes of the memory that they keep alive, by the id of its owner."""
    return {id(owner): owner.nbytes for owner in (owner_of(array) for array in arrays if array is not None)}
