"""Keeps a frozen function's traces and programs, and finds those for a call."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.byte_cache import ByteCache
from numkern.fusion.graph.nodes import CONSTANT, Node, Value, ancestors, refusal
from numkern.fusion.running.cache import MOST_BYTES, circumstances
from numkern.fusion.running.compiler import compiled
from numkern.fusion.running.program import Program
from numkern.fusion.tracing import trees
from numkern.fusion.tracing.changing import Arithmetic, ValueNeeded
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.edits import Edit
from numkern.fusion.tracing.recording import Call, Recording, Results, recorded
from numkern.fusion.tracing.signatures import Retracing, Signature, exactly, is_number, is_opened, signature_of
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.specs import Spec

_NODE_BYTES = 1 << 10  # the Python objects of a node, roughly
_MOST_BRANCHINGS = 8  # the different ways that changing numbers may lead through a function


class _Traced:
    def __init__(self, recording: Recording, arithmetic: Arithmetic) -> None:
        self.recording, self.arithmetic = recording, arithmetic
        nodes = ancestors(recording.outputs)
        self.outline = _outline(nodes, recording.inputs)
        constants = holdings_of(node.settings for node in nodes if node.op is CONSTANT)
        self._holdings = {id(self): (len(nodes) + 1) * _NODE_BYTES, **constants}

    def holdings(self) -> dict[int, int]:
        return self._holdings


class _Outline(NamedTuple):
    """What is done to the arrays among the arguments. NumPy itself does the rest if the numbers are plain."""

    steps: list[Hashable]
    numbers: dict[tuple[int, int], Hashable]  # the constant ones, by their step and their place in it

    def agrees_with(self, plain: "_Outline | None") -> bool:
        return plain is not None and self.steps == plain.steps and self.numbers.items() <= plain.numbers.items()


def _outline(nodes: Sequence[Node], arrays: Sequence[Value]) -> _Outline:
    followers, outline = {array.node for array in arrays}, _Outline([], {})
    for node in nodes:
        if any(value.node in followers for value in node.given):
            followers.add(node)
            for place, value in enumerate(node.given):
                if value.number is not None:
                    outline.numbers[len(outline.steps), place] = exactly(value.number)
            outline.steps.append((node.op, node.settings, node.types))
    return outline


class Ready(NamedTuple):
    program: Program
    traced: _Traced

    def holdings(self) -> dict[int, int]:
        return self.traced.holdings() | self.program.holdings()


class _Numbers:
    """What is known about the numbers of the calls that are alike in all else. They go by their positions."""

    def __init__(self, first: list[Hashable]) -> None:
        self.first = first
        self.changed: frozenset[int] = frozenset()
        self.settings: frozenset[int] = frozenset()  # the function needs their values
        self.outline: _Outline | None = None  # of the latest trace with plain numbers

    def holdings(self) -> dict[int, int]:
        return {id(self): _NODE_BYTES + 200 * len(self.outline.steps if self.outline else ())}


class Traces:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._retracing = function, Retracing(function)
        self.cache = ByteCache(MOST_BYTES)
        self._latest: weakref.WeakValueDictionary[Hashable, _Traced] = weakref.WeakValueDictionary()

    def prepared(self, arguments: Any) -> tuple[Ready, Call]:
        signature = signature_of(arguments)
        traced, (values, inputs) = self._trace_for(signature, arguments)
        recording, key = traced.recording, (traced, circumstances(), *[array.strides for array in signature.arrays])
        arrays = [*signature.arrays, *map(recording.device.holding, inputs)]
        ready = self.cache.get(key)
        if ready is None:
            given = [*recording.inputs, *traced.arithmetic.inputs]
            program = compiled(recording.device, given, list(map(Spec.of, arrays)), recording.outputs)
            ready = self.cache.put(key, Ready(program, traced))
        return ready, Call(recording, arrays, signature.parts, values)

    def results_like(self, arguments: Any) -> Results | None:
        """Those of the latest trace for arguments that differ from these in their sizes and numbers alone."""
        traced = self._latest.get(_ranks_of(arguments))
        return traced.recording.results if traced else None

    def _trace_for(self, signature: Signature, arguments: Any) -> tuple[_Traced, Any]:
        """A number is built into the trace until it is seen to change. Then it is an input, if the function allows."""
        values = list(map(exactly, signature.numbers))
        known = self.cache.get(signature.key) or self.cache.put(signature.key, _Numbers(values))
        if values != known.first:
            known.changed |= {position for position, value in enumerate(values) if value != known.first[position]}
        while inputs := sorted(known.changed - known.settings):
            key = (known, *[None if position in inputs else value for position, value in enumerate(values)])
            given = [signature.numbers[position] for position in inputs]
            for branching in range(_MOST_BRANCHINGS):
                if (traced := self.cache.get((key, branching))) is None:
                    break
                if repeated := traced.arithmetic.repeated(given):
                    return traced, repeated
            arithmetic = Arithmetic(given)
            traced = None if traced else self._attempt(arguments, arithmetic, inputs)
            if arithmetic.needed:
                known.settings |= {inputs[position] for position in arithmetic.needed}
                continue
            # Some code can tell a stand-in from a number, so it must have done the same with both.
            if not (traced and traced.outline.agrees_with(known.outline)):
                plain = self._plain(known, values, arguments)
                if not (traced and traced.outline.agrees_with(plain.outline)):
                    known.settings |= set(inputs)
                    break
            if repeated := arithmetic.repeated(given):
                self.cache.put((key, branching), traced)
                return traced, repeated
            break
        return self._plain(known, values, arguments), ((), ())

    def _plain(self, known: _Numbers, values: list[Hashable], arguments: Any) -> _Traced:
        traced = self.cache.get(key := (known, *values))
        if traced is None:
            self._retracing.note(arguments, self.cache.has_overflowed)
            traced = self.cache.put(key, self._traced(arguments, Arithmetic(()), ()))
            known.outline, self._latest[_ranks_of(arguments)] = traced.outline if values else None, traced
        return traced

    def _attempt(self, arguments: Any, arithmetic: Arithmetic, inputs: Sequence[int]) -> _Traced | None:
        try:
            return self._traced(arguments, arithmetic, inputs)
        except (Exception, ValueNeeded):  # if the fault is not the stand-ins', the plain numbers will show it again
            return None
        finally:
            arithmetic.is_open = False

    def _traced(self, arguments: Any, arithmetic: Arithmetic, inputs: Sequence[int]) -> _Traced:
        stand_ins, positions = dict(zip(inputs, arithmetic.stand_ins, strict=True)), itertools.count()

        def other(leaf: Any) -> Any:
            return stand_ins.get(next(positions), leaf) if is_number(leaf) else leaf

        call = Trace(snapshots=True).run(
            lambda t: recorded(t, self._function, arguments, is_opened, _replayable, other)
        )
        return _Traced(call.recording, arithmetic)


def _ranks_of(arguments: Any) -> Hashable:
    def rank_of(x: Any) -> Any:
        return (x.ndim, x.dtype) if isinstance(x, np.ndarray) else x if isinstance(x, bool | str) else type(x)

    return tuple(map(rank_of, trees.flatten(arguments, is_opened)[0]))


def _replayable(edits: list[Edit]) -> None:
    for edited, _ in edits:
        if not edited.is_copy:
            name = edited.form.kind.__name__
            raise refusal(f"the function stores a result in a {name}, which freeze=True takes a snapshot of; return it")
