"""The same calls in other libraries, each written the fastest way that its users would."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.fft
import scipy.linalg  # its BLAS must be loaded before it can be limited

from numkern.benchmarks.cases import Case
from numkern.benchmarks.pytorch_peer import pytorch_run

Run = Callable[[], Any]  # its results convert to arrays laid out like numkern's


def _scipy(case: Case, arrays: list[np.ndarray]) -> Run | None:
    from scipy import ndimage, signal, special
    from scipy.linalg import blas

    x, axis = arrays[0], case.settings.get("axis", -1)
    if case.settings.get("layout") == "HW":
        flipped = arrays[1][::-1, ::-1].copy()
        return (
            (lambda: signal.fftconvolve(x, flipped, "same"))
            if case.include
            else lambda: ndimage.correlate(x, arrays[1], mode="constant")
        )
    if case.op == "gemm" and x.ndim == 2:
        return lambda: blas.sgemm(1.0, arrays[1].T, x.T).T
    runs: dict[str, Run] = {
        "sigmoid": lambda: special.expit(x),
        "silu": lambda: x * special.expit(x),
        "gelu": lambda: x * special.ndtr(x),
        "softmax": lambda: special.softmax(x, axis),
        "log_softmax": lambda: special.log_softmax(x, axis),
    }
    return runs.get(case.op)


def _numpy(case: Case, arrays: list[np.ndarray]) -> Run | None:
    x, *rest = arrays
    settings = case.settings
    if case.op == "conv" and (x.ndim != 4 or settings.get("groups", 1) > 1):
        return None
    spatial, channel = ((1, 2), 3) if settings.get("layout") == "NHWC" else ((2, 3), 1)

    def windows(side: int, stride: int, fill: float) -> np.ndarray:
        pad = [(settings.get("padding", 0),) * 2 if axis in spatial else (0, 0) for axis in range(4)]
        view = np.lib.stride_tricks.sliding_window_view(np.pad(x, pad, constant_values=fill), (side, side), spatial)
        return view[*(slice(None, None, stride if axis in spatial else 1) for axis in range(4))]

    def conv() -> np.ndarray:
        seen = windows(rest[0].shape[-1], settings.get("stride", 1), 0)
        return np.moveaxis(np.tensordot(seen, rest[0], ((channel, 4, 5), (1, 2, 3))), -1, channel)

    def pool() -> np.ndarray:
        side, mean = settings["window"], settings.get("mode") == "mean"
        seen = windows(side, settings.get("stride", side), 0 if mean else -np.inf)
        first, *others = (seen[..., i, j] for i, j in np.ndindex(side, side))
        total = first.copy()
        for tap in others:
            (np.add if mean else np.maximum)(total, tap, out=total)
        return total / side**2 if mean else total

    def batch_norm() -> np.ndarray:
        scale, shift, mean, var = (each.reshape(-1, *[1] * (3 - channel)) for each in rest)
        return (x - mean) * (scale / np.sqrt(var + 1e-5)) + shift

    runs: dict[str, Run] = {
        "conv": conv,
        "pool": pool,
        "batch_norm": batch_norm,
        "gemm": lambda: x @ rest[0],
        "linear": lambda: x @ rest[0].T,
        "global_pool": lambda: x.mean(spatial),
        "relu": lambda: np.maximum(x, 0),
        "relu6": lambda: np.clip(x, 0, 6),
        "tanh": lambda: np.tanh(x),
        "hardswish": lambda: x * np.clip(x + 3, 0, 6) / 6,
        "add": lambda: x + rest[0],
        "relu_grad": lambda: x * (rest[0] > 0),
        "concat": lambda: np.concatenate(x, settings["axis"]),
        "split": lambda: tuple(
            part.copy() for part in np.split(x, np.cumsum(settings["sizes"])[:-1], settings["axis"])
        ),
    }
    return runs.get(case.op)


_PEERS = {"PyTorch": ("torch", pytorch_run), "SciPy": ("scipy", _scipy), "NumPy": ("numpy", _numpy)}


def installed() -> dict[str, str]:
    """Each peer that can be imported, with its version."""
    found = {name: package for name, (package, _) in _PEERS.items() if importlib.util.find_spec(package)}
    return {name: importlib.metadata.version(package) for name, package in found.items()}


def runs_of(case: Case, arrays: list[np.ndarray]) -> dict[str, Run]:
    return {name: run for name in installed() if (run := _PEERS[name][1](case, arrays))}


def can_limit_blas() -> bool:
    return importlib.util.find_spec("threadpoolctl") is not None


@contextlib.contextmanager
def limited_to(threads: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(scipy.fft.set_workers(threads))
        if "PyTorch" in installed():
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if can_limit_blas():
            import threadpoolctl

            stack.enter_context(threadpoolctl.threadpool_limits(threads, "blas"))
        yield
