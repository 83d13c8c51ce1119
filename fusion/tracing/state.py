"""What a frozen function's trace depends on beside its arguments, and whether the function itself changes that.

A call checks that every variable, attribute and container within the function's reach still holds the same objects.
It does not read the elements of arrays, which are what `freeze=True` takes a snapshot of.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from numkern.dispatch.arrays import device_of
from numkern.fusion.tracing.contents import are_equal, checksum, shared_snapshot
from numkern.fusion.tracing.randomness import stays_put
from numkern.fusion.tracing.reach import Reach
from numkern.fusion.tracing.watches import is_mapped
from numkern.kernels.core.specs import compact

_VALUES = (int, float, complex, str, bytes, range, np.generic)
_MOST_COPIED_BYTES = 256 << 20  # of the arrays within reach, to see whether the function writes into them
_ENTRY_BYTES = 300  # the Python objects that one check takes, roughly


class State:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        numbers = [
            (name, array.tobytes) for name, array in reach.arrays if type(array) is np.ndarray and not array.ndim
        ]
        self._variables = [(name, read, read()) for name, read in (*reach.variables, *numbers)]
        self._collections = [(name, items, tuple(items)) for name, items in reach.collections]
        self._weights: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}  # by the memory, which they keep alive
        self.copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by place in `reach.arrays`
        checks = len(self._variables) + len(self._collections) + len(reach.arrays)
        self.nbytes = _ENTRY_BYTES * checks + 8 * sum(len(items) for _, items in reach.collections)

    def take_copies(self, earlier: "State") -> None:
        """Takes over those of the arrays that both can reach, which spares a new shape one reading of them."""
        known = {id(array): earlier.copies.get(place) for place, (_, array) in enumerate(earlier.reach.arrays)}
        for place, (_, array) in enumerate(self.reach.arrays):
            copy = known.get(id(array))
            if copy is not None and (copy.shape, copy.dtype) == (array.shape, array.dtype):
                self.copies[place] = copy

    def add_weights(self, trained: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """These arrays may well be updated in place, so each call compares them with their copies."""
        outside = {
            (id(copy), device_of(array).address(array)): (array, copy)
            for array, copy in trained
            if self.reach.may_hold(array)
        }
        self._weights = self._weights | outside

    def change(self) -> str | None:
        """Returns the name of something that is no longer as it was, or None."""
        for name, read, old in self._variables:
            if read() is not old and not _are_alike(read(), old):
                return name
        for name, items, olds in self._collections:
            if len(items) != len(olds) or not (all(map(operator.is_, items, olds)) or _are_alike(tuple(items), olds)):
                return name
        if self._weights and not all(are_equal(*pair) for pair in self._weights.values()):
            return "an array of weights"
        return None


def _are_alike(a: Any, b: Any) -> bool:
    """An equal number or string will do for the same one, but 1.0 will not do for 1, nor -0.0 for 0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_are_alike, a, b))
    if isinstance(a, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return type(a) in _VALUES and (repr(a) == repr(b) if type(a) in (float, complex) else a == b)


class SideEffects:
    """It is made before the function is traced, and tells afterwards what the function has changed.

    If it `may_err`, it takes the arrays to be as an earlier trace left them, which saves reading them once. A change
    that the user has made since then passes for the function's, and costs one more trace.
    """

    def __init__(self, state: State, *, may_err: bool = False) -> None:
        self._state = state
        self._checks = [(name, stays_put(generator)) for name, generator in state.reach.generators]
        room = _MOST_COPIED_BYTES
        for place, (name, array) in enumerate(state.reach.arrays):
            if is_mapped(array):
                if array.flags.writeable:
                    self._checks.append((name, _keeps_its_checksum(array)))
                continue
            if not array.nbytes:
                continue
            room -= compact(array).nbytes
            if room < 0 and isinstance(array, np.ndarray):
                self._checks.append((name, _keeps_its_checksum(array)))
                continue
            # The copy is the one that the trace goes on to use, so it costs little.
            copy = state.copies.get(place) if may_err else None
            copy = state.copies[place] = shared_snapshot(array) if copy is None else copy
            self._checks.append((name, functools.partial(are_equal, array, copy)))

    def change(self) -> str | None:
        changed = self._state.change() or next((name for name, holds in self._checks if not holds()), None)
        if changed:
            self._state.copies.clear()
        return changed


def _keeps_its_checksum(array: np.ndarray) -> Callable[[], bool]:
    before = checksum(array)
    return lambda: checksum(array) == before
