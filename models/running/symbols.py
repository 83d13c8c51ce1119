"""Says which numbers of a stage's inputs a template has symbols for: open axes, and integers that come from data.

The choice follows from the model and the inputs alone. So the template that a call gets computes as a new one would.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from numkern.dispatch.templates import require, symbol
from numkern.kernels.core.sizes import Size, Symbols
from numkern.kernels.core.specs import Spec
from numkern.onnx.limits import quoted
from numkern.onnx.operators.sized import sized
from numkern.onnx.operators.table import SEQUENCES
from numkern.onnx.reading.graph import Declared

_MOST_INTEGERS = 16  # in an array whose values are needed. A longer one is a table, and not some sizes.
_LARGEST = 1 << 31  # Beyond it, an integer only stands for "to the end".


def key_of(value: Any, by_value: bool) -> Hashable:
    if isinstance(value, SEQUENCES):
        return tuple([key_of(each, by_value) for each in value])
    if value is None:
        return None
    if by_value and value.dtype.hasobject:  # Its bytes are the strings' addresses.
        return value.shape, tuple(value.flat)
    return value.shape, value.dtype, value.tobytes() if by_value else value.strides


def _holds_sizes(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size <= _MOST_INTEGERS


def _nesting_of(value: Any) -> Hashable:
    if isinstance(value, SEQUENCES):
        return tuple(map(_nesting_of, value))
    return None if value is None else (value.ndim, value.dtype)


def kind_and_numbers(given: Sequence[Any], arrays: Sequence[Any], known: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """Takes a stage's inputs apart. `arrays` are those in `given`, which may have sequences."""
    kind, numbers = list(map(_nesting_of, given)), list[int]()
    for array in arrays:
        numbers += array.shape
        numbers += array.strides
    for value in known:
        if not _holds_sizes(value):
            kind.append(key_of(value, True))
            continue
        items = value.ravel().tolist()
        kind.append((value.shape, value.dtype, *[None if 0 <= each < _LARGEST else each for each in items]))
        numbers += [each for each in items if 0 <= each < _LARGEST]
    return tuple(kind), numbers


class Symbolising:
    """It must be asked in the order of `kind_and_numbers`."""

    def __init__(self, symbols: Symbols, declared: Mapping[str, Declared]) -> None:
        self._symbols = symbols
        self._declared = declared
        self._position = -1
        self._named: dict[str, list[Any]] = {}

    def _next(self) -> int:
        self._position += 1
        return self._position

    def _axis(self, size: int, declared: int | str | None, name: str) -> int:
        """Axes share a symbol only if the model gives them one name, so equal sizes alone confuse nothing."""
        position = self._next()
        if isinstance(declared, int):
            require(self._symbols, position, size, size)
            return size
        alike = self._named.setdefault(declared, []) if declared else []
        for other in alike[:1]:
            if require(self._symbols, position, size, other):
                return other
        alike.append(symbol(self._symbols, position, size, name))
        return alike[-1]

    def spec(self, name: str, array: Any) -> Spec:
        declared = self._declared.get(name)
        declared = declared if declared is not None and len(declared) == array.ndim else (None,) * array.ndim
        names = [f"{quoted(name)}.shape[{axis}]" for axis in range(array.ndim)]
        shape = tuple(map(self._axis, array.shape, declared, names))

        is_open, strides = Size in map(type, shape), []
        dense = Spec.dense(shape, array.dtype, Spec.of(array).memory_order())
        for axis, (stride, expected) in enumerate(zip(array.strides, dense.strides, strict=True)):
            position = self._next()
            if require(self._symbols, position, stride, expected):
                strides.append(expected)
            elif is_open:
                strides.append(symbol(self._symbols, position, stride, f"{quoted(name)}.strides[{axis}]"))
            else:
                require(self._symbols, position, stride, stride)
                strides.append(stride)
        return Spec(shape, tuple(strides), array.dtype)

    def known(self, name: str, value: Any) -> Any:
        if not _holds_sizes(value):
            return value
        items = value.ravel().tolist()
        for place, item in enumerate(items):
            if 0 <= item < _LARGEST:
                label = f"{quoted(name)}[{place}]" if value.ndim else quoted(name)
                items[place] = symbol(self._symbols, self._next(), item, label)
        return sized(items, value.dtype, value.shape)
