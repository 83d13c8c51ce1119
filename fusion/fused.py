"""Fused functions: traced, rewritten and run as one program."""

import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.arrays import device_of
from numkern.dispatch.explain import Explanation
from numkern.fusion import nested
from numkern.fusion.compiler import compiled
from numkern.fusion.nodes import Value
from numkern.fusion.program import Program, Workspace
from numkern.fusion.programs import Programs, cells, circumstances
from numkern.fusion.recording import Results, enclosing_trace, is_array, numeric_array, traced_arguments
from numkern.fusion.trace import tracing
from numkern.kernels.devices import Device
from numkern.kernels.problems import Spec

MOST_FROZEN_TRACES = 16  # each holds its own copy of the weights
_PROGRAMS_OF_A_TRACE = 4  # for different strides and options


class Recording(NamedTuple):
    inputs: list[Value]
    results: Results
    device: Device


class Fused:
    """Traces its function on every call, and keeps the programs."""

    def __init__(self, function: Callable[..., Any], kept_bytes: float = math.inf) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._programs, self._workspace = Programs(), Workspace(kept_bytes)
        self._forwarder = _forwarder(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if enclosing_trace():
            return self._function(*args, **kwargs)
        program, arrays, results = self._prepared((args, kwargs))
        return results.filled(program.run(arrays, self._workspace))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused {getattr(self._function, '__qualname__', self._function)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the function travels. Programs are made again where they are to run."""
        named: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            named = getattr(named, part, None)
        return type(self), (self._forwarder if named is self else self._function,)

    def _recorded(self, arguments: Any, *, snapshots: bool) -> tuple[Recording, list[np.ndarray]]:
        with tracing(snapshots=snapshots) as trace:
            (args, kwargs), arrays = traced_arguments(trace, self._function, *arguments)
            results = Results.of(trace, self._function(*args, **kwargs))
            return Recording(trace.inputs, results, trace.device), arrays

    def _prepared(self, arguments: Any) -> tuple[Program, list[np.ndarray], Results]:
        (inputs, results, device), arrays = self._recorded(arguments, snapshots=False)
        return *self._programs.program_for(device, inputs, arrays, results.values), results


def _forwarder(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pickle finds a function by its name, which a decorator takes over. This one is found through the decorator."""

    @functools.wraps(function, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__qualname__ += "._forwarder"
    return forward


class Frozen(Fused):
    """Traces its function once for each set of shapes, with a copy of every array that it closes over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._traces = cells(MOST_FROZEN_TRACES)

    def _prepared(self, arguments: Any) -> tuple[Program, list[np.ndarray], Results]:
        leaves, nest = nested.flatten(arguments)
        arrays, keys = [], []
        for leaf in leaves:
            if is_array(leaf):
                arrays.append(array := numeric_array(leaf))
                keys.append((array.shape, array.dtype, device_of(array)))
            else:
                keys.append(_key_of(leaf))
        cell = self._traces((nest, *keys))
        if "trace" not in cell:
            cell.setdefault("trace", (self._recorded(arguments, snapshots=True)[0], cells(_PROGRAMS_OF_A_TRACE)))
        (inputs, results, device), programs = cell["trace"]
        cell = programs((circumstances(), *[array.strides for array in arrays]))
        if "program" not in cell:
            cell["program"] = compiled(device, inputs, list(map(Spec.of, arrays)), results.values)
        return cell["program"], arrays, results


def _key_of(leaf: Any) -> Any:
    if type(leaf).__hash__ is None:
        raise TypeError(
            f"an argument is a {type(leaf).__name__}, but with freeze=True each must be an array or hashable"
        )
    return type(leaf), repr(leaf) if isinstance(leaf, float | complex | np.inexact) else leaf  # -0.0 is not 0.0


def explain_fused(f: Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    program, _, _ = f._prepared((args, kwargs))
    return program.explanation()
