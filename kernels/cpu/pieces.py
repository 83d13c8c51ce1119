"""`concat` and `split`: a threaded copy for each piece."""

import numpy as np

from numkern.kernels.cpu.pointwise import prepare_copy
from numkern.kernels.problems import Pieces, Prepared


def _copies(problem: Pieces, threads: int, *, to_whole: bool) -> list[tuple[int, tuple[slice, ...], Prepared]]:
    copies = []
    for i, (piece, place) in enumerate(zip(problem.pieces, problem.places(), strict=True)):
        if piece.size:
            part = problem.whole._replace(shape=piece.shape)
            copies.append(
                (i, place, prepare_copy(piece, part, threads) if to_whole else prepare_copy(part, piece, threads))
            )
    return copies


def prepare_concat(problem: Pieces, threads: int) -> Prepared:
    copies = _copies(problem, threads, to_whole=True)

    def run(whole: np.ndarray, *pieces: np.ndarray) -> None:
        for i, place, copy in copies:
            copy.run(whole[place], pieces[i])

    return Prepared(run, sum(copy.nbytes for *_, copy in copies))


def prepare_split(problem: Pieces, threads: int) -> Prepared:
    copies = _copies(problem, threads, to_whole=False)

    def run(*arrays: np.ndarray) -> None:
        for i, place, copy in copies:
            copy.run(arrays[i], arrays[-1][place])

    return Prepared(run, sum(copy.nbytes for *_, copy in copies))
