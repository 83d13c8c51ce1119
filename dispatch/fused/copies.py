"""Copies into another memory order, and into the places of a concat that its pieces' producers have not filled."""

import functools
from typing import Any, NamedTuple

from numkern.dispatch.fused.derived import part_of
from numkern.dispatch.ops.gpu import add_cuda
from numkern.dispatch.ops.pieces import CONCAT, ConcatSettings
from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Call, Kernel, Op, Outcome
from numkern.kernels.core.conversions import assign
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.index import pieces
from numkern.kernels.index.problem import Pieces
from numkern.kernels.mapreduce.cpu import tiling
from numkern.kernels.pointwise.cpu import pointwise


class ReorderSettings(NamedTuple):
    order: tuple[int, ...]  # the axes, from the outermost in memory


class RestSettings(NamedTuple):
    concat: ConcatSettings
    in_place: tuple[bool, ...]  # for each piece


def prepare_copy(source: Spec, target: Spec, call: Call) -> Prepared:
    """For any dtype. Its run takes the target and then the source, which broadcasts."""
    return part_of(call, REORDER, (source.broadcast(target.shape), target), target.dtype)


def _reorder_rule(x: Spec, out: Spec | None, settings: ReorderSettings) -> Outcome:
    dtype = x.dtype.newbyteorder("=")
    y = result_spec(x.shape, dtype, out or Spec.dense(x.shape, dtype, settings.order))
    return Outcome(y, (x, y))


def _floating(call: Call) -> str | None:
    source, target = call.problem
    fits = target.dtype.kind == "f" and max(source.dtype.itemsize, target.dtype.itemsize) <= 8
    return None if fits else f"needs floating values, got {target.dtype}"


def _same_integers(call: Call) -> str | None:
    source, target = call.problem
    fits = source.dtype == target.dtype and target.dtype.kind in "biu" and tiling.copies(source, target)
    return None if fits else f"needs integers of one dtype, got {source.dtype} and {target.dtype}"


REORDER = Op("reorder", ("x",), _reorder_rule, public=False)
REORDER.add_tuned(
    "simd", lambda specs, threads: pointwise.prepare_copy(specs[0], specs[1], threads), requires=(_floating,)
)
REORDER.add_tuned(
    "integers", lambda specs, threads: tiling.prepare_copy(specs[0], specs[1], threads), requires=(_same_integers,)
)
add_cuda(REORDER, "blocks.cuda.copies.prepare_reorder", requires=(_floating,))
REORDER.add_reference(lambda specs: Prepared(assign))


def _rest_rule(*arguments: Any) -> Outcome:
    *specs, settings = arguments
    outcome = CONCAT.rule(*specs, settings.concat)
    return Outcome(outcome.result, (outcome.problem, settings.in_place))


def _rest_with(copy: pieces.Copy, problem: tuple[Pieces, tuple[bool, ...]]) -> Prepared:
    whole, in_place = problem
    return pieces.prepare_concat(copy, whole, {i for i, is_placed in enumerate(in_place) if is_placed})


def _prepare_rest(call: Call) -> Prepared:
    return _rest_with(functools.partial(prepare_copy, call=call), call.problem)


CONCAT_REST = Op("concat", ("arrays",), _rest_rule, variadic=True, public=False)
for _name, _device in (("simd", "cpu"), ("cuda", "cuda")):
    CONCAT_REST.add(Kernel(_name, GENERAL, _prepare_rest, device=_device))
CONCAT_REST.add_reference(functools.partial(_rest_with, lambda source, target: Prepared(assign)))
