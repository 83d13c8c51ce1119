"""Generates the Toom-Cook matrices of F(m, r): m outputs of a filter with r taps, from m + r - 1 products.

The outputs are `Aᵀ[(Bᵀd) * (Gg)]`: the input transform of the inputs d, times the filter transform of the weights g,
through the output transform. The weight gradient is the transpose, `Gᵀ[(Bᵀd) * (A dy)]`.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots


class Scheme(NamedTuple):
    """Its points are these with both signs, infinity, and 0 if one more is needed."""

    outputs: int
    taps: int
    pairs: tuple[float, ...]

    @property
    def side(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def points(self) -> np.ndarray:
        return np.array([0.0] * (1 - self.side % 2) + [sign * point for point in self.pairs for sign in (1, -1)])

    def _powers(self, count: int) -> np.ndarray:
        return np.vstack([np.vander(self.points, count, increasing=True), np.eye(count)[-1]])

    @property
    def input(self) -> np.ndarray:
        """Bᵀ"""
        finite = [np.append(polyfromroots(np.delete(self.points, i)), 0) for i in range(self.side - 1)]
        return np.array([*finite, polyfromroots(self.points)])

    @property
    def filter(self) -> np.ndarray:
        """G"""
        divisors = [math.prod(point - np.delete(self.points, i)) for i, point in enumerate(self.points)]
        return self._powers(self.taps) / np.c_[[*divisors, 1]]

    @property
    def output_grad(self) -> np.ndarray:
        """A"""
        return self._powers(self.outputs)


# The points give nearly the least `Noise.error` among the multiples of 1/8, which keep A and B exact in float32.
# With a point at 1, a flat level would light one product alone, and its cancelling would escape the guard.
PLAIN = Scheme(1, 1, ())
F2_3 = Scheme(2, 3, (1.0,))  # only ever beside two other axes
F4_2 = Scheme(4, 2, (0.375, 1.25))
F4_3 = Scheme(4, 3, (0.75, 1.5))
F6_2 = Scheme(6, 2, (0.375, 0.875, 1.625))
F4_4 = Scheme(4, 4, (0.25, 0.875, 1.75))
F3_5 = Scheme(3, 5, (0.25, 0.875, 1.75))
F6_3 = Scheme(6, 3, (0.5, 1.125, 1.75))
F4_5 = Scheme(4, 5, (0.5, 0.875, 2.5))


def factored(matrix: np.ndarray, *, scaled: bool = False) -> list[np.ndarray]:
    """Two sparse factors: the rows of two opposite points are the sum and the difference of an even and an odd part.

    `scaled` moves a factor out of each part, which saves a multiplication and is exact for Bᵀ.
    """
    parts, butterflies = matrix.copy(), np.eye(len(matrix))
    for i in range(1 - len(matrix) % 2, len(matrix) - 1, 2):
        pair = slice(i, i + 2)
        halves = np.array([matrix[i] + matrix[i + 1], matrix[i] - matrix[i + 1]]) / 2
        halves[np.isclose(halves, 0, atol=1e-12)] = 0
        scales = np.array([half[half != 0][-1] if scaled else 1 for half in halves])
        parts[pair], butterflies[pair, pair] = halves / np.c_[scales], [[1, 1], [1, -1]] * scales
    return [parts, butterflies]


def transposed(factors: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [factor.T for factor in reversed(factors)]


class Noise(NamedTuple):
    """What a scheme does to random data, relative to the results."""

    products: float  # the largest plane's
    error: float  # the worst result's, in roundings


@functools.cache
def noise_of(scheme: Scheme, *, of_weight_grad: bool) -> Noise:
    there, back = (scheme.output_grad, scheme.filter) if of_weight_grad else (scheme.filter, scheme.output_grad)
    variances = (scheme.input**2).sum(1) * (there**2).mean(1)
    return Noise(math.sqrt(variances.max()), math.sqrt((variances @ back**2).max()))


@functools.cache
def level_plane(scheme: Scheme) -> int:
    """The plane with the largest products on a flat level."""
    return int(np.argmax((abs(scheme.input.sum(1)) * np.linalg.norm(scheme.filter, axis=1))[: max(scheme.side - 1, 1)]))
