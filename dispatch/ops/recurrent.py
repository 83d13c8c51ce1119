"""The recurrent ops. Each has a twin that also saves what its gradients need."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.recurrent_kernels import with_sweeps
from numkern.dispatch.ops.rules import promote, result_spec
from numkern.dispatch.registry import SAVING, Call, Op, Outcome
from numkern.kernels.core.specs import Spec, working_dtype
from numkern.kernels.recurrent.cells import DESIGNS
from numkern.kernels.recurrent.problem import Recurrence

Shape = tuple[int, ...]
# Whether each direction starts at the bottom, and at the right.
_CORNERS = {
    1: ((False, False),),
    2: ((False, False), (False, True)),
    4: ((False, False), (True, False), (False, True), (True, True)),
}


class LstmResult(NamedTuple):
    y: np.ndarray
    h: np.ndarray
    c: np.ndarray


class LstmState(NamedTuple):
    h: np.ndarray
    c: np.ndarray


class GruResult(NamedTuple):
    y: np.ndarray
    h: np.ndarray


class LstmSettings(NamedTuple):
    reverse: bool


class GruSettings(NamedTuple):
    reverse: bool
    reset_after: bool


def _need_shapes(shape: Shape, because: str, **arrays: Spec | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, but must be {shape} for {because}")


def _need_integers(shape: Shape, because: str, **limits: Spec | None) -> None:
    _need_shapes(shape, because, **limits)
    for name, array in limits.items():
        if array is not None and array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} has dtype {array.dtype}, but must hold integers")


def _check_weights(x: Spec, w_ih: Spec | None, w_hh: Spec | None, gates: int, **biases: Spec | None) -> Spec:
    if w_hh is None:
        raise TypeError("w_hh is None, but must be an array")
    *stack, rows, units = w_hh.shape if len(w_hh.shape) > 1 else (0, 0, 0)
    if stack not in ([], [1], [2]) or rows != gates * units:
        fits = f"({gates}n, n) for n units, or (2, {gates}n, n) for two directions"
        raise ValueError(f"w_hh has shape {w_hh.shape}, but must be {fits}")
    _need_shapes((*stack, rows, x.shape[-1]), f"x of shape {x.shape} and w_hh of shape {w_hh.shape}", w_ih=w_ih)
    _need_shapes((*stack, rows), f"w_hh of shape {w_hh.shape}", **biases)
    widths = sorted({rows, *(rows * directions for directions in stack)})
    if w_ih is None and x.shape[-1] not in widths:
        fits = " or ".join(map(str, widths))
        raise ValueError(f"x has shape {x.shape}, but with w_ih=None it is projected, and must have {fits} features")
    return w_hh


def _check_steps(x: Spec, lengths: Spec | None, mask: Spec | None) -> None:
    if len(x.shape) != 3:
        raise ValueError(f"x has shape {x.shape}, but must be (steps, batch, features)")
    if lengths is not None and mask is not None:
        raise ValueError("lengths and mask are both given, but only one may be")
    _need_integers(x.shape[1:2], f"x of shape {x.shape}", lengths=lengths)
    _need_shapes(x.shape[:2], f"x of shape {x.shape}", mask=mask)
    if mask is not None:
        promote(mask=mask)


def _sequence(
    op: str, cell: str, x: Spec, w_hh: Spec, out: Spec | None, dtype: np.dtype, reverse: bool, **states: Spec | None
) -> Outcome:
    (steps, batch, features), (*stack, _, units) = x.shape, w_hh.shape
    if reverse and stack == [2]:
        raise ValueError(f"reverse is True, but w_hh of shape {w_hh.shape} has both directions already")
    flips = _CORNERS[2] if stack == [2] else ((False, reverse),)
    state = Spec.dense((*stack, batch, units), dtype)
    _need_shapes(state.shape, f"x of shape {x.shape} and w_hh of shape {w_hh.shape}", **states)
    y = result_spec((steps, batch, len(flips) * units), dtype, out, like=x)
    problem = Recurrence(op, cell, 1, steps, batch, features, units, flips, dtype)
    return Outcome(y, problem, "TNC", (state,) * len(states))


def lstm_rule(*arguments: Any) -> Outcome:
    x, w_ih, w_hh, b, h0, c0, lengths, mask, out, settings = arguments
    dtype = promote(x=x, w_ih=w_ih, w_hh=w_hh, b=b, h0=h0, c0=c0)
    _check_steps(x, lengths, mask)
    w_hh = _check_weights(x, w_ih, w_hh, 4, b=b)
    return _sequence("lstm", "lstm", x, w_hh, out, dtype, settings.reverse, h0=h0, c0=c0)


def _gru_rule(*arguments: Any) -> Outcome:
    x, w_ih, w_hh, b_ih, b_hh, h0, lengths, mask, out, settings = arguments
    dtype = promote(x=x, w_ih=w_ih, w_hh=w_hh, b_ih=b_ih, b_hh=b_hh, h0=h0)
    _check_steps(x, lengths, mask)
    w_hh = _check_weights(x, w_ih, w_hh, 3, b_ih=b_ih, b_hh=b_hh)
    cell = "gru" if settings.reset_after else "gru_reset_first"
    return _sequence("gru", cell, x, w_hh, out, dtype, settings.reverse, h0=h0)


def _lstm_cell_rule(*arguments: Any) -> Outcome:
    x, h, c, w_ih, w_hh, b, out, _ = arguments
    dtype = promote(x=x, h=h, c=c, w_ih=w_ih, w_hh=w_hh, b=b)
    if len(x.shape) != 2:
        raise ValueError(f"x has shape {x.shape}, but must be (batch, features)")
    if w_hh is not None and len(w_hh.shape) != 2:
        raise ValueError(f"w_hh has shape {w_hh.shape}, but must be (4n, n) for n units")
    (batch, features), units = x.shape, _check_weights(x, w_ih, w_hh, 4, b=b).shape[1]
    _need_shapes((batch, units), f"x of shape {x.shape} and w_hh of shape {w_hh.shape}", h=h, c=c)
    problem = Recurrence("lstm_cell", "lstm", 1, 1, batch, features, units, _CORNERS[1], dtype)
    return Outcome(result_spec(h.shape, dtype, out), problem, None, (Spec.dense(c.shape, dtype),))


def _mdlstm_rule(*arguments: Any) -> Outcome:
    x, w_x, w_h, w_v, b, sizes, out, _ = arguments
    dtype = promote(x=x, w_x=w_x, w_h=w_h, w_v=w_v, b=b)
    if len(x.shape) != 4:
        raise ValueError(f"x has shape {x.shape}, but must be (height, width, batch, features)")
    if len(w_h.shape) != 3 or w_h.shape[0] not in _CORNERS or w_h.shape[1] != 5 * w_h.shape[2]:
        raise ValueError(f"w_h has shape {w_h.shape}, but must be (dirs, 5n, n) for n units and 1, 2 or 4 directions")
    (directions, rows, units), because = w_h.shape, f"w_h of shape {w_h.shape}"
    _need_shapes((directions, rows, x.shape[3]), f"x of shape {x.shape} and {because}", w_x=w_x)
    _need_shapes(w_h.shape, because, w_v=w_v)
    _need_shapes((directions, rows), because, b=b)
    _need_integers((x.shape[2], 2), f"x of shape {x.shape}", sizes=sizes)
    height, width, batch, features = x.shape
    problem = Recurrence("mdlstm", "mdlstm", height, width, batch, features, units, _CORNERS[directions], dtype)
    return Outcome(result_spec((directions, height, width, batch, units), dtype, out), problem, "DHWNC")


def check_limits(op: str, limits: np.ndarray | None, most: Shape) -> None:
    """The lengths of sequences with `most` steps, or the sizes of images."""
    if limits is None or not limits.size:
        return
    values = np.asarray(limits.tolist(), object).reshape(-1, len(most))  # on the host, and with nothing to overflow
    wrong = ((values < 0) | (values > most)).any(1)
    if wrong.any():
        first = int(wrong.argmax())
        if len(most) == 1:
            raise ValueError(f"{op}: lengths[{first}] is {values[first, 0]}, but must be from 0 to x's {most[0]} steps")
        raise ValueError(f"{op}: sizes[{first}] is {tuple(values[first])}, but must be from (0, 0) to x's {most}")


def _check_lengths(call: Call, *arrays: Any) -> None:
    check_limits(call.op, arrays[-2], (call.problem.width,))


def _check_sizes(call: Call, *arrays: Any) -> None:
    check_limits(call.op, arrays[-1], (call.problem.height, call.problem.width))


def _completed(names: tuple[str, ...], rule: Callable[..., Outcome], saving: bool, *arguments: Any) -> Outcome:
    outcome, given = rule(*arguments), {name: spec for name, spec in zip(names, arguments, strict=False) if spec}
    has_gaps = not given.keys().isdisjoint(("lengths", "mask", "sizes"))
    problem = outcome.problem._replace(has_gaps=has_gaps, saving=saving, arrays=(*given.values(), outcome.result))
    design, cells = DESIGNS[problem.cell], (len(problem.flips), problem.height, problem.width, problem.batch)
    saved = [
        result_spec((*cells, blocks * problem.units), working_dtype(problem.dtype), None)
        for blocks in (design.saved, design.kept)
    ]
    return Outcome(outcome.result, problem, outcome.layout, (*outcome.more_results, *(saved if saving else ())))


def _recurrent(name: str, arrays: tuple[str, ...], rule: Callable[..., Outcome], bundle: Any, check: Any) -> Op:
    plain, saving = (functools.partial(_completed, arrays, rule, each) for each in (False, True))
    op = with_sweeps(Op(name, arrays, plain, bundle=bundle, check_values=check, rigid_from=1))
    SAVING[op] = with_sweeps(Op(name, arrays, saving, bundle=tuple, check_values=check, rigid_from=1, public=False))
    return op


_STEPS = ("lengths", "mask")
LSTM = _recurrent("lstm", ("x", "w_ih", "w_hh", "b", "h0", "c0", *_STEPS), lstm_rule, LstmResult._make, _check_lengths)
LSTM_CELL = _recurrent("lstm_cell", ("x", "h", "c", "w_ih", "w_hh", "b"), _lstm_cell_rule, LstmState._make, None)
GRU = _recurrent(
    "gru", ("x", "w_ih", "w_hh", "b_ih", "b_hh", "h0", *_STEPS), _gru_rule, GruResult._make, _check_lengths
)
MDLSTM = _recurrent("mdlstm", ("x", "w_x", "w_h", "w_v", "b", "sizes"), _mdlstm_rule, None, _check_sizes)
