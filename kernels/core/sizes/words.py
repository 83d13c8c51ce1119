"""The 64-bit words of plans and tapes, where some follow from sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.kernels.core.sizes.size import Size, example

_ONE = np.ones(1, np.int64)
_LEAST_ROOM = 512


class Addend(NamedTuple):
    """The words from `position` on grow by the size times the factors. A float takes its word's place instead."""

    position: int
    size: Size
    factors: np.ndarray = _ONE


class Words:
    """A table that depends on sizes."""

    def __init__(self, fixed: np.ndarray, addends: list[Addend]) -> None:
        self.fixed = fixed
        self.addends = addends
        self.size = fixed.size
        self.nbytes = fixed.nbytes

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        for addend in self.addends:
            addend.size.pinned()
        return self.in_example()

    def in_example(self) -> np.ndarray:
        words = self.fixed.copy()
        for position, size, factors in self.addends:
            if type(size.value) is float:
                words.view(np.float64)[position] = size.value
            else:
                words[position : position + factors.size] += size.value * factors
        return words


AnyWords = np.ndarray | Words


def words_of(numbers: Any) -> Any:
    """Takes an array of any shape, or a flat list in which there may be sizes."""
    if type(numbers) is Words:
        return numbers
    if not isinstance(numbers, list | tuple) or Size not in map(type, numbers):
        return np.asarray(numbers, np.int64).ravel()
    addends = [Addend(position, each) for position, each in enumerate(numbers) if type(each) is Size]
    return Words(np.array([0 if type(each) is Size else each for each in numbers], np.int64), addends)


def joined(parts: Sequence[AnyWords]) -> AnyWords:
    arrays, addends, start = [], [], 0
    for part in parts:
        if isinstance(part, Words):
            addends += [Addend(start + position, size, factors) for position, size, factors in part.addends]
        arrays.append(part.fixed if isinstance(part, Words) else part)
        start += part.size
    return Words(np.concatenate(arrays), addends) if addends else np.concatenate(arrays)


def offsets_of(indices: Sequence[np.ndarray], steps: Sequence[int]) -> Any:
    """Returns the flat table of `sum(index * step)`. The indices broadcast, and the steps may be sizes."""
    pairs = list(zip(indices, steps, strict=True))
    fixed = np.ravel(sum(index * (0 if type(step) is Size else step) for index, step in pairs))
    if Size not in map(type, steps):
        return fixed
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    varying: list[Any] = [(index, step) for index, step in pairs if type(step) is Size and index.any()]
    return Words(fixed, [Addend(0, step, np.broadcast_to(index, shape).ravel()) for index, step in varying])


def room_for(count: int) -> int:
    """Returns the entries to give a table of which `count` are used. For a size there are some to spare."""
    if type(count) is not Size:
        return count
    room = max(_LEAST_ROOM, 4 * example(count))
    return room if count <= room else count


def ramp(count: int, step: int = 1) -> Any:
    """Returns a table that starts with so many multiples of the step."""
    return offsets_of([np.arange(room_for(count))], [step])
