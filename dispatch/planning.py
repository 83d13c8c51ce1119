"""Asks an op's rule about a call, and makes its plan."""

import functools
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from numkern.dispatch.options import Options
from numkern.dispatch.plan import Plan
from numkern.dispatch.registry import Call, Op, Outcome
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import Spec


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
