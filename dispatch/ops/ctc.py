"""The rules and the tuned kernel of CTC's loss and decoding. `fusion/composites/` has their bodies."""

from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import check_choice, promote, result_spec
from numkern.dispatch.registry import SAVING, Call, Op, Outcome
from numkern.kernels.core.specs import Spec, working_dtype, xp_of
from numkern.kernels.ctc import cpu
from numkern.kernels.ctc.problem import Ctc, CtcSettings


class DecodeSettings(NamedTuple):
    blank: int


class Decoded(NamedTuple):
    labels: np.ndarray
    lengths: np.ndarray


def _check_shapes(log_probs: Spec, blank: int, **integers: Spec | None) -> None:
    if len(log_probs.shape) != 3:
        raise ValueError(f"log_probs has shape {log_probs.shape}, but must be (steps, batch, classes)")
    _, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise ValueError(f"blank is {blank}, but must be the number of one of the {classes} classes")
    for name, array in integers.items():
        rank, fits = (2, f"({batch}, longest), with padding") if name == "targets" else (1, f"({batch},)")
        if array and array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} has dtype {array.dtype}, but must hold integers")
        if array and (len(array.shape) != rank or array.shape[0] != batch):
            raise ValueError(f"{name} has shape {array.shape}, but log_probs of shape {log_probs.shape} need {fits}")


def _loss_rule(
    log_probs: Spec, targets: Spec, input_lengths: Spec, target_lengths: Spec, out: Spec | None, settings: CtcSettings
) -> Outcome:
    dtype = promote(log_probs=log_probs)
    check_choice("reduction", settings.reduction, ("mean", "sum", "none"))
    _check_shapes(
        log_probs, settings.blank, targets=targets, input_lengths=input_lengths, target_lengths=target_lengths
    )
    loss = result_spec(input_lengths.shape if settings.reduction == "none" else (), dtype, out)
    return Outcome(loss, Ctc(log_probs, targets.shape[1], settings))


def _saving_rule(log_probs: Spec, *rest: Any) -> Outcome:
    """The further result has the gradient of each sequence's own loss."""
    plain = _loss_rule(log_probs, *rest)
    gradient = Spec.dense(log_probs.shape, working_dtype(plain.result.dtype))
    return Outcome(plain.result, plain.problem._replace(gradient=gradient), None, (gradient,))


def _decode_rule(log_probs: Spec, lengths: Spec | None, out: Spec | None, settings: DecodeSettings) -> Outcome:
    promote(log_probs=log_probs)
    _check_shapes(log_probs, settings.blank, lengths=lengths)
    (steps, batch, _), dtype = log_probs.shape, np.dtype(np.int64)
    return Outcome(result_spec((batch, steps), dtype, out), None, None, (Spec.dense((batch,), dtype),))


def _check_lengths(call: Call, name: str, lengths: Any, most: int, what: str) -> None:
    """In int64, since CuPy cannot compare a narrow int with a number outside its range."""
    if lengths is not None and (wrong := (lengths.astype(np.int64) < 0) | (lengths.astype(np.int64) > most)).any():
        first = int(wrong.argmax())
        raise ValueError(f"{call.op}: {name}[{first}] is {lengths[first]}, but must be from 0 to the {most} {what}")


def _check_values(call: Call, log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any) -> None:
    (steps, classes), longest, blank = log_probs.shape[::2], targets.shape[1], call.settings.blank
    _check_lengths(call, "input_lengths", input_lengths, steps, "steps of log_probs")
    _check_lengths(call, "target_lengths", target_lengths, longest, "columns of targets")
    labels, is_real = (
        targets.astype(np.int64),
        xp_of(targets).arange(longest) < target_lengths.astype(np.int64)[:, None],
    )
    if (wrong := is_real & ((labels < 0) | (labels >= classes) | (labels == blank))).any():
        row, column = divmod(int(wrong.argmax()), longest)
        fits = f"a class from 0 to {classes - 1} other than the blank, {blank}"
        raise ValueError(f"{call.op}: targets[{row}, {column}] is {targets[row, column]}, but must be {fits}")


def _check_decoding(call: Call, log_probs: Any, lengths: Any) -> None:
    _check_lengths(call, "lengths", lengths, len(log_probs), "steps of log_probs")


def _has_sequences(call: Call) -> str | None:
    return None if call.problem.log_probs.shape[1] else "there is nothing to compute with an empty batch"


_ARRAYS = ("log_probs", "targets", "input_lengths", "target_lengths")
CTC_LOSS = Op("ctc_loss", _ARRAYS, _loss_rule, check_values=_check_values)
SAVING[CTC_LOSS] = CTC_LOSS.fused(_ARRAYS, _saving_rule, bundle=tuple, rigid_from=1)
for _op in (CTC_LOSS, SAVING[CTC_LOSS]):
    _op.add_tuned("simd", cpu.prepare, requires=(_has_sequences,))
CTC_DECODE = Op(
    "ctc_decode",
    ("log_probs", "lengths"),
    _decode_rule,
    bundle=Decoded._make,
    check_values=_check_decoding,
    rigid_from=1,
)
