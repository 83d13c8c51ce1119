"""The steps that put an array together from pieces. They differ only in their names."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.fused.copies import prepare_copy
from numkern.dispatch.fused.derived import part_of
from numkern.dispatch.ops.gpu import CAN_RUN_PRIMITIVES
from numkern.dispatch.ops.pointwise import ADD
from numkern.dispatch.ops.rules import floating, result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.kernels.core.conversions import assign, unflushed
from numkern.kernels.core.specs import Prepared, Spec, quietly
from numkern.kernels.index import assembly
from numkern.kernels.index.problem import Assembly, Part
from numkern.kernels.pointwise.problem import Epilogue, Pointwise


class AssemblySettings(NamedTuple):
    shape: tuple[int, ...]
    parts: tuple[Part, ...]  # for the last arrays. One more before those is the base
    adds: bool = False  # otherwise the parts must not overlap


def _rule(*arguments: Any) -> Outcome:
    *arrays, out, (shape, parts, adds) = arguments
    y = result_spec(shape, arrays[0].dtype.newbyteorder("="), out, like=arrays[0])
    base = arrays[0] if len(arrays) > len(parts) else None
    return Outcome(y, Assembly(y, base, tuple(arrays[base is not None :]), parts, adds))


def _prepare_sum(source: Spec, target: Spec, call: Call) -> Prepared:
    add = part_of(call, ADD, Pointwise(target, source, target, Epilogue()), target.dtype)
    return Prepared(lambda y, x: add.run(y, y, x), add.nbytes)


def _prepare(call: Call) -> Prepared:
    copy, add = (functools.partial(each, call=call) for each in (prepare_copy, _prepare_sum))
    return assembly.prepare(copy, add, call.problem)


@quietly
def _add(y: np.ndarray, x: np.ndarray) -> None:
    assign(y, unflushed(y) + unflushed(x))


def _assembling(name: str, *, has_base: bool = False) -> Op:
    op = Op(name, ("arrays",), _rule, variadic=True, overwrites=((0, 0),) * has_base, public=False)
    op.add(Kernel("simd", GENERAL, _prepare, requires=(floating,), device="cpu"))
    op.add(Kernel("cuda", GENERAL, _prepare, requires=(floating, *CAN_RUN_PRIMITIVES), device="cuda"))
    op.add_reference(functools.partial(assembly.prepare, lambda *_: Prepared(assign), lambda *_: Prepared(_add)))
    return op


PAD, JOIN, SLICE_GRAD = map(_assembling, ("pad", "concatenate", "slice_grad"))
ASSIGN, SLICE_GRAD_ONTO = (_assembling(name, has_base=True) for name in ("assign", "slice_grad"))
ASSEMBLIES = (PAD, JOIN, SLICE_GRAD, ASSIGN, SLICE_GRAD_ONTO)
