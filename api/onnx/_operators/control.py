"""If, Loop and Scan. They run in Python, which Ctrl-C can stop, and call their bodies' programs."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.fusion.tracing.tracer import Tracer
from numkern.onnx._limits import MOST_TRACED_ITERATIONS, checked_shape
from numkern.onnx._operators.table import (
    Array,
    Known,
    dtype_of,
    ints,
    number,
    on_host,
    operator,
)

Body = Any  # a subgraph, as a function of its inputs

_ROW_BYTES = 400  # of Python's objects for one step's output, and of its copy
_control = functools.partial(operator, is_eager=True, takes_any_type=True)


def _truth(condition: Any) -> bool:
    if isinstance(condition, Tracer):
        raise TypeError(
            "its condition depends on traced values, so the model cannot be fused or differentiated through it"
        )
    return bool(number(on_host(condition)))


@_control("If", may_trace_known=True)
def _if(condition: Known, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    """With a traced condition both branches run."""
    if not isinstance(condition, Tracer):
        return tuple((then_branch if _truth(condition) else else_branch)())
    pairs = list(zip(then_branch.only_if(condition)(), else_branch.only_if(~condition)(), strict=True))
    if any(isinstance(a, list) or np.shape(a) != np.shape(b) for a, b in pairs):
        raise TypeError(
            "its branches give different shapes, so it cannot be fused or differentiated with a traced condition"
        )
    return tuple(np.where(*then_branch.together([condition.reshape(()), *pair])) for pair in pairs)


def _steps(body: Body, count: int | None) -> Any:
    for step in itertools.count() if count is None else range(count):
        if body.trace and step == MOST_TRACED_ITERATIONS:
            raise ValueError(f"in a traced function it may run at most {MOST_TRACED_ITERATIONS:,} times")
        yield step


def _stacked(body: Body, rows: Sequence[Sequence[Array]], first: int) -> list[Array]:
    """The body's outputs from that one on. Without any step, they have the shapes that the file declares."""
    if rows:
        return [np.stack(body.together(column)) for column in zip(*rows, strict=True)]
    types = [each.tensor_type for each in body.runner.graph.output_types[first:]]
    return [
        np.empty(checked_shape([0, *(d.dim_value for d in each.shape.dim)]), dtype_of(each.elem_type or 1))
        for each in types
    ]


@_control("Loop", body_conditions=1)
def _loop(count: Known = None, condition: Known = None, *carried: Any, body: Body) -> tuple[Any, ...]:
    goes_on, state, rows = condition is None or _truth(condition), list(carried), list[Any]()
    for step in _steps(body, None if count is None else number(on_host(count))):
        if not goes_on:
            break
        again, *results = body(np.array(step), np.array(True), *state)
        goes_on, state = _truth(again), results[: len(carried)]
        if row := results[len(carried) :]:
            rows.append(row)
            checked_shape([len(rows), sum(each.size * each.dtype.itemsize + _ROW_BYTES for each in row)], np.uint8)
    return *state, *_stacked(body, rows, 1 + len(carried))


def _scanned(body: Body, state: list[Array], sequences: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    if len(lengths := {len(each) for each in sequences}) != 1:
        raise ValueError(f"its sequences must have one length, but they have {sorted(lengths)}")
    rows = []
    for step in _steps(body, lengths.pop()):
        results = body(*state, *(each[step, ...] for each in sequences))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, _stacked(body, rows, len(state))


def _scanned_in_batches(
    body: Body, lengths: Any, inputs: Sequence[Array], count: int, directions: Any
) -> tuple[Any, ...]:
    """As in opset 8. Zeros follow the outputs of a short sequence."""
    samples = []
    for n, steps in enumerate([inputs[-1].shape[1]] * len(inputs[0]) if lengths is None else ints(on_host(lengths))):
        given = zip(inputs[-count:], directions or [0] * count, strict=True)
        sequences = [x[n, :steps][:: -1 if backwards else 1] for x, backwards in given]
        state, stacks = _scanned(body, [each[n, ...] for each in inputs[:-count]], sequences)
        samples.append(
            [*state, *(np.pad(y, [(0, inputs[-1].shape[1] - steps)] + [(0, 0)] * (y.ndim - 1)) for y in stacks)]
        )
    return tuple(_stacked(body, samples, 0))


@_control("Scan")
def _scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    opset: int,
    directions: Any = None,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
) -> tuple[Any, ...]:
    if opset < 9:
        return _scanned_in_batches(body, inputs[0], inputs[1:], num_scan_inputs, directions)

    def each_with(arrays: Sequence[Array], axes: Any, directions: Any) -> Any:
        return zip(arrays, axes or [0] * len(arrays), directions or [0] * len(arrays), strict=True)

    given = each_with(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(x, axis, 0)[:: -1 if backwards else 1] for x, axis, backwards in given]
    state, stacks = _scanned(body, list(inputs[:-num_scan_inputs]), sequences)
    made = each_with(stacks, scan_output_axes, scan_output_directions)
    return *state, *(np.moveaxis(y[:: -1 if backwards else 1], 0, axis) for y, axis, backwards in made)
