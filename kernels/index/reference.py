"""Gather, scatter-add, scan, concat and split with NumPy or CuPy."""

from collections.abc import Iterator

import numpy as np

from numkern.kernels.core.conversions import assign
from numkern.kernels.core.slabs import Cut, Part, cut_to, halves_of, in_slabs, outermost
from numkern.kernels.core.specs import Prepared, quietly, xp_of
from numkern.kernels.index.problem import Gather, Pieces, Scan, ScatterAdd
from numkern.kernels.index.sorting import in_range

_GATHER_BYTES = 32  # that the library needs for each value


def prepare_concat(problem: Pieces) -> Prepared:
    def run(whole: np.ndarray, *pieces: np.ndarray) -> None:
        for piece, place in zip(pieces, problem.places(), strict=True):
            assign(whole[place], piece)

    return Prepared(run)


def prepare_split(problem: Pieces) -> Prepared:
    def run(*arrays: np.ndarray) -> None:
        *pieces, whole = arrays
        for piece, place in zip(pieces, problem.places(), strict=True):
            piece[...] = whole[place]

    return Prepared(run)


def _prepare_whole_gather(problem: Gather) -> Prepared:
    def run(y: np.ndarray, x: np.ndarray, indices: np.ndarray) -> None:
        chosen = in_range(problem.indices.view(indices), problem.x.shape[-1])
        problem.y.view(y)[...] = np.take_along_axis(problem.x.view(x), chosen, -1)

    return Prepared(run)


def _halves(problem: Gather) -> Iterator[tuple[Gather, Cut]]:
    rank = len(problem.y.shape)
    if (axis := outermost(problem.y, range(rank))) is not None:
        for span in halves_of(range(problem.y.shape[axis])):
            x = Part(problem.x, axis, range(problem.x.shape[axis]) if axis == rank - 1 else span)
            indices, y = Part(problem.indices, axis, span), Part(problem.y, axis, span)
            yield Gather(x.spec, indices.spec, y.spec), cut_to(y, x, indices)


def prepare_gather(problem: Gather) -> Prepared:
    """No tuned kernel takes narrow integers, such as an image's."""
    return in_slabs(problem, _prepare_whole_gather, lambda part: part.y.size * _GATHER_BYTES, _halves)


def prepare_scatter_add(problem: ScatterAdd) -> Prepared:
    """On a GPU, CuPy's atomic sums need not repeat."""

    @quietly
    def run(y: np.ndarray, x: np.ndarray, indices: np.ndarray) -> None:
        xp, size = xp_of(y), problem.y.shape[-1]
        dtype = np.promote_types(y.dtype, np.int32) if y.dtype.kind in "biu" else y.dtype  # CuPy adds no narrower ones
        sums, terms = xp.zeros(problem.y.size, dtype), problem.x.view(x).ravel()
        starts = xp.arange(0, problem.y.size, size).reshape(*problem.y.shape[:-1], 1)
        places = (starts + in_range(problem.indices.view(indices), size)).ravel()
        for part in ("real", "imag") if y.dtype.kind == "c" else ("real",):  # CuPy adds no complex values in place
            xp.add.at(getattr(sums, part), places, getattr(terms, part))
        problem.y.view(y)[...] = sums.reshape(problem.y.shape)

    return Prepared(run)


def prepare_scan(problem: Scan) -> Prepared:
    @quietly
    def run(y: np.ndarray, x: np.ndarray) -> None:
        problem.y.view(y)[...] = problem.x.view(x).cumsum(-1, y.dtype)

    return Prepared(run)
