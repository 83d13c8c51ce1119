"""Checks one case on the current GPU, and times it with events."""

import math
from collections.abc import Callable

import numpy as np

from numkern.benchmarks.cuda import peers
from numkern.benchmarks.families import Case, Network
from numkern.benchmarks.measure import Result, compare
from numkern.benchmarks.timing import TURN_SECONDS, Run, take_turns
from numkern.fusion.nested import mapped
from numkern.kernels.cuda.launch import cupy

_MOST_CALLS = 200
_PEAK_SIDE = 4096
_TOLERANCES = {"float64": 2e-4, "float32": 2e-4, "float16": 5e-3}  # cuDNN may choose Winograd or an FFT


def _seconds_per_call(run: Run, calls: int) -> float:
    """PyTorch and CuPy both queue on the default stream, so one pair of events serves all contestants."""
    cuda = cupy().cuda
    start, end = cuda.Event(), cuda.Event()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return cuda.get_elapsed_time(start, end) / 1e3 / calls


def _turn_of(run: Run) -> Callable[[], float]:
    """After a call to warm up, another shows how many fill a turn."""
    run()
    calls = math.ceil(TURN_SECONDS / max(_seconds_per_call(run, 1), TURN_SECONDS / _MOST_CALLS))
    return lambda: _seconds_per_call(run, calls)


def _large_product(dtype: str) -> tuple[int, Run]:
    """Of random values, because a GPU draws less power on constant ones and runs faster."""
    a = cupy().asarray(np.random.default_rng(0).standard_normal((_PEAK_SIDE, _PEAK_SIDE), np.float32).astype(dtype))
    return 2 * _PEAK_SIDE**3, lambda: a @ a


def _copy_of(traffic: int) -> tuple[int, Run]:
    source, target = (cupy().zeros(traffic // 2, np.uint8) for _ in range(2))
    return 2 * source.nbytes, lambda: cupy().copyto(target, source)


def measure(case: Case | Network, rounds: int) -> Result:
    host_arrays = case.arrays()
    arrays = mapped(cupy().asarray, host_arrays)
    return compare(
        case,
        arrays,
        peers.runs_of(case, host_arrays, arrays),
        lambda traffic: _large_product(case.dtype) if case.flops else _copy_of(traffic),
        lambda runs: take_turns({name: _turn_of(run) for name, run in runs.items()}, rounds),
        _TOLERANCES[case.dtype],
    )
