"""Checks the nodes of ONNX Runtime's own operators. The onnx package has no schemas for them, so their functions'
signatures serve as those.
"""

import inspect
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import onnx

from numkern.onnx.limits import quoted
from numkern.onnx.operators.microsoft.table import MICROSOFT, Count
from numkern.onnx.operators.table import Operator
from numkern.onnx.reading.file import graphs_in

_TIED_TO_A_MACHINE = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_LAYER_NORM_OPSET = 17


def settle_domains(model: Any, opset: int, users: Collection[tuple[str, str]]) -> None:
    """ONNX Runtime writes two of its norms into ONNX's domain, and does not need its own to be imported."""
    strays = ["SimplifiedLayerNormalization"]
    if opset < _LAYER_NORM_OPSET:
        strays.append("LayerNormalization")
    unimported = {MICROSOFT, *(domain for domain, _ in users)} - {each.domain for each in model.opset_import}
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in sorted(unimported - {""}))
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        if (node.domain, node.op_type) in users:
            continue
        if node.domain in _TIED_TO_A_MACHINE:
            raise ValueError(
                f"ONNX Runtime has laid this model out for one processor (it has nodes of {node.domain}); "
                "load the original file, or one that was saved at ORT_ENABLE_EXTENDED or below"
            )
        if not node.domain and node.op_type in strays:
            node.domain = MICROSOFT


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Count:
        return type(value) is int and value > 0
    if origin is Literal:
        return not hasattr(value, "dtype") and value in arguments
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, each) for each in arguments)
    if origin in (list, Sequence):
        return type(value) is list and all(_fits(each, arguments[0]) for each in value)
    return type(value) is kind


def _wanted(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Count:
        return "an int above 0"
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (types.UnionType, typing.Union):
        return _wanted(arguments[0])
    return f"a list of {arguments[0].__name__}s" if origin else f"of type {kind.__name__}"


def _check_inputs(parameters: Sequence[inspect.Parameter], inputs: Sequence[str]) -> None:
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(inputs) > len(named) and not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        raise ValueError(f"it has {len(inputs)} inputs, but numkern knows only {len(named)}")
    for place, parameter in enumerate(named):
        is_given = place < len(inputs) and bool(inputs[place])
        if is_given and parameter.annotation is None:
            raise ValueError(f"numkern does not support its input {place}, {parameter.name}")
        if not is_given and parameter.default is not None:
            raise ValueError(f"it lacks its input {place}, {parameter.name}")


def attributes_for(
    operator: Operator, inputs: Sequence[str], outputs: Sequence[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns them as the operator takes them, or raises if it would not honour all that the node asks for."""
    _check_inputs(list(operator.parameters.values()), inputs)
    count = max((place + 1 for place, name in enumerate(outputs) if name), default=0)
    if count > operator.most_outputs:
        raise ValueError(f"it has {count} outputs, but numkern knows only {operator.most_outputs}")

    keywords = {name: each for name, each in operator.parameters.items() if each.kind is each.KEYWORD_ONLY}
    attributes: dict[str, Any] = {"outputs": count} if keywords.pop("outputs", None) else {}
    for name, value in given.items():
        if name not in keywords:
            raise ValueError(f"numkern does not support its attribute {quoted(name)}")
        if not _fits(value, keywords[name].annotation):
            raise ValueError(f"its attribute {name} is {value!r}, but must be {_wanted(keywords[name].annotation)}")
    for name, parameter in keywords.items():
        attributes[name] = given.get(name, parameter.default)
        if attributes[name] is parameter.empty:
            raise ValueError(f"it lacks the attribute {name}")
    if operator.check:
        operator.check(attributes)
    return attributes
