"""The path of every call: find its plan, find room for its result, run."""

import functools
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import numpy as np

from numkern.dispatch.arrays import OnGpu, WithStandIn
from numkern.dispatch.byte_cache import ByteCache
from numkern.dispatch.options import Options, current
from numkern.dispatch.plan import Arrays, Plan
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.specs import Spec

plans = ByteCache(limit=16 << 20)

# While this holds a list, calls add their plans to it and run nothing.
rehearsal: ContextVar[list[Plan] | None] = ContextVar("numkern rehearsal", default=None)


def dispatch(
    op: Op,
    arrays: Arrays,
    settings: Any,
    out: np.ndarray | None = None,
    reads_out: bool = False,
    may_fail: bool = False,
) -> Any:
    """`settings` is a named tuple of the op's other arguments, as plain Python values or further named tuples.

    The op's rule checks the arguments only when it makes a plan: a call that finds one is known to be valid. If the
    call `may_fail` on its values, `out` is written only once it has succeeded.
    """
    if type(arrays) is WithStandIn:
        return arrays.stand_in.take_over(op, arrays, settings, out)
    if type(arrays) is OnGpu:
        with arrays.device.selected():
            return _call(arrays.device, op, arrays, settings, out, reads_out, may_fail)
    return _call(CPU, op, arrays, settings, out, reads_out, may_fail)


def _call(
    device: Device, op: Op, arrays: Arrays, settings: Any, out: np.ndarray | None, reads_out: bool, may_fail: bool
) -> Any:
    options = current()
    looks = [None if array is None else (array.shape, array.strides, array.dtype) for array in (*arrays, out)]
    key: Hashable = (op, op.version, device, settings, options, *looks)
    known = plans.get(key)
    plan = known or new_plan(op, [look and Spec(*look) for look in looks], settings, options, device)
    chosen = plan.for_values(arrays)
    if (rehearsed := rehearsal.get()) is not None:
        rehearsed.append(chosen)
        return None

    if out is not None:
        shared = [(i, array) for i, array in enumerate(arrays) if array is not None and device.overlap(array, out)]
        if may_fail or not all(op.may_overwrite(i) and _same_elements(array, out, device) for i, array in shared):
            if known is None:
                plans.put(key, plan)
            apart = out.copy(order="K") if reads_out else np.empty_like(out)
            np.copyto(out, _call(device, op, arrays, settings, apart, reads_out, False))
            return out
        reads_out |= bool(shared)
    results = [spec and device.empty(spec) for spec in plan.call.results] if out is None else [out]
    if plan.has_work:
        chosen.run(results, arrays, reads_out)
    if known is None:
        plans.put(key, plan)
    return op.bundle(results) if op.bundle else results[0]


@functools.lru_cache(1024)
def _of_product(op: Op, *arguments: Any) -> Outcome:
    """Their rules are the slow ones, and compiling a fused function asks each many times."""
    return op.rule(*arguments)


def outcome_of(op: Op, specs: Sequence[Spec | None], settings: Any) -> Outcome:
    """The last of the specs is that of `out`."""
    try:
        return _of_product(op, *specs, settings) if op.contracts else op.rule(*specs, settings)
    except (TypeError, ValueError) as error:
        message = f"{op.name}: {error}"  # it may quote an argument of any length
        error.args = (message if len(message) < 1000 else f"{message[:400]} ... {message[-400:]}",)
        raise


def new_plan(op: Op, specs: Sequence[Spec | None], settings: Any, options: Options, device: Device) -> Plan:
    outcome, (*arrays, out) = outcome_of(op, specs, settings), specs
    shapes = tuple(array.shape for array in arrays if array is not None)
    given = frozenset(
        name
        for name, array in zip((*op.arrays, "out"), (*arrays[: len(op.arrays)], out), strict=False)
        if array is not None
    )
    dtype = outcome.result.dtype.newbyteorder("=")
    attrs = MappingProxyType(by_name(settings))
    inner = given, outcome.results, outcome.problem, device, tuple(arrays), settings
    call = Call(op.name, device.kind, dtype, shapes, attrs, options.threads, *inner)
    return Plan(op, call, outcome.layout, options)


def by_name(settings: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in settings._asdict().items():
        named |= by_name(value) if hasattr(value, "_asdict") else {name: value}
    return named


def _same_elements(a: np.ndarray, b: np.ndarray, device: Device) -> bool:
    return a is b or (Spec.of(a) == Spec.of(b) and device.address(a) == device.address(b))
