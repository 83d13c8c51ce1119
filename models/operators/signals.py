"""Windows, and Fourier transforms on NumPy's or CuPy's own. A complex number is a last axis of two."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import Op, Outcome
from numkern.fusion.gradients.rules import apply
from numkern.kernels.core.specs import Prepared, xp_of
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.table import Array, Known, dtype_of, like, number, operator, positions, wide


class _Settings(NamedTuple):
    inverse: bool


def _prepare(settings: _Settings) -> Prepared:
    """Along the last axis."""

    def run(y: Any, x: Any) -> None:
        fft = xp_of(x).fft
        y[...] = fft.ifft(x) if settings.inverse else fft.fft(x)

    return Prepared(run)


_FFT = Op("fft", ("x",), lambda x, out, settings: Outcome(result_spec(x.shape, x.dtype, out), settings), public=False)
_FFT.add_reference(_prepare)
_FFT.gradient = lambda f: [
    apply(_FFT, [f.dy], _Settings(not f.settings.inverse)) * f.dy.shape[-1] ** (-1 if f.settings.inverse else 1)
]


def _complex(x: Array) -> Array:
    if x.shape[-1:] not in ((1,), (2,)):
        raise ValueError(
            f"the signal has shape {x.shape}, but its last axis must be 1 for real values or 2 for complex"
        )
    x = wide(x)
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0].astype(np.promote_types(x.dtype, np.complex64))


def _with_length(z: Array, length: int) -> Array:
    checked_shape((*z.shape[:-1], length), z.dtype)
    return np.pad(z, [(0, 0)] * (z.ndim - 1) + [(0, length - z.shape[-1])]) if length > z.shape[-1] else z[..., :length]


def _spectrum(z: Array, onesided: int) -> Array:
    return apply(_FFT, [z], _Settings(False))[..., : z.shape[-1] // 2 + 1 if onesided else None]


@operator("DFT", is_always_traced=True)
def _dft(x: Array, length: Known = None, axis: Known = None, *, inverse: int, onesided: int) -> Array:
    axis = normalize_axis_index(-2 if axis is None else number(axis), x.ndim)
    z, is_to_real = np.moveaxis(_complex(x), axis, -1), inverse and onesided
    length = number(length) if length is not None else 2 * (z.shape[-1] - 1) if is_to_real else z.shape[-1]
    if is_to_real:
        z = _with_length(z, length // 2 + 1)
        z = np.concatenate([z, z[..., (length - 1) // 2 : 0 : -1].conj()], -1)
    z = _with_length(z, length)
    z = np.moveaxis(apply(_FFT, [z], _Settings(True)) if inverse else _spectrum(z, onesided), -1, axis)
    return like(np.stack([z.real] if is_to_real else [z.real, z.imag], -1), x)


def _cosine_window(factors: tuple[float, ...], size: Any, periodic: int, code: int) -> Array:
    (count,) = checked_shape([number(size)])
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    return np.sum([factor * np.cos(k * angles) for k, factor in enumerate(factors)], 0).astype(dtype_of(code))


@operator("HannWindow")
def _hann(size: Known, *, output_datatype: int, periodic: int) -> Array:
    return _cosine_window((0.5, -0.5), size, periodic, output_datatype)


@operator("HammingWindow")
def _hamming(
    size: Known, *, output_datatype: int, periodic: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Array:
    """The defaults are the constants of the opsets before 29."""
    return _cosine_window((alpha, -beta), size, periodic, output_datatype)


@operator("BlackmanWindow")
def _blackman(size: Known, *, output_datatype: int, periodic: int) -> Array:
    return _cosine_window((0.42, -0.5, 0.08), size, periodic, output_datatype)


@operator("STFT", is_always_traced=True)
def _stft(
    signal: Array,
    step: Known,
    window: Array = None,
    length: Known = None,
    *,
    onesided: int,
    clears_real_bins: bool = False,
) -> Array:
    """A real signal's first and middle bins are real but for rounding, which `reading/phases.py` may have cleared."""
    z, step = _complex(signal[..., None] if signal.ndim == 2 else signal), number(step)
    length = number(length) if length is not None else z.shape[1] if window is None else window.shape[0]
    count, _ = checked_shape(((z.shape[1] - length) // step + 1, length))
    frames = z.take(step * positions(z, count, 1) + positions(z, length), 1)
    z = _spectrum(frames if window is None else frames * wide(window), onesided)
    imag = z.imag
    if clears_real_bins and (signal.ndim == 2 or signal.shape[2] == 1):
        imag = np.where(2 * positions(z, z.shape[2]) % length == 0, 0, imag)
    return like(np.stack([z.real, imag], -1), signal)
