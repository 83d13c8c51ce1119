"""Cuts a pool into smaller ones."""

from collections.abc import Iterator

from numkern.kernels.core.slabs import Cut, Part, cut_to, halves_of, outermost
from numkern.kernels.pool.problem import Pool


def part_of(pool: Pool, axis: int, outputs: range) -> tuple[Pool, Part, Part]:
    """The pool that gives just those outputs along one of y's axes, and its parts of y and of x."""
    axes, inputs = list(pool.axes), outputs
    if (place := axis - (len(pool.y.shape) - len(axes))) >= 0:
        whole = axes[place]
        first = outputs.start * whole.stride - whole.before
        end = outputs[-1] * whole.stride - whole.before + whole.reach
        inputs = range(max(first, 0), min(end, whole.size))
        axes[place] = whole._replace(
            size=len(inputs),
            outputs=len(outputs),
            before=inputs.start - first,
            after=min(end - inputs.stop, whole.after),
        )
    y, x = Part(pool.y, axis, outputs), Part(pool.x, axis, inputs)
    return pool._replace(x=x.spec, y=y.spec, axes=tuple(axes)), y, x


def axis_to_halve(pool: Pool) -> int | None:
    """One that is not pooled, if there is any: the halves of the others share inputs, which are then read twice."""
    first_pooled = len(pool.y.shape) - len(pool.axes)
    if (axis := outermost(pool.y, range(first_pooled))) is not None:
        return axis
    lengths = {first_pooled + i: each.size / each.reach for i, each in enumerate(pool.axes) if each.outputs > 1}
    return max(lengths, key=lengths.__getitem__, default=None)


def halves(pool: Pool) -> Iterator[tuple[Pool, Cut]]:
    axis = axis_to_halve(pool)
    if axis is None:
        return
    for outputs in halves_of(range(pool.y.shape[axis])):
        part, y, x = part_of(pool, axis, outputs)
        yield part, cut_to(y, x)
