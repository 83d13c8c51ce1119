"""Chooses a filter's method by its estimated cycles: a network or a running rank, and one pass or several."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numkern.kernels.compiler.simd import VECTOR_BYTES
from numkern.kernels.core.sizes import chosen, is_less, pinned, smaller
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.filters.cpu import running_rank
from numkern.kernels.filters.cpu.tiling import MOST_BYTES, Tiling, tiling_of
from numkern.kernels.filters.cpu.visits import FEW_TAPS, Planner
from numkern.kernels.filters.folding import folded
from numkern.kernels.filters.precision import lanes_of, widened
from numkern.kernels.filters.problem import Filter, Stage
from numkern.kernels.mapreduce.cpu import tiling as map_reduce
from numkern.kernels.mapreduce.problem import Formula, Instruction, MapReduce

_SMALL_NETWORK, _LARGEST_NETWORK = 27, 128
_READING, _PASSING = 4, 8  # cycles for a vector: to come into a tile, and to go through memory once more
_LAUNCH = 20_000
_PLAN_BYTES, _TAP_BYTES = 4096, 32  # roughly what a plan holds, and what each weight adds


def _cycles(stage: Stage) -> float:
    """For a vector of results."""
    if stage.kind == "rank":
        return 0.25 * stage.terms * math.log2(stage.terms) ** 2
    return 2 + (min(stage.terms, FEW_TAPS) if stage.is_box else 0.7 * stage.terms)


def _sliding(problem: Filter, lanes: np.dtype) -> tuple[float, int]:
    """The running rank filter's cycles for one result, along the axis where they are fewest."""
    (stage,), mask, y = problem.stages, problem.stages[0].mask(), problem.y
    flips = {
        side.axis: len(running_rank.changes(mask, i)[0]) + stage.terms / y.shape[side.axis]
        for i, side in enumerate(stage.sides)
    }
    axis, *others = sorted(flips, key=lambda axis: abs(y.strides[axis]))
    fewest = flips[axis]
    for other in others:
        is_better = is_less(math.floor(flips[other] + 0.5), math.floor(fewest + 0.5))
        axis = chosen(is_better, other, axis)
        fewest = smaller(fewest, flips[other])
    return 8 * fewest + 60 + 16 * lanes.itemsize, axis


def _prepare_rank(problem: Filter, lanes: np.dtype, threads: int) -> Prepared:
    """A network has to be compiled first, which a small array does not repay."""
    (cycles, axis), (stage,), size = _sliding(problem, lanes), problem.stages, problem.y.size
    has_network = stage.terms <= _LARGEST_NETWORK and stage.numbers is None
    repays = has_network and size >= (1 << 12 if stage.terms <= _SMALL_NETWORK else 1 << 18)
    by_network = _cycles(stage) * lanes.itemsize / VECTOR_BYTES if repays else math.inf
    tiling = tiling_of(problem, lanes, sorted_along=pinned(axis) if cycles < by_network else None)
    job = Planner(problem, lanes, tiling).job(min(cycles, by_network) * size, threads)
    return Prepared(job, job.nbytes)


def _in_one_pass(stages: tuple[Stage, ...], tiling: Tiling) -> float:
    """Each stage also filters the halos of the later ones."""
    cycles, overhead = 0.0, 1.0
    for stage in reversed(stages):
        cycles += overhead * _cycles(stage)
        overhead *= math.prod(tiling.overhead(side.axis) for side in stage.sides)
    return cycles + overhead * _READING


def _in_two_passes(problem: Filter, threads: int, in_place: bool) -> Prepared:
    """The first stage goes alone. The others then work in y itself, if they can."""
    x, y, (first, *others), cval = problem
    between = Spec.dense(first.shape_from(x.shape), widened(y.dtype), y.memory_order())
    fits = (between.shape, between.dtype) == (y.shape, y.dtype) and all(
        _can_span(Filter(y, y, (stage,), cval)) for stage in others
    )
    start = prepare(Filter(x, y if fits else between, (first,), cval), threads, in_place)
    rest = prepare(Filter(y if fits else between, y, tuple(others), cval), threads, fits)

    def run(result: np.ndarray, values: np.ndarray, weights: None = None) -> None:
        start.run(halfway := result if fits else between.empty(), values)
        rest.run(result, halfway)

    return Prepared(run, start.nbytes + rest.nbytes)


def _can_span(problem: Filter) -> bool:
    lanes = lanes_of(problem)
    keeps_shape = problem.stages[0].shape_from(problem.y.shape) == problem.y.shape
    return keeps_shape and tiling_of(problem, lanes, in_place=True).values * lanes.itemsize <= 2 * MOST_BYTES


def prepare(problem: Filter, threads: int, in_place: bool = False) -> Prepared:
    lanes, stages = lanes_of(problem), problem.stages
    if stages[0].kind == "rank":
        return _prepare_rank(problem, lanes, threads)
    tiling, vectors = tiling_of(problem, lanes, in_place=in_place), problem.y.size * lanes.itemsize / VECTOR_BYTES
    cycles, apart = _in_one_pass(stages, tiling), 1.15 * sum(map(_cycles, stages)) + 3 * _READING + _PASSING
    is_large = in_place and tiling.values * lanes.itemsize > MOST_BYTES // 4
    if len(stages) > 1 and (is_large or cycles > apart + _LAUNCH / vectors):
        return _in_two_passes(problem, threads, in_place)
    job = Planner(problem, lanes, tiling).job(cycles * vectors, threads)
    return Prepared(job, job.nbytes)


def prepare_sum(terms: Sequence[Filter], threads: int) -> Prepared:
    """The filters have one x, and their results lie as y does. They are added in their order."""
    first, *others = filters = [prepare(term, threads) for term in terms]
    y = terms[0].y
    adding = Formula((), (Instruction("add", (0, 1), (y.dtype,) * 3),))
    add = map_reduce.prepare(MapReduce((y, y), (y,), (), adding), threads)

    def run(result: np.ndarray, x: np.ndarray) -> None:
        first.run(result, x)
        term = y.empty()
        for other in others:
            other.run(term, x)
            add.run(result, result, term)

    return Prepared(run, add.nbytes + sum(each.nbytes for each in filters))


def prepare_for_any_weights(problem: Filter, threads: int) -> Prepared:
    """Traced weights decide which taps count and in what order, so it plans again when they change."""

    @functools.lru_cache(1)
    def planned(weights: bytes) -> Prepared:
        stage = folded(problem.stages[0].with_weights(np.frombuffer(weights)), problem.x.shape)
        return prepare(problem._replace(stages=(stage,)), threads)

    def run(y: np.ndarray, x: np.ndarray, weights: np.ndarray) -> None:
        planned(weights.astype(np.float64).tobytes()).run(y, x)

    return Prepared(run, _PLAN_BYTES + _TAP_BYTES * problem.stages[0].terms)
