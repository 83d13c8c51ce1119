"""Lets `@njit` code call a Python function. The call holds the GIL, which the kernels release again while they run."""

import ctypes
import hashlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types
from numba.core import callconv, cgutils, serialize
from numba.core.imputils import lower_builtin
from numba.extending import NativeValue, models, register_model, unbox

from numkern.kernels.compiler.njit import keywords as _keywords  # noqa: F401  (for its correction)
from numkern.kernels.compiler.njit.loops import mark_as_able_to_fail, raise_at
from numkern.kernels.compiler.njit.results import conformed, scalar_types, with_scalars

ResultType = Callable[[Any, Sequence[Any], dict[str, Any]], Any]  # takes the function, and its arguments' types

_kept: list["_Callee"] = []  # compiled code holds their addresses


class _Callee(NamedTuple):
    """Cached `@njit` code holds it as a pickle."""

    function: Callable[..., Any]
    keywords: tuple[str, ...]  # of the last arguments
    result: Any  # its type
    scalars: Any  # the arguments' `scalar_types`

    def __call__(self, *args: Any) -> Any:
        """The result in a tuple, or the address of an exception."""
        first = len(args) - len(self.keywords)
        try:
            args = with_scalars(args, self.scalars)
            result = self.function(*args[:first], **dict(zip(self.keywords, args[first:], strict=True)))
            return (conformed(result, self.result, self.function),)
        except BaseException as error:
            plain = all(isinstance(each, str | int | float) for each in error.args)
            return ctypes.addressof(
                _exception(serialize.dumps((type(error), error.args if plain else (str(error),), None)))
            )


class _Exception(ctypes.Structure):
    """As compiled code passes one on. An exception of Python's own could not be caught there."""

    _fields_ = (
        ("pickle", ctypes.c_char_p),
        ("size", ctypes.c_int32),
        ("hash", ctypes.c_char_p),
        ("unwrap", ctypes.c_void_p),
        ("is_allocated", ctypes.c_int32),
    )


_exceptions: dict[bytes, _Exception] = {}


def _exception(pickled: bytes) -> _Exception:
    """Compiled code gets its address, so the first of several threads' must stay."""
    new = _Exception(pickled, len(pickled), hashlib.sha1(pickled, usedforsecurity=False).digest(), None, 0)
    return _exceptions.setdefault(pickled, new)


class _Parameters(inspect.Signature):
    """Just those that one call gives, so that Python fills in the defaults."""

    callee: _Callee
    has_state: bool


class PythonFunction(types.Callable, types.Dummy):
    """The type of one function. If that `has_state`, a pickle would be another, so its callers cannot be cached."""

    def __init__(self, function: Callable[..., Any], result_type: ResultType, *, has_state: bool = False) -> None:
        self._function, self._result_type, self._has_state = function, result_type, has_state
        self._signatures: dict[Any, Any] = {}
        super().__init__(f"numkern({getattr(function, '__name__', 'function')})")

    @property
    def key(self) -> int:
        return id(self._function)

    def get_call_type(self, context: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        key = (*args, *keywords.items())
        if key not in self._signatures:
            result, names = self._result_type(self._function, args, keywords), [f"_{i}" for i in range(len(args))]
            given = _Parameters(
                [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in (*names, *keywords)]
            )
            scalars = scalar_types(types.Tuple([*args, *keywords.values()]))
            given.callee, given.has_state = _Callee(self._function, tuple(keywords), result, scalars), self._has_state
            self._signatures[key] = result(*map(types.unliteral, (*args, *keywords.values()))).replace(pysig=given)
        return self._signatures[key]

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return _Callee


register_model(PythonFunction)(models.OpaqueModel)
unbox(PythonFunction)(lambda kind, function, unboxer: NativeValue(unboxer.context.get_dummy_value()))


def _callee_object(context: Any, builder: Any, python: Any, given: _Parameters) -> Any:
    """A new reference."""
    if not given.has_state:
        return python.unserialize(python.serialize_object(given.callee))
    _kept.append(given.callee)
    callee = builder.bitcast(context.add_dynamic_addr(builder, id(given.callee), info="a fused function"), python.pyobj)
    python.incref(callee)
    return callee


@lower_builtin(_Callee, types.VarArg(types.Any))
def _call(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    python, kind = context.get_python_api(builder), signature.return_type
    result = cgutils.alloca_once_value(builder, context.get_constant_null(kind))
    exception = cgutils.alloca_once_value(builder, callconv.excinfo_ptr_t(None))
    mark_as_able_to_fail(builder.module)
    gil = python.gil_ensure()
    objects = [_callee_object(context, builder, python, signature.pysig)]
    for arg_type, arg in zip(signature.args, args, strict=True):
        context.nrt.incref(builder, arg_type, arg)  # boxing takes a reference over
        objects.append(python.from_native_value(arg_type, arg, context.get_env_manager(builder)))
    answer = cgutils.alloca_once_value(builder, python.get_null_object())
    with builder.if_then(cgutils.is_null(builder, python.err_occurred()), likely=True):
        builder.store(python.call_function_objargs(objects[0], objects[1:]), answer)
    for each in objects:
        python.decref(each)
    answer = builder.load(answer)
    with builder.if_then(cgutils.is_not_null(builder, answer), likely=True):
        is_result = builder.icmp_unsigned("==", python.get_type(answer), python.get_c_object("PyTuple_Type"))
        with builder.if_else(is_result) as (fine, failed):
            with fine:
                builder.store(python.to_native_value(kind, python.tuple_getitem(answer, 0)).value, result)
            with failed:
                builder.store(builder.bitcast(python.long_as_voidptr(answer), callconv.excinfo_ptr_t), exception)
        python.decref(answer)
    is_broken = cgutils.is_not_null(builder, python.err_occurred())  # as when memory runs out
    python.gil_release(gil)
    with builder.if_then(is_broken, likely=False):
        context.call_conv.return_exc(builder)
    raise_at(context, builder, builder.load(exception))
    return builder.load(result)
