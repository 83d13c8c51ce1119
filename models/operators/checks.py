"""Errors that depend on traced values, so that only the running program can raise them."""

from typing import Any, NamedTuple

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Kernel, Op, Outcome
from numkern.fusion.gradients.rules import apply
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
