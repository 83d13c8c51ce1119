"""Keeps a frozen function's traces and programs, and finds those for a call."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.fusion.graph.nodes import CONSTANT, Node, Value, ancestors, refusal
from numkern.fusion.running.cache import Programs, circumstances
from numkern.fusion.running.template import AnyProgram
from numkern.fusion.tracing import trees
from numkern.fusion.tracing.changing import Arithmetic, ValueNeeded
from numkern.fusion.tracing.contents import shared_snapshot
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.edits import Edit
from numkern.fusion.tracing.randomness import global_draws
from numkern.fusion.tracing.reach import reach_of
from numkern.fusion.tracing.recording import Call, Recording, Results, is_array, recorded
from numkern.fusion.tracing.signatures import (
    Retracing,
    Signature,
    exactly,
    is_number,
    is_opened,
    must_be_opened,
    signature_of,
    unopened_arrays,
)
from numkern.fusion.tracing.state import SideEffects, State
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.specs import Spec

_NODE_BYTES = 1 << 10  # the Python objects of a node, roughly
_MOST_BRANCHINGS = 8  # the different ways that changing numbers may lead through a function
_MOST_STATES = 8  # that are remembered for calls that are alike in all else


class _Traced:
    def __init__(self, recording: Recording, arithmetic: Arithmetic, state: State, draw: str | None) -> None:
        self.recording = recording
        self.arithmetic = arithmetic
        self.state = state
        self.draw = draw  # a global generator that moved on meanwhile, perhaps in another thread
        self.is_repeatable = not draw  # False if the function changed something, which its program would not do again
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
    program: AnyProgram
    traced: _Traced

    def holdings(self) -> dict[int, int]:
        return self.traced.holdings() | self.program.holdings()


class Latest:
    """What the latest call with these arrays ran."""

    def __init__(self, ready: Ready) -> None:
        self.ready = ready

    def holdings(self) -> dict[int, int]:
        return self.ready.holdings()


class _Numbers:
    """What is known about the numbers of the calls that are alike in all else. They go by their positions."""

    def __init__(self, first: list[Hashable], state: State) -> None:
        self.first: list[Hashable] | None = first
        self.state = state
        self.changed: frozenset[int] = frozenset()
        self.settings: frozenset[int] = frozenset()  # the function needs their values
        self.outline: _Outline | None = None  # of the latest trace with plain numbers

    @property
    def nbytes(self) -> int:
        return _NODE_BYTES + 200 * len(self.outline.steps if self.outline else ()) + self.state.nbytes


class _Recent:
    """The states in which the calls with one signature have found the function, the latest first."""

    def __init__(self) -> None:
        self.known: list[_Numbers] = []

    def holdings(self) -> dict[int, int]:
        return {id(self): sum(each.nbytes for each in self.known)}


class Traces:
    def __init__(
        self, function: Callable[..., Any], programs: Programs, opens: Callable[[Any], bool] = is_opened
    ) -> None:
        self._programs = programs
        self._function = function
        self._opens = opens
        self._latest_state: Callable[[], State | None] = lambda: None
        self._retracing = Retracing(function, opens)
        self._unopened: Traces | None = None  # for a function that needs the values of a dataclass's arrays
        self.cache = programs.cache  # A trace is too dear to be let go of as soon as a stamped program is.
        self._latest: weakref.WeakValueDictionary[Hashable, _Traced] = weakref.WeakValueDictionary()

    def prepared(self, arguments: Any) -> tuple[Ready, Call]:
        """The arrays in a container that can be hashed are inputs if possible, and otherwise compared on each call."""
        if self._unopened:
            return self._unopened._prepared(arguments)
        try:
            return self._prepared(arguments)
        except Exception:
            if not unopened_arrays(arguments):
                raise
        unopened = Traces(self._function, self._programs, must_be_opened)
        unopened._latest = self._latest
        prepared = unopened._prepared(arguments)
        self._unopened = unopened
        return prepared

    def _prepared(self, arguments: Any) -> tuple[Ready, Call]:
        signature = signature_of(arguments, self._opens)
        traced, (values, inputs) = self._trace_for(signature, arguments)
        recording, key = traced.recording, (traced, circumstances(), *[array.strides for array in signature.arrays])
        arrays = [*signature.arrays, *map(recording.device.holding, inputs)]
        ready = self.cache.get(key)
        if ready is None:
            given = [*recording.inputs, *traced.arithmetic.inputs]
            program = self._programs.of_trace(recording.device, given, list(map(Spec.of, arrays)), recording.outputs)
            ready = Ready(program, traced)
            if traced.is_repeatable:
                ready = self.cache.put(key, ready)
        return ready, Call(recording, arrays, signature.parts, values)

    def remembered(self, key: Hashable, arrays: Sequence[np.ndarray]) -> Ready:
        """Prepares a call with nothing but arrays, and leaves a `Latest` under the key for the next one."""
        ready, _ = self.prepared((arrays, {}))
        if ready.traced.is_repeatable:
            self.cache.put(key, Latest(ready)).ready = ready
        return ready

    def results_like(self, arguments: Any) -> Results | None:
        """Those of the latest trace for arguments that differ from these in their sizes and numbers alone."""
        traced = self._latest.get(_ranks_of(arguments))
        return traced.recording.results if traced else None

    def _trace_for(self, signature: Signature, arguments: Any) -> tuple[_Traced, Any]:
        """A number is built into the trace until it is seen to change. Then it is an input, if the function allows."""
        values = list(map(exactly, signature.numbers))
        known, variable = self._known(signature, values, arguments)
        if (first := known.first) is None:
            known.first, known.changed = values, frozenset()
        elif values != first:
            known.changed |= {position for position, value in enumerate(values) if value != first[position]}
        while inputs := sorted(known.changed - known.settings):
            key = (known, *[None if position in inputs else value for position, value in enumerate(values)])
            given = [signature.numbers[position] for position in inputs]
            for branching in range(_MOST_BRANCHINGS):
                if (traced := self.cache.get((key, branching))) is None:
                    break
                if repeated := traced.arithmetic.repeated(given):
                    return traced, repeated
            arithmetic = Arithmetic(given)
            traced = None if traced else self._attempt(known.state, arguments, arithmetic, inputs)
            if arithmetic.needed:
                known.settings |= {inputs[position] for position in arithmetic.needed}
                continue
            # Some code can tell a stand-in from a number, so it must have done the same with both.
            if not (traced and traced.outline.agrees_with(known.outline)):
                plain = self._plain(known, values, arguments, variable)
                if not plain.is_repeatable:
                    return plain, ((), ())
                if not (traced and traced.outline.agrees_with(plain.outline)):
                    known.settings |= set(inputs)
                    break
            if repeated := arithmetic.repeated(given):
                if traced.is_repeatable:
                    self.cache.put((key, branching), traced)
                return traced, repeated
            break
        return self._plain(known, values, arguments, variable), ((), ())

    def _known(self, signature: Signature, values: list[Hashable], arguments: Any) -> tuple[_Numbers, str | None]:
        """Returns what is known for the function's present state. For a new state, it also names what has changed."""
        recent = self.cache.get(signature.key) or self.cache.put(signature.key, _Recent())
        earlier = recent.known
        for known in earlier:
            if not known.state.change():
                if known is not earlier[0]:
                    recent.known = [known, *(each for each in earlier if each is not known)]
                return known, None
        known = _Numbers(values, State(reach_of(self._function, arguments, self._opens, is_array, math.inf)))
        if latest := self._latest_state():
            known.state.take_copies(latest)
        self._latest_state = weakref.ref(known.state)
        if self._opens is must_be_opened:
            known.state.add_weights((array, shared_snapshot(array)) for array in unopened_arrays(arguments))
        recent.known = [known, *earlier][:_MOST_STATES]
        return known, earlier[0].state.change() if earlier else None

    def _plain(self, known: _Numbers, values: list[Hashable], arguments: Any, variable: str | None) -> _Traced:
        traced = self.cache.get(key := (known, *values))
        if traced is None:
            effects = SideEffects(known.state, may_err=True)
            traced = self._traced(known.state, arguments, Arithmetic(()), ())
            changed = effects.change() or traced.draw
            self._retracing.note(arguments, self.cache.has_overflowed, changed or variable)
            traced.is_repeatable = not changed
            if traced.is_repeatable:
                traced = self.cache.put(key, traced)
            else:  # the next call starts with plain numbers again, so that it calls the function only once
                known.first = None
            known.outline, self._latest[_ranks_of(arguments)] = traced.outline if values else None, traced
        return traced

    def _attempt(self, state: State, arguments: Any, arithmetic: Arithmetic, inputs: Sequence[int]) -> _Traced | None:
        """The function may have to be called again after this, so it must not change anything."""
        effects = SideEffects(state)
        try:
            traced = self._traced(state, arguments, arithmetic, inputs)
        except (Exception, ValueNeeded):  # if the fault is not the stand-ins', the plain numbers will show it again
            traced = None
        finally:
            arithmetic.is_open = False
        if changed := effects.change():
            raise refusal(
                f"the function changes {changed} for some values of its numbers, which freeze=True cannot follow; "
                "return the new value, or leave out freeze=True"
            )
        return traced

    def _traced(self, state: State, arguments: Any, arithmetic: Arithmetic, inputs: Sequence[int]) -> _Traced:
        stand_ins, positions = dict(zip(inputs, arithmetic.stand_ins, strict=True)), itertools.count()

        def other(leaf: Any) -> Any:
            return stand_ins.get(next(positions), leaf) if is_number(leaf) else leaf

        trace = Trace(snapshots=True)
        with global_draws(state.reach.names) as drawn:
            call = trace.run(lambda trace: recorded(trace, self._function, arguments, self._opens, _replayable, other))
        state.add_weights(trace.trained)
        return _Traced(call.recording, arithmetic, state, drawn[0] if drawn else None)


def _ranks_of(arguments: Any) -> Hashable:
    def rank_of(x: Any) -> Any:
        return (x.ndim, x.dtype) if isinstance(x, np.ndarray) else x if isinstance(x, bool | str) else type(x)

    return tuple(map(rank_of, trees.flatten(arguments, is_opened)[0]))


def _replayable(edits: list[Edit]) -> None:
    for edited, _ in edits:
        if not edited.is_copy:
            name = edited.form.kind.__name__
            raise refusal(f"the function stores a result in a {name}, which freeze=True takes a snapshot of; return it")
