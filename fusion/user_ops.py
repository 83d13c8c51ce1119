"""Ops that users define."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numkern.dispatch.arrays import read_only
from numkern.dispatch.ops.rules import broadcast_shapes, result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.fusion.gradients.rules import Forward
from numkern.fusion.graph.nodes import Type, refusal
from numkern.kernels.core.specs import Prepared, Spec


class UserOp(Op):
    """It has one kernel, the user's function, under its own name."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        result: Callable[..., Any] | None,
        gradient: Callable[..., Any] | None,
    ) -> None:
        super().__init__(
            name, ("arrays",), functools.partial(_rule, result), variadic=True, public=False, from_user=True
        )
        self._gradient, self.gradient = gradient, self._checked_gradient
        self.add(Kernel(name, GENERAL, functools.partial(_prepare, function), writes_last=True, from_user=True))

    def _checked_gradient(self, f: Forward) -> Sequence[Any]:
        if self._gradient is None:
            raise refusal(f"{self.name} has no gradient; pass one to define_op")
        found = self._gradient(f.dy, *f.inputs)
        found = list(found) if isinstance(found, tuple | list) else [found]
        if len(found) != len(f.inputs):
            raise refusal(f"the gradient of {self.name} gave {len(found)} arrays, but must give {len(f.inputs)}")
        for gradient, x in zip(found, f.inputs, strict=True):
            if gradient is not None and broadcast_shapes(np.shape(gradient), x.shape) != np.shape(gradient):
                raise refusal(f"the gradient of {self.name} has shape {np.shape(gradient)} for an array of {x.shape}")
        return found


def _rule(result: Callable[..., Any] | None, *arguments: Any) -> Outcome:
    *arrays, out, _ = arguments
    shape, dtype = result(*(Type(each.shape, each.dtype) for each in arrays)) if result else arrays[0][::2]
    shape, first = tuple(map(int, shape)), arrays[0]
    like: Spec | None = first if first.shape == shape else None
    return Outcome(result_spec(shape, np.dtype(dtype).newbyteorder("="), out, like), None)


def _prepare(function: Callable[..., Any], call: Call) -> Prepared:
    def run(y: np.ndarray, *arrays: np.ndarray) -> None:
        answer = function(*map(read_only, arrays))
        if np.shape(answer) != y.shape:
            raise ValueError(f"it returned shape {np.shape(answer)}, but its result has shape {y.shape}")
        np.copyto(y, answer)

    return Prepared(run)
