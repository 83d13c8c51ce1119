"""Runs the nodes that cannot be traced, on the CPU: through `onnx.reference`, or by a function in plain NumPy."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from numkern.dispatch.ops.pointwise import NoSettings
from numkern.dispatch.registry import GENERAL, OTHER_TAGS, Kernel, Op, Outcome
from numkern.fusion.gradients.rules import Forward, apply
from numkern.fusion.graph.nodes import refusal
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.specs import Prepared, Spec, xp_of
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.microsoft.table import MICROSOFT
from numkern.onnx.operators.strings import cast_text
from numkern.onnx.operators.table import DTYPES, Operator, on_host
from numkern.onnx.reading.file import Skeleton, subgraphs_of

TAG = "onnx_reference"
OTHER_TAGS.add(TAG)
ADOPTED = ("DequantizeLinear", "QuantizeLinear")  # ONNX has taken these over from ONNX Runtime, with all their types.
_ADOPTING_OPSET = 21
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_CONVERSIONS = ("BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear")


class _Evaluated:
    """`compute` takes what the node reads, and gives the results that have names."""

    def __init__(self, model: Any, reads: Sequence[str], compute: Callable[..., Sequence[Any]], tag: str) -> None:
        self._model, self._reads, self._node = model, reads, model.graph.node[0]
        self._compute = compute
        self._how = "it runs through onnx.reference" if tag == TAG else "it runs in NumPy"
        self._op = Op(
            self._node.op_type, ("arrays",), self._rule, variadic=True, bundle=tuple, rigid_from=0, public=False
        )
        self._op.add(Kernel(tag, GENERAL, lambda call: Prepared(self._run)))
        self._op.gradient = self._refuse

    def _on_arrays(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with np.errstate(all="ignore"):
            return self._compute(*map(on_host, inputs))

    def _rule(self, *arguments: Any) -> Outcome:
        """As a step of a program it must say ahead what it gives, which the onnx package infers."""
        (model := onnx.ModelProto()).CopyFrom(self._model)
        specs = dict(zip(self._reads, arguments, strict=False))
        for each in model.graph.input:
            kind = helper.np_dtype_to_tensor_dtype(specs[each.name].dtype.newbyteorder("="))
            each.type.CopyFrom(helper.make_tensor_type_proto(kind, specs[each.name].shape))
        types = [each.type.tensor_type for each in onnx.shape_inference.infer_shapes(model).graph.output]
        if not all(
            each.elem_type in DTYPES and each.HasField("shape") and all(d.HasField("dim_value") for d in each.shape.dim)
            for each in types
        ):
            raise ValueError(f"{self._how}, and cannot be traced since its result's size is unknown")
        first, *others = (
            Spec.dense(tuple(d.dim_value for d in each.shape.dim), DTYPES[each.elem_type]) for each in types
        )
        return Outcome(first, None, None, tuple(others))

    def _run(self, *arrays: Any) -> None:
        count = len(self._model.graph.output)
        for result, values in zip(arrays[:count], self._on_arrays(arrays[count:]), strict=True):
            result[...] = xp_of(result).asarray(np.reshape(values, result.shape))

    def _refuse(self, f: Forward) -> list[Any]:
        raise refusal(f"{self._how}, so it has no gradient")

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        is_traced = any(isinstance(each, Tracer) for each in inputs)
        results = iter(apply(self._op, inputs, NoSettings()) if is_traced else self._on_arrays(inputs))
        return tuple(next(results) if name else None for name in self._node.output)


def _model_of(node: Any, reads: Sequence[str], opsets: Mapping[str, int], types: Mapping[str, Any]) -> Any:
    inputs = [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in dict.fromkeys(reads)]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output if name])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()])


def as_step(operator: Operator, attributes: Mapping[str, Any], node: Any, opsets: Mapping[str, int]) -> Operator:
    """Returns the form of an opaque operator that also takes traced arrays."""

    def compute(*inputs: Any) -> list[Any]:
        results = operator.function(*inputs, **attributes)
        named = zip(node.output, results if type(results) is tuple else (results,), strict=False)
        return [result for name, result in named if name]

    step = _Evaluated(_model_of(node, node.input, opsets, {}), node.input, compute, "numpy")
    return Operator(step, name=operator.name, is_eager=True, has_new_results=operator.has_new_results)


def _by_reference(evaluator: Any, node: Any, reads: Sequence[str], kinds: Sequence[int], *inputs: Any) -> list[Any]:
    """`kinds` are the results' element types, or 0 where they are unknown."""
    feeds = dict(zip(reads, inputs, strict=True))
    if node.op_type in ("Cast", "CastLike"):
        to = next((helper.tensor_dtype_to_np_dtype(each.i) for each in node.attribute if each.name == "to"), None)
        dtype = inputs[1].dtype if to is None else to
        if dtype.hasobject or inputs[0].dtype.hasobject:
            return [cast_text(inputs[0], dtype)]
    if not all(kinds) or set(kinds).isdisjoint(_HALVES) or node.op_type in _CONVERSIONS or subgraphs_of(node):
        return [
            y.astype(object) if isinstance(y, np.ndarray) and y.dtype.kind == "U" else y
            for y in evaluator.run(None, feeds)
        ]
    # It would sum in 16 bits, where 256 + 1 can be 256.
    halves = list(map(helper.tensor_dtype_to_np_dtype, _HALVES))
    feeds = {name: x.astype(np.float32) if getattr(x, "dtype", None) in halves else x for name, x in feeds.items()}
    results = zip(evaluator.run(None, feeds), kinds, strict=True)
    return [y.astype(helper.tensor_dtype_to_np_dtype(kind)) if kind in _HALVES else y for y, kind in results]


def _order_weights_by_output(node: Any) -> None:
    """A TfIdfVectorizer lists them in the order of its pool, but onnx.reference reads them in that of its result."""
    given = {each.name: each for each in node.attribute}
    if "weights" in given:
        places = list(given["ngram_indexes"].ints)
        weights = np.ones(checked_shape([max(places) + 1]))
        weights[places] = given["weights"].floats
        given["weights"].floats[:] = weights


def operator_for(
    node: Any, reads: Sequence[str], opsets: Mapping[str, int], types: Mapping[str, Any], skeleton: Skeleton
) -> Operator | None:
    """None if `onnx.reference` does not know it either."""
    if node.domain == MICROSOFT and node.op_type in ADOPTED:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        node, opsets = helper.make_node(node.op_type, node.input, node.output, **attributes), {"": _ADOPTING_OPSET}
    if not (isinstance(node.op_type, str) and node.domain in opsets and onnx.defs.has(node.op_type, node.domain)):
        return None
    from onnx.reference import ReferenceEvaluator  # which takes a while to import

    model = _model_of(node, reads, opsets, types)
    skeleton.fill(model.graph)
    if node.op_type == "TfIdfVectorizer":
        _order_weights_by_output(model.graph.node[0])
    try:
        evaluator = ReferenceEvaluator(model)
    except (NotImplementedError, RuntimeError):
        return None
    kinds = [types[name].tensor_type.elem_type if name in types else 0 for name in node.output if name]
    compute = functools.partial(_by_reference, evaluator, model.graph.node[0], reads, kinds)
    return Operator(_Evaluated(model, reads, compute, TAG), name=node.op_type, is_eager=True, is_reference=True)
