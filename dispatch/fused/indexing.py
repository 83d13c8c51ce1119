"""Gather, scatter-add and scan, each along one axis."""

from typing import NamedTuple

import numpy as np

from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.rules import broadcast_shapes, has_elements, resized, result_spec
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.specs import Spec
from numkern.kernels.index import cpu, reference
from numkern.kernels.index.problem import Gather, Scan, ScatterAdd, check_indices


class GatherSettings(NamedTuple):
    axis: int
    checked: bool = True  # otherwise the indices are known to be in range, which saves a GPU a wait


class ScatterSettings(NamedTuple):
    axis: int
    size: int  # of the result, along it
    checked: bool = False


class ScanSettings(NamedTuple):
    axis: int


def _last(array: Spec, axis: int) -> Spec:
    return array.pick([*(other for other in range(len(array.shape)) if other != axis), axis])


def _gather_rule(x: Spec, indices: Spec, out: Spec | None, settings: GatherSettings) -> Outcome:
    """They have one rank, and their other axes broadcast."""
    axis = settings.axis
    shape = broadcast_shapes(resized(x.shape, axis, 1), indices.shape)
    y = result_spec(shape, x.dtype.newbyteorder("="), out)
    if y.size and not x.shape[axis]:
        raise IndexError(f"there is nothing to take from an array of shape {x.shape} along axis {axis}")
    lines = x.broadcast(resized(shape, axis, x.shape[axis]))
    return Outcome(
        y, Gather(_last(lines, axis), _last(indices.broadcast(shape), axis), _last(y, axis), settings.checked)
    )


def _check_indices(call: Call, x: np.ndarray, indices: np.ndarray) -> None:
    size = (call.problem.x if isinstance(call.problem, Gather) else call.problem.y).shape[-1]
    if call.attrs["checked"]:
        check_indices(size, indices)


def _scatter_rule(x: Spec, indices: Spec, out: Spec | None, settings: ScatterSettings) -> Outcome:
    y = result_spec(resized(x.shape, settings.axis, settings.size), x.dtype.newbyteorder("="), out)
    return Outcome(y, ScatterAdd(*(_last(each, settings.axis) for each in (x, indices.broadcast(x.shape), y))))


def _scan_rule(x: Spec, out: Spec | None, settings: ScanSettings) -> Outcome:
    y = result_spec(x.shape, x.dtype.newbyteorder("="), out, like=x)
    return Outcome(y, Scan(_last(x, settings.axis), _last(y, settings.axis)))


def _fills_lanes(call: Call) -> str | None:
    dtype = call.problem.x.dtype
    fits = dtype.itemsize <= 8 if dtype.kind == "f" else dtype.kind in "iu" and dtype.isnative and dtype.itemsize >= 4
    return None if fits else f"needs floats, or integers of 32 or 64 bits, got {dtype}"


def _single_or_double(call: Call) -> str | None:
    dtype = call.problem.x.dtype
    return None if dtype in (np.float32, np.float64) else f"needs float32 or float64, got {dtype}"


GATHER = Op(
    "gather",
    ("x", "indices"),
    _gather_rule,
    check_values=_check_indices,
    verdicts=(IndexError,),
    contracts=True,
    public=False,
)
SCATTER_ADD = Op(
    "scatter_add", ("x", "indices"), _scatter_rule, check_values=_check_indices, contracts=True, public=False
)
CUMSUM = Op("cumsum", ("x",), _scan_rule, public=False)
for _op, _name, _dtypes in (
    (GATHER, "prepare_gather", _fills_lanes),
    (SCATTER_ADD, "prepare_scatter_add", _single_or_double),
    (CUMSUM, "prepare_scan", _single_or_double),
):
    _op.add_tuned("simd", getattr(cpu, _name), requires=(has_elements, _dtypes), checks_values=_op is GATHER)
    add_cuda(_op, f"index.cuda.{_name}", requires=(has_elements, _dtypes))
    _op.add_reference(getattr(reference, _name))
