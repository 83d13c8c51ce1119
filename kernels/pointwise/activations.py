"""The activation functions and their gradients, for every device. Each passes NaN through."""

import math

from numkern.kernels.compiler.simd import Vector, inline, where
from numkern.kernels.compiler.simd.exponential import NEGLIGIBLE, exp_of_negative
from numkern.kernels.compiler.simd.special import normal_cdf, sigmoid, tanh

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


@inline
def relu(x: Vector) -> Vector:
    return where(x < 0.0, 0.0, x)


@inline
def leaky_relu(x: Vector, slope: Vector | float) -> Vector:
    return where(x < 0.0, x * slope, x)


@inline
def relu6(x: Vector) -> Vector:
    return where(x > 6.0, 6.0, relu(x))


@inline
def gelu(x: Vector) -> Vector:
    return x * normal_cdf(x)


@inline
def silu(x: Vector) -> Vector:
    return x * sigmoid(x)


@inline
def hardswish(x: Vector) -> Vector:
    return x * (relu6(x + 3.0) * (1 / 6))


@inline
def relu_grad(dy: Vector, x: Vector) -> Vector:
    return where(x <= 0.0, 0.0, dy)


@inline
def leaky_relu_grad(dy: Vector, x: Vector, slope: Vector | float) -> Vector:
    return where(x <= 0.0, dy * slope, dy)


@inline
def relu6_grad(dy: Vector, x: Vector) -> Vector:
    return where((x <= 0.0) | (x >= 6.0), 0.0, dy)


@inline
def sigmoid_grad(dy: Vector | float, x: Vector) -> Vector:
    """y * (1 - y) would lose its digits as y nears 1."""
    tail = exp_of_negative(-abs(x))
    return dy * (tail / ((1.0 + tail) * (1.0 + tail)))


@inline
def tanh_grad(dy: Vector, x: Vector) -> Vector:
    return dy * sigmoid_grad(4.0, 2.0 * x)


@inline
def gelu_grad(dy: Vector, x: Vector) -> Vector:
    return dy * (normal_cdf(x) + x * _PEAK_DENSITY * exp_of_negative(-0.5 * x * x - NEGLIGIBLE))


@inline
def silu_grad(dy: Vector, x: Vector) -> Vector:
    tail = exp_of_negative(-abs(x))
    share = 1.0 / (1.0 + tail)
    return dy * share * (where(x < 0.0, tail, 1.0) + x * tail * share)


@inline
def hardswish_grad(dy: Vector, x: Vector) -> Vector:
    return where(x <= -3.0, 0.0, where(x >= 3.0, dy, dy * (x / 3.0 + 0.5)))


FUNCTIONS = {each.__name__: each for each in (relu, leaky_relu, relu6, sigmoid, tanh, gelu, silu, hardswish)}
GRADIENTS = {f"{name}_grad": globals()[f"{name}_grad"] for name in FUNCTIONS}
