"""Writes out the functions that a model defines."""

import functools
from collections.abc import Collection
from typing import Any

import onnx
import onnx.inliner

from numkern.onnx.limits import MOST_NESTING, MOST_NODES, quoted
from numkern.onnx.reading.file import graphs_in

Key = tuple[str, str, str]  # a function's domain, name and overload


def _functions_of(model: Any) -> dict[Key, Any]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def _nodes_in(whole: Any) -> list[Any]:
    return [node for graph in graphs_in(whole) for node in graph.node]


def _key_of(node: Any) -> Key:
    return node.domain, node.op_type, node.overload


def check_size(model: Any) -> None:
    """A few functions that each call the next twice would unfold into billions of nodes."""
    functions = _functions_of(model)

    def size_of(whole: Any, depth: int) -> int:
        keys = map(_key_of, _nodes_in(whole))
        return sum(function_size(key, depth + 1) if key in functions else 1 for key in keys)

    @functools.cache
    def function_size(key: Key, depth: int) -> int:
        if depth > MOST_NESTING:
            raise ValueError(f"the function {quoted(key[1])} calls itself, or is nested more than {MOST_NESTING} deep")
        attributes = (each for node in _nodes_in(functions[key]) for each in node.attribute)
        if any(each.ref_attr_name and each.type == each.GRAPH for each in attributes):
            raise ValueError(f"the function {quoted(key[1])} takes a graph, so its size cannot be checked")
        return 1 + size_of(functions[key], depth)

    if size_of(model.graph, 0) > MOST_NODES:
        raise ValueError(f"the model has more than {MOST_NODES:,} nodes, counting those of its functions at each call")


def _bound(function: Any, call: Any) -> Any:
    """Returns a copy in which the call's attributes, or else the defaults, stand in place of the references."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    copy = onnx.FunctionProto()
    copy.CopyFrom(function)
    for node in _nodes_in(copy):
        for place, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[place]
    for place, name in enumerate(copy.output):
        if name in copy.input:  # the inliner would leave the call's output without a node
            copy.output[place] = f"{name}#output{place}"
            copy.node.append(onnx.helper.make_node("Identity", [name], [copy.output[place]]))
    return copy


def _bind_calls(model: Any) -> None:
    """Gives each call a function of its own, since the onnx package's inliner ignores the attributes' defaults."""
    functions, bound = _functions_of(model), list[Any]()
    pending = [model.graph]
    while pending:
        for call in _nodes_in(pending.pop()):
            if _key_of(call) in functions:
                own = _bound(functions[_key_of(call)], call)
                own.overload = call.overload = str(len(bound))
                bound.append(own)
                pending.append(own)
    model.ClearField("functions")
    model.functions.extend(bound)


def drop(model: Any, names: Collection[tuple[str, str]]) -> None:
    for place in reversed(range(len(model.functions))):
        if (model.functions[place].domain, model.functions[place].name) in names:
            del model.functions[place]


def import_their_domains(model: Any) -> None:
    """A model need not import a domain that only its functions use."""
    imported = {each.domain for each in model.opset_import}
    theirs = [each for function in model.functions for each in function.opset_import if each.domain not in imported]
    newest = {each.domain: each for each in sorted(theirs, key=lambda each: each.version)}
    model.opset_import.extend(newest.values())


def written_out(model: Any) -> Any:
    _bind_calls(model)
    return onnx.inliner.inline_local_functions(model, convert_version=True)
