"""The stand-in for an array that a traced function computes with."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from numkern.dispatch.arrays import StandIn
from numkern.dispatch.registry import Op
from numkern.fusion.graph import assembly, calls, operations, views
from numkern.fusion.graph.nodes import Node, Shape, Source, Value, constant, current_source, on_behalf_of, refusal
from numkern.fusion.graph.operations import Operand, Weak
from numkern.fusion.tracing.accumulators import NOT_WRITABLE, can_be_replaced
from numkern.fusion.tracing.advice import instead_of
from numkern.fusion.tracing.context import Scope, Trace
from numkern.fusion.tracing.known import KnownNumber, known_result
from numkern.fusion.tracing.watches import Watch
from numkern.kernels.core.sizes import Size

_PYTHON_NUMBERS = (bool, int, float, complex)
_PRINTING = '; to see them when the function runs, write nk.debug_print("{}", x)'

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # for NumPy's functions; `functions/` fills it
METHODS: dict[str, Callable[..., Any]] = {}  # and for the further methods of its arrays and its ufuncs


@dataclass(eq=False, slots=True)
class Memory:
    """What an array shares with its views."""

    scope: Scope
    whole: Value | None  # its values now. None once a view that cannot be followed back has changed them
    is_argument: bool = False
    writes: int = 0
    last_write: Source | None = None
    watch: Watch | None = None  # for an argument that the function could change under another name


class Convertible(StandIn):
    """It has values, until traced ones are written into it."""

    scope: Scope

    def turn_into_tracer(self) -> None:
        raise NotImplementedError


class _Untraceable(TypeError, AttributeError):
    """For an attribute of NumPy's arrays, so that `hasattr` still answers."""


def _operator(function: np.ufunc, *, reflected: bool = False) -> Callable[..., "Tracer"]:
    def method(self: "Tracer", *other: Any) -> "Tracer":
        given = (*other, self) if reflected else (self, *other)
        operands = [operand_of(self.tracing, each) for each in given]
        result = computed(self.tracing, operations.ufunc(function, *operands))
        result.is_weak = Value not in map(type, operands) and result.dtype.kind in "fc"
        if self.number:
            numbers = [each.number if isinstance(each, Tracer) else each for each in given]
            result.number = known_result(function, numbers)
        return result

    return method


def _operators(function: np.ufunc) -> tuple[Callable[..., "Tracer"], ...]:
    def in_place(self: "Tracer", other: Any) -> "Tracer":
        return _operator(function)(self, other) if self.is_scalar else function(self, other, out=self)

    return _operator(function), _operator(function, reflected=True), in_place


def _needs_values(action: str, advice: str = "") -> Callable[..., NoReturn]:
    def method(self: "Tracer", *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{action} needs the values of a traced array, which are not known while tracing{advice}")

    return method


def _called(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NumPy's functions and methods take more arguments than their traced forms."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:  # the arguments did not bind
            reason = str(error).partition("() ")[2]
            advice = instead_of(reason.rpartition(" ")[2].strip("'"), "get that effect in another way")
            raise refusal(f"{name} cannot be traced with these arguments: it {reason}; {advice}") from error
        raise


def _method(function: Callable[..., "Tracer"]) -> Callable[..., "Tracer"]:
    return functools.wraps(function)(lambda *args, **kwargs: _called(function.__name__, function, args, kwargs))


class Tracer(StandIn):
    """Stands for an array while a function is traced. It has a shape and a dtype, and records what is done with it."""

    __array_priority__ = 100

    is_scalar = False  # it stands for a NumPy scalar, which is never changed in place
    is_weak = False  # it stands for a Python number
    number: KnownNumber | None = None
    is_read_only = False
    order: tuple[int, ...] | None = None  # of an argument's axes in memory
    _path: tuple[Node, ...] | None = ()  # the views that lead here from its memory. None if NumPy might copy on the way

    def __init__(self, trace: Trace, value: Value, *, is_argument: bool = False, watch: Watch | None = None) -> None:
        self.tracing = trace
        self._value = value
        self._memory = Memory(trace.scope, value, is_argument, 0, None, watch)
        self._writes = 0

    @property
    def value(self) -> Value:
        """For a use that reads its elements."""
        memory = self._memory
        if self._writes != memory.writes or not memory.scope.is_open:
            self._catch_up()
        if memory.watch:
            memory.watch(self._value)
        return self._value

    def alias_watch(self) -> Watch | None:
        """Returns the watch for a stand-in that has this one's present values, and cannot follow a write into it."""
        memory, writes = self._memory, self._memory.writes
        if memory.is_argument:
            return memory.watch

        def watch(_: Value) -> None:
            if memory.writes != writes:
                raise refusal(f"this argument was changed under another name at {memory.last_write}; change a copy")

        return watch

    def _catch_up(self) -> None:
        if not self._memory.scope.is_open:
            raise refusal("this array was traced in a call that has ended; return it from the function instead")
        if self._writes != self._memory.writes:
            if self._memory.whole is None or self._path is None:
                raise refusal(
                    f"this array shares memory with one that was changed at {self._memory.last_write}, through a "
                    "reshape, a diagonal, a complex part or a traced index, which a trace cannot follow; assign to the "
                    "whole array as in x[i, j] = values, take the view after the change, or copy it"
                )
            self._value, self._writes = assembly.seen_through(self._memory.whole, self._path), self._memory.writes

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

    def __str__(self) -> str:
        return f"{self!r} (nk.debug_print shows its values)"

    def __format__(self, how: str) -> str:
        return _needs_values("formatting", _PRINTING)(self) if how else str(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without axes")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[i] for i in range(len(self)))

    def _view(self, function: Callable[..., Value], *args: Any, **kwargs: Any) -> "Tracer":
        if self.is_scalar:
            return self._new(function, *args, **kwargs)
        self._catch_up()
        view = Tracer(self.tracing, function(self._value, *args, **kwargs))
        view._memory, view._writes, view.is_read_only = self._memory, self._writes, self.is_read_only
        view._path = _path_between(self._path, self._value, view._value)
        if self._memory.watch and _path_between((), self._value, view._value) is None:  # NumPy might copy it now
            self._memory.watch(self._value)
        return view

    def as_view_of(self, other: "Tracer") -> "Tracer":
        """For a result that NumPy would give as a view. A write into either makes the other unusable."""
        if self.shape:
            self._memory, self._writes, self._path = other._memory, other._memory.writes, None
            self.is_read_only = other.is_read_only
        return self

    def is_view_like(self, other: "Tracer") -> bool:
        """Whether both are known to be the same part of the same memory."""
        if self._memory is not other._memory or self._path is None or other._path is None:
            return False
        return [(step.op, step.settings) for step in self._path] == [(step.op, step.settings) for step in other._path]

    def _new(self, function: Callable[..., Value], *args: Any, **kwargs: Any) -> "Tracer":
        new = Tracer(self.tracing, function(self.value, *args, **kwargs))
        new.is_scalar = self.is_scalar and not new.shape
        return new

    def __getitem__(self, key: Any) -> "Tracer":
        if not all(map(views.is_basic, items := views.items_of(key))):
            part = METHODS["__getitem__"](self, items)
            is_view = all(views.is_basic(item) or (isinstance(item, Tracer) and item.is_scalar) for item in items)
            return part.as_view_of(self) if is_view else part
        part = self._view(views.index, items)
        if part.shape or any(item is ... for item in items):
            part.is_scalar = False
            return part
        return computed(self.tracing, part.value)

    @_method
    def reshape(self, *shape: Any, order: str = "C") -> "Tracer":
        if order != "C":
            raise refusal("a traced array is reshaped in C order only; for order='F', use x.T.reshape(shape[::-1]).T")
        return self._view(views.reshape, shape[0] if len(shape) == 1 else shape)

    @_method
    def ravel(self) -> "Tracer":
        return self.reshape(-1)

    @_method
    def flatten(self) -> "Tracer":
        return self._new(views.reshape, -1)

    @_method
    def squeeze(self, axis: Any = None) -> "Tracer":
        return np.squeeze(self, axis)  # type: ignore[return-value]

    @_method
    def transpose(self, *axes: Any) -> "Tracer":
        return self._view(functools.partial(views.transpose_as, np.ndarray.transpose), *axes)

    @_method
    def swapaxes(self, axis1: int, axis2: int) -> "Tracer":
        return np.swapaxes(self, axis1, axis2)  # type: ignore[return-value]

    @property
    def T(self) -> "Tracer":
        return self.transpose()

    @property
    def mT(self) -> "Tracer":
        return self.swapaxes(-1, -2)

    @_method
    def copy(self) -> "Tracer":
        copy = self._new(lambda x: x)
        copy.is_weak = self.is_weak
        return copy

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self.copy()

    @_method
    def astype(self, dtype: Any, *, copy: bool = True) -> "Tracer":
        if not copy and not self.is_weak and np.dtype(dtype) == self.dtype:
            return self
        return self._new(operations.cast, dtype)

    @_method
    def conj(self) -> "Tracer":
        return self._conjugate() if self.dtype.kind == "c" else self

    conjugate = conj

    @property
    def real(self) -> "Tracer":
        return self._view(operations.astype, np.finfo(self.dtype).dtype) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "Tracer":
        if self.dtype.kind == "c":
            return self._view(lambda x: operations.pointwise("imag", [x], (self.dtype, np.finfo(self.dtype).dtype)))
        return self._new(lambda x: constant(np.zeros((), x.dtype)))._broadcast(self.shape)

    def _broadcast(self, shape: Any) -> "Tracer":
        view = self._view(views.broadcast_to, shape)
        view.is_scalar, view.is_read_only = False, True
        return view

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __rpow__ = _operator(np.power, reflected=True)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    _conjugate = _operator(np.conjugate)

    def __bool__(self) -> bool:
        return bool(self.number.value if self.number else _needs_values("branching", "; choose with np.where")(self))

    def __float__(self) -> float:
        return float(self.number.taken() if self.number else self.item())

    def __int__(self) -> int:
        return int(float(self))

    __complex__ = __index__ = item = tolist = _needs_values(
        "a Python number", f"; compute with the array, as in attention(q * scale, ...){_PRINTING}"
    )
    __array__ = __dlpack__ = _needs_values(
        "converting to a NumPy array",
        ". To index a plain array, write nk.take(table, ids); to assign to a part of one, make it with "
        "np.zeros(shape, like=x); to make one of several, use np.stack; for SciPy's softmax and its like, "
        "use numkern's",
    )

    def _power(self, exponent: Any, out: Any = None) -> Any:
        """NumPy's operator takes short cuts that its ufunc does not, and some of their values differ."""
        shortcut = None if self.is_scalar else operations.power_shortcut(self.dtype, exponent)
        if shortcut:
            return shortcut(self, out=out)
        return _operator(np.power)(self, exponent) if out is None else np.power(self, exponent, out=out)

    def __pow__(self, exponent: Any) -> Any:
        return self._power(exponent)

    def __ipow__(self, exponent: Any) -> Any:
        return self._power(exponent, None if self.is_scalar else self)

    def __round__(self, decimals: int = 0) -> "Tracer":
        return METHODS["round"](self, decimals)

    def __setitem__(self, key: Any, values: Any) -> None:
        METHODS["__setitem__"](writable(self.tracing, self), views.items_of(key), values)

    def __getattr__(self, name: str) -> Any:
        if name in METHODS and hasattr(np.ndarray, name):
            return lambda *args, **kwargs: _called(name, METHODS[name], (self, *args), kwargs)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise _Untraceable(*refusal(f".{name} cannot be traced; {instead_of(name)}").args)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, out: Any = None, **more: Any) -> "Tracer":
        if method != "__call__":
            if f"ufunc.{method}" not in METHODS or out is not None:
                raise refusal(f"np.{function.__name__} cannot be traced as .{method}; {instead_of(method)}")
            return _called(f"np.{function.__name__}.{method}", METHODS[f"ufunc.{method}"], (function, *inputs), more)
        if special := METHODS.get(f"ufunc.{function.__name__}"):
            result = _called(function.__name__, special, (function, *inputs), more).value
        elif more:
            raise refusal(f"np.{function.__name__} cannot be traced with {min(more)}=; {instead_of(min(more))}")
        else:
            result = operations.ufunc(function, *[operand_of(self.tracing, each) for each in inputs])
        if out is None:
            return computed(self.tracing, result)
        if inputs[0] is out[0] and can_be_replaced(out[0]):
            successor = Tracer(self.tracing, self.tracing.capture(out[0]))
            self.tracing.accumulators.note(successor, out[0], sys._getframe(1))
            out = (successor,)
        target = writable(self.tracing, out[0])
        if not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise refusal(f"the result of {function.__name__} is {result.dtype}, which cannot go into {target.dtype}")
        return overwritten(target, views.broadcast_to(operations.astype(result, target.dtype), target.shape))

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **more: Any) -> "Tracer":
        """CuPy's ufuncs are traced as NumPy's of the same name."""
        name = kernel.name.removeprefix("cupy_")
        is_in_numpy = name == "where" or isinstance(getattr(np, name, None), np.ufunc)
        if not (kernel.name.startswith("cupy_") and is_in_numpy):
            raise refusal(
                f"CuPy's {name} cannot be traced; call NumPy's function of that name, which takes CuPy's arrays too"
            )
        return getattr(np, name)(*inputs, **more)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function not in FUNCTIONS:
            raise refusal(
                f"{function.__module__}.{function.__name__} cannot be traced; {instead_of(function.__name__)}"
            )
        return _called(f"np.{function.__name__}", FUNCTIONS[function], args, kwargs)

    def take_over(self, op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
        self.tracing.has_user_ops |= op.from_user
        with on_behalf_of(ours=2):  # `dispatch`, and the public function
            return self._called_op(op, arrays, settings, out)

    def _called_op(self, op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
        inputs: list[Any] = [None if array is None else operand_of(self.tracing, array) for array in arrays]
        if Weak in map(type, inputs):
            dtype = operations.common_dtype(*filter(None, inputs))
            inputs = [operations.astype(x.value, dtype) if isinstance(x, Weak) else x for x in inputs]
        old = None if out is None else value_of(self.tracing, writable(self.tracing, out))
        values = calls.results_of(op, inputs, settings, old, self.tracing.differentiating > 0)
        if out is not None and values[0]:
            return overwritten(out, values[0])
        if op.bundle:
            return op.bundle([value and Tracer(self.tracing, value) for value in values])
        return values[0] and Tracer(self.tracing, values[0])


def computed(trace: Trace, value: Value) -> Tracer:
    """Where a ufunc or a reduction would give an array without axes, NumPy gives a scalar."""
    tracer = Tracer(trace, value)
    tracer.is_scalar = not value.shape
    return tracer


def writable(trace: Trace, out: Any) -> Any:
    if isinstance(out, Convertible) and out.scope is trace.scope:
        out.turn_into_tracer()
    if not isinstance(out, StandIn):
        raise refusal(NOT_WRITABLE)
    if not isinstance(out, Tracer) or out._memory.is_argument or out._memory.scope is not trace.scope:
        raise refusal("a traced function cannot write into an argument or an array from outside; return a new array")
    if out.is_scalar or out.is_read_only:
        raise refusal(f"{'a scalar' if out.is_scalar else 'this array'} is read-only, so it cannot take a result")
    return out


def overwritten(out: Any, value: Value) -> Tracer:
    memory = out._memory
    memory.writes, memory.last_write = memory.writes + 1, current_source()
    if out._path is None:
        memory.whole, out._path, out._memory = None, (), Memory(memory.scope, value)
    else:
        memory.whole = assembly.written_through(memory.whole, out._path, value)
    out._value, out._writes = value, out._memory.writes
    return out


def _path_between(start: tuple[Node, ...] | None, parent: Value, view: Value) -> tuple[Node, ...] | None:
    steps: list[Node] = []
    while view != parent:
        node = view.node
        if not isinstance(node.op, views.View) or (node.op is views.RESHAPE and not views.keeps_axes(node)):
            return None
        steps.insert(0, node)
        view = node.input(0)
    return None if start is None else (*start, *steps)


def operand_of(trace: Trace, given: Any) -> Operand:
    if type(given) is Size:
        return trace.operand_for(given)
    if not isinstance(given, Tracer):
        return given if given.__class__ in _PYTHON_NUMBERS else trace.capture(given)
    value = given.value
    if given.tracing is not trace:
        raise refusal("these arrays were traced in different calls")
    return Weak(value) if given.is_weak else value


def value_of(trace: Trace, given: Any) -> Value:
    operand = operand_of(trace, given)
    if type(operand) is Value:
        return operand
    return operand.value if isinstance(operand, Weak) else trace.capture(operand)


def on_device(trace: Trace, array: np.ndarray) -> Tracer:
    """A table that was made on the CPU for this trace."""
    with trace.device.selected():
        return Tracer(trace, trace.capture(trace.device.xp.asarray(array) if array.ndim else array))


def indices_of(trace: Trace, given: Any) -> Value:
    """Python's ints, alone or in lists, stay integers, and go with the arrays of any device."""
    if isinstance(given, list | tuple) and any(isinstance(each, Tracer) for each in given):
        given = np.stack([Tracer(trace, indices_of(trace, each)) for each in given])
    if type(given) in (int, list, tuple, range, np.ndarray) or isinstance(given, np.generic):
        given = on_device(trace, np.asarray(given, None if np.size(given) or hasattr(given, "dtype") else np.int64))
    return value_of(trace, given)


def traced(*values: Any) -> list[Any]:
    """As tracers, if one of them is. A Python number gets its default dtype."""
    trace = trace_among(*values)
    return [
        each
        if isinstance(each, Tracer)
        else Tracer(trace, trace.capture(np.asarray(each) if type(each) is int else each))
        for each in values
    ]


def trace_among(*values: Any) -> Trace:
    return next(value.tracing for value in values if isinstance(value, Tracer))
