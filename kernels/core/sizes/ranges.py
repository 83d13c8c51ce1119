"""Ranges whose ends may be sizes. Python's own would pin them."""

from collections.abc import Callable, Iterator
from typing import Any

from numkern.kernels.core.sizes.size import Size, pinned


class SizeRange:
    """It acts as a `range`. `len` can only give a plain number, so ask for its `length`."""

    __slots__ = ("count", "start", "step")

    def __init__(self, start: int, count: int, step: int) -> None:
        self.start = start
        self.count = count
        self.step = step

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step

    def with_sizes(self, change: Callable[[Any], Any]) -> range:
        return counted(change(self.start), change(self.count), self.step)

    def __len__(self) -> int:
        return pinned(self.count)

    def __bool__(self) -> bool:
        return self.count > 0

    def __iter__(self) -> Iterator[int]:
        return iter(self.with_sizes(pinned))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            inner = part_of(self.count, index)
            return counted(self.start + inner.start * self.step, length(inner), inner.step * self.step)
        if not -self.count <= index < self.count:
            raise IndexError("range object index out of range")
        return (self.stop if index < 0 else self.start) + index * self.step

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, range | SizeRange) or self.count != length(other):
            return False
        return not self or (self.start == other.start and (self.step == other.step or self.count == 1))

    def __hash__(self) -> int:
        return hash((self.start, self.count, self.step))

    def __repr__(self) -> str:
        return f"range({self.start}, {self.stop}, {self.step})"


def counted(start: int, count: int, step: int = 1) -> Any:
    """Returns the range of so many numbers."""
    if type(start) is Size or type(count) is Size:
        return SizeRange(start, count, pinned(step))
    return range(start, start + count * pinned(step), step)


def range_of(start: int, stop: int, step: int = 1) -> range:
    if Size not in (type(start), type(stop)):
        return range(start, stop, step)
    return counted(start, max(-((start - stop) // step), 0), step)


def whole(size: int) -> range:
    return counted(0, size)


def length(numbers: range | SizeRange) -> int:
    return numbers.count if isinstance(numbers, SizeRange) else len(numbers)


def part_of(size: int, part: slice) -> range:
    """Returns `range(size)[part]`."""
    if Size not in (type(size), type(part.start), type(part.stop)):
        return range(size)[part]
    step = slice(None, None, part.step).indices(0)[2]
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clipped(end: Any, default: int) -> int:
        if end is None:
            return default
        end = end if type(end) is Size else end.__index__()
        if end < 0:
            return end + size if end >= -size else lowest
        return min(end, highest)

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    return range_of(clipped(part.start, first), clipped(part.stop, last), step)
