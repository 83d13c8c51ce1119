"""Fused functions: traced, rewritten and run as one program. Released pickles name `Fused` and `Frozen` here."""

import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from numkern.dispatch.explain import Explanation
from numkern.fusion.running.cache import Programs, circumstances
from numkern.fusion.running.frozen import Traces
from numkern.fusion.running.template import AnyProgram
from numkern.fusion.running.workspace import Workspace
from numkern.fusion.tracing.context import Trace, active
from numkern.fusion.tracing.recording import Call, detached, enclosing_trace, recorded


class Fused:
    """Traces its function on every call, and keeps the programs."""

    def __init__(self, function: Callable[..., Any], kept_bytes: float = math.inf) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._programs, self._workspace = Programs(), Workspace(kept_bytes)
        self._forwarder = _forwarder(function)
        self._copies: list[np.ndarray] = []  # of the latest call's captures, which the next call then only compares

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if enclosing_trace():
            return detached(self._function(*args, **kwargs))
        program, (recording, arrays, parts, numbers) = self._prepared((args, kwargs))
        return recording.finished(program.run(arrays, self._workspace), parts, numbers)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<fused {getattr(self._function, '__qualname__', self._function)}>"

    def _picklable(self) -> Callable[..., Any]:
        named: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            named = getattr(named, part, None)
        return self._forwarder if named is self else self._function

    def _prepared(self, arguments: Any) -> tuple[AnyProgram, Call]:
        trace = Trace()
        recording, arrays, parts, _ = trace.run(lambda trace: recorded(trace, self._function, arguments))
        self._copies = trace.captures.copies
        program, arrays = self._programs.program_for(recording.device, recording.inputs, arrays, recording.outputs)
        return program, Call(recording, arrays, parts)


def _forwarder(function: Callable[..., Any]) -> Callable[..., Any]:
    """Pickle finds a function by its name, which a decorator takes over. This one is found through the decorator."""

    @functools.wraps(function, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__qualname__ += "._forwarder"
    return forward


class Frozen(Fused):
    """Traces its function once for each set of shapes and state, with a copy of every array that it closes over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._traces = Traces(function, self._programs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call with nothing but arrays has a short way, since a small program takes only microseconds."""
        key: tuple[Any, ...] = (circumstances(),)
        for each in args:
            if type(each) is np.ndarray:
                key += (each.shape, each.strides, each.dtype)
        if kwargs or len(key) <= 3 * len(args) or active.get():
            return super().__call__(*args, **kwargs)
        latest = self._traces.cache.get(key)
        if latest is None or (ready := latest.ready).traced.state.change():
            ready = self._traces.remembered(key, args)
        return ready.traced.recording.results.filled(ready.program.run(args, self._workspace))

    def _prepared(self, arguments: Any) -> tuple[AnyProgram, Call]:
        ready, call = self._traces.prepared(arguments)
        return ready.program, call


def explain_fused(f: Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    program, _ = f._prepared((args, kwargs))
    return program.explanation()
