"""`take`, as an op that plain arrays can call."""

from typing import NamedTuple

from numkern.dispatch.ops.rules import axis_of, result_spec
from numkern.dispatch.registry import Op, Outcome
from numkern.fusion.composites.composite import Array, AsGiven, body_of
from numkern.kernels.core.specs import Spec


class TakeSettings(NamedTuple):
    axis: int


def _rule(x: Spec, indices: Spec, out: Spec | None, settings: TakeSettings) -> Outcome:
    axis = axis_of(settings.axis, x.shape, "x")
    if x.dtype.kind not in "biufc":
        raise TypeError(f"x has dtype {x.dtype}, but must hold numbers")
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"indices has dtype {indices.dtype}, but must hold integers")
    if indices.size and not x.shape[axis]:
        raise IndexError(f"take: there is nothing to take from x of shape {x.shape} along axis {axis}")
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Outcome(result_spec(shape, x.dtype.newbyteorder("="), out), None)


TAKE = Op("take", ("x", "indices"), _rule, verdicts=(IndexError,), contracts=True)


@body_of(TAKE, differentiable=True, inlined=True)
def _take(x: AsGiven, indices: AsGiven, settings: TakeSettings) -> Array:
    return x.take(indices if indices.size else indices.astype(int), settings.axis)
