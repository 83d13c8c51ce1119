"""A loaded model."""

import contextvars
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from numkern.dispatch.arrays import device_of, is_on_gpu, mixed_devices
from numkern.dispatch.explain import Explainable, Explanation, Step
from numkern.fusion.running.template import AnyProgram
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.recording import enclosing_trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import CPU, Device
from numkern.onnx import saving
from numkern.onnx.limits import quoted
from numkern.onnx.operators.table import on_host
from numkern.onnx.operators.users import UsersOperators, checked_operators
from numkern.onnx.reading import phases, reference
from numkern.onnx.reading.file import Skeleton, Source, named_tensors
from numkern.onnx.reading.graph import graph_of, needed_by_value
from numkern.onnx.reading.normalising import normalised
from numkern.onnx.reading.scopes import make_names_unique
from numkern.onnx.running.evaluating import each_array, lifted
from numkern.onnx.running.runner import Runner, observer
from numkern.onnx.running.stages import static_nodes
from numkern.onnx.running.store import Store
from numkern.onnx.signature import ValueInfo, fit_check, fitted, fitted_input, info_of, refuse_unknown
from numkern.onnx.weights import trainable

_MOST_VARIANTS = 16  # choices of the weights that `apply` replaces, and of the inner values that `run` gives
_FLOATING_TYPES = {code for name, code in onnx.TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"}


def load(source: Source, *, outputs: Sequence[str] | None = None, operators: UsersOperators | None = None) -> "Model":
    """Reads an ONNX model, and checks it.

    Args:
        source: A path, the file's bytes, or an `onnx.ModelProto`.
        outputs: The names of the values to compute, which may be inner ones. The default is the file's own outputs.
        operators: Functions of your own, by `(domain, name)`. Each takes a node's inputs in order and its attributes by
            name, and returns an array or a tuple. It is traced, so it may do what a fused function may.
    """
    users = checked_operators({} if operators is None else operators)
    return Model(Skeleton.read(source), users, [outputs] if isinstance(outputs, str) else outputs)


def explanation_of(part: Any) -> Explanation:
    """Of a program, or of a node that runs as it is."""
    if isinstance(part, AnyProgram):
        return part.explanation()
    kernel = reference.TAG if part.operator.is_reference else "numpy"
    return Explanation([Step(part.operator.name, kernel, frozenset({kernel}), {}, "", str(part.source))])


class _Float(NamedTuple):
    """A floating tensor of the file, which a call or `save` may replace."""

    array: np.ndarray
    place: int  # among the file's named tensors
    is_initializer: bool


def _floating_tensors(skeleton: Skeleton) -> dict[str, _Float]:
    """Returns them by the names that they have once each name is unique."""
    graph = onnx.GraphProto()
    graph.CopyFrom(skeleton.model.graph)
    make_names_unique(graph)
    return {
        name: _Float(skeleton.array_of(tensor), place, is_initializer)
        for place, (name, tensor, is_initializer) in enumerate(named_tensors(graph))
        if tensor.data_type in _FLOATING_TYPES
    }


class Model(Explainable):
    """Call it on NumPy or CuPy arrays, in the order of `inputs` or by their names. `load` makes one."""

    def __init__(self, skeleton: Skeleton, users: UsersOperators, outputs: Sequence[str] | None) -> None:
        original = skeleton.model.graph
        if outputs is not None:
            inner = {name for node in original.node for name in node.output if name}
            names = inner.union(each.name for each in (*original.input, *original.initializer))
            if not outputs:
                raise ValueError("outputs is empty, but must name at least one value")
            for name in outputs:
                refuse_unknown("value", name, names)
        proto = normalised(skeleton.model, outputs, users)
        self._skeleton = skeleton
        self._users = users
        self._graph = graph = graph_of(proto, skeleton, users)
        phases.settle(graph)
        self._store = Store()
        self._inputs = {each.name: (info_of(each.name, each.type), each.type) for each in proto.graph.input}
        self._fits = {name: fit_check(info) for name, (info, _) in self._inputs.items() if name not in graph.constants}
        self.inputs: list[ValueInfo] = [info for name, (info, _) in self._inputs.items() if name not in graph.constants]
        self.outputs: list[ValueInfo] = [info_of(each.name, each.type) for each in proto.graph.output]
        self._read = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        self._deciding = needed_by_value(graph.nodes, lambda node: True)
        self._settings = needed_by_value(graph.nodes, static_nodes(graph.nodes, graph.constants).__contains__)
        self._floats = _floating_tensors(skeleton)
        self._built_in = {each.name for each in named_tensors(proto.graph)} - graph.constants.keys()
        self._runner = functools.lru_cache(_MOST_VARIANTS)(functools.partial(_runner, self._store, graph))
        self._variant = functools.lru_cache(_MOST_VARIANTS)(functools.partial(Model, skeleton, users))

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        floats = {
            name: each.array
            for name, each in self._floats.items()
            if each.array.dtype.isbuiltin == 1 and name not in self._settings
        }
        initializers = {name for name, each in self._floats.items() if each.is_initializer}
        return {name: floats[name] for name in trainable(self._skeleton.model, self._graph, floats, initializers)}

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A new dict of the read-only arrays that training should change. `apply` and `save` take changed ones."""
        return dict(self._weights)

    @property
    def metadata(self) -> dict[str, str]:
        """A new dict of the keys and values that the file carries, such as a recogniser's alphabet."""
        return {each.key: each.value for each in self._skeleton.model.metadata_props}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(quoted(each.name) for each in side) for side in (self.inputs, self.outputs))
        return f"<ONNX model from {inputs or 'nothing'} to {outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        loading = functools.partial(load, outputs=self._graph.outputs, operators=self._users)
        return loading, (self._skeleton.whole({}).SerializeToString(),)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """An array, or a tuple if there are several outputs."""
        return self.apply({}, *inputs, **named)

    def apply(self, weights: Mapping[str, Any], /, *inputs: Any, **named: Any) -> Any:
        """A call with these in place of some or all of its weights. In a traced function they may be differentiated."""
        if len(inputs) > len(self.inputs):
            raise TypeError(f"{self!r} takes {len(self.inputs)} inputs, but got {len(inputs)}")
        for info, given in zip(self.inputs, inputs, strict=False):
            if info.name in named:
                raise TypeError(f"the input {quoted(info.name)} is given twice")
            named[info.name] = given
        results = self._results(self._fitted_weights(weights), named)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """The values of these names, or with None all outputs, as ONNX Runtime's `InferenceSession.run` gives them."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(f"feeds is a {type(feeds).__name__}, but must be a dict of the inputs by their names")
        names, outputs = [names] if isinstance(names, str) else names, self._graph.outputs
        if names and not set(names) <= set(outputs):
            return self._variant(tuple(names)).run(None, feeds)
        results = self._results({}, feeds)
        return [results[outputs.index(name)] for name in names] if names else results

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Any] | None = None) -> None:
        """Writes the whole model as it was loaded, but with these weights. A failure leaves any old file as it was."""
        given = self._fitted_weights(weights or {})
        model = self._skeleton.whole({self._floats[name].place: on_host(each) for name, each in given.items()})
        saving.save(model, Path(path), self._skeleton.is_huge)

    def _fitted_weights(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        if type(weights) is not dict and not isinstance(weights, Mapping):
            raise TypeError(f"weights is a {type(weights).__name__}, but must be a dict such as model.weights")
        found = {}
        for name, given in weights.items():
            refuse_unknown("weight", name, self._floats)
            own = self._floats[name].array
            found[name] = fitted("weight", ValueInfo(name, own.dtype, own.shape), given)
        return found

    def _results(self, weights: dict[str, Any], feeds: Mapping[str, Any]) -> list[Any]:
        given: Mapping[str, Any]
        if weights or not self._fit_as_they_are(feeds):
            given = self._given(weights, feeds)
            replaced, device = frozenset(given.keys() & self._graph.constants.keys()), None
        else:
            given, replaced, device = feeds, frozenset(), CPU
        runner = self._runner(replaced)
        if trace := enclosing_trace():
            return self._traced(trace, runner, given)
        device = device or _device_of(given)
        results = runner(given, device, None)
        if device is CPU and runner.has_new_results:
            return results
        taken: dict[int, Any] = {}
        each_array(lambda array: taken.setdefault(id(array), array), list(given.values()))
        return each_array(functools.partial(_owned, device, taken), results)

    def _fit_as_they_are(self, feeds: Mapping[str, Any]) -> bool:
        if len(feeds) != len(self._fits):
            return False
        for name, fits in self._fits.items():  # noqa: SIM110  (A generator would slow a very small model.)
            if not fits(feeds.get(name)):
                return False
        return True

    def _given(self, weights: dict[str, Any], feeds: Mapping[str, Any]) -> dict[str, Any]:
        if fixed := self._built_in.intersection(weights):
            raise ValueError(
                f"{quoted(min(fixed))} lies inside a node that onnx.reference runs, so only save can change it"
            )
        given = {
            name: each for name, each in weights.items() if each is not self._floats[name].array and name in self._read
        }
        for name, value in feeds.items():
            if name not in self._inputs:
                refuse_unknown("input", name, [each.name for each in self.inputs])
            given[name] = fitted_input(*self._inputs[name], value)
        for info in self.inputs:
            if info.name not in given and self._inputs[info.name][1].HasField("optional_type"):
                given[info.name] = None
            elif info.name not in given and info.name in self._read:
                raise ValueError(f"the input {quoted(info.name)} is missing")
        return given

    def _traced(self, trace: Trace, runner: Runner, given: Mapping[str, Any]) -> list[Any]:
        """A plain input that decides sizes stays plain."""

        def entered(name: str, array: Any) -> Any:
            if isinstance(array, Tracer):
                return array
            is_deciding = name in (self._settings if name in self._floats else self._deciding)
            if is_deciding or array.dtype.kind not in "biufc":
                return np.array(on_host(array))
            return Tracer(trace, trace.capture(array, in_place=id(array) in trace.given))

        values = {name: each_array(functools.partial(entered, name), each) for name, each in given.items()}
        return each_array(
            lambda array: lifted(trace, self._store.upload, array).copy(), runner(values, trace.device, trace)
        )

    def _parts_of(self, call: Callable[[], Any]) -> dict[Any, list[Any]]:
        """The programs and the nodes that a call runs, each with the observer's details of every run."""
        parts, context = dict[Any, list[Any]](), contextvars.copy_context()
        context.run(observer.set, lambda part, details: parts.setdefault(part, []).append(details))
        context.run(call)
        return parts

    def _explained(self, call: Callable[[], Any]) -> Explanation:
        parts = list(map(explanation_of, self._parts_of(call)))
        return Explanation(
            [step for part in parts for step in part.steps],
            [attempt for part in parts for attempt in part.rewrites],
            [sizes for part in parts for sizes in part.templates],
        )


def _runner(store: Store, graph: Any, replaced: frozenset[str]) -> Runner:
    return Runner(store, graph, {name: array for name, array in graph.constants.items() if name not in replaced})


def _device_of(given: Mapping[str, Any]) -> Device:
    """Numbers go with any."""
    if all(type(each) is np.ndarray for each in given.values()):
        return CPU
    places = [
        (quoted(name), device_of(each))
        for name, each in given.items()
        if is_on_gpu(each) or getattr(each, "shape", ()) != ()
    ]
    if any(device is not places[0][1] for _, device in places):
        raise mixed_devices(places)
    return places[0][1] if places else CPU


def _owned(device: Device, taken: dict[int, Any], array: Any) -> Any:
    """Returns a result that the caller may keep and change. `taken` holds the inputs and earlier results by id."""
    if device is not CPU and array.dtype.kind in "biufc":
        with device.selected():
            return device.xp.asarray(np.array(array, order="C")) if isinstance(array, np.ndarray) else array.copy()
    is_new = array.flags.owndata and array.flags.writeable and array.flags.c_contiguous
    result = array if is_new and id(array) not in taken else np.array(array, order="C")
    taken[id(result)] = result
    return result
