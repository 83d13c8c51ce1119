"""The path of every call: find its plan, find room for its result, run."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import numpy as np

from numkern.dispatch.arrays import OnGpu, WithStandIn
from numkern.dispatch.byte_cache import ByteCache, Recent
from numkern.dispatch.options import Options, current
from numkern.dispatch.plan import Arrays, Plan
from numkern.dispatch.planning import new_plan
from numkern.dispatch.registry import Op
from numkern.dispatch.stamped import CallTemplates, Looks, StampedPlan
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.specs import Spec

plans = ByteCache(limit=16 << 20)
_stamped = Recent(limit=4 << 20)
_templates = ByteCache(limit=1 << 20)  # Each is weighed before it has any, so this bounds their number.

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
    known = plans.get(key) or _stamped.get(key)
    plan = known or _plan_for(op, looks, settings, options, device)
    if (rehearsed := rehearsal.get()) is not None:
        rehearsed.append((plan.planned() if isinstance(plan, StampedPlan) else plan).for_values(arrays))
        return None
    chosen = plan.for_values(arrays)

    if out is not None:
        shared = [(i, array) for i, array in enumerate(arrays) if array is not None and device.overlap(array, out)]
        if may_fail or not all(op.may_overwrite(i) and _same_elements(array, out, device) for i, array in shared):
            if known is None:
                _keep(key, plan)
            apart = out.copy(order="K") if reads_out else np.empty_like(out)
            np.copyto(out, _call(device, op, arrays, settings, apart, reads_out, False))
            return out
        reads_out |= bool(shared)
    results = [spec and device.empty(spec) for spec in plan.results] if out is None else [out]
    if plan.has_work:
        chosen.run(results, arrays, reads_out)
    if known is None:
        _keep(key, plan)
    return op.bundle(results) if op.bundle else results[0]


def _keep(key: Hashable, plan: Plan | StampedPlan) -> None:
    if isinstance(plan, StampedPlan):
        _stamped.put(key, plan, plan.nbytes)
    else:
        plans.put(key, plan)


def _plan_for(op: Op, looks: Looks, settings: Any, options: Options, device: Device) -> Plan | StampedPlan:
    if device is CPU and not options.autotune and rehearsal.get() is None:
        key = (op, op.version, settings, options, *[look and (len(look[0]), look[2]) for look in looks])
        templates = _templates.get(key)
        if templates is None:
            _templates.put(key, CallTemplates(op, settings, options, looks))
        elif stamped := templates.plan_for(looks):
            return stamped
    return new_plan(op, [look and Spec(*look) for look in looks], settings, options, device)


def _same_elements(a: np.ndarray, b: np.ndarray, device: Device) -> bool:
    return a is b or (Spec.of(a) == Spec.of(b) and device.address(a) == device.address(b))
