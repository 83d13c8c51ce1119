"""The gradients of the recurrent ops. A sweep gives those of the gates, and the others are products of them."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.fused.recurrent import BACK, WITHIN, BackSettings, WithinSettings
from numkern.dispatch.ops.recurrent import GRU, LSTM, LSTM_CELL, MDLSTM
from numkern.dispatch.registry import SAVING
from numkern.fusion.gradients.rules import Forward, apply, gradient_of
from numkern.fusion.tracing.tracer import Tracer, value_of
from numkern.kernels.recurrent.problem import Recurrence


class Back(NamedTuple):
    """The backward pass through one layer."""

    problem: Recurrence
    dgates: Tracer  # (directions, cells, values)
    kept: Tracer
    initial: list[Tracer]  # dh0 and dc0
    real: Any

    def block(self, array: Tracer, first: int, end: int) -> Tracer:
        return array[..., first * self.problem.units : end * self.problem.units]

    def through_projection(self, x: Tracer, w: Any, gates: int) -> tuple[Any, Any, Tracer]:
        """dx, dw, and the gradient of a bias."""
        dgates = self.block(self.dgates, 0, gates)
        if w is None:
            dx = (
                functools.reduce(operator.add, dgates)
                if x.shape[-1] == dgates.shape[2]
                else np.concatenate(list(dgates), 1)
            )
            return dx.reshape(x.shape), None, dgates.sum(1)
        dx = functools.reduce(operator.add, map(operator.matmul, dgates, w if w.ndim == 3 else [w]))
        seen: Any = x if self.real is None else np.where(self.real[..., None], x, 0)  # 0 times NaN would be NaN
        return dx.reshape(x.shape), dgates.mT @ seen.reshape(dgates.shape[1], x.shape[-1]), dgates.sum(1)


def _back(f: Forward, real: Any, *arrays: Any) -> Back:
    problem, dy = f.problem._replace(arrays=()), f.dy
    # Where a user's kernel may run the forward pass, nothing was saved.
    gates, kept = (apply(SAVING[f.node.op], f.inputs, f.settings) if f.node.op in SAVING else f.results)[-2:]
    if dy is None:
        dy = np.broadcast_to(Tracer(f.y.tracing, value_of(f.y.tracing, f.y.dtype.type(0))), f.y.shape)
    dy = dy[None] if problem.op == "lstm_cell" else dy
    dgates, *initial = apply(BACK[problem.op], (gates, kept, dy, real, *arrays), BackSettings(problem))
    dgates, kept = (each.reshape(len(each), math.prod(each.shape[1:-1]), each.shape[-1]) for each in (dgates, kept))
    return Back(problem, dgates, kept, initial, real)


def real_steps(op: str, steps: int, lengths: Any, mask: Any) -> Any:
    """(T, B), or None if all are."""
    if lengths is not None:
        return apply(WITHIN, [lengths], WithinSettings(op, (steps,)))
    return mask if mask is None or mask.dtype == bool else mask != 0


def _shaped_as_inputs(f: Forward, gradients: list[Any]) -> list[Any]:
    """Each has an axis for the directions, which its input may lack."""
    shaped = [None if x is None else dx.reshape(x.shape) for x, dx in zip(f.inputs, gradients, strict=False)]
    return shaped + [None] * (len(f.inputs) - len(shaped))


def _lstm_weights(back: Back, x: Tracer, w_ih: Any) -> list[Any]:
    dx, dw_ih, db = back.through_projection(x, w_ih, 4)
    return [dx, dw_ih, back.dgates.mT @ back.block(back.kept, 0, 1), db]


@gradient_of(LSTM, SAVING[LSTM])
def _lstm(f: Forward) -> list[Any]:
    x, w_ih, w_hh, _, _, _, lengths, mask = f.inputs
    back = _back(f, real_steps("lstm", len(x), lengths, mask), w_hh, *f.cotangents[1:3])
    return _shaped_as_inputs(f, [*_lstm_weights(back, x, w_ih), *back.initial])


@gradient_of(LSTM_CELL, SAVING[LSTM_CELL])
def _lstm_cell(f: Forward) -> list[Any]:
    x, _, _, w_ih, w_hh, _ = f.inputs
    back = _back(f, None, w_hh, None, f.cotangents[1])
    dx, *weights = _lstm_weights(back, x, w_ih)
    return _shaped_as_inputs(f, [dx, *back.initial, *weights])


@gradient_of(GRU, SAVING[GRU])
def _gru(f: Forward) -> list[Any]:
    x, w_ih, w_hh, _, _, _, lengths, mask = f.inputs
    back = _back(f, real_steps("gru", len(x), lengths, mask), w_hh, f.cotangents[1], None)
    dx, dw_ih, db_ih = back.through_projection(x, w_ih, 3)
    old_h = back.block(back.kept, 0, 1)
    if f.settings.reset_after:
        dhidden, multiplied = back.block(back.dgates, 3, 4), old_h
        db_hh: Any = np.concatenate([back.block(db_ih, 0, 2), dhidden.sum(1)], 1)
    else:
        dhidden, multiplied, db_hh = back.block(back.dgates, 2, 3), back.block(back.kept, 1, 2), db_ih
    dw_hh = np.concatenate([back.block(back.dgates, 0, 2).mT @ old_h, dhidden.mT @ multiplied], 1)
    return _shaped_as_inputs(f, [dx, dw_ih, dw_hh, db_ih, db_hh, back.initial[0]])


@gradient_of(MDLSTM, SAVING[MDLSTM])
def _mdlstm(f: Forward) -> list[Any]:
    x, w_x, w_h, w_v, _, sizes = f.inputs
    back = _back(f, None if sizes is None else apply(WITHIN, [sizes], WithinSettings("mdlstm", x.shape[:2])), w_v, w_h)
    dx, dw_x, db = back.through_projection(x, w_x, 5)
    both = back.dgates.mT @ back.block(back.kept, 0, 2)
    return [dx, dw_x, back.block(both, 1, 2), back.block(both, 0, 1), db, None]
