"""Keeps a kernel's temporary arrays small, by halving its problem until each part, a *slab*, needs few enough bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from numkern.kernels.core.places import recorder
from numkern.kernels.core.specs import Prepared, Spec, xp_of

Problem = TypeVar("Problem")
Cut = Callable[..., Sequence[Any]]  # from the arrays of a problem to those of a part

_MOST_BYTES = 24 << 20  # half of what the manual promises, since one such kernel may run inside another
_SLAB_BYTES = 2 << 10  # the Python objects that describe one, roughly


def fits(nbytes: int) -> bool:
    return nbytes <= _MOST_BYTES


class Part(NamedTuple):
    """A stretch of an array along one axis."""

    whole: Spec
    axis: int
    span: range

    @property
    def spec(self) -> Spec:
        shape = self.whole.shape
        return self.whole._replace(shape=(*shape[: self.axis], len(self.span), *shape[self.axis + 1 :]))

    def of(self, array: np.ndarray) -> np.ndarray:
        return along(self.whole.view(array), self.axis, self.span)


def along(array: np.ndarray, axis: int, span: range) -> np.ndarray:
    return array[*[slice(None)] * axis, span.start : span.stop]


def cut_to(*parts: Part | None) -> Cut:
    """An array that has no part stays whole."""
    return lambda *arrays: [part.of(array) if part else array for part, array in zip(parts, arrays, strict=True)]


def halves_of(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]


def outermost(array: Spec, axes: Iterable[int]) -> int | None:
    """Of those that can be halved. Its halves are the most compact in memory."""
    among = set(axes)
    return next((axis for axis in array.memory_order() if axis in among and array.shape[axis] > 1), None)


def in_slabs(
    problem: Problem,
    prepare: Callable[[Problem], Prepared],
    needs: Callable[[Problem], int],
    halves: Callable[[Problem], Iterable[tuple[Problem, Cut]]],
) -> Prepared:
    """`needs` counts a problem's temporary bytes, and `halves` gives nothing for one that cannot be cut."""

    def slabs_of(whole: Problem, cuts: tuple[Cut, ...]) -> Iterator[tuple[Problem, tuple[Cut, ...]]]:
        parts = [] if fits(needs(whole)) else list(halves(whole))
        if not parts:
            yield whole, cuts
        for part, cut in parts:
            yield from slabs_of(part, (*cuts, cut))

    slabs = list(slabs_of(problem, ()))
    if len(slabs) == 1:
        return prepare(problem)
    # Plans may have large tables too. Those that do not fit are made again in each call.
    kept: dict[Problem, Prepared] = {}
    nbytes = len(slabs) * _SLAB_BYTES
    for part, _ in slabs:
        if part not in kept and fits(nbytes):
            kept[part] = prepare(part)
            nbytes += kept[part].nbytes

    def run(*arrays: Any) -> None:
        if recorder.get():
            raise TypeError("a tape would keep all slabs' temporary arrays apart")
        for part, cuts in slabs:
            own: Sequence[Any] = arrays
            for cut in cuts:
                own = cut(*own)
            (kept.get(part) or prepare(part)).run(*own)

    return Prepared(run, nbytes)


def first_where(array: np.ndarray, holds: Callable[[np.ndarray], np.ndarray]) -> Any:
    """The first value for which a comparison holds, or None. A GPU takes all at once, since each look is a wait."""
    if fits(4 * array.size) or xp_of(array) is not np:
        found = array[holds(array)]
        return found[0] if found.size else None
    axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
    found = (first_where(along(array, axis, span), holds) for span in halves_of(range(array.shape[axis])))
    return next((value for value in found if value is not None), None)
