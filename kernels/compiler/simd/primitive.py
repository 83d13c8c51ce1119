"""Defines operations of the kernel language by the LLVM instructions that they emit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

BYTE, I32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
ADDRESS = BYTE.as_pointer()
FINE, FAILED = I32(0), I32(-1)  # a function's status

Primitive = Callable[..., Any]


class Value(NamedTuple):
    """An argument of a primitive: its Numba type and its LLVM value."""

    type: Any
    llvm: Any


class Code(NamedTuple):
    """The place where a primitive writes its instructions."""

    context: Any
    builder: Any

    def cast(self, value: Value, target: Any) -> Any:
        return self.context.cast(self.builder, value.llvm, value.type, target)

    def integer(self, value: Value) -> Any:
        return self.cast(value, types.int64)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        """Call an LLVM intrinsic or a C function."""
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def fail_if(self, condition: Any) -> None:
        """Each function has one block for that, since one for each check would take far longer to compile."""
        function = self.builder.function
        if not hasattr(function, "failure"):
            function.failure = function.append_basic_block()
            self.context.call_conv.return_user_exc(ir.IRBuilder(function.failure), IndexError)
        fine = function.append_basic_block()
        self.builder.cbranch(condition, function.failure, fine).set_weights([1, 99])
        self.builder.position_at_end(fine)


class Meaning(NamedTuple):
    operands: Sequence[Any] | None
    returns: Any
    emit: Callable[..., Any]

    def fits(self, args: Sequence[Any]) -> bool:
        return not self.operands or (len(args) == len(self.operands) and all(map(isinstance, args, self.operands)))


class Word(types.Callable, types.Dummy):
    """The type of a function or an operator that has a meaning of the kernel language's own."""

    def __init__(self, function: Any) -> None:
        self.function = function
        super().__init__(f"{getattr(function, '__qualname__', function)} at {id(function):#x}")

    def meaning_for(self, args: Sequence[Any]) -> Meaning | None:
        return next((meaning for meaning in _MEANINGS[self.function] if meaning.fits(args)), None)

    def get_call_type(self, context: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        meaning = self.meaning_for(args)
        if meaning is None:
            return context.numbas_type_of(self.function).get_call_type(context, args, keywords)
        if types.IntegerLiteral not in (meaning.operands or ()):
            args = tuple(map(types.unliteral, args))
        result = meaning.returns if isinstance(meaning.returns, types.Type) else meaning.returns(*args)
        return None if result is None or keywords else result(*args)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return self.function


register_model(Word)(models.OpaqueModel)
_MEANINGS: dict[Any, list[Meaning]] = {}
_word = functools.cache(Word)


def word_for(function: Any) -> Word | None:
    """A word's type is made when a translation first meets it. To make them all would slow every import."""
    return _word(function) if function in _MEANINGS else None


def primitive(
    returns: Any = types.none, *, implements: Any = None, operands: Sequence[Any] | None = None
) -> Callable[[Callable[..., Any]], Primitive]:
    """Make `emit(code, *values)` callable from kernels, or the meaning of the operator that it `implements`.

    `returns` is the result's type, or a function from the argument types to it (None if they do not fit).
    `operands` lists the classes of types that an operator applies to. To others it applies as in Numba.
    """

    def decorate(emit: Callable[..., Any]) -> Primitive:
        _MEANINGS.setdefault(implements or emit, []).append(Meaning(operands, returns, emit))
        return emit

    return decorate


def like_first(first: Any, *_: Any) -> Any:
    """The type rule of a primitive that returns what it is given."""
    return first
