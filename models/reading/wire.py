"""Reads a file's large initializers straight into arrays, and leaves the rest of it to protobuf.

Protobuf would copy each weight three times: from the file, into its message, and out again. This module knows only how
fields are framed. It judges nothing, so a file that it cannot follow goes to protobuf whole.
"""

import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from numkern.kernels.core.specs import read_only

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5  # the lowest three bits of a field's tag
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | _SIZED for number in (7, 5, 9))  # of a model, a graph and a tensor
_FEWEST_BYTES = 16 << 10  # protobuf copies a smaller tensor in less time than Python takes to find its data
_MOST_FIELDS = 64  # a tensor with more has a field for each of its values


class Parts(NamedTuple):
    model: bytes  # serialised, without the raw data
    raw_data: dict[int, np.ndarray]  # read-only bytes, by the tensor's place among the main graph's initializers


class _Field(NamedTuple):
    """Its positions count from the start of the file."""

    tag: int
    start: int
    contents: int
    end: int


class _FramingError(Exception):
    pass


def parts_of(file: BinaryIO) -> Parts:
    if not file.seekable():
        return Parts(file.read(), {})
    try:
        return _Splitter(file).parts()
    except _FramingError:
        file.seek(0)
        return Parts(file.read(), {})


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _framed(tag: int, contents: bytes) -> bytes:
    return _varint(tag) + _varint(len(contents)) + contents


class _Splitter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places = itertools.count()  # a graph may come in several fields, which protobuf merges
        self._raw_data: dict[int, np.ndarray] = {}

    def parts(self) -> Parts:
        pieces = []
        for field in self._fields(0, self._file.seek(0, io.SEEK_END)):
            pieces.append(self._graph(field) if field.tag == _GRAPH else self._whole(field))
        return Parts(b"".join(pieces), self._raw_data)

    def _graph(self, graph: _Field) -> bytes:
        pieces = []
        for field in self._fields(graph.contents, graph.end):
            pieces.append(self._initializer(field) if field.tag == _INITIALIZER else self._whole(field))
        return _framed(_GRAPH, b"".join(pieces))

    def _initializer(self, tensor: _Field) -> bytes:
        place = next(self._places)
        if tensor.end - tensor.contents < _FEWEST_BYTES:
            return self._whole(tensor)
        fields = list(itertools.islice(self._fields(tensor.contents, tensor.end), _MOST_FIELDS))
        raw = [field for field in fields if field.tag == _RAW_DATA]
        if len(raw) != 1 or fields[-1].end != tensor.end:
            return self._whole(tensor)
        self._raw_data[place] = self._array(raw[0])
        return _framed(_INITIALIZER, b"".join(self._whole(field) for field in fields if field.tag != _RAW_DATA))

    def _fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            self._file.seek(start)
            tag = self._number()
            size = self._size_of_contents(tag & 7)
            contents = self._file.tell()
            if contents + size > end:
                raise _FramingError
            yield _Field(tag, start, contents, contents + size)
            start = contents + size

    def _size_of_contents(self, kind: int) -> int:
        """It reads what stands between the tag and the contents. That is all of a varint, which so has none."""
        if kind == _SIZED:
            return self._number()
        if kind == _VARINT:
            self._number()
            return 0
        if kind in (_FIXED32, _FIXED64):
            return 4 if kind == _FIXED32 else 8
        raise _FramingError

    def _number(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            digit = self._file.read(1)
            if not digit:
                break
            number |= (digit[0] & 0x7F) << shift
            if digit[0] < 0x80:
                return number
        raise _FramingError

    def _whole(self, field: _Field) -> bytes:
        self._file.seek(field.start)
        return self._file.read(field.end - field.start)

    def _array(self, field: _Field) -> np.ndarray:
        array = np.empty(field.end - field.contents, np.uint8)
        self._file.seek(field.contents)
        if self._file.readinto(array) != array.size:  # type: ignore[attr-defined]
            raise _FramingError  # the file has shrunk meanwhile
        return read_only(array)
