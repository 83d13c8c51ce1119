"""Gives a fused op the kernels of the public op at its heart."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.dispatch.registry import Call, Kernel, Op
from numkern.kernels.problems import Prepared


class Surrounded(NamedTuple):
    """The problem of a fused op."""

    core: Any  # the public op's problem
    surround: Callable[[Prepared, int], Prepared]  # takes the kernel of the core, and the number of threads


def _core_of(call: Call) -> Call:
    return dataclasses.replace(call, problem=call.problem.core)


def _on_core(check: Callable[..., str | None]) -> Callable[..., str | None]:
    return lambda call, *arrays: check(_core_of(call), *arrays[:3])


def _surrounded(kernel: Kernel) -> Kernel:
    return dataclasses.replace(
        kernel,
        prepare=lambda call: call.problem.surround(kernel.prepare(_core_of(call)), call.threads),
        requires=tuple(map(_on_core, kernel.requires)),
        pays_off=tuple(map(_on_core, kernel.pays_off)),
        inspects=kernel.inspects and _on_core(kernel.inspects),
        writes_last=False,
    )


def with_kernels_of(public: Op, fused: Op) -> Op:
    """The fused op's arrays must start with the public one's."""
    for kernel in reversed(public.kernels):
        fused.add(_surrounded(kernel))
    return fused
