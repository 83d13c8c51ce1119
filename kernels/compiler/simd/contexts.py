"""A Numba target for the kernel language, with numbers, tuples and our own words, but no arrays or objects.

Numba's usual target tries all that it knows of arrays on every `+`, and compiles even `min` as a function of its own.
"""

import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import base, callconv
from numba.core.typing import context

from numkern.kernels.compiler.simd.primitive import FAILED, FINE, I32, Code, Value, Word, word_for


class _Typing(context.BaseContext):
    def init(self) -> None:
        self._signatures: dict[Hashable, Any] = {}

    def load_additional_registries(self) -> None:
        importlib.import_module("numba.core.typing.collections")  # named tuples
        self.install_registry(importlib.import_module("numba.core.typing.mathdecl").registry)

    def resolve_value_type(self, value: Any) -> Any:
        return (callable(value) and word_for(value)) or self.numbas_type_of(value)

    def numbas_type_of(self, value: Any) -> Any:
        return (callable(value) and self._get_global_type(value)) or super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Sequence[Any], keywords: Any) -> Any:
        """Type inference asks again in each of its rounds."""
        key = (function, *args, *dict(keywords).items())
        if key not in self._signatures:
            self._signatures[key] = super().resolve_function_type(word_for(function) or function, args, keywords)
        return self._signatures[key]


class _Convention(callconv.BaseCallConv):
    """A function returns its status, with its result beside that if it has one. Kernels raise nothing in particular."""

    def get_function_type(self, result: Any, args: Sequence[Any]) -> ir.FunctionType:
        value_type = self.context.get_value_type
        returned = I32 if result == types.none else ir.LiteralStructType([I32, value_type(result)])
        return ir.FunctionType(returned, list(map(value_type, args)))

    def return_value(self, builder: Any, value: Any, status: Any = FINE) -> None:
        returned = builder.function.ftype.return_type
        if returned != I32:
            status = returned([status, returned.elements[1](ir.Undefined)])
        builder.ret(status if returned == I32 or value is None else builder.insert_value(status, value, 1))

    def return_user_exc(self, builder: Any, *_: Any, **__: Any) -> None:
        self.return_value(builder, None, FAILED)


class _Target(base.BaseContext):
    call_conv: Any = None

    def init(self) -> None:
        self.call_conv = _Convention(self)
        self.error_model = callconv.create_error_model("numpy", self)

    def load_additional_registries(self) -> None:
        for name in ("builtins", "iterators", "numbers", "tupleobj"):
            importlib.import_module(f"numba.cpython.{name}")
        self.install_registry(importlib.import_module("numba.cpython.mathimpl").registry)

    def add_linking_libs(self, libraries: Sequence[Any]) -> None:
        if libraries:
            raise NotImplementedError("call a function that Numba compiles on its own")

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Callable[..., Any]:
        if not isinstance(function, Word):
            return super().get_function(function, signature, _firstcall=False)
        meaning = function.meaning_for(signature.args)
        if meaning is None:
            return self.get_function(self.typing_context.numbas_type_of(function.function), signature)

        def emit(builder: Any, args: Sequence[Any], loc: Any = None) -> Any:
            result = meaning.emit(Code(self, builder), *map(Value, signature.args, args))
            return self.get_dummy_value() if result is None else result

        return emit


@functools.cache
def target() -> Any:
    return _Target(_Typing(), "cpu")
