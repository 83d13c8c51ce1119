"""Runs a graph: stage by stage with cached programs, or inside the caller's trace."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numkern.fusion.running.cache import circumstances
from numkern.fusion.tracing.context import Trace
from numkern.kernels.core.devices import CPU, Device
from numkern.onnx.operators.table import on_host
from numkern.onnx.reading.graph import Graph, Node
from numkern.onnx.running.evaluating import (
    IS_TAKEN,
    each_array,
    evaluate,
    evaluate_plainly,
    is_traced,
    lifted,
    named_error,
)
from numkern.onnx.running.programs import Call, StagePrograms
from numkern.onnx.running.stages import Stage, possibly_plain, stages_of
from numkern.onnx.running.store import Store
from numkern.onnx.running.symbols import key_of

_STEP_ERRORS = IndexError, MemoryError, RuntimeError, ValueError

# It is told of each program with its arrays, and of each node that runs as it is with a way to run it again.
observer: contextvars.ContextVar[Callable[[Any, Any], None] | None] = contextvars.ContextVar(
    "numkern observer", default=None
)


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
        self._store = store
        self.graph = graph
        self._nodes: list[Node] = []
        values = dict(constants)
        for node in graph.nodes:
            if node.subgraphs or node.operator.is_always_traced or not all(name in values for name in node.reads):
                self._nodes.append(node)
            else:
                contextvars.Context().run(evaluate, node, values, None, store.upload, {})
        read = {*graph.outputs, *(name for node in self._nodes for name in node.reads)}
        self._constants = {name: each_array(store.keep, value) for name, value in values.items() if name in read}
        self._stages = stages_of(self._nodes, self._constants, graph.outputs)
        self._programs = StagePrograms(store, graph, self._constants)
        self._bodies: dict[Graph, Runner] = {}
        self.has_new_results = self._has_new_results()

    def _has_new_results(self) -> bool:
        """Whether each output is sure to be a new array in C order, as a program's result is."""
        outputs = self.graph.outputs
        compiled = {name for stage in self._stages if not stage.is_eager for name in stage.outputs}
        new = compiled - possibly_plain(self._stages, self._constants)
        new.update(name for node in self._nodes if node.operator.has_new_results for name in node.outputs)
        return len(set(outputs)) == len(outputs) and new.issuperset(outputs)

    def __call__(self, given: Mapping[str, Any], device: Device, trace: Trace | None) -> list[Any]:
        values = {**given}
        if trace:
            values = self._constants | values
            for node in self._nodes:
                self._evaluate(node, values, device, trace)
        else:
            for stage in self._stages:
                if stage.is_eager:
                    self._run_eagerly(stage, values, device)
                else:
                    self._run_compiled(stage, values, device)
                for name in stage.ends:
                    del values[name]
        return [values[name] if name in values else self._constants[name] for name in self.graph.outputs]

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
        if device is not CPU and not node.operator.only_hands_on:
            own = {name: on_host(value) for name, value in own.items()}
        if node.subgraphs:
            contextvars.copy_context().run(self._evaluate, node, own, device, None)
        else:
            inputs = list(map(own.get, node.inputs))
            contextvars.copy_context().run(evaluate_plainly, node, inputs, own)
            if observe := observer.get():
                observe(node, functools.partial(evaluate_plainly, node, inputs, own))
        for name in stage.outputs:
            values[name] = own[name]

    def _run_compiled(self, stage: Stage, values: dict[str, Any], device: Device) -> None:
        store, given = self._store, [values[name] for name in stage.arrays]
        if device is not CPU:
            given = each_array(lambda array: store.upload(array, device), given)
        known = [on_host(values[name]) for name in stage.known] if stage.known else []
        looks = [(a.shape, a.dtype, a.strides) for a in given if type(a) is np.ndarray]
        arrays = given
        if len(looks) < len(given):
            looks, arrays = [key_of(given, False)], []  # type: ignore[list-item]
            each_array(arrays.append, given)
        key = (stage, device, circumstances(), key_of(known, True) if known else None, *looks)

        try:
            ready = store.programs.get(key)
            if ready is None:
                ready = store.programs.put(key, self._programs.ready_for(Call(stage, device, given, arrays, known)))
            program, places, sizes, _ = ready
            results = program.run(arrays + sizes, store.workspace) if program else []
        except _STEP_ERRORS as error:
            _raise_named(error)
        if program and (observe := observer.get()):
            observe(program, arrays + sizes)
        for name, place in zip(stage.outputs, places, strict=True):
            values[name] = results[place] if type(place) is int else _filled(place, results)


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
