"""Decides which kernels may run a call, and runs the first of them that works."""

import copy
import functools
import math
import os
import sys
import time
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from numkern.dispatch.options import Options
from numkern.dispatch.registry import Call, Kernel, Op, check_tags
from numkern.kernels.compiler import toolchain
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import Prepared, Spec
from numkern.kernels.runtime.cpu.recording import Recording

Arrays = Sequence[np.ndarray | None]

_PLAN_BYTES = 8 << 10  # the Python objects of a plan, roughly
_TUNING_RUNS, _TUNING_SECONDS = 5, 0.2
_said: set[str] = set()

# While a template is made, a failure must end that. Falling back would make it differ from a plain plan.
is_trial: ContextVar[bool] = ContextVar("numkern trial", default=False)


class FallbackWarning(RuntimeWarning):
    """A kernel failed, and the next one took its place; or a rewrite failed, and was left out."""


@functools.lru_cache(4096)
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("numkern", "numpy", "scipy", "cupy")


def caller(ours: int = 1) -> tuple[FrameType, int]:
    """The nearest frame outside numkern and the array libraries, and its depth as the asker's `stacklevel`.

    `ours` counts frames that are known to be numkern's, from that function's on. Looking at a frame is slow.
    """
    frame, level = sys._getframe(ours), ours
    while _is_library(frame.f_globals.get("__name__", "")) and (outer := frame.f_back):
        frame = outer
        level += 1
    return frame, level


def _warn(kernel: Kernel, call: Call, error: Exception) -> None:
    if is_trial.get():
        raise error
    message = f"{call.op}: kernel {kernel.name!r} failed with {type(error).__name__}: {error}; using the next one"
    warnings.warn(message, FallbackWarning, stacklevel=caller()[1])


def _warn_without_compiler() -> None:
    if (reason := toolchain.missing()) and reason not in _said:
        _said.add(reason)
        warnings.warn(
            f"GPU arrays run on the slow reference kernels, because {reason}", FallbackWarning, stacklevel=caller()[1]
        )


def _refusal(kernel: Kernel, call: Call, options: Options, required: frozenset[str]) -> str | None:
    tags = kernel.all_tags
    if kernel.device not in (None, call.device):
        return f"needs {'CuPy' if kernel.device == 'cuda' else 'NumPy'} arrays"
    if excluded := tags & options.exclude:
        return f"excluded by the tag {min(excluded)!r}"
    if missing := required - tags:
        return f"lacks the required tag {min(missing)!r}"
    if kernel.opt_in and not kernel.switches & (options.include | required):
        return f"opt-in: switch it on with include={kernel.name!r}"
    overruled = options.autotune or required - {call.device}  # a device's tag says nothing about the algorithm
    try:
        conditions = kernel.requires + (() if overruled else kernel.pays_off)
        return next((str(reason) for condition in conditions if (reason := condition(call))), None)
    except MemoryError:
        raise
    except Exception as error:
        _warn(kernel, call, error)
        return f"its precondition failed with {error!r}"


class Plan:
    """The kernels that accept one call, best first. Each is prepared when it first runs, and dropped if it fails."""

    def __init__(self, op: Op, call: Call, layout: str | None, options: Options) -> None:
        check_tags("NUMKERN_INCLUDE", options.include)
        check_tags("NUMKERN_EXCLUDE", options.exclude)
        kernels = op.kernels
        required = frozenset(tag for tag in options.require if any(tag in kernel.all_tags for kernel in kernels))
        # The other device's kernels are worth a mention only to someone who asked for them.
        kernels = tuple(k for k in kernels if k.device in (None, call.device) or required & k.all_tags)
        if call.device == "cuda":
            _warn_without_compiler()
        self.call = call
        self.results = call.results
        self.layout = layout
        self._check_values = op.check_values
        self._passing: tuple[type[Exception], ...] = (MemoryError, *op.verdicts)
        self.has_work = any(result.size for result in call.results if result)
        self._untuned = options.autotune
        declined = {k.name: reason for k in kernels if (reason := _refusal(k, call, options, required))}
        self._choose([kernel for kernel in kernels if kernel.name not in declined], declined)

    def _choose(self, kernels: list[Kernel], declined: dict[str, str]) -> None:
        self.kernels, self.declined = kernels, declined
        if not kernels:
            raise ValueError(f"{self.call.op}: no kernel accepts this call{self._reasons()}")
        self._ready: tuple[Kernel, Prepared] | None = None
        self._inspecting = [kernel for kernel in self.kernels if kernel.inspects]
        self._without: dict[tuple[str, str], Plan] = {}

    def for_values(self, arrays: Arrays) -> "Plan":
        """This plan, or one without the kernels that decline these values."""
        if self._check_values and not self.kernels[0].checks_values:
            self._check_values(self.call, *arrays)
        for kernel in self._inspecting:
            if kernel.inspects and (reason := kernel.inspects(self.call, *arrays)):
                plan = self._without.get((kernel.name, reason)) or self._leaving_out(kernel, reason)
                return plan.for_values(arrays)
        return self

    def _leaving_out(self, kernel: Kernel, reason: str) -> "Plan":
        plan = copy.copy(self)
        plan._choose([other for other in self.kernels if other is not kernel], self.declined | {kernel.name: reason})
        self._without[kernel.name, reason] = plan
        return plan

    @property
    def nbytes(self) -> int:
        ready = self._ready
        return _PLAN_BYTES + (ready[1].nbytes if ready else 0)

    def holdings(self) -> dict[int, int]:
        return {id(self): self.nbytes}

    def _reasons(self) -> str:
        return "".join(f"{os.linesep}  {name}: {reason}" for name, reason in self.declined.items())

    def prepare(self) -> None:
        """Before it runs, so that its kernel compiles side by side with others. Not if that is still to be chosen."""
        if self.has_work and not (self._ready or self._inspecting or self._untuned):
            self._prepare_best()

    def record(self, recording: Recording, arrays: Sequence[Any], note: str | None = None) -> bool:
        """Adds its launches, if its kernel is one of the CPU's own tuned ones whatever the values are."""
        if not (self.has_work or self._check_values):
            return True
        kernel = self.kernels[0]
        if kernel.device != "cpu" or kernel.from_user or (self._check_values and not kernel.checks_values):
            return False
        self.prepare()
        if self._ready is None or self._inspecting or self._ready[0] is not kernel:
            return False
        return recording.record(self._ready[1].run, arrays, note)

    def run(self, results: Arrays, arrays: Arrays, reads_result: bool) -> None:
        """`reads_result` says that the old values of the result are among the inputs."""
        if self._untuned and len(self.kernels) > 1:
            self._tune(results, arrays)
        while True:
            kernel, prepared = self._ready or self._prepare_best()
            try:
                prepared.run(*results, *arrays)
                return
            except self._passing:
                raise
            except Exception as error:
                if reads_result and not kernel.writes_last:
                    message = f"{self.call.op}: kernel {kernel.name!r} failed, and may have changed `out`, an input"
                    raise RuntimeError(message) from error
                self._drop(kernel, error)

    def _prepare_best(self) -> tuple[Kernel, Prepared]:
        while True:
            kernel = self.kernels[0]
            try:
                ready = self._ready = kernel, kernel.prepare(self.call)
                return ready
            except MemoryError:
                raise
            except Exception as error:
                self._drop(kernel, error)

    def _drop(self, kernel: Kernel, error: Exception) -> None:
        others = [other for other in self.kernels if other is not kernel]
        if not others:
            message = (
                f"{self.call.op}: kernel {kernel.name!r} failed with {error!r}, and no other is left{self._reasons()}"
            )
            raise RuntimeError(message) from error
        _warn(kernel, self.call, error)
        self._choose(others, self.declined | {kernel.name: f"failed with {error!r}"})

    def _tune(self, results: Arrays, arrays: Arrays) -> None:
        """Order the kernels by their time, on stand-ins for the results."""
        trial = [None if result is None else _stand_in(result, self.call.where) for result in results]
        seconds: dict[str, float] = {}
        for kernel in self.kernels:
            try:
                seconds[kernel.name] = _best_time(kernel.prepare(self.call), trial, arrays, self.call.where)
            except self._passing:
                raise
            except Exception as error:
                self._drop(kernel, error)
        self.kernels = sorted(self.kernels, key=lambda kernel: seconds.get(kernel.name, math.inf))
        self._untuned, self._ready = False, None


def _stand_in(array: np.ndarray, device: Device) -> np.ndarray:
    low, high = Spec.of(array).byte_bounds()
    return device.array_in(device.memory_of(device.xp.zeros(high - low, np.uint8)), -low, Spec.of(array))


def _best_time(prepared: Prepared, results: Arrays, arrays: Arrays, device: Device) -> float:
    times: list[float] = []
    while len(times) < _TUNING_RUNS and (len(times) < 2 or sum(times) < _TUNING_SECONDS):  # the first run may be cold
        start = time.perf_counter()
        prepared.run(*results, *arrays)
        device.wait()
        times.append(time.perf_counter() - start)
    return min(times)
