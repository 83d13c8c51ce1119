"""The activations and `add`."""

import functools
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import promote, result_spec
from numkern.dispatch.registry import Op, Outcome
from numkern.kernels.cpu import pointwise
from numkern.kernels.problems import ACTIVATIONS, Epilogue, Pointwise, Spec
from numkern.kernels.reference import pointwise as reference


class NoSettings(NamedTuple):
    pass


class ReluSettings(NamedTuple):
    slope: float


def _activation_rule(name: str, x: Spec, out: Spec | None, settings: ReluSettings | NoSettings) -> Outcome:
    y = result_spec(x.shape, promote(x=x), out, like=x)
    return Outcome(y, Pointwise(x, None, y, Epilogue(1, 0, name, *settings)))


def _add_rule(a: Spec, b: Spec, out: Spec | None, settings: NoSettings) -> Outcome:
    dtype = promote(a=a, b=b)
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}, but they must broadcast") from None
    y = result_spec(shape, dtype, out, like=next((each for each in (a, b) if each.shape == shape), None))
    return Outcome(y, Pointwise(a.broadcast(shape), b.broadcast(shape), y, Epilogue()))


ACTIVATION = {
    name: Op(name, ("x",), functools.partial(_activation_rule, name), elementwise=True) for name in ACTIVATIONS
}
ADD = Op("add", ("a", "b"), _add_rule, elementwise=True)
for _op in (*ACTIVATION.values(), ADD):
    _op.add_tuned("simd", pointwise.prepare)
    _op.add_reference(reference.prepare)
