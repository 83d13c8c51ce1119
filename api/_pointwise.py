"""The activations and `add`. Each keeps its input's memory order, and works in place with `out=x`."""

import numpy as np
from numpy.typing import ArrayLike

from numkern import _arguments as check
from numkern.dispatch.call import dispatch
from numkern.dispatch.ops.pointwise import ACTIVATION, ADD, RELU_GRAD, NoSettings, ReluSettings
from numkern.dispatch.ops.rules import is_long_integer
from numkern.dispatch.registry import Op
from numkern.fusion.composites import activations

_NO_SETTINGS = NoSettings()


def _activate(
    op: Op, x: ArrayLike, out: np.ndarray | None, settings: ReluSettings | NoSettings = _NO_SETTINGS
) -> np.ndarray:
    return dispatch(op, check.arrays(op.arrays, (x,), out), settings, out)


def relu(x: ArrayLike, slope: float = 0.0, *, out: np.ndarray | None = None) -> np.ndarray:
    """x where it is positive, and `slope * x` elsewhere."""
    return _activate(ACTIVATION["relu"], x, out, ReluSettings(check.real("slope", slope)))


def relu_grad(dy: ArrayLike, x: ArrayLike, slope: float = 0.0, *, out: np.ndarray | None = None) -> np.ndarray:
    """dy where x is positive, and `slope * dy` where it is 0 or less."""
    settings = ReluSettings(check.real("slope", slope))
    return dispatch(RELU_GRAD, check.arrays(RELU_GRAD.arrays, (dy, x), out), settings, out)


def relu6(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """x clipped to the range from 0 to 6."""
    return _activate(ACTIVATION["relu6"], x, out)


def sigmoid(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`1 / (1 + exp(-x))`."""
    return _activate(ACTIVATION["sigmoid"], x, out)


def tanh(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """The hyperbolic tangent."""
    return _activate(ACTIVATION["tanh"], x, out)


def gelu(x: ArrayLike, *, approximate: bool = False, out: np.ndarray | None = None) -> np.ndarray:
    """`x * (1 + erf(x / sqrt(2))) / 2`. With `approximate`, the erf is `tanh(sqrt(2 / pi) * (x + 0.044715 x³))`."""
    return _activate(activations.gelu_tanh if check.flag("approximate", approximate) else ACTIVATION["gelu"], x, out)


def silu(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`x * sigmoid(x)`."""
    return _activate(ACTIVATION["silu"], x, out)


def hardswish(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`x * relu6(x + 3) / 6`."""
    return _activate(ACTIVATION["hardswish"], x, out)


def hardsigmoid(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`relu6(x + 3) / 6`."""
    return _activate(activations.hardsigmoid, x, out)


def elu(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """x where it is positive, and `exp(x) - 1` elsewhere."""
    return _activate(activations.elu, x, out)


def softplus(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`log(1 + exp(x))`, and x itself above 20."""
    return _activate(activations.softplus, x, out)


def mish(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`x * tanh(softplus(x))`."""
    return _activate(activations.mish, x, out)


def erf(x: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """The error function."""
    return _activate(activations.erf, x, out)


def _as_integer(name: str, number: int, dtype: np.dtype) -> np.generic:
    if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise ValueError(f"add: {name} is beyond the range of {dtype}, which is the sum's dtype")
    return dtype.type(number)


def add(a: ArrayLike, b: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """`a + b`, with NumPy's broadcasting. 64-bit integers keep their dtype, and narrower ones give float64."""
    arrays = check.arrays(ADD.arrays, (a, b), out)
    if type(a) is int or type(b) is int:  # it has become a float, but beside 64-bit integers it takes their dtype
        others = (array.dtype for array, given in zip(arrays, (a, b), strict=True) if type(given) is not int)
        if is_long_integer(dtype := next(others, np.dtype(np.int64))):
            a = _as_integer("a", a, dtype) if type(a) is int else a
            b = _as_integer("b", b, dtype) if type(b) is int else b
            arrays = check.arrays(ADD.arrays, (a, b), out)
    return dispatch(ADD, arrays, _NO_SETTINGS, out)
