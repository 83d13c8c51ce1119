"""Plans as kernels see them: a named tuple is laid out once as 64-bit words, and its fields are read in place.

A field is an int, a bool, a float, a `Table`, another named tuple or a list of those. However large the plan, it
crosses from Python to a kernel, and from one kernel function to the next, as a single pointer.
"""

import functools
import itertools
import operator
import struct
import typing
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import register_model

from numkern.kernels.compiler.simd.pointer import TABLE, Table, pointer_to
from numkern.kernels.compiler.simd.primitive import WORD, Code, Value, primitive
from numkern.kernels.compiler.simd.vector import RegisterModel, RegisterType
from numkern.kernels.core.sizes import Size
from numkern.kernels.core.sizes.words import AnyWords, joined, words_of

_FIELD_TYPES = {int: types.int64, bool: types.boolean, float: types.float64, Table: TABLE}


class RecordType(RegisterType):
    llvm = WORD.as_pointer()

    def __init__(self, record: type) -> None:
        self._record = record
        self.fields: dict[str, tuple[Any, int]] = {}  # name: (type, position)
        self.words = 0
        for name, annotation in record.__annotations__.items():
            kind = _field_type(annotation)
            self.fields[name] = kind, self.words
            self.words += (
                kind.words if isinstance(kind, RecordType) else 2 if kind == TABLE or isinstance(kind, _ListType) else 1
            )
        self.is_plain = set(record.__annotations__.values()) <= {int, bool}
        super().__init__(f"record({record.__module__}.{record.__qualname__})")

    @property
    def key(self) -> type:
        """Numba takes types with equal keys for one, and a class that is defined again keeps its name."""
        return self._record


record_type: Callable[[type], RecordType] = functools.cache(RecordType)
register_model(RecordType)(RegisterModel)


class _ListType(RegisterType):
    """It points to the number of its records, which the distance to each follows."""

    llvm = WORD.as_pointer()

    def __init__(self, record: RecordType) -> None:
        self.record = record
        super().__init__(f"list({record})")

    @property
    def key(self) -> RecordType:
        return self.record


register_model(_ListType)(RegisterModel)
primitive(types.int64, implements=len, operands=(_ListType,))(lambda code, records: code.builder.load(records.llvm))


@primitive(lambda records, _: records.record, implements=operator.getitem, operands=(_ListType, types.Integer))
def _record_at(code: Code, records: Value, index: Value) -> Any:
    builder = code.builder
    distance = builder.load(builder.gep(records.llvm, [builder.add(code.integer(index), WORD(1))]))
    return builder.gep(records.llvm, [distance])


def _field_type(annotation: Any) -> Any:
    if typing.get_origin(annotation) is list:
        return _ListType(record_type(*typing.get_args(annotation)))
    return _FIELD_TYPES.get(annotation) or record_type(annotation)


def _listed(records: list[Any]) -> AnyWords:
    laid = list(map(lay_out, records))
    starts = list(itertools.accumulate([1 + len(laid), *map(len, laid)]))[:-1]
    return joined([words_of([len(laid), *starts]), *laid])


def lay_out(record: Any) -> Any:
    """The words of a named tuple. A table's two are the distance to its entries, which come last, and their number.

    They are an array, or `Words` if some are sizes.
    """
    words: list[Any] = []
    tables: list[tuple[int, AnyWords]] = []

    def append(record: Any) -> None:
        kind = record_type(type(record))
        if kind.is_plain:
            words.extend(record)
            return
        for value, (field, _) in zip(record, kind.fields.values(), strict=True):
            if field is types.int64 or field is types.boolean:
                words.append(value)
            elif field is types.float64:
                words.append(1.0 * value if type(value) is Size else struct.unpack("q", struct.pack("d", value))[0])
            elif field is TABLE or type(field) is _ListType:
                tables.append((len(words), words_of(value) if field is TABLE else _listed(value)))
                words.extend((0, 0))
            else:
                append(value)

    append(record)
    end = len(words)
    for position, entries in tables:
        words[position : position + 2] = end - position, entries.size
        end += entries.size
    return joined([words_of(words), *(entries for _, entries in tables)])


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return record.fields[name][0] if name in record.fields else None


@lower_getattr_generic(RecordType)
def _read_field(context: Any, builder: Any, record: RecordType, base: Any, name: str) -> Any:
    kind, position = record.fields[name]
    field = builder.gep(base, [WORD(position)])

    def word(index: int) -> Any:
        value = builder.load(builder.gep(field, [WORD(index)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it may leave loops
        return value

    if isinstance(kind, RecordType):
        return field
    if isinstance(kind, _ListType):
        return builder.gep(field, [word(0)])
    if kind == TABLE:
        return pointer_to(Code(context, builder), builder.gep(field, [word(0)]), builder.mul(word(1), WORD(8)))
    if kind == types.boolean:
        return builder.icmp_signed("!=", word(0), WORD(0))
    return builder.bitcast(word(0), ir.DoubleType()) if kind == types.float64 else word(0)
