"""Errors that depend on traced values, so that only the running program can raise them."""

from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Kernel, Op, Outcome
from numkern.fusion.gradients.rules import apply
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.specs import Prepared
from numkern.onnx.operators.table import Array


class _Refusal(NamedTuple):
    kind: type[Exception]
    message: str

    def run(self, result: Any, is_bad: Any) -> None:
        if is_bad.item():
            raise self.kind(self.message)
        result[...] = False


_REFUSE = Op(
    "check",
    ("is_bad",),
    lambda is_bad, out, settings: Outcome(result_spec((), is_bad.dtype, out), settings),
    verdicts=(IndexError, ValueError),
    public=False,
)
_REFUSE.add(Kernel("check", GENERAL, lambda call: Prepared(call.problem.run)))


def raising_if(is_bad: Array, error: Exception) -> Array:
    """Returns a traced False, or raises the IndexError or ValueError. The program keeps it if its result is used."""
    return apply(_REFUSE, [is_bad.reshape(())], _Refusal(type(error), str(error)))


def unless(is_bad: Array, error: Exception, values: Array) -> Array:
    """Returns the values, plain or traced, or raises the error if any element is bad."""
    if isinstance(is_bad, Tracer):
        return np.where(raising_if(is_bad.any(), error), 0, values)
    if is_bad.any():
        raise error
    return values


def check_shape(name: str, array: Array, *shapes: tuple[int, ...]) -> None:
    """An absent input passes. Broadcasting would hide a wrong shape."""
    if array is not None and array.shape not in shapes:
        raise ValueError(f"{name} has shape {array.shape}, but must have {' or '.join(map(str, shapes))}")


def rows_at(table: Array, numbers: Array, what: str) -> Array:
    """Unlike an index, a position or a token's number does not count from the end if it is negative."""
    return table.take(unless(numbers < 0, IndexError(f"{what} is negative"), numbers), 0)
