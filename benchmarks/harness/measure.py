"""Checks and times one case."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk
from numkern.benchmarks import peers
from numkern.benchmarks.cases import resnet, tiny
from numkern.benchmarks.cases.cliffs import Comparison
from numkern.benchmarks.cases.families import LINALG, Case, Network
from numkern.benchmarks.cases.filters import Filtering
from numkern.benchmarks.cases.layers import LOSSES, Layer
from numkern.benchmarks.cases.models import Exported
from numkern.benchmarks.harness.peaks import copy_of, multiply_adds
from numkern.benchmarks.harness.timing import Guard, Run, best_seconds
from numkern.fusion.tracing.trees import flatten
from numkern.kernels.runtime.cuda.launch import is_cupy

FUSED = "fused"  # what a network has in place of a kernel's name
OURS, _PEAK = "numkern", "peak"  # the contestants that are no peers
_TOLERANCE = 5e-5  # relative to the largest output
# Relative to a gradient's length. Rounding sends a few values to the other side of a relu, in any library.
_GRADIENT_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    kernel: str
    seconds: float
    rate: float
    unit: str  # of the rate: "GFLOP/s" or "GB/s"
    peak: float | None  # in the same unit, if it could be timed
    share_of_peak: float | None
    peer_seconds: dict[str, float]
    times_faster: dict[str, float]


class Disagreement(Exception):
    """numkern and a peer gave different values, so their times cannot be compared."""


def _with_gradients(op: str, *arrays: Any) -> Any:
    y, pullback = nk.vjp(lambda *given: flatten(getattr(nk, op)(*given))[0][0], *arrays[:-1])
    return y, pullback(arrays[-1])


def our_run(case: Case | Network, arrays: list[Any]) -> functools.partial[Any]:
    if isinstance(case, Exported | Comparison):
        return case.ours(arrays)
    if isinstance(case, Filtering):
        return case.run_by(nk.ndimage, arrays)
    if isinstance(case, Layer):
        return functools.partial(case.ours(), *arrays)
    if isinstance(case, Case) and case.training:
        return functools.partial(nk.fuse(functools.partial(_with_gradients, case.op)), *arrays)
    if isinstance(case, Case):
        op = getattr(nk.linalg if case.op in LINALG else nk, case.op)
        names = (name for name in inspect.signature(op).parameters if name not in case.settings)
        return functools.partial(op, **dict(zip(names, arrays, strict=False)), **case.settings)
    if isinstance(case, tiny.TinyNetwork):
        return (
            functools.partial(tiny.training(), *arrays)
            if case.training
            else functools.partial(tiny.inference(arrays[0]), arrays[1])
        )
    if case.training:
        return functools.partial(resnet.training(case.depth), *arrays)
    return functools.partial(resnet.inference(case.depth, arrays[0]), arrays[1])


def _arrays_in(value: Any) -> list[Any]:
    return [each for each in flatten(value)[0] if each is not None]


def _on_host(array: Any) -> np.ndarray:
    return np.asarray(array.get() if is_cupy(array) else array.cpu() if hasattr(array, "cpu") else array)


def _comparable(case: Filtering, peer: str, ours: Any, theirs: Any, tolerance: float) -> tuple[Any, Any, float]:
    """SciPy drops each stage's fractions where OpenCV rounds, and OpenCV's median has only one mode."""
    if case.op == "median_filter" and peer == "OpenCV":
        inside = (slice(case.settings["size"], -case.settings["size"]),) * 2
        return ours[inside], theirs[inside], 0
    if case.op in ("median_filter", "maximum_filter", "grey_opening"):
        return ours, theirs, 0
    levels = 0 if case.dtype == "float32" else 3 if peer == "OpenCV" else 1
    return ours, theirs, max(tolerance, (levels * 1.01) / theirs.max())


def check_agreement(
    case: Case | Network, our_results: Any, peer: str, their_results: Any, tolerance: float = _TOLERANCE
) -> None:
    tolerance, norm = (_GRADIENT_TOLERANCE, 2) if case.group == "training" else (tolerance, np.inf)
    if case.group == "ctc":  # PyTorch sums the paths' logarithms in float32
        tolerance = 2e-3
    tolerance = max(tolerance, 2 * float(np.finfo(np.promote_types(case.dtype, np.float16)).eps))
    for pair in zip(_arrays_in(our_results), _arrays_in(their_results), strict=False):  # a peer may give fewer
        ours, theirs = (each + np.float32(0) for each in map(_on_host, pair))  # bools have no difference
        if isinstance(case, Case) and case.op in ("qr", "svd", "eigh"):  # a vector's sign is free
            ours, theirs = abs(ours), abs(theirs)
        if isinstance(case, Filtering):
            ours, theirs, tolerance = _comparable(case, peer, ours, theirs, tolerance)
        scale = np.linalg.norm(theirs.ravel(), norm)
        if ours.shape != theirs.shape or not np.linalg.norm((ours - theirs).ravel(), norm) <= tolerance * scale:
            raise Disagreement(f"{case.name}: numkern's result differs from {peer}'s")


def _kernel_of(case: Case | Network, call: functools.partial[Any]) -> str:
    if not isinstance(case, Case) or case.op in LOSSES or isinstance(case, Exported):
        return FUSED
    if isinstance(case, Filtering):
        x, *weights = call.args
        return nk.explain(nk.fuse(lambda x: call.func(x, *weights, **call.keywords)), x).steps[0].kernel
    return nk.explain(call.func, *call.args, **call.keywords).steps[0].kernel


def compare(
    case: Case | Network,
    arrays: list[Any],
    others: dict[str, Run],
    peak_for: Callable[[int], tuple[int, Run]],
    timed: Callable[[dict[str, Run]], dict[str, float]],
    tolerance: float = _TOLERANCE,
    guard: Guard = contextlib.nullcontext,
) -> Result:
    """Given the bytes that the case moves, `peak_for` gives an amount of work and a run that does it at best.

    A peer, or the peak, is left out if its `guard` swallows an error or if `timed` gives no time for it.
    """
    call = our_run(case, arrays)
    ours = [_on_host(each) for each in _arrays_in(call())]  # which waits, so that no peer is blamed for our fault
    runs: dict[str, Run] = {OURS: call}
    for peer, run in others.items():
        with guard(peer):
            check_agreement(case, ours, peer, run(), tolerance)
            runs[peer] = run
    traffic, peak_work = sum(array.nbytes for array in _arrays_in((ours, arrays))), 0
    with guard(_PEAK):
        peak_work, runs[_PEAK] = peak_for(traffic)
    seconds = timed(runs)
    time, peer_seconds = seconds[OURS], {peer: seconds[peer] for peer in others if peer in seconds}
    rate, peak = (case.flops or traffic) / time / 1e9, peak_work / seconds[_PEAK] / 1e9 if _PEAK in seconds else None
    return Result(
        case.name,
        case.group,
        _kernel_of(case, call),
        time,
        rate,
        "GFLOP/s" if case.flops else "GB/s",
        peak,
        rate / peak if peak else None,
        peer_seconds,
        {peer: theirs / time for peer, theirs in peer_seconds.items()},
    )


def measure(case: Case | Network, threads: int, rounds: int) -> Result:
    """On the CPU. Run it under `options(include=case.include)`."""
    arrays = case.arrays()
    return compare(
        case,
        arrays,
        peers.runs_of(case, arrays),
        lambda traffic: multiply_adds(threads) if case.flops else copy_of(traffic, threads),
        lambda runs: best_seconds(runs, rounds),
    )
