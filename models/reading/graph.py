"""A model's graph in plain objects, with an operator chosen for each node."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from numkern.fusion.graph.nodes import Source
from numkern.onnx.limits import as_text
from numkern.onnx.operators import OPERATORS
from numkern.onnx.operators.microsoft.table import CONTRIBUTED, MICROSOFT
from numkern.onnx.operators.table import DTYPES, Operator
from numkern.onnx.operators.users import UsersOperators, operator_of_user
from numkern.onnx.reading import contributed, reference
from numkern.onnx.reading.file import Skeleton, graphs_in
from numkern.onnx.reading.normalising import described, opsets_of, reads_of

_SEQUENCE_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceLength")


Declared = tuple[int | str | None, ...]  # for each axis: its size, its name or nothing


def declared_shape(kind: Any) -> Declared | None:
    tensor = kind.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
        for each in tensor.shape.dim
    )


@dataclass(eq=False)
class Node:
    source: Source
    operator: Operator
    inputs: tuple[str, ...]  # an absent one is ""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # as its operator takes them, but for the subgraphs
    subgraphs: dict[str, "Graph"]
    reads: list[str]  # with what its subgraphs take from outside

    @property
    def known(self) -> list[str]:
        """The inputs whose values it needs to be traced."""
        return [name for place, name in enumerate(self.inputs) if name and place in self.operator.known]


@dataclass(eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, np.ndarray]  # the main graph has those of its subgraphs too
    input_types: list[Any]
    output_types: list[Any]
    declared: dict[str, Declared]  # the shapes that the file gives, or that follow from those


def needed_by_value(nodes: list[Node], through: Callable[[Node], bool], also: Iterable[str] = ()) -> set[str]:
    """What these nodes need to know, and what that is computed from by the nodes that one may go `through`."""
    needed = set(also)
    for node in reversed(nodes):
        needed.update(node.known)
        if not node.operator.reads_only_shapes and through(node) and not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
        for subgraph in node.subgraphs.values():
            conditions = subgraph.outputs[: node.operator.body_conditions]
            inner = needed_by_value(subgraph.nodes, through, conditions)
            needed |= inner | {
                name for name, own in zip(node.inputs[::-1], subgraph.inputs[::-1], strict=False) if own in inner
            }
    return needed


def _is_numeric(kind: Any) -> bool:
    """Or not known to be anything else."""
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _is_numeric(getattr(kind, which).elem_type)
    return which is None or (which == "tensor_type" and kind.tensor_type.elem_type in (0, *DTYPES))


class Reader:
    def __init__(self, model: Any, skeleton: Skeleton, users: UsersOperators) -> None:
        self._skeleton = skeleton
        self._users = users
        self._opsets = opsets_of(model)
        self.unknown: dict[str, str] = {}
        self._types: dict[str, Any] = {}
        for graph in graphs_in(model.graph):
            self._types |= {each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)}
            self._types |= {
                each.name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer
            }

        shapes = {name: declared_shape(kind) for name, kind in self._types.items()}
        self._declared = {name: shape for name, shape in shapes.items() if shape is not None}

    def graph(self, proto: Any) -> Graph:
        constants = {each.name: self._skeleton.array_of(each) for each in proto.initializer}
        constants |= {each.values.name: self._skeleton.array_of(each) for each in proto.sparse_initializer}
        nodes = []
        for node in proto.node:
            try:
                if (node.domain, node.op_type) == ("", "Constant"):
                    (attribute,) = node.attribute
                    dtype = np.float32 if "float" in attribute.name else np.int64 if "int" in attribute.name else None
                    constants[node.output[0]] = np.asarray(
                        self._value(attribute), object if "str" in attribute.name else dtype
                    )
                elif made := self._node(node):
                    nodes.append(made)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(f"{described(node)}: {as_text(error)}") from None
        inputs, outputs = ([each.name for each in values] for values in (proto.input, proto.output))
        input_types, output_types = ([each.type for each in values] for values in (proto.input, proto.output))
        self._keep_sequences_out_of_programs(nodes)
        return Graph(inputs, outputs, nodes, constants, input_types, output_types, self._declared)

    def _keep_sequences_out_of_programs(self, nodes: list[Node]) -> None:
        """A program takes each item as an input of its own, so a loop would compile one for each length and index."""
        compiled: set[str] = set()
        for node in nodes:
            name = node.operator.name
            source = node.inputs[0] if node.inputs else ""
            takes_sequence = name in _SEQUENCE_READERS or (node.operator.only_hands_on and self._is_sequence(source))
            if takes_sequence and source not in compiled:
                node.operator = replace(node.operator, is_eager=True)
            if not node.operator.is_eager:
                compiled.update(node.outputs)

    def _is_sequence(self, name: str) -> bool:
        kind = self._types.get(name, onnx.TypeProto())
        return (kind.optional_type.elem_type if kind.HasField("optional_type") else kind).HasField("sequence_type")

    def _value(self, attribute: Any) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self._skeleton.array_of(value)
            return value.decode() if isinstance(value, bytes) else value

        value = onnx.helper.get_attribute_value(attribute)
        return list(map(plain, value)) if isinstance(value, list) else plain(value)

    def _takes_its_types(self, operator: Operator, node: Any) -> bool:
        types = (self._types[name] for name in (*node.input, *node.output) if name in self._types)
        return operator.takes_any_type or all(map(_is_numeric, types))

    def _contributed(
        self, node: Any, inputs: list[str], given: Mapping[str, Any]
    ) -> tuple[Operator, dict[str, Any]] | None:
        operator = CONTRIBUTED[node.op_type]
        attributes = contributed.attributes_for(operator, inputs, node.output, given)
        if self._takes_its_types(operator, node):
            return operator, attributes
        if node.op_type not in reference.ADOPTED:
            raise TypeError(
                "numkern does not run it on bfloat16 or narrower types; load the model in float32 or float16"
            )
        return None

    def _own(self, node: Any, inputs: list[str]) -> tuple[Operator, dict[str, Any]] | None:
        """Returns the user's or numkern's operator, with the attributes as it takes them."""
        given = {each.name: self._value(each) for each in node.attribute}
        if function := self._users.get((node.domain, node.op_type)):
            return operator_of_user(function, node, len(inputs), given, self._types), {}
        if node.domain == MICROSOFT and node.op_type in CONTRIBUTED:
            return self._contributed(node, inputs, given)
        return self._native(node, inputs, given)

    def _native(self, node: Any, inputs: list[str], given: Mapping[str, Any]) -> tuple[Operator, dict[str, Any]] | None:
        operator = OPERATORS.get(node.op_type) if node.domain in self._opsets else None
        if operator is None or operator.domain != node.domain or not operator.takes(len(inputs), given):
            return None
        if not self._takes_its_types(operator, node):
            return None
        schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        defaults = {
            name: self._value(each.default_value) for name, each in schema.attributes.items() if each.default_value.name
        }
        offered = defaults | {"opset": self._opsets[node.domain], "outputs": len(node.output)} | dict(given)
        attributes = {name: value for name, value in offered.items() if name in operator.parameters}
        attributes |= {"state": operator.state(attributes)} if operator.state else {}
        return None if operator.declines(attributes) else (operator, attributes)

    def _node(self, node: Any) -> Node | None:
        inputs, reads, source = list(node.input), reads_of(node), Source(described(node))
        while inputs and not inputs[-1]:
            inputs.pop()
        if own := self._own(node, inputs):
            operator, attributes = own
            if operator.is_opaque:
                step = reference.as_step(operator, attributes, node, self._opsets)
                return Node(source, step, tuple(inputs), tuple(node.output), {}, {}, reads)
            subgraphs = {
                name: self.graph(each) for name, each in attributes.items() if isinstance(each, onnx.GraphProto)
            }
            return Node(source, operator, tuple(inputs), tuple(node.output), attributes, subgraphs, reads)
        if fallback := reference.operator_for(node, reads, self._opsets, self._types, self._skeleton):
            return Node(source, fallback, tuple(reads), tuple(node.output), {}, {}, reads)
        self.unknown.setdefault(as_text(".".join(filter(None, map(str, (node.domain, node.op_type))))), described(node))
        return None


def graph_of(model: Any, skeleton: Skeleton, users: UsersOperators) -> Graph:
    reader = Reader(model, skeleton, users)
    graph = reader.graph(model.graph)
    if reader.unknown:
        listed = ", ".join(
            f"{name} (first at {node.rpartition(' (')[0]})" for name, node in sorted(reader.unknown.items())
        )
        raise ValueError(
            f"the model has operators that neither numkern nor onnx.reference knows: {listed}; "
            "load(..., operators=) takes functions of your own for them"
        )
    return graph
