"""Runs a graph: stage by stage with cached programs, or inside the caller's trace."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numkern.dispatch.byte_cache import ByteCache
from numkern.fusion.graph import views
from numkern.fusion.graph.nodes import Value
from numkern.fusion.running.cache import MOST_BYTES, circumstances
from numkern.fusion.running.collector import uncollected
from numkern.fusion.running.compiler import compiled
from numkern.fusion.running.program import Program
from numkern.fusion.running.workspace import Workspace
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import CPU, Device
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.specs import Spec, read_only
from numkern.onnx.operators.table import SEQUENCES, on_host
from numkern.onnx.reading.graph import Graph, Node
from numkern.onnx.running.evaluating import IS_TAKEN, each_array, evaluate, is_traced, lifted, named_error
from numkern.onnx.running.stages import Stage, stages_of

_STEP_BYTES = 2 << 10  # what a node leaves in a program, roughly
_STEP_ERRORS = IndexError, MemoryError, RuntimeError, ValueError

# It is told of each program with its arrays, and of each node that runs as it is with a way to run it again.
observer: contextvars.ContextVar[Callable[[Any, Any], None] | None] = contextvars.ContextVar(
    "numkern observer", default=None
)


class _Copies(NamedTuple):
    original: weakref.ref[np.ndarray]
    on_gpus: dict[Device, Any]


class Store:
    """What all the runs of one model share."""

    def __init__(self) -> None:
        self.programs, self.workspace = ByteCache(MOST_BYTES), Workspace()
        self._constants: dict[int, _Copies] = {}  # by the array's id. An entry goes when its array does

    def keep(self, array: np.ndarray) -> np.ndarray:
        """Makes it a constant, which is copied to each GPU only once."""
        constants, key = self._constants, id(array)
        constants.setdefault(key, _Copies(weakref.ref(array, lambda _: constants.pop(key, None)), {}))
        return read_only(array)

    def upload(self, array: Any, device: Device) -> Any:
        if not isinstance(array, np.ndarray) or device is CPU:
            return array
        kept = self._constants.get(id(array))
        copies = kept.on_gpus if kept and kept.original() is array else {}
        if device not in copies:
            with device.selected():
                copies.setdefault(device, device.xp.asarray(np.array(array, array.dtype.newbyteorder("="))))
        return copies[device]


class _Compiled(NamedTuple):
    program: Program | None
    results: list[Any]  # for each output: a plain array, the number of one of the program's results, or a list of such
    held: dict[int, int]

    def holdings(self) -> dict[int, int]:
        return self.held | (self.program.holdings() if self.program else {})


def _key_of(value: Any, by_value: bool) -> Hashable:
    if isinstance(value, SEQUENCES):
        return tuple([_key_of(each, by_value) for each in value])
    if value is None:
        return None
    if by_value and value.dtype.hasobject:  # its bytes are the strings' addresses
        return value.shape, tuple(value.flat)
    return value.shape, value.dtype, value.tobytes() if by_value else value.strides


def _program_key(stage: Stage, device: Device, given: list[Any], known: list[Any]) -> Hashable:
    return stage, device, circumstances(), _key_of(given, False), _key_of(known, True)


class Shortcut(NamedTuple):
    """A whole call of a model that is one program, which saves a small one a tenth of its time."""

    compiled: _Compiled
    inputs: list[str]
    outputs: list[int]

    def holdings(self) -> dict[int, int]:
        return self.compiled.holdings()

    def __call__(self, feeds: Mapping[str, Any], workspace: Workspace) -> list[Any]:
        assert self.compiled.program
        try:
            results = self.compiled.program.run([feeds[name] for name in self.inputs], workspace)
        except _STEP_ERRORS as error:
            _raise_named(error)
        return [results[i] for i in self.outputs]


def _raise_named(error: Exception) -> NoReturn:
    """After the node of the step that raised it, if one did."""
    if not (hasattr(error, "__notes__") or isinstance(error, MemoryError)):
        raise error
    raise named_error(getattr(error, "__notes__", [""])[-1].partition(" of ")[2] or "the model", error) from error


def _filled(result: Any, arrays: Sequence[Any]) -> Any:
    if type(result) is list:
        return [_filled(each, arrays) for each in result]
    return arrays[result] if type(result) is int else result


class Runner:
    """For one graph, and one choice of the values that are constant. What follows from those alone is computed once."""

    def __init__(self, store: Store, graph: Graph, constants: Mapping[str, Any]) -> None:
        self._store, self.graph, self._nodes, values = store, graph, list[Node](), dict(constants)
        for node in graph.nodes:
            if node.subgraphs or node.operator.is_always_traced or not all(name in values for name in node.reads):
                self._nodes.append(node)
            else:
                contextvars.Context().run(evaluate, node, values, None, store.upload, {})
        read = {*graph.outputs, *(name for node in self._nodes for name in node.reads)}
        self._constants = {name: each_array(store.keep, value) for name, value in values.items() if name in read}
        self._stages, self._bodies = stages_of(self._nodes, self._constants, graph.outputs), dict[Graph, Runner]()

    def __call__(self, given: Mapping[str, Any], device: Device, trace: Trace | None) -> list[Any]:
        values = {**given}
        if trace:
            values = self._constants | values
            for node in self._nodes:
                self._evaluate(node, values, device, trace)
        else:
            for stage in self._stages:
                (self._run_eagerly if stage.is_eager else self._run_compiled)(stage, values, device)
                for name in stage.ends:
                    del values[name]
        return [values[name] if name in values else self._constants[name] for name in self.graph.outputs]

    def shortcut(self, given: Mapping[str, np.ndarray]) -> Shortcut | None:
        """After a call with those arrays, if their values decide no size and each output is a result of its own."""
        if len(self._stages) != 1 or (stage := self._stages[0]).is_eager or stage.known:
            return None
        ready = self._store.programs.get(_program_key(stage, CPU, [given.get(name) for name in stage.arrays], []))
        places = dict(zip(stage.outputs, ready.results, strict=True)) if ready else {}
        outputs: list[Any] = list(map(places.get, self.graph.outputs))
        are_own = all(type(each) is int for each in outputs) and len(set(outputs)) == len(outputs)
        return Shortcut(ready, stage.arrays, outputs) if are_own and given.keys() >= set(stage.arrays) else None

    def of_body(self, graph: Graph) -> "Runner":
        """It is made when the subgraph first runs, since computing its constants may fail."""
        if graph not in self._bodies:
            self._bodies.setdefault(graph, Runner(self._store, graph, self._constants))
        return self._bodies[graph]

    def _evaluate(self, node: Node, values: dict[str, Any], device: Device, trace: Trace | None) -> None:
        bodies = {}
        if node.subgraphs:
            outer = {name: values[name] for name in node.reads if name not in self._constants}
            outer[IS_TAKEN] = values.get(IS_TAKEN)
            bodies = {name: Body(self, graph, outer, device, trace) for name, graph in node.subgraphs.items()}
        evaluate(node, values, trace, self._store.upload, bodies)

    def _run_eagerly(self, stage: Stage, values: dict[str, Any], device: Device) -> None:
        (node,) = stage.nodes
        own = {name: values[name] if name in values else self._constants[name] for name in node.reads}
        if not node.operator.only_hands_on:
            own = {name: on_host(value) for name, value in own.items()}
        contextvars.copy_context().run(self._evaluate, node, own, device, None)
        if not node.subgraphs and (observe := observer.get()):
            observe(node, functools.partial(self._evaluate, node, own, device, None))
        values.update((name, own[name]) for name in stage.outputs)

    def _run_compiled(self, stage: Stage, values: dict[str, Any], device: Device) -> None:
        known, given = [on_host(values[name]) for name in stage.known], [values[name] for name in stage.arrays]
        if device is not CPU:
            given = each_array(lambda array: self._store.upload(array, device), given)
        key = _program_key(stage, device, given, known)
        arrays: list[Any] = []
        each_array(arrays.append, given)
        try:
            ready = self._store.programs.get(key) or self._store.programs.put(
                key, self._compiled(stage, given, known, arrays, device)
            )
            results = ready.program.run(arrays, self._store.workspace) if ready.program else []
        except _STEP_ERRORS as error:
            _raise_named(error)
        if ready.program and (observe := observer.get()):
            observe(ready.program, arrays)
        values.update(zip(stage.outputs, _filled(ready.results, results), strict=True))

    @uncollected
    def _compiled(
        self, stage: Stage, given: list[Any], known: list[Any], arrays: list[Any], device: Device
    ) -> _Compiled:
        finals, others, plain = list[Value](), list[Value](), list[np.ndarray]()

        def traced(trace: Trace) -> list[Any]:
            stand_ins = each_array(lambda array: Tracer(trace, trace.input(array), is_argument=True), given)
            values = self._constants | dict(
                zip(stage.arrays + stage.known, stand_ins + each_array(np.array, known), strict=True)
            )
            for node in stage.nodes:
                evaluate(node, values, trace, self._store.upload, {})
            return [
                each_array(functools.partial(placed, name in self.graph.outputs), values[name])
                for name in stage.outputs
            ]

        def placed(is_final: bool, array: Any) -> Any:
            """The graph's outputs are in C order, and the others lie as suits the kernels. Those count from the end."""
            if not isinstance(array, Tracer):
                plain.append(read_only(array))
                return array
            if is_final:
                finals.append(views.identity(array.value, tuple(range(array.ndim))))
                return len(finals) - 1
            others.insert(0, array.value)
            return -len(others)

        results = (trace := Trace(snapshots=True, device=device)).run(traced)
        outputs, specs = finals + others, list(map(Spec.of, arrays))
        program = compiled(device, trace.inputs, specs, outputs, len(others)) if outputs else None
        own = len(stage.nodes) * _STEP_BYTES + sum(getattr(each, "nbytes", 0) for each in known)
        return _Compiled(program, results, holdings_of(plain) | {id(results): own})


class Body(NamedTuple):
    """A subgraph, as a function of its own inputs."""

    parent: Runner
    graph: Graph
    outer: Mapping[str, Any]
    device: Device
    trace: Trace | None

    def __call__(self, *inputs: Any) -> list[Any]:
        names = self.graph.inputs
        if len(inputs) != len(names):
            raise ValueError(f"its body takes {len(names)} inputs, but gets {len(inputs)}")
        return self.parent.of_body(self.graph)(
            {**self.outer, **dict(zip(names, inputs, strict=True))}, self.device, self.trace
        )

    @property
    def is_taken(self) -> Any:
        """Inside a branch whose condition is traced, whether its results count. Otherwise it is None."""
        return self.outer[IS_TAKEN]

    def only_if(self, condition: Any) -> "Body":
        """A branch that runs in vain gets zeros, which keep its NaN out of the gradient."""
        is_taken = condition.reshape(()) if self.is_taken is None else condition.reshape(()) & self.is_taken

        def masked(array: Any) -> Any:
            return np.where(is_taken, array, array.dtype.type(0)) if is_traced(array) else array

        outer = {name: each_array(masked, value) for name, value in self.outer.items()}
        return self._replace(outer=outer | {IS_TAKEN: is_taken})

    def together(self, arrays: Sequence[Any]) -> list[Any]:
        """All in the trace if one of them is, or else on the device."""
        trace, upload = self.trace, self.parent._store.upload
        if trace:
            return [lifted(trace, upload, each) for each in arrays] if any(map(is_traced, arrays)) else list(arrays)
        return [upload(each, self.device) for each in arrays]
