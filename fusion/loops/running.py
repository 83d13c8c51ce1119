"""Runs a loop's node: its body is compiled like any fused function, and then called for each step."""

from typing import Any

import numpy as np

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.fusion.graph import views
from numkern.fusion.running.compiler import compiled
from numkern.fusion.running.workspace import Workspace
from numkern.kernels.core.specs import Prepared, Spec


def _rule(*arguments: Any) -> Outcome:
    *operands, _, settings = arguments
    body, steps, _ = settings
    first, *others = (
        result_spec(value.shape if place < body.carries else (steps, *value.shape), value.dtype, None)
        for place, value in enumerate(body.outputs)
    )
    return Outcome(first, (operands, settings), None, tuple(others))


def _prepare(call: Call) -> Prepared:
    (operands, (body, steps, reverse)), device = call.problem, call.where
    carries, constants_at, outputs = body.carries, body.carries + body.sequences, len(body.outputs)
    carried = [Spec.dense(*value.type) for value in body.inputs[:carries]]
    specs = [*carried, *(each.pick(range(1, len(each.shape))) for each in operands[carries:constants_at])]
    in_c_order = [views.identity(value, tuple(range(len(value.shape)))) for value in body.outputs]
    program, workspace = compiled(device, body.inputs, [*specs, *operands[constants_at:]], in_c_order), Workspace()

    def run(*arrays: np.ndarray) -> None:
        results, given = arrays[:outputs], arrays[outputs:]
        # The carries take turns between two places, such that they end in the results.
        old, new = (results[:carries], list(map(device.empty, carried)))[:: -1 if steps % 2 else 1]
        for carry, initial in zip(old, given, strict=False):
            carry[...] = initial
        for step in range(steps)[:: -1 if reverse else 1]:
            inputs = [*old, *(each[step, ...] for each in given[carries:constants_at]), *given[constants_at:]]
            program.run(inputs, workspace, [*new, *(each[step, ...] for each in results[carries:])])
            old, new = new, old

    return Prepared(run)


def loop_op(name: str) -> Op:
    op = Op(name, ("arrays",), _rule, variadic=True, bundle=tuple, rigid_from=0, public=False)
    op.add(Kernel("loop", GENERAL, _prepare))
    return op
