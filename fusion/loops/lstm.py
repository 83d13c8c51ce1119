"""An LSTM whose gates get a term from the user's own function, as a traced loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.gemm import LINEAR, LinearSettings
from numkern.dispatch.ops.recurrent import LSTM, LstmSettings, lstm_rule
from numkern.dispatch.ops.rules import broadcasts_to
from numkern.dispatch.planning import outcome_of
from numkern.dispatch.registry import Op
from numkern.fusion.gradients.recurrent import real_steps
from numkern.fusion.gradients.rules import apply, zeros
from numkern.fusion.graph.nodes import Type, Value, placeholder, refusal
from numkern.fusion.loops.gradient import differentiable_loop, looped
from numkern.fusion.loops.scan import Carry, Loop
from numkern.fusion.tracing import trees
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.recording import enclosing_trace, is_array
from numkern.fusion.tracing.tracer import Tracer, value_of
from numkern.kernels.core.specs import Spec, working_dtype

Transform = Callable[[Any, Any, Any], tuple[Any, Any]]

_NAME = "lstm_custom"
_CHECKS, _LOOP = Op(_NAME, LSTM.arrays, lstm_rule, public=False), differentiable_loop(_NAME)


class CustomResult(NamedTuple):
    y: np.ndarray
    h: np.ndarray
    c: np.ndarray
    state: Any


def lstm_custom(arrays: Sequence[Any], transform: Transform, params: Any, state: Any, reverse: bool) -> CustomResult:
    """It must be called in a trace. `arrays` are those of `lstm`."""
    if state is None:
        return lstm_custom(arrays, _stateless(transform), params, (), reverse)._replace(state=None)
    trace = enclosing_trace()
    assert trace is not None
    x, w_ih, w_hh, b, h0, c0, lengths, mask = given = [_traced(trace, array) for array in arrays]
    specs = [None if array is None else Spec.dense(array.shape, array.dtype) for array in given]
    problem = outcome_of(_CHECKS, [*specs, None], LstmSettings(reverse)).problem
    dtype = np.result_type(
        problem.dtype, *(each.dtype for each in trees.flatten((params, state))[0] if _promotes(each))
    )
    wide, stack = working_dtype(dtype), w_hh.shape[:-2]

    real, hidden = real_steps(_NAME, len(x), lengths, mask), Type((*stack, problem.batch, problem.units), wide)
    leaves, tree = trees.flatten(state)
    initial = [Tracer(trace, zeros(hidden)) if each is None else each.astype(wide, copy=False) for each in (h0, c0)]
    initial += [_state_leaf(trace, leaf, wide, stack, None if real is None else problem.batch) for leaf in leaves]
    projected = _projections(x if real is None else np.where(real[..., None], x, 0), w_ih, b, w_hh.shape, wide)
    w_hh, *initial = (each if stack else each[None] for each in (w_hh.astype(wide, copy=False), *initial))

    gates, weights = _stand_in(trace, projected[0]), _stand_in(trace, w_hh)
    is_real, before = None if real is None else _stand_in(trace, real), [_stand_in(trace, each) for each in initial]
    effects, trace.effects = trace.effects, []
    output, *after = trace.in_loop(
        lambda: _step(lambda h, old: transform(h, old, params), tree, gates, weights, is_real, before)
    )
    runs, printed, trace.effects = [], trace.effects, effects
    for direction, (_, backwards) in enumerate(problem.flips):
        carries = [Carry(a.value, b, c[direction].value) for a, b, c in zip(before, after, initial, strict=True)]
        sequences = {gates.value: projected[direction].value} | ({} if is_real is None else {is_real.value: real.value})
        loop = Loop(carries, sequences, {weights.value: w_hh[direction].value}, [output, *printed], len(x), backwards)
        results = looped(trace, _LOOP, loop)
        runs.append([Tracer(trace, value) for value in results[: len(carries) + 1]])
        trace.effects += results[len(carries) + 1 :]

    *finals, outputs = zip(*runs, strict=True)
    h, c, *leaves = (np.stack(each) if stack else each[0] for each in finals)
    y = outputs[0] if len(outputs) == 1 else np.concatenate(outputs, 2)
    y, h, c, *leaves = (each.astype(dtype, copy=False) if each.dtype == wide else each for each in (y, h, c, *leaves))
    return CustomResult(y, h, c, trees.unflatten(tree, leaves))


def _stateless(transform: Transform) -> Transform:
    def with_empty_state(h: Any, state: Any, params: Any) -> Any:
        match answer := transform(h, None, params):
            case (extra, None):
                return extra, state
        return answer

    return with_empty_state


def _promotes(leaf: Any) -> bool:
    """Whether it is a floating array. A Python number takes the arrays' dtype, even when it is traced."""
    return (not leaf.is_weak if isinstance(leaf, Tracer) else is_array(leaf)) and np.dtype(leaf.dtype).kind == "f"


def _traced(trace: Trace, array: Any) -> Any:
    return None if array is None else Tracer(trace, value_of(trace, array))


def _stand_in(trace: Trace, whole: Tracer) -> Any:
    """For one step of a sequence, or for one direction's part."""
    return Tracer(trace, placeholder(Type(whole.shape[1:], whole.dtype)), is_argument=True)


def _state_leaf(trace: Trace, leaf: Any, wide: np.dtype, stack: tuple[int, ...], batch: int | None) -> Tracer:
    """`batch` is given if some steps may be skipped."""
    if not (is_array(leaf) or isinstance(leaf, Tracer | int | float | np.generic)):
        raise TypeError(f"{_NAME}: state holds {leaf!r}, but must hold arrays, in containers such as dicts and lists")
    array, leading = _traced(trace, leaf), (*stack, *(() if batch is None else (batch,)))
    if array.shape[: len(leading)] != leading:
        reasons = ["the directions"] * bool(stack) + ["the batch, to carry over at skipped steps"] * (batch is not None)
        fits = f"must start with {leading}, for {' and '.join(reasons)}"
        raise ValueError(f"{_NAME}: state holds an array of shape {array.shape}, but each {fits}")
    return array.astype(wide if array.dtype.kind == "f" else array.dtype, copy=False)


def _projections(x: Any, w_ih: Any, b: Any, w_hh: tuple[int, ...], wide: np.dtype) -> list[Tracer]:
    """For each direction."""
    directions, rows = w_hh[0] if len(w_hh) == 3 else 1, w_hh[-2]
    biases = [None] * directions if b is None else b.reshape(directions, rows)
    if w_ih is not None:
        weights = w_ih.astype(wide, copy=False).reshape(directions, rows, x.shape[2])
        return [apply(LINEAR, (x, w, bias), LinearSettings(None)) for w, bias in zip(weights, biases, strict=True)]
    parts = [x] * directions if x.shape[2] == rows else [x[..., :rows], x[..., rows:]]
    return [
        part.astype(wide, copy=False) + (0 if bias is None else bias) for part, bias in zip(parts, biases, strict=True)
    ]


def _step(
    transform: Callable[[Any, Any], Any], tree: Any, gates: Any, w_hh: Tracer, is_real: Any, before: list[Any]
) -> list[Value]:
    """y, and the new h, c and state."""
    (h, c, *old), trace = before, gates.tracing
    answer = transform(h, trees.unflatten(tree, old))
    if not isinstance(answer, tuple | list) or len(answer) != 2 or answer[0] is None:
        raise refusal(f"transform must return (extra, new_state), but it returned {answer!r}")
    extra, new_nest = _traced(trace, answer[0]), trees.flatten(answer[1])[1]
    if not broadcasts_to(extra.shape, gates.shape):
        raise ValueError(f"{_NAME}: transform's extra has shape {extra.shape}, but must be the gates', {gates.shape}")
    if not trees.are_alike(tree, new_nest):
        raise refusal(f"transform's new state must be nested like the old one, but it is {answer[1]!r}")
    new = [
        _like(each, _traced(trace, leaf))
        for each, leaf in zip(old, trees.leaves_like(tree, answer[1], "state"), strict=True)
    ]
    if is_real is not None:
        new = [np.where(is_real[:, *[None] * (a.ndim - 1)], a, b) for a, b in zip(new, old, strict=True)]
    total = gates + _like(gates, np.broadcast_to(extra, gates.shape), "extra")
    arrays = (total[None], None, w_hh, None, h, c, None, None if is_real is None else is_real[None])
    y, h, c = total.take_over(LSTM, arrays, LstmSettings(False), None)
    return [each.value for each in (y[0], h, c, *new)]


def _like(old: Any, new: Any, name: str = "new state") -> Any:
    if new is None or new.shape != old.shape:
        raise ValueError(f"{_NAME}: transform's {name} holds {new!r} in place of {old!r}, but must keep each shape")
    if not np.can_cast(new.dtype, old.dtype, "same_kind"):
        raise TypeError(f"{_NAME}: transform's {name} holds {new.dtype} values, which cannot become {old.dtype}")
    return new.astype(old.dtype, copy=False)
