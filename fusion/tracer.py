"""The stand-in for an array that a traced function computes with."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from numkern.dispatch.arrays import StandIn
from numkern.dispatch.ops.pieces import CONCAT, ConcatSettings
from numkern.dispatch.registry import Op
from numkern.fusion import calls, operations, views
from numkern.fusion.nodes import Shape, Value, refusal
from numkern.fusion.operations import Operand, Weak
from numkern.fusion.trace import Trace

_PYTHON_NUMBERS = (bool, int, float, complex)


@dataclass(eq=False)
class Memory:
    """What an array shares with its views."""

    is_argument: bool = False
    writes: int = 0


class _Untraceable(TypeError, AttributeError):
    """For an attribute of NumPy's arrays, so that `hasattr` still answers."""


def _operator(function: np.ufunc, *, reflected: bool = False) -> Callable[..., "Tracer"]:
    def method(self: "Tracer", *other: Any) -> "Tracer":
        operands = [operand_of(self.trace, each) for each in ((*other, self) if reflected else (self, *other))]
        result = Tracer(self.trace, operations.ufunc(function, *operands))
        result.is_weak = result.dtype.kind in "fc" and not any(isinstance(each, Value) for each in operands)
        return result

    return method


def _operators(function: np.ufunc) -> tuple[Callable[..., "Tracer"], ...]:
    def in_place(self: "Tracer", other: Any) -> "Tracer":
        return function(self, other, out=self) if self.shape else _operator(function)(self, other)

    return _operator(function), _operator(function, reflected=True), in_place


def _needs_values(action: str, advice: str = "") -> Callable[..., NoReturn]:
    def method(self: "Tracer", *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{action} needs the values of a traced array, which are not known while tracing{advice}")

    return method


class Tracer(StandIn):
    """Stands for an array while a function is traced. It has a shape and a dtype, and records what is done with it."""

    __slots__ = ("_memory", "_value", "_writes", "is_weak", "order", "trace")
    __array_priority__ = 100

    def __init__(self, trace: Trace, value: Value, memory: Memory | None = None) -> None:
        self.trace, self._value, self._memory = trace, value, memory or Memory()
        self._writes = self._memory.writes
        self.is_weak = False  # it stands for a Python number
        self.order: tuple[int, ...] | None = None  # of an argument's axes in memory

    @property
    def value(self) -> Value:
        if not self.trace.is_open:
            raise refusal("this array was traced in a call that has ended; return it from the function instead")
        if self._writes != self._memory.writes:
            raise refusal("this array was changed through a view of it, which cannot be traced")
        return self._value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> Any:
        """The Python number that every element is known to be, or None."""
        number = self._value.number
        return None if number is None else number.item()

    def __repr__(self) -> str:
        return f"traced {self._value.type}"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[i] for i in range(len(self)))

    def _view(self, function: Callable[..., Value], *args: Any, **kwargs: Any) -> "Tracer":
        return Tracer(self.trace, function(self.value, *args, **kwargs), self._memory)

    def _new(self, function: Callable[..., Value], *args: Any, **kwargs: Any) -> "Tracer":
        return Tracer(self.trace, function(self.value, *args, **kwargs))

    def __getitem__(self, key: Any) -> "Tracer":
        return self._view(views.index, key)

    def reshape(self, *shape: Any, order: str = "C") -> "Tracer":
        if order != "C":
            raise refusal("a traced array is reshaped in C order only")
        return self._view(views.reshape, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> "Tracer":
        return self.reshape(-1)

    def flatten(self) -> "Tracer":
        return self._new(views.reshape, -1)

    def squeeze(self, axis: Any = None) -> "Tracer":
        return np.squeeze(self, axis)  # type: ignore[return-value]

    def transpose(self, *axes: Any) -> "Tracer":
        return self._view(functools.partial(views.transpose_as, np.ndarray.transpose), *axes)

    def swapaxes(self, axis1: int, axis2: int) -> "Tracer":
        return np.swapaxes(self, axis1, axis2)  # type: ignore[return-value]

    @property
    def T(self) -> "Tracer":
        return self.transpose()

    @property
    def mT(self) -> "Tracer":
        return self.swapaxes(-1, -2)

    def copy(self) -> "Tracer":
        return Tracer(self.trace, self.value)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tracer":
        return self._new(operations.astype, dtype)

    def conj(self) -> "Tracer":
        return self._conjugate() if self.dtype.kind == "c" else self

    conjugate = conj

    @property
    def real(self) -> "Tracer":
        return self.astype(np.finfo(self.dtype).dtype) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Tracer":
        if self.dtype.kind != "c":
            return Tracer(self.trace, self.trace.capture(self.trace.filled(self.shape, 0, self.dtype)))
        return self._new(lambda x: operations.pointwise("imag", [x], (self.dtype, np.finfo(self.dtype).dtype)))

    def sum(self, *args: Any, **kwargs: Any) -> "Tracer":
        return self._new(operations.total, *args, **kwargs)

    def mean(self, *args: Any, **kwargs: Any) -> "Tracer":
        return self._new(operations.mean, *args, **kwargs)

    def clip(self, min: Any = None, max: Any = None) -> "Tracer":
        return _clip(self, min, max)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    _conjugate = _operator(np.conjugate)

    __bool__ = _needs_values("branching", "; choose with np.where")
    __float__ = __int__ = __complex__ = __index__ = item = tolist = _needs_values("a Python number")
    __array__ = __dlpack__ = _needs_values("converting to a NumPy array")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise refusal("assigning to a part of a traced array cannot be traced; use np.where, np.pad or concat")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise _Untraceable(*refusal(f".{name} cannot be traced").args)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, out: Any = None, **more: Any) -> "Tracer":
        if method != "__call__" or more:
            what = f"with {min(more)}=" if method == "__call__" else f"as .{method}"
            raise refusal(f"np.{function.__name__} cannot be traced {what}")
        result = operations.ufunc(function, *[operand_of(self.trace, each) for each in inputs])
        if out is None:
            return Tracer(self.trace, result)
        target = _writable(out[0])
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise refusal(f"the result of {function.__name__} is {result.dtype}, which cannot go into {target.dtype}")
        return target._overwritten(views.broadcast_to(operations.astype(result, target.dtype), target.shape))

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **more: Any) -> "Tracer":
        """CuPy's ufuncs are traced as NumPy's of the same name."""
        name = kernel.name.removeprefix("cupy_")
        is_in_numpy = name == "where" or isinstance(getattr(np, name, None), np.ufunc)
        if not (kernel.name.startswith("cupy_") and is_in_numpy):
            raise refusal(f"CuPy's {name} cannot be traced")
        return getattr(np, name)(*inputs, **more)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function not in _FUNCTIONS:
            raise refusal(f"{function.__module__}.{function.__name__} cannot be traced")
        try:
            return _FUNCTIONS[function](*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:  # the arguments did not bind
                raise refusal(f"np.{function.__name__} cannot be traced with these arguments") from error
            raise

    def take_over(self, op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
        operands = [None if array is None else operand_of(self.trace, array) for array in arrays]
        dtype = any(isinstance(each, Weak) for each in operands) and operations.common_dtype(*filter(None, operands))
        inputs: list[Any] = [operations.astype(x.value, dtype) if isinstance(x, Weak) else x for x in operands]
        old = None if out is None else _writable(out).value
        values = calls.results_of(op, inputs, settings, old, self.trace.differentiating > 0)
        if out is not None:
            return out._overwritten(values[0])
        results = [value and Tracer(self.trace, value) for value in values]
        return op.bundle(results) if op.bundle else results[0]

    def _overwritten(self, value: Value) -> "Tracer":
        self._value = value
        self._writes = self._memory.writes = self._memory.writes + 1
        return self


def _writable(out: Any) -> Tracer:
    if not isinstance(out, Tracer) or out._memory.is_argument:
        raise refusal("a traced function cannot write into an argument or an array from outside; return a new array")
    return out


def operand_of(trace: Trace, given: Any) -> Operand:
    if type(given) in _PYTHON_NUMBERS:
        return given
    if not isinstance(given, Tracer):
        return trace.capture(given)
    value = given.value
    if given.trace is not trace:
        raise refusal("these arrays were traced in different calls")
    return Weak(value) if given.is_weak else value


def value_of(trace: Trace, given: Any) -> Value:
    operand = operand_of(trace, given)
    if isinstance(operand, Weak):
        return operand.value
    return operand if isinstance(operand, Value) else trace.capture(operand)


def trace_among(*values: Any) -> Trace:
    return next(value.trace for value in values if isinstance(value, Tracer))


def _where(condition: Any, a: Any, b: Any) -> Tracer:
    trace = trace_among(condition, a, b)
    return Tracer(trace, operations.where(*(operand_of(trace, each) for each in (condition, a, b))))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tracer:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    # np.where, so that the whole gradient passes at a bound.
    a = a if low is None else np.where(a < low, low, a)
    return a if high is None else np.where(a > high, high, a)


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Tracer:
    trace = trace_among(*arrays)
    values = [value_of(trace, array) for array in arrays]
    joined = operations.call(CONCAT, values, ConcatSettings(axis)).result
    if joined.dtype != operations.common_dtype(*values):
        raise refusal("np.concatenate of integers cannot be traced")
    return Tracer(trace, joined)


def _viewing(kind: Callable[..., Value], function: Callable[..., Any]) -> Callable[..., Tracer]:
    return lambda a, *args, **kwargs: a._view(functools.partial(kind, function), *args, **kwargs)


def _filled(value: int) -> Callable[..., np.ndarray]:
    return lambda a, dtype=None: a.trace.filled(a.shape, value, dtype or a.dtype)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{each: _viewing(views.reshape_as, each) for each in (np.squeeze, np.expand_dims)},
    **{each: _viewing(views.transpose_as, each) for each in (np.transpose, np.swapaxes, np.moveaxis)},
    **{getattr(np, name): getattr(Tracer, name) for name in ("sum", "mean", "ravel", "copy", "astype")},
    **{getattr(np, name): getattr(Tracer, name).fget for name in ("shape", "ndim", "size", "real", "imag")},
    np.matrix_transpose: lambda x: x.mT,
    np.reshape: lambda a, shape, order="C": a.reshape(shape, order=order),
    np.broadcast_to: lambda array, shape: array._view(views.broadcast_to, shape),
    np.pad: lambda array, *args, **kwargs: array._new(operations.pad, *args, **kwargs),
    np.where: _where,
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.zeros_like: _filled(0),
    np.ones_like: _filled(1),
}
