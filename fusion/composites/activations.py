"""The activations that no epilogue has. An unused branch gets a harmless input, lest its gradient be NaN."""

import functools
import math

import numpy as np

from numkern.dispatch.ops.pointwise import ACTIVATION, NoSettings
from numkern.fusion.composites.composite import Array, composite
from numkern.fusion.gradients.rules import apply
from numkern.fusion.graph import operations
from numkern.fusion.tracing.tracer import Tracer

_LINEAR_FROM = 20  # as in PyTorch's softplus
_activation = functools.partial(composite, inlined=True, elementwise=True)


def _softplus(x: Array) -> Array:
    return np.where(x > _LINEAR_FROM, x, np.log1p(np.exp(np.where(x > _LINEAR_FROM, 0, x))))


@_activation
def erf(x: Array, settings: NoSettings) -> Array:
    return Tracer(x.tracing, operations.pointwise("erf", [x.value], (x.dtype, x.dtype)))


@_activation
def softplus(x: Array, settings: NoSettings) -> Array:
    return _softplus(x)


@_activation
def elu(x: Array, settings: NoSettings) -> Array:
    return np.where(x > 0, x, np.expm1(np.where(x > 0, 0, x)))


@_activation
def hardsigmoid(x: Array, settings: NoSettings) -> Array:
    return apply(ACTIVATION["relu6"], [x + 3], settings) / 6


@_activation
def mish(x: Array, settings: NoSettings) -> Array:
    return x * np.tanh(_softplus(x))


@functools.partial(_activation, public=False)
def gelu_tanh(x: Array, settings: NoSettings) -> Array:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 u)`, which keeps the digits of its tail."""
    near = np.clip(x, -30, 30)
    return x * apply(
        ACTIVATION["sigmoid"], [near * (math.sqrt(8 / math.pi) * (1 + 0.044715 * (near * near)))], settings
    )


COMPOSITE_ACTIVATIONS = {op.name: op for op in (erf, softplus, elu, hardsigmoid, mish, gelu_tanh)}
