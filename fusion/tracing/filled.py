"""What `np.zeros_like` and its like give for a traced array."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.dispatch.arrays import OnGpu, StandIn
from numkern.dispatch.call import dispatch
from numkern.dispatch.registry import Op
from numkern.fusion.graph import views
from numkern.fusion.graph.nodes import Value, constant, refusal
from numkern.fusion.tracing import containers, trees
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Convertible, Tracer, writable
from numkern.kernels.core.devices import CPU


class Filled(Convertible, np.lib.mixins.NDArrayOperatorsMixin):
    """It acts as the array that it holds, until traced values are written into it. Then it turns into a tracer.

    A plain array could not, so its other names would go on showing zeros. Its slices are such stand-ins too.
    """

    __array_priority__ = 100

    def __init__(self, trace: Trace, array: np.ndarray, origin: "tuple[Filled, Any] | None" = None) -> None:
        self.tracing, self.scope, self._array = trace, origin[0].scope if origin else trace.scope, array
        self._origin = origin  # what it is a slice of, and by which index
        self._slices: weakref.WeakValueDictionary[int, Filled] = weakref.WeakValueDictionary()

    def values(self) -> np.ndarray:
        return self._array

    def turn_into_tracer(self) -> None:
        if self._origin:
            self._origin[0].turn_into_tracer()
            return
        trace, family = self.tracing, [self]
        for member in family:
            family += member._slices.values()
        origins = [member._origin for member in family[1:]]
        for member in family[1:]:
            del member._array
        value = _value_of(trace, self._array)
        if not self._lets_go():
            for member, (parent, key) in zip(family[1:], filter(None, origins), strict=True):
                member._array = parent._array[key]
            raise refusal("writing into an array that has been reshaped or transposed cannot be traced; write first")
        for member, origin in zip(family, (None, *origins), strict=True):
            tracer = origin[0][origin[1]] if origin else Tracer(trace, value)
            member.__class__, member.__dict__ = Tracer, vars(tracer)  # type: ignore[assignment]

    def _lets_go(self) -> bool:
        """Drops its array, unless a plain view keeps that alive and would go on showing the old values."""
        reference = weakref.ref(self._array)
        del self._array
        if reference() is not None:
            gc.collect()  # a view may be garbage already
        if (array := reference()) is not None:
            self._array = array
        return array is None

    def __getitem__(self, key: Any) -> Any:
        items = views.items_of(key)
        if _traced_among(items) is not None:
            return Tracer(self.tracing, self.tracing.capture(self._array))[key]
        part = self._array[key]
        if not (all(map(views.is_basic, items)) and part.ndim):
            return part
        view = Filled(self.tracing, part, (self, key))
        self._slices[id(view)] = view
        return view

    def __setitem__(self, key: Any, values: Any) -> None:
        if _traced_among([*views.items_of(key), *trees.flatten(values, containers.is_plain)[0]]) is None:
            self._array[key] = values.values() if isinstance(values, Filled) else values
        else:
            writable(self.tracing, self)[key] = values

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_array"), name)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **more: Any) -> Any:
        return _on_values(getattr(function, method), *inputs, **more)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _on_values(function, *args, **kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **more: Any) -> Any:
        if (traced := _traced_among(inputs)) is not None:
            return traced.__cupy_override_elementwise_kernel__(kernel, *inputs, **more)
        return _on_values(kernel, *inputs, **more)

    def take_over(self, op: Op, arrays: Sequence[Any], settings: Any, out: Any) -> Any:
        if (traced := _traced_among((*arrays, out))) is not None:
            return traced.take_over(op, arrays, settings, out)
        device = self.tracing.device

        def call(given: list[Any], out: Any) -> Any:
            held = [device.holding(each) if isinstance(each, np.ndarray) else each for each in given]
            return dispatch(op, held if device is CPU else OnGpu.of(held, device), settings, out, True, True)

        return _on_values(call, list(arrays), out)


def _value_of(trace: Trace, array: np.ndarray) -> Value:
    """Mostly it still holds one number throughout. On a GPU, to look would be to wait."""
    if isinstance(array, np.ndarray) and array.size:
        bits = array.reshape(-1, 1).view(np.uint8)
        if not bits.any() or (bits == bits[0]).all():
            return views.broadcast_to(constant(np.array(array.flat[0])), array.shape)
    return trace.capture(array)


def _traced_among(values: Sequence[Any]) -> Any:
    return next((each for each in values if isinstance(each, StandIn) and not isinstance(each, Filled)), None)


def _on_values(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented beside a tracer, which NumPy asks next."""
    leaves, tree = trees.flatten((args, kwargs), containers.is_plain)
    if _traced_among(leaves) is not None:
        return NotImplemented
    args, kwargs = trees.unflatten(tree, [each.values() if isinstance(each, Filled) else each for each in leaves])
    result = function(*args, **kwargs)
    return next((each for each in leaves if isinstance(each, Filled) and each.values() is result), result)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._array, name)(*args, **kwargs)


# Python looks for these on the class.
for _name in (
    *("array", "copy", "deepcopy", "reduce_ex", "repr", "str", "format"),
    *("len", "iter", "contains", "bool", "int", "float", "complex", "index"),
):
    setattr(Filled, f"__{_name}__", _forwarded(f"__{_name}__"))
