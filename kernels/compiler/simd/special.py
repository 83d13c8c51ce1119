"""The sigmoid, tanh, erf and the normal distribution, on vectors. Each passes NaN through."""

import math
from typing import Any

import numpy as np

from numkern.kernels.compiler.simd import Vector, inline, polynomial, where
from numkern.kernels.compiler.simd.exponential import NEGLIGIBLE, exp_of_negative, split_any_exp, split_exp

_SQRT_HALF = math.sqrt(0.5)
_ERFC_SCALE = 3.0
_SERIES_END = 0.875
_SATURATED = 20.0  # from here on, tanh rounds to 1


def _fit_erfc(info: "np.finfo[Any]") -> list[float]:
    """With t = c / (c + z), erfc(z) * exp(z²) / t is smooth for all z >= 0. Interpolate it in 2t - 1."""
    from scipy.special import erfcx

    def smooth(u: np.ndarray) -> np.ndarray:
        t = (u + 1) / 2
        return erfcx(_ERFC_SCALE / t - _ERFC_SCALE) / t

    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(200)
    return list(chebyshev.cheb2poly(chebyshev.chebfit(nodes, smooth(nodes), 10 if info.bits == 32 else 24)))


_scaled_erfc = polynomial(_fit_erfc)
_erf_over_x = polynomial(  # in x²
    lambda info: [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(info.bits // 4 + 2)
    ]
)


@inline
def sigmoid(x: Vector) -> Vector:
    power, more = split_any_exp(-x)
    return 1.0 / (power * (1.0 + more) + 1.0)


@inline
def tanh(x: Vector) -> Vector:
    power, more = split_exp(2.0 * where(x > _SATURATED, _SATURATED, x))
    rise = power * more + (power - 1.0)  # exp(2x) - 1, without cancelling near 0
    return rise / (rise + 2.0)


@inline
def normal_cdf(x: Vector) -> Vector:
    t = _ERFC_SCALE / (_ERFC_SCALE + _SQRT_HALF * abs(x))
    tail = 0.5 * t * _scaled_erfc(2.0 * t - 1.0) * exp_of_negative(-0.5 * x * x - NEGLIGIBLE)
    return where(x < 0.0, tail, 1.0 - tail)


@inline
def erf(x: Vector) -> Vector:
    """Near 0, a difference from the normal distribution would lose its digits."""
    near = where(abs(x) < _SERIES_END, x, 0.0)
    return where(
        abs(x) < _SERIES_END, near * _erf_over_x(near * near + NEGLIGIBLE), 2.0 * normal_cdf(x / _SQRT_HALF) - 1.0
    )
