"""The rules and tuned kernels of softmax and cross entropy. `fusion/composites/` has their bodies."""

import functools
from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import axis_of, check_choice, has_elements, promote, result_spec
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.slabs import first_where
from numkern.kernels.core.specs import Spec
from numkern.kernels.norm.cpu import softmax
from numkern.kernels.norm.problem import CrossEntropy, Softmax


class SoftmaxSettings(NamedTuple):
    axis: int


class CrossEntropySettings(NamedTuple):
    axis: int
    ignore_index: int
    reduction: str


def _softmax_rule(log: bool, x: Spec, out: Spec | None, settings: SoftmaxSettings) -> Outcome:
    y = result_spec(x.shape, promote(x=x), out, like=x)
    axis = axis_of(settings.axis, x.shape or (1,), "x")
    order = [*(other for other in range(len(x.shape)) if other != axis), axis if x.shape else None]
    return Outcome(y, Softmax(x.pick(order), y.pick(order), log))


def _cross_entropy_rule(logits: Spec, labels: Spec, out: Spec | None, settings: CrossEntropySettings) -> Outcome:
    dtype, axis = promote(logits=logits), axis_of(settings.axis, logits.shape, "logits")
    check_choice("reduction", settings.reduction, ("mean", "sum", "none"))
    classes_last = logits.pick([*(other for other in range(len(logits.shape)) if other != axis), axis])
    if labels.dtype.kind not in "iu" and labels.size:
        raise TypeError(
            f"labels has dtype {labels.dtype}, but must hold integer class numbers, or have the logits' shape"
        )
    if labels.shape != classes_last.shape[:-1]:
        raise ValueError(
            f"labels has shape {labels.shape}, but logits of shape {logits.shape} need {classes_last.shape[:-1]}"
        )
    if logits.shape[axis] == 0:
        raise ValueError(f"logits has shape {logits.shape}, but needs at least one class along axis {settings.axis}")
    loss = result_spec(labels.shape if settings.reduction == "none" else (), dtype, out)
    return Outcome(loss, CrossEntropy(classes_last, dtype, settings.ignore_index, settings.reduction))


def _labels_rule(logits: Spec, labels: Spec, out: Spec | None, settings: CrossEntropySettings) -> Outcome:
    problem = _cross_entropy_rule(logits, labels, None, settings).problem
    return Outcome(result_spec(labels.shape, np.dtype(np.int64), out), problem)


def check_labels(call: Call, logits: np.ndarray, labels: np.ndarray) -> None:
    classes, ignored = call.problem.logits.shape[-1], call.problem.ignore_index
    if call.device == "cuda":  # CuPy cannot compare a narrow int with a number outside its range
        labels = labels.astype(np.int64, copy=False)
    wrong = first_where(labels, lambda some: ((some < 0) | (some >= classes)) & (some != ignored))
    if wrong is not None:
        fits = f"from 0 to {classes - 1}, or ignore_index, {ignored}"
        raise ValueError(f"cross_entropy: labels holds {wrong}, but each must be {fits}")


def _short_lines(call: Call) -> str | None:
    fits = has_elements(call) or softmax.has_short_lines(call.problem)
    return None if fits else "would need a large copy of a single line"


SOFTMAX = Op("softmax", ("x",), functools.partial(_softmax_rule, False))
LOG_SOFTMAX = Op("log_softmax", ("x",), functools.partial(_softmax_rule, True))
for _op in (SOFTMAX, LOG_SOFTMAX):
    _op.add_tuned("simd", softmax.prepare, requires=(_short_lines,))

CROSS_ENTROPY = Op("cross_entropy", ("logits", "labels"), _cross_entropy_rule, check_values=check_labels)
CROSS_ENTROPY.add_tuned("simd", softmax.prepare_cross_entropy, requires=(has_elements,))
# A gradient reads its labels through this, since the loss and its check are dropped if nothing reads them.
CHECKED_LABELS = Op(
    "check_labels", CROSS_ENTROPY.arrays, _labels_rule, check_values=check_labels, contracts=True, public=False
)
