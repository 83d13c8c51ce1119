"""Guards the arrays that a program reads in place, after the function has returned: arguments and mapped files.

Such an array must hold at each use what it holds in the end. Mostly the function has no way to change it, and then
nothing needs checking. Otherwise every use compares all of its elements.
"""

import functools
import os
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from numkern.fusion.graph.nodes import Source, Value, current_source
from numkern.fusion.graph.views import View
from numkern.fusion.tracing.contents import SMALL_BYTES, are_equal, checksum, snapshot
from numkern.fusion.tracing.memory import is_locked, mapping_of
from numkern.fusion.tracing.reach import Reach
from numkern.kernels.core.devices import CPU
from numkern.kernels.core.specs import Spec

Watch = Callable[[Value], None]  # is called with the array, or the view of it, that is being used

_MOST_COPIED_BYTES = 256 << 10  # of an array that could be read in place
_MAPPING = frozenset({"memmap", "open_memmap", "mmap", "mmap_mode", "load"})  # code that may map a file itself
# A search only spares copies, so it gives up once it has taken about as long as they would.
_FEWEST_SEARCHED, _BYTES_PER_OBJECT = 128, 8 << 10
_WAITING_BYTES = 64 << 20  # on a GPU, to compare a copy is to wait for all queued work
_TICK_SECONDS = 0.02  # the clock that dates files may stand still for this long


def is_mapped(array: np.ndarray) -> bool:
    """Whether it is a file that may not fit in memory."""
    return array.nbytes > _MOST_COPIED_BYTES and mapping_of(array) is not None


class Watches:
    def __init__(self) -> None:
        self.search: Callable[[int], Reach] | None = None  # through so many objects that the function can get at
        self._reach: Reach | None = None
        self._bytes = self._searched = 0  # of the arrays that were asked about, and the objects that they paid for
        self._checks: list[tuple[Callable[[], bool], np.ndarray, Source]] = []
        self._checksums: dict[Hashable, int] = {}  # by address, which stays the array's while a check holds it

    def _is_exposed(self, array: np.ndarray) -> bool:
        """Whether the function may have a way to change it."""
        if self.search is None:
            return True
        self._bytes += array.nbytes if isinstance(array, np.ndarray) else max(array.nbytes, _WAITING_BYTES)
        affordable = _FEWEST_SEARCHED + self._bytes // _BYTES_PER_OBJECT
        if self._reach is None or (self._reach.has_given_up and affordable > 4 * self._searched):
            self._reach, self._searched = self.search(affordable), affordable
        may_map_again = is_mapped(array) and not self._reach.names.isdisjoint(_MAPPING)
        return may_map_again or self._reach.may_write(array)

    def is_constant(self, array: np.ndarray) -> bool:
        """Whether a captured array is worth reading in place, and nothing in the function can change it."""
        return array.nbytes > _MOST_COPIED_BYTES and is_locked(array) and not self._is_exposed(array)

    def of_argument(self, array: np.ndarray, whole: Value) -> Watch | None:
        """Returns what each use must call, if anything. `whole` stands for the array."""
        source = whole.node.source
        if isinstance(array, np.ndarray) and array.nbytes <= SMALL_BYTES:  # to compare it is quicker than to search
            before = array.tobytes()
            self._checks.append((lambda: array.tobytes() == before, array, source))
            return lambda _: None if array.tobytes() == before else _refuse(array, current_source())
        if is_mapped(array):
            return self.of_file(array, whole)
        if not self._is_exposed(array):
            return None
        copy = snapshot(array)
        self._checks.append((functools.partial(are_equal, array, copy), array, source))
        return beside_copy(array, copy, whole)

    def of_file(self, array: np.ndarray, whole: Value) -> Watch | None:
        """A write through a mapping need not change the file's date, but any other write does."""
        path = getattr(mapping_of(array), "filename", None)
        if path is None or not os.path.exists(path) or self._is_exposed(array):
            return lambda used: self._note_checksum(*_seen_as(used, whole, array))
        date = _date_of(path)
        if 0 <= time.time() - date / 1e9 < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS)
        self._checks.append((lambda: _date_of(path) == date, array, current_source()))
        return None

    def _note_checksum(self, part: np.ndarray) -> None:
        key, now = (CPU.address(part), part.shape, part.strides, part.dtype), checksum(part)
        if key not in self._checksums:
            self._checks.append((lambda: checksum(part) == now, part, current_source()))
        if self._checksums.setdefault(key, now) != now:
            _refuse(part, current_source())

    def finish(self) -> None:
        """Makes the last comparisons, once the function has returned."""
        checks, self._checks = self._checks, []
        self.search = self._reach = None
        for is_unchanged, array, source in checks:
            if not is_unchanged():
                _refuse(array, source)


def beside_copy(array: np.ndarray, copy: np.ndarray, whole: Value) -> Watch:
    """Returns a watch that compares the part that is used with that part of the copy."""

    def watch(used: Value) -> None:
        if not are_equal(*_seen_as(used, whole, array, copy)):
            _refuse(array, current_source())

    return watch


def _seen_as(used: Value, whole: Value, *arrays: np.ndarray) -> Sequence[np.ndarray]:
    """Returns the part of each array that `used` shows, or more of them if views alone do not lead there."""
    steps = []
    while used != whole:
        if not isinstance(used.node.op, View):
            return arrays
        steps.append(used.node)
        used = used.node.input(0)
    for step in reversed(steps):
        if any(step.op.of_spec(Spec.of(array), step.settings) is None for array in arrays):  # it would take a copy
            break
        arrays = tuple(step.op.of_array(array, step.settings) for array in arrays)
    return arrays


def _date_of(path: str) -> int:
    return os.stat(path).st_mtime_ns


def _refuse(array: np.ndarray, source: Source) -> None:
    raise TypeError(
        f"{source}: an array of shape {array.shape} that is used here changes before the function returns, but a "
        "fused function reads its arguments and mapped files only then; change a copy"
    )
