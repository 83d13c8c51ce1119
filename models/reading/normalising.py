"""Checks a model's nodes, puts them in order, and has the onnx package write out its functions."""

import contextlib
import graphlib
from collections.abc import Collection, Sequence
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter

from numkern.onnx.limits import as_text, quoted
from numkern.onnx.operators import OPERATORS
from numkern.onnx.reading import contributed, functions, scopes
from numkern.onnx.reading.file import graphs_in, subgraphs_of

_OLDEST_OPSET = 7
_FAILURES = (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def described(node: Any) -> str:
    return f"node {quoted(node.name or next(filter(None, node.output), ''))} ({as_text(node.op_type)})"


def opsets_of(model: Any) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}


def _given(graph: Any) -> set[str]:
    return {"", *(each.name for each in (*graph.input, *scopes.initializers_of(graph)))}


def reads_of(node: Any) -> list[str]:
    """With what its subgraphs take from outside."""
    reads = list(filter(None, node.input))
    for graph in subgraphs_of(node):
        own = _given(graph).union(*(each.output for each in graph.node))
        inner = (*(name for each in graph.node for name in reads_of(each)), *(each.name for each in graph.output))
        reads += [name for name in inner if name not in own]
    return reads


def _arrange(graph: Any, outer: set[str]) -> None:
    """Keeps the nodes that the outputs need, in an order in which they can run."""
    given, makers = _given(graph), dict[str, int]()
    for place, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise ValueError(f"{described(node)} makes {quoted(name)}, which the graph has already")
            makers[name] = place
    needs: dict[int, list[int]] = {}
    pending = [(None, each.name) for each in graph.output]
    for reader, name in pending:
        if not name or not (name in makers or name in given or name in outer):
            asker = "an output is" if reader is None else f"{described(reader)} reads"
            raise ValueError(f"{asker} {quoted(name)}, which no node or input of the model gives")
        if name in makers and makers[name] not in needs:
            reads = reads_of(node := graph.node[makers[name]])
            needs[makers[name]] = [makers[each] for each in reads if each in makers]
            pending += [(node, each) for each in reads]
    order = sorted(needs)
    if any(earlier >= place for place in needs for earlier in needs[place]):
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"the graph has a cycle through {described(graph.node[error.args[1][0]])}") from None
    nodes = [graph.node[place] for place in order]
    graph.ClearField("node")
    graph.node.extend(nodes)
    for subgraph in (each for node in graph.node for each in subgraphs_of(node)):
        _arrange(subgraph, outer | given | makers.keys())


def _drop_omitted_outputs(node: Any) -> None:
    """How many outputs are asked for can change what a node computes. Only a list of outputs keeps its length."""
    formal = onnx.defs.get_schema(node.op_type, node.domain).outputs
    if formal[-1].option != onnx.defs.OpSchema.FormalParameterOption.Variadic:
        while len(node.output) > 1 and not node.output[-1]:
            node.output.pop()


def _check_nodes(model: Any) -> None:
    """Against their schemas. A node without one is left for the list of unknown operators."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, opsets = onnx.IR_VERSION, opsets_of(model)
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        if isinstance(node.op_type, str) and node.domain in opsets and onnx.defs.has(node.op_type, node.domain):
            _drop_omitted_outputs(node)
            (alone := onnx.NodeProto()).CopyFrom(node)
            # The checker refuses what is deprecated. This one came back in opset 21, with the same inputs.
            is_revived = (node.domain, node.op_type) == ("", "GroupNormalization") and 18 <= opsets[""] < 21
            context.opset_imports = opsets | {"": 21} if is_revived else opsets
            for subgraph in subgraphs_of(alone):
                subgraph.CopyFrom(onnx.GraphProto(name="body"))
            try:
                onnx.checker.check_node(alone, context)
            except _FAILURES as error:
                raise ValueError(f"{described(node)} is invalid: {as_text(error)}") from None


def _with_types(model: Any) -> Any:
    with contextlib.suppress(*_FAILURES):
        return onnx.shape_inference.infer_shapes(model)
    return model


def _without_functions(model: Any, users: Collection[tuple[str, str]]) -> Any:
    """A standard operator that numkern lacks is often a function of some that it has."""
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    lacking = {(node.domain, node.op_type) for node in nodes if node.op_type not in OPERATORS}
    lacking -= {("", "Constant"), *users}
    if any(isinstance(name, str) and onnx.defs.has(name, str(domain)) for domain, name in lacking):
        for graph in graphs_in(model.graph):  # the inliner needs the inputs' types, and overlooks the initializers'
            typed = {each.name for each in (*graph.input, *graph.value_info)}
            graph.value_info.extend(
                onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
                for each in graph.initializer
                if each.name not in typed
            )
        with contextlib.suppress(*_FAILURES):  # then onnx.reference runs them
            kept = [(each.domain, name) for name, each in OPERATORS.items()] + list(users)
            return _with_types(onnx.inliner.inline_selected_functions(model, kept, True, True))
    return model


def normalised(original: Any, outputs: Sequence[str] | None, users: Collection[tuple[str, str]]) -> Any:
    """`users` are the domains and names of the user's own operators, which stay as they are."""
    (model := onnx.ModelProto()).CopyFrom(original)
    if outputs is not None:
        known = {
            each.name: each for each in (*original.graph.input, *original.graph.value_info, *original.graph.output)
        }
        model.graph.ClearField("output")
        model.graph.output.extend(known.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    for whole in (model, *model.functions):
        nodes = (node for graph in graphs_in(getattr(whole, "graph", whole)) for node in graph.node)
        for each in (*whole.opset_import, *nodes):
            each.domain = "" if each.domain == "ai.onnx" else each.domain
    functions.drop(model, users)
    functions.import_their_domains(model)
    opset, newest = opsets_of(model).get("", _OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if not 0 < opset <= newest:
        raise ValueError(f"the model has opset {opset}, but the installed onnx package knows those from 1 to {newest}")
    functions.check_size(model)
    scopes.make_names_unique(model.graph)
    _arrange(model.graph, set())
    try:
        model = functions.written_out(model) if model.functions else model
    except _FAILURES as error:
        raise ValueError(f"the model's functions cannot be written out: {as_text(error)}") from None
    scopes.drop_initializers_from_inputs(model.graph)
    contributed.settle_domains(model, opset, users)
    _check_nodes(model)
    try:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET) if opset < _OLDEST_OPSET else model
    except (*_FAILURES, onnx.version_converter.ConvertError) as error:
        raise ValueError(f"the model has opset {opset}, and cannot be converted to 7: {as_text(error)}") from None
    model = _without_functions(_with_types(model), users)
    scopes.make_names_unique(model.graph)  # again, for the subgraphs that came from functions
    scopes.hoist_constants(model.graph)
    _arrange(model.graph, set())
    return model
