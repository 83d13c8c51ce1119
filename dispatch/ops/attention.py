"""The rules and tuned kernels of `attention`. `fusion/composites/` has its bodies."""

import functools
import math
from typing import Any, NamedTuple

from numkern.dispatch.ops.rules import broadcast_shapes, broadcasts_to, has_elements, promote, result_spec
from numkern.dispatch.registry import SAVING, Op, Outcome
from numkern.kernels.attention import backward, forward
from numkern.kernels.attention.problem import Attention
from numkern.kernels.core.specs import Spec, working_dtype


class AttentionSettings(NamedTuple):
    causal: bool
    scale: float | None


class FormulaSettings(NamedTuple):
    """softmax(where(mask, scale * q @ k.mT, hidden) + added) @ v, with that formula's own NaN."""

    scale: float
    hidden: float
    clears_nan: bool  # in the weights


def _heads(shape: tuple[int, ...]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def stack_of(q: Any, k: Any, v: Any) -> tuple[tuple[int, ...], int]:
    """The result's axes before its steps, and the number of its heads that share a head of k or v."""
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if min(len(each.shape) for each in (q, k, v)) < 2:
        raise ValueError(f"{shapes}, but each must be (..., heads, steps, features)")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{shapes}, but k must have q's features, and v must have k's steps")
    try:
        shared = broadcast_shapes(k.shape[:-2], v.shape[:-2])
        heads, fewer = _heads(q.shape), shared[-1] if shared else 1
        members = heads // fewer if 1 < fewer < heads and heads % fewer == 0 else 1
        return broadcast_shapes(q.shape[:-2], (*shared[:-1], heads) if members > 1 else shared), members
    except ValueError:
        raise ValueError(f"{shapes}, but their batches must broadcast, and the heads of k and v divide q's") from None


def _in_groups(array: Spec, stack: tuple[int, ...], members: int) -> Spec:
    """Broadcast to the stack, whose heads are cut into the groups that share keys."""
    *batch, heads = stack or (1,)
    is_shared = members > 1 and _heads(array.shape) == heads // members
    *strides, head, row, column = array.broadcast((*batch, heads, *array.shape[-2:])).strides
    steps = (head, 0) if is_shared else (head * members, head)
    return Spec((*batch, heads // members, members, *array.shape[-2:]), (*strides, *steps, row, column), array.dtype)


def _rule(
    q: Spec, k: Spec, v: Spec, mask: Spec | None, out: Spec | None, settings: AttentionSettings, saves: bool = False
) -> Outcome:
    dtype, (stack, members) = promote(q=q, k=k, v=v), stack_of(q, k, v)
    scores = (*stack, q.shape[-2], k.shape[-2])
    if mask and (mask.dtype.kind not in "bf" or mask.dtype.itemsize > 8):
        fits = "bool, to choose keys, or floating, to be added; for ones and zeros pass mask != 0"
        raise TypeError(f"mask has dtype {mask.dtype}, but must be {fits}")
    if mask and not broadcasts_to(mask.shape, scores):
        raise ValueError(f"mask has shape {mask.shape}, but must broadcast to that of the scores, {scores}")
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if settings.scale is None else settings.scale
    y = result_spec((*scores[:-1], v.shape[-1]), dtype, out, like=q if len(q.shape) == len(scores) else None)
    statistics = Spec.dense((*scores[:-1], 1), working_dtype(dtype)) if saves else None
    arrays: list[Any] = [
        each and _in_groups(each, stack, members) for each in (q, k, v, mask and mask.broadcast(scores), y, statistics)
    ]
    q, k, v, mask, grouped_y, grouped_statistics = arrays
    problem = Attention(q, k, v, mask, grouped_y, settings.causal, scale, grouped_statistics)
    return Outcome(y, problem, None, (statistics,) * 2 * saves)


def _formula_rule(
    q: Spec, k: Spec, v: Spec, mask: Spec | None, added: Spec | None, out: Spec | None, settings: FormulaSettings
) -> Outcome:
    plain = AttentionSettings(False, settings.scale)
    outcome, lost = _rule(q, k, v, mask, out, plain), 0.0 if settings.clears_nan else math.nan
    added = added and _rule(q, k, v, added, out, plain).problem.mask
    problem = outcome.problem._replace(hidden=settings.hidden, added=added, empty_row=lost, invalid_row=lost)
    return Outcome(outcome.result, problem)


def _grad_rule(
    dy: Spec,
    y: Spec,
    peaks: Spec,
    shares: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    outs: Any,
    settings: AttentionSettings,
) -> Outcome:
    """The gradients are broadcast as y is, so k's and v's have a term for each of q's heads."""
    problem, (stack, members) = _rule(q, k, v, mask, None, settings, True).problem, stack_of(q, k, v)
    results = [
        result_spec(
            (*stack, *x.shape[-2:]),
            y.dtype if x.shape[:-2] == stack else peaks.dtype,
            out,
            x if x.shape[:-2] == stack else None,
        )
        for x, out in zip((q, k, v), outs or [None] * 3, strict=True)
    ]
    y, *gradients = (_in_groups(each, stack, members) for each in (y, dy, *results))
    return Outcome(results[0], problem._replace(y=y, gradients=tuple(gradients)), None, tuple(results[1:]))


ATTENTION = Op("attention", ("q", "k", "v", "mask"), _rule)
SAVING[ATTENTION] = ATTENTION.fused(ATTENTION.arrays, functools.partial(_rule, saves=True), bundle=tuple, rigid_from=1)
ATTENTION_FORMULA = ATTENTION.fused((*ATTENTION.arrays, "added"), _formula_rule)
ATTENTION_GRAD = Op(
    "attention_grad",
    ("dy", "y", "peaks", "shares", *ATTENTION.arrays),
    _grad_rule,
    bundle=tuple,
    out_for_each=True,
    public=False,
)
for _op in (ATTENTION, SAVING[ATTENTION], ATTENTION_FORMULA):
    _op.add_tuned("simd", forward.prepare, requires=(has_elements,))
ATTENTION_GRAD.add_tuned("simd", backward.prepare, requires=(has_elements,))
