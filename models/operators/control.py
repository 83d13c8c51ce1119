"""If, Loop and Scan. They run in Python, which Ctrl-C can stop, and call their bodies' programs."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.fusion.tracing.tracer import Tracer
from numkern.onnx.limits import MOST_TRACED_ITERATIONS, checked_shape
from numkern.onnx.operators.checks import raising_if
from numkern.onnx.operators.table import (
    Array,
    Known,
    dtype_of,
    filled,
    ints,
    number,
    on_host,
    operator,
)

Body = Any  # a subgraph, as a function of its inputs

_ROW_BYTES = 400  # of Python's objects for one step's output, and of its copy
_control = functools.partial(operator, is_eager=True, takes_any_type=True, only_hands_on=True)


def _truth(condition: Any) -> bool:
    if isinstance(condition, Tracer):
        raise TypeError(
            "its condition depends on traced values, so the model cannot be fused or differentiated through it"
        )
    return bool(number(condition))


@_control("If", may_trace_known=True)
def _if(condition: Known, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    """With a traced condition both branches run."""
    if not isinstance(condition, Tracer):
        return tuple((then_branch if _truth(condition) else else_branch)())
    branches = then_branch.only_if(condition), else_branch.only_if(~condition)
    outcomes = list(map(_attempted, branches))
    if all(isinstance(each, Exception) for each in outcomes):
        raise outcomes[0]
    for branch, outcome, other in zip(branches, outcomes, outcomes[::-1], strict=True):
        if isinstance(outcome, Exception):  # it counts only in a call that takes this branch
            has_failed = raising_if(branch.is_taken, outcome)
            return tuple(_chosen(branch, has_failed, each, each) for each in other)
    return tuple(_chosen(then_branch, condition.reshape(()), *pair) for pair in zip(*outcomes, strict=True))


def _attempted(branch: Body) -> Any:
    """Returns its results, or the error that a plain call would raise there."""
    try:
        return branch()
    except (IndexError, ValueError) as error:
        return error


def _chosen(body: Body, condition: Array, a: Any, b: Any) -> Array:
    if not (hasattr(a, "dtype") and hasattr(b, "dtype") and a.shape == b.shape):
        raise TypeError(
            "its branches give different shapes, so it cannot be fused or differentiated with a traced condition"
        )
    return np.where(*body.together([condition, a, b]))


def _steps(body: Body, count: int | None) -> Any:
    for step in itertools.count() if count is None else range(count):
        if body.trace and step == MOST_TRACED_ITERATIONS:
            raise ValueError(f"in a traced function it may run at most {MOST_TRACED_ITERATIONS:,} times")
        yield step


def _stacked(body: Body, rows: Sequence[Sequence[Array]], first: int) -> list[Array]:
    """The body's outputs from that one on. Without any step, they have the shapes that the file declares."""
    if rows:
        return [np.stack(body.together(column)) for column in zip(*rows, strict=True)]
    types = [each.tensor_type for each in body.graph.output_types[first:]]
    return [
        np.empty(checked_shape([0, *(d.dim_value for d in each.shape.dim)]), dtype_of(each.elem_type or 1))
        for each in types
    ]


@_control("Loop", body_conditions=1)
def _loop(count: Known = None, condition: Known = None, *carried: Any, body: Body) -> tuple[Any, ...]:
    goes_on, state, rows = condition is None or _truth(condition), list(carried), list[Any]()
    ranks = [len(each.tensor_type.shape.dim) for each in body.graph.input_types[:2]]
    for step in _steps(body, None if count is None else number(count)):
        if not goes_on:
            break
        again, *results = body(
            *(np.array(each, ndmin=rank) for each, rank in zip((step, True), ranks, strict=True)), *state
        )
        goes_on, state = _truth(again), results[: len(carried)]
        if row := results[len(carried) :]:
            rows.append(row)
            checked_shape([len(rows), sum(each.size * each.dtype.itemsize + _ROW_BYTES for each in row)], np.uint8)
    return *state, *_stacked(body, rows, 1 + len(carried))


def _scanned(body: Body, state: list[Array], sequences: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    if len(lengths := {len(each) for each in sequences}) != 1:
        raise ValueError(f"its sequences must have one length, but they have {sorted(lengths)}")
    if lengths == {0}:  # a step on zeros shows the sizes that the file leaves open
        zeros = [filled(each, each.shape[1:]) for each in sequences]
        if not isinstance(trial := _attempted(functools.partial(body, *state, *zeros)), Exception):
            return state, [each[None][:0] for each in trial[len(state) :]]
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
