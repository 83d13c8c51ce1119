"""The same calls in other libraries, each written the fastest way that its users would."""

import contextlib
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import scipy.linalg  # its BLAS must be loaded before it can be limited

from numkern.benchmarks.cases.families import LINALG, Case, Network
from numkern.benchmarks.cases.filters import Filtering
from numkern.benchmarks.cases.layers import Layer
from numkern.benchmarks.cases.models import Exported
from numkern.benchmarks.cases.tiny import TinyNetwork
from numkern.benchmarks.harness.timing import Run
from numkern.benchmarks.peers import layers, ncnn, networks, opencv, runtimes, sparse, tiny
from numkern.benchmarks.peers.pytorch import is_image_filter, pytorch_run


def scipy_run(case: Case, arrays: list[np.ndarray], package: str = "scipy") -> Run | None:
    ndimage, special = (importlib.import_module(f"{package}.{name}") for name in ("ndimage", "special"))
    x, axis = arrays[0], case.settings.get("axis", -1)
    if isinstance(case, Filtering):
        return case.run_by(ndimage, arrays)
    if case.settings.get("layout") == "HW":
        if not case.include:
            return lambda: ndimage.correlate(x, arrays[1], mode="constant")
        signal, flipped = importlib.import_module(f"{package}.signal"), arrays[1][::-1, ::-1].copy()
        return lambda: signal.fftconvolve(x, flipped, "same")
    if case.op == "pool" and is_image_filter(case):
        name, fill = ("uniform", 0) if case.settings.get("mode") == "mean" else ("maximum", -np.inf)
        sliding = getattr(ndimage, f"{name}_filter")
        return lambda: sliding(x, case.settings["window"], mode="constant", cval=fill, axes=(2, 3))
    if case.group == "gemm" and x.ndim == 2 and package == "scipy":
        return lambda: scipy.linalg.blas.sgemm(1.0, arrays[1].T, x.T).T
    runs: dict[str, Run] = {
        "sigmoid": lambda: special.expit(x),
        "silu": lambda: x * special.expit(x),
        "gelu": lambda: x * special.ndtr(x),
        "softmax": lambda: special.softmax(x, axis),
        "log_softmax": lambda: special.log_softmax(x, axis),
    }
    return runs.get(case.op)


def numpy_run(case: Case, arrays: list[np.ndarray], xp: Any = np) -> Run | None:
    x, *rest = arrays
    settings = case.settings
    if case.op == "conv" and is_image_filter(case):
        return lambda: xp.correlate(x[0, 0], rest[0][0, 0])[None, None]
    if case.group == "sweep" and case.op not in ("gemm", "linear"):
        return None
    if case.op in ("conv", "pool") and (x.ndim != 4 or settings.get("groups", 1) > 1 or is_image_filter(case)):
        return None
    if case.op in LINALG:
        return lambda: getattr(xp.linalg, case.op)(*arrays)
    if case.op == "gemm" and x.dtype == np.float16 and xp is np:  # its own float16 product is far slower
        return lambda: (x.astype(np.float32) @ rest[0].astype(np.float32)).astype(np.float16)
    spatial, channel = ((1, 2), 3) if settings.get("layout") == "NHWC" else ((2, 3), 1)

    def windows(side: int, stride: int, fill: float) -> np.ndarray:
        pad = [(settings.get("padding", 0),) * 2 if axis in spatial else (0, 0) for axis in range(4)]
        view = xp.lib.stride_tricks.sliding_window_view(xp.pad(x, pad, constant_values=fill), (side, side), spatial)
        return view[*(slice(None, None, stride if axis in spatial else 1) for axis in range(4))]

    def conv() -> np.ndarray:
        seen = windows(rest[0].shape[-1], settings.get("stride", 1), 0)
        return xp.moveaxis(xp.tensordot(seen, rest[0], ((channel, 4, 5), (1, 2, 3))), -1, channel)

    def pool() -> np.ndarray:
        side, mean = settings["window"], settings.get("mode") == "mean"
        seen = windows(
            side, settings.get("stride", side), 0 if mean else -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        )
        first, *others = (seen[..., i, j] for i, j in np.ndindex(side, side))
        total = first.copy()
        for tap in others:
            (xp.add if mean else xp.maximum)(total, tap, out=total)
        return total / side**2 if mean else total

    def batch_norm() -> np.ndarray:
        scale, shift, mean, var = (each.reshape(-1, *[1] * (3 - channel)) for each in rest)
        return (x - mean) * (scale / xp.sqrt(var + 1e-5)) + shift

    def layer_norm() -> np.ndarray:
        return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * rest[0] + rest[1]

    runs: dict[str, Run] = {
        "conv": conv,
        "layer_norm": layer_norm,
        "pool": pool,
        "batch_norm": batch_norm,
        "gemm": lambda: x @ rest[0],
        "linear": lambda: x @ rest[0].T,
        "block_gemv": lambda: sparse.gathered(*arrays),
        "global_pool": lambda: x.mean(spatial),
        "relu": lambda: xp.maximum(x, 0),
        "relu6": lambda: xp.clip(x, 0, 6),
        "tanh": lambda: xp.tanh(x),
        "hardswish": lambda: x * xp.clip(x + 3, 0, 6) / 6,
        "greater": lambda: x > 0,
        "add": lambda: x + rest[0],
        "relu_grad": lambda: x * (rest[0] > 0),
        "concat": lambda: xp.concatenate(x, settings["axis"]),
        "split": lambda: tuple(
            part.copy() for part in xp.split(x, np.cumsum(settings["sizes"])[:-1].tolist(), settings["axis"])
        ),
    }
    return runs.get(case.op)


class Peer(NamedTuple):
    packages: tuple[str, ...]  # its own first
    op: Callable[[Case, list[Any]], Run | None] | None = None
    network: Callable[[Network, list[Any]], Run | None] | None = None
    tiny: Callable[[TinyNetwork, list[Any]], Run | None] | None = None
    layer: Callable[[Layer, list[Any]], Run | None] | None = None
    model: Callable[[bytes, dict[str, Any]], Run] | None = None


_PEERS = {
    "PyTorch": Peer(("torch",), pytorch_run, networks.pytorch_run, tiny.pytorch_run, layers.pytorch_run),
    "PyTorch NHWC": Peer(
        ("torch",),
        network=functools.partial(networks.pytorch_run, channels_last=True),
        layer=functools.partial(layers.pytorch_run, channels_last=True),
    ),
    "ONNX Runtime": Peer(("onnxruntime", "onnx"), network=networks.onnx_runtime_run, model=runtimes.onnx_runtime_run),
    "OpenVINO": Peer(("openvino", "onnx"), network=networks.openvino_run, model=runtimes.openvino_run),
    "ncnn": Peer(("ncnn",), network=ncnn.network_run),
    "OpenCV": Peer(("cv2",), opencv.opencv_run),
    "SciPy": Peer(("scipy",), scipy_run),
    "NumPy": Peer(("numpy",), numpy_run, tiny=tiny.numpy_run),
    "NumPy loop": Peer(("numpy",), sparse.loop_run),
}
NAMES = tuple(_PEERS)


def installed() -> dict[str, str]:
    """Each peer that can be imported, with its version."""
    found = {name: peer.packages for name, peer in _PEERS.items() if all(map(importlib.util.find_spec, peer.packages))}
    return {name: _version(packages[0]) for name, packages in found.items()}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # it came under another name, as onnxruntime-gpu does
        return importlib.import_module(package).__version__


def runs_of(case: Case | Network, arrays: list[Any], names: Iterable[str] | None = None) -> dict[str, Run]:
    """Of those peers, or of all that are installed."""

    def run_of(peer: Peer) -> Run | None:
        if isinstance(case, Exported):
            return peer.model and peer.model(arrays[0].tobytes(), {"x": arrays[1]})
        if isinstance(case, Layer):
            return peer.layer and peer.layer(case, arrays)
        if isinstance(case, TinyNetwork):
            return peer.tiny and peer.tiny(case, arrays)
        return (
            peer.network and peer.network(case, arrays)
            if isinstance(case, Network)
            else peer.op and peer.op(case, arrays)
        )

    return {name: run for name in (installed() if names is None else names) if (run := run_of(_PEERS[name]))}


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
        if "OpenCV" in installed():
            cv2 = importlib.import_module("cv2")
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(threads)
        if can_limit_blas():
            import threadpoolctl

            stack.enter_context(threadpoolctl.threadpool_limits(threads, "blas"))
        yield
