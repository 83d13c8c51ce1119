"""Checks and times one case."""

import functools
from dataclasses import dataclass

import numpy as np

import numkern as nk
from numkern.benchmarks import peers
from numkern.benchmarks.cases import Case
from numkern.benchmarks.peaks import copy_of
from numkern.benchmarks.timing import best_seconds

_TOLERANCE = 5e-5  # relative to the largest output


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    kernel: str
    seconds: float
    rate: float
    unit: str  # of the rate: "GFLOP/s" or "GB/s"
    share_of_peak: float
    peer_seconds: dict[str, float]
    times_faster: dict[str, float]


class Disagreement(Exception):
    """numkern and a peer gave different values, so their times cannot be compared."""


def contestants(case: Case, arrays: list[np.ndarray]) -> dict[str, peers.Run]:
    return {"numkern": functools.partial(getattr(nk, case.op), *arrays, **case.settings), **peers.runs_of(case, arrays)}


def check_agreement(case: Case, ours: np.ndarray, peer: str, theirs: np.ndarray) -> None:
    if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= _TOLERANCE * np.abs(theirs).max():
        raise Disagreement(f"{case.name}: numkern's result differs from {peer}'s")


def measure(case: Case, threads: int, rounds: int, peak_gflops: float) -> Result:
    arrays = case.arrays()
    runs = contestants(case, arrays)
    ours, others = runs["numkern"](), list(runs)[1:]
    for peer in others:
        check_agreement(case, ours, peer, np.asarray(runs[peer]()))
    traffic = ours.nbytes + sum(array.nbytes for array in arrays)
    if case.flops is None:
        runs["copy"] = copy_of(traffic, threads)
    seconds = best_seconds(runs, rounds)
    time = seconds["numkern"]
    rate = (case.flops or traffic) / time / 1e9
    return Result(
        case.name,
        case.group,
        nk.explain(getattr(nk, case.op), *arrays, **case.settings).steps[0].kernel,
        time,
        rate,
        "GFLOP/s" if case.flops else "GB/s",
        rate / peak_gflops if case.flops else seconds["copy"] / time,
        {peer: seconds[peer] for peer in others},
        {peer: seconds[peer] / time for peer in others},
    )
