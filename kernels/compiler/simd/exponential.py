"""The exponential and the logarithm, on vectors. Each passes NaN through."""

import math

from numkern.kernels.compiler.simd import (
    Vector,
    constant,
    exponent_of,
    inline,
    polynomial,
    power_of_two,
    splat,
    where,
)

LN2_HIGH = 0.693145751953125  # short enough that its product with an exponent is exact
LN2_LOW = 1.4286068203094172e-06
_LN2 = math.log(2)
_LOG2_E = 1 / _LN2
_SQRT_TWO = math.sqrt(2)

_rounder = constant(lambda info: 1.5 * 2.0**info.nmant)  # adding it pushes the fraction out of the mantissa
underflow = constant(lambda info: math.log(info.tiny))
_overflow = constant(lambda info: info.maxexp * math.log(2))
# The even and the odd terms of expm1(x) / x, in x². Two short chains of multiply-adds end sooner than one long one.
_even = polynomial(lambda info: [1 / math.factorial(n + 1) for n in range(0, 7 if info.bits == 32 else 13, 2)])
_odd = polynomial(lambda info: [1 / math.factorial(n + 1) for n in range(1, 7 if info.bits == 32 else 13, 2)])
_atanh_over_x = polynomial(lambda info: [1 / (2 * n + 1) for n in range(5 if info.bits == 32 else 11)])  # in x²
ORDINARY = 1e30
NEGLIGIBLE = 1e-30  # beside 1. Added to a square, it keeps that from being subnormal, which would be slow
_SHIFT = 64  # bits by which extreme numbers are moved towards the ordinary ones


@inline
def split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(p, m) such that exp(x) = p * (1 + m), for x that does not overflow."""
    exponent, more = reduced(where(x < underflow(x), underflow(x), x), -0.0)
    return power_of_two(exponent), more


@inline
def split_any_exp(x: Vector) -> tuple[Vector, Vector]:
    """The same for any x. p is infinite from a little below where exp(x) overflows."""
    return split_exp(where(x > _overflow(x), _overflow(x), x))


@inline
def _rounded(x: Vector) -> Vector:
    return (x + _rounder(x)) - _rounder(x)


@inline
def expm1_near_zero(x: Vector) -> Vector:
    """For x within log(2) / 2 of it."""
    square = x * x + NEGLIGIBLE
    return x * (_even(square) + x * _odd(square))


@inline
def reduced(x: Vector, low: Vector | float) -> tuple[Vector, Vector]:
    """(e, m) such that exp(x + low) = 2 ** e * (1 + m), where `low` is less than x's last place."""
    exponent = _rounded(x * _LOG2_E)
    return exponent, expm1_near_zero(x - exponent * LN2_HIGH - exponent * LN2_LOW + low)


@inline
def scaled(x: Vector, exponent: Vector) -> Vector:
    """x * 2 ** exponent. Scaling in two halves lets the result overflow and underflow as it should."""
    half = _rounded(0.5 * exponent)
    return x * power_of_two(half) * power_of_two(exponent - half)


@inline
def within_reach(x: Vector) -> Vector:
    """Clipped to where exp(x) has long been 0 or infinite, but `scaled` still works."""
    limit = 1.5 * underflow(x)
    return where(x < limit, limit, where(x > -limit, -limit, x))


@inline
def exp(x: Vector) -> Vector:
    """For any x."""
    exponent, more = reduced(within_reach(x), -0.0)
    return scaled(1.0 + more, exponent)


@inline
def exp_of_negative(x: Vector) -> Vector:
    """exp(x) for x <= 0. What would be subnormal is 0."""
    scale, more = split_exp(x)
    return where(x < underflow(x), 0.0, scale * more + scale)


@inline
def split_binary(x: Vector) -> tuple[Vector, Vector]:
    """(e, m) such that x = 2 ** e * m, with m within a factor of sqrt(2) of 1. For x well inside the normal numbers."""
    exponent = exponent_of(x * _SQRT_TWO)
    return exponent, x * power_of_two(-exponent)


@inline
def ordinary_log(x: Vector) -> Vector:
    """For x well inside the normal numbers."""
    exponent, near_one = split_binary(x)
    z = (near_one - 1.0) / (near_one + 1.0)
    return exponent * LN2_HIGH + (exponent * LN2_LOW + 2.0 * z * _atanh_over_x(z * z))


@inline
def inward_shift(x: Vector) -> Vector:
    """The bits by which to move a positive x so that it lies well inside the normal numbers."""
    return where(x < 1 / ORDINARY, splat(_SHIFT, x), where(x > ORDINARY, splat(-_SHIFT, x), 0.0))


@inline
def with_limits(logarithm: Vector, x: Vector) -> Vector:
    """A logarithm that holds for positive finite x, made right for the others."""
    return where(x > 0.0, where(x < math.inf, logarithm, x), where(x == 0.0, splat(-math.inf, x), math.nan))


@inline
def log(x: Vector) -> Vector:
    """For any x."""
    shift = inward_shift(x)
    return with_limits(ordinary_log(x * power_of_two(shift)) - shift * _LN2, x)
