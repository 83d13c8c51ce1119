"""Checks and times a series of calls that each have a new shape.

No call can be repeated, so the figure is a ratio of total times, and not one of fastest calls.
"""

import functools
import gc
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage

import numkern as nk
from numkern.benchmarks.cases.downloads import require
from numkern.benchmarks.cases.new_shapes import UNTIMED_CALLS, Feeds, FilterSeries, ModelSeries, OptimisedSeries
from numkern.benchmarks.cases.packages import Call, PackageSeries
from numkern.benchmarks.harness.measure import FUSED, OURS, Disagreement, Result
from numkern.benchmarks.harness.timing import wait_for_idle_threads
from numkern.benchmarks.peers.runtimes import imported_onnx_runtime, onnx_runtime_session

AnySeries = ModelSeries | FilterSeries | PackageSeries

_BLOCKS = 5  # The contestants take so many turns in a round, so that a busy spell of the machine falls on both.
_RUNTIME = "ONNX Runtime"
_SCIPY = "SciPy"
_ORIGINAL = "the original"


class _Round(NamedTuple):
    seconds: dict[str, float]  # Each contestant's timed calls took so long in all.
    traffic: int  # This counts the bytes of those calls' given inputs and first outputs.


class _Contestant:
    """Makes one library's calls, and hands its own outputs on where the case carries them."""

    def __init__(self, call: Call, carried: Sequence[str]) -> None:
        self._call = call
        self._carried = carried
        self._state: Feeds = {}

    def turn(self, block: Sequence[Feeds]) -> tuple[float, list[Any]]:
        """Returns the calls' total time, and a copy of each call's first output."""
        wait_for_idle_threads()
        seconds = 0.0
        firsts = []
        for given in block:
            feeds = given | self._state
            start = time.perf_counter()
            outputs = self._call(feeds)
            seconds += time.perf_counter() - start
            # A copy leaves the library free to use its output's memory again, as it would in a real loop.
            firsts.append(np.array(outputs[0]))
            self._state = dict(zip(self._carried, outputs[1:], strict=False))
            del outputs
        return seconds, firsts


def _check(case: AnySeries, peer: str, ours: Any, theirs: Any) -> None:
    if ours.shape != theirs.shape or not abs(ours - theirs).max() <= case.tolerance * abs(theirs).max():
        raise Disagreement(f"{case.name}: numkern's result differs from {peer}'s, which has the shape {theirs.shape}")


def _round(case: AnySeries, calls: Mapping[str, Call], inputs: Sequence[Feeds], carried: Sequence[str] = ()) -> _Round:
    """`calls` holds numkern's and one peer's."""
    (peer,) = calls.keys() - {OURS}
    contestants = {name: _Contestant(call, carried) for name, call in calls.items()}
    length = math.ceil(case.calls / _BLOCKS)
    timed = [inputs[start : start + length] for start in range(UNTIMED_CALLS, len(inputs), length)]
    seconds = dict.fromkeys(calls, 0.0)
    traffic = 0
    for number, block in enumerate([inputs[:UNTIMED_CALLS], *timed]):
        results = {}
        for name, contestant in contestants.items():
            elapsed, results[name] = contestant.turn(block)
            if number > 0:
                seconds[name] += elapsed
        for feeds, ours, theirs in zip(block, results[OURS], results[peer], strict=True):
            _check(case, peer, ours, theirs)
            if number > 0:
                traffic += ours.nbytes + sum(array.nbytes for array in feeds.values())
    return _Round(seconds, traffic)


def _forget_sizes() -> None:
    """Empties numkern's bounded memo tables, which would let a new load profit from the sizes that another has met.

    Compiled code is kept in tables without a bound, and so it stays.
    """
    memoised = type(functools.cache(id))
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("numkern.")]
    for module in modules:
        for value in list(vars(module).values()):
            if isinstance(value, memoised) and value.cache_info().maxsize is not None:
                value.cache_clear()
    gc.collect()


def _model_rounds(case: ModelSeries, rounds: int) -> list[_Round]:
    require("onnx", "onnxruntime")
    from numkern.onnx import load

    original = case.source()
    source = case.optimise(original) if isinstance(case, OptimisedSeries) else original
    inputs = case.inputs()
    # A model that is thrown away makes every call once, so that no kernel compiles later.
    _Contestant(functools.partial(load(source).run, None), case.carried).turn(inputs)

    def one_round() -> _Round:
        _forget_sizes()
        peer = {_RUNTIME: onnx_runtime_session(source)} if source is original else {_ORIGINAL: load(original)}
        models = {OURS: load(source), **peer}
        calls = {name: functools.partial(model.run, None) for name, model in models.items()}
        return _round(case, calls, inputs, case.carried)

    return [one_round() for _ in range(rounds)]


def _package_rounds(case: PackageSeries, rounds: int) -> list[_Round]:
    require("onnx", "onnxruntime", case.label)
    from numkern.onnx import InferenceSession

    sessions = {OURS: InferenceSession, _RUNTIME: imported_onnx_runtime().InferenceSession}
    inputs = case.inputs()
    _Contestant(case.started_with(InferenceSession), ()).turn(inputs)

    def one_round() -> _Round:
        _forget_sizes()
        return _round(case, {name: case.started_with(each) for name, each in sessions.items()}, inputs)

    return [one_round() for _ in range(rounds)]


def _filter_rounds(case: FilterSeries, rounds: int) -> list[_Round]:
    def call_of(ndimage: Any) -> Call:
        function = functools.partial(getattr(ndimage, case.label), **case.settings)
        return lambda feeds: (function(feeds["input"]),)

    calls = {OURS: call_of(nk.ndimage), _SCIPY: call_of(scipy.ndimage)}
    warm_up, *timed = case.inputs(1 + rounds)
    _Contestant(calls[OURS], ()).turn(warm_up)
    return [_round(case, calls, inputs) for inputs in timed]


def measure_series(case: AnySeries, rounds: int) -> Result:
    """Returns the mean times of a call in the round with the median ratio. It raises `Unavailable` if it cannot run."""
    if isinstance(case, ModelSeries):
        measured = _model_rounds(case, rounds)
    elif isinstance(case, PackageSeries):
        measured = _package_rounds(case, rounds)
    else:
        measured = _filter_rounds(case, rounds)
    (peer,) = measured[0].seconds.keys() - {OURS}
    measured.sort(key=lambda each: each.seconds[peer] / each.seconds[OURS])
    seconds, traffic = measured[(rounds - 1) // 2]
    return Result(
        name=case.name,
        group=case.group,
        kernel=FUSED,  # The kernels may change with the shape, so none is named.
        seconds=seconds[OURS] / case.calls,
        rate=traffic / seconds[OURS] / 1e9,
        unit="GB/s",
        peak=None,
        share_of_peak=None,
        peer_seconds={peer: seconds[peer] / case.calls},
        times_faster={peer: seconds[peer] / seconds[OURS]},
    )
