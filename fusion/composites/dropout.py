"""Dropout, whose mask is a hash of the seed and of each element's place in C order."""

import math
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import promote, result_spec
from numkern.dispatch.registry import Op, Outcome
from numkern.fusion.composites.composite import Array, AsGiven, body_of
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.tracing.tracer import on_device
from numkern.kernels.core.specs import Spec


class DropoutSettings(NamedTuple):
    p: float


def _rule(x: Spec, seed: Spec, out: Spec | None, settings: DropoutSettings) -> Outcome:
    if not 0 <= settings.p <= 1:
        raise ValueError(f"p is {settings.p}, but must be from 0 to 1")
    if seed.dtype.kind not in "iu" or seed.shape:
        raise TypeError(f"seed has dtype {seed.dtype} and shape {seed.shape}, but must be one integer")
    return Outcome(result_spec(x.shape, promote(x=x), out, like=x), None)


DROPOUT = Op("dropout", ("x", "seed"), _rule, overwrites=((0, 0),))


def _keys(seed: Array) -> tuple[Array, Array]:
    """The halves of SplitMix64's output (Steele, Lea and Flood, 2014), so that neighbouring seeds are unrelated."""
    z = seed.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> 31)
    return z.astype(np.uint32), (z >> 32).astype(np.uint32)


def _draws(x: Array, seed: Array) -> Array:
    """32 bits for each element. The second key keeps one seed's stream from being another's, shifted."""
    bits, key = _keys(seed)
    for axis, size in enumerate(x.shape):
        steps = np.arange(size, dtype=np.uint64) * math.prod(x.shape[axis + 1 :])
        bits = bits + on_device(x.tracing, steps.astype(np.uint32).reshape(size, *[1] * (x.ndim - 1 - axis)))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)  # MurmurHash3's factors
    bits = ((bits ^ (bits >> 13)) + key) * np.uint32(0xC2B2AE35)
    return (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)


@body_of(DROPOUT)
def _dropout(x: Array, seed: AsGiven, settings: DropoutSettings) -> Array:
    """Srivastava and others (2014)."""
    if settings.p == 1:
        return np.zeros_like(x)
    is_kept = _draws(x, seed) >= np.uint32(min(round(settings.p * 2**32), 2**32 - 1))
    return np.where(is_kept, x * (1 / (1 - settings.p)), 0)


@gradient_of(DROPOUT)
def _dropout_gradient(f: Forward) -> list[Any]:
    return [apply(DROPOUT, (f.dy, f.inputs[1]), f.settings), None]
