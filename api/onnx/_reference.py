"""Runs a node that numkern has no operator for through `onnx.reference`, on the CPU."""

from collections.abc import Mapping, Sequence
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
from numkern.onnx._file import Skeleton
from numkern.onnx._operators.table import DTYPES, Operator, on_host

TAG = "onnx_reference"
OTHER_TAGS.add(TAG)


class _Evaluated:
    def __init__(self, model: Any, reads: Sequence[str]) -> None:
        from onnx.reference import ReferenceEvaluator  # which takes a while to import

        self._model, self._reads, self._node = model, reads, model.graph.node[0]
        self._evaluator = ReferenceEvaluator(model)
        self._op = Op(
            self._node.op_type, ("arrays",), self._rule, variadic=True, bundle=tuple, rigid_from=0, public=False
        )
        self._op.add(Kernel(TAG, GENERAL, lambda call: Prepared(self._run)))
        self._op.gradient = self._refuse

    def _on_arrays(self, inputs: Sequence[Any]) -> list[Any]:
        feeds = dict(zip(self._reads, map(on_host, inputs), strict=True))
        if self._node.op_type == "RoiAlign":  # where onnx.reference would read another image's values
            images, indices = len(feeds[self._node.input[0]]), feeds[self._node.input[2]]
            if ((indices < 0) | (indices >= images)).any():
                raise IndexError(f"its batch indices must be from 0 to {images - 1}")
        with np.errstate(all="ignore"):
            return self._evaluator.run(None, feeds)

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
            raise ValueError("it runs through onnx.reference, and cannot be traced since its result's size is unknown")
        first, *others = (
            Spec.dense(tuple(d.dim_value for d in each.shape.dim), DTYPES[each.elem_type]) for each in types
        )
        return Outcome(first, None, None, tuple(others))

    def _run(self, *arrays: Any) -> None:
        count = len(self._model.graph.output)
        for result, values in zip(arrays[:count], self._on_arrays(arrays[count:]), strict=True):
            result[...] = xp_of(result).asarray(np.reshape(values, result.shape))

    def _refuse(self, f: Forward) -> list[Any]:
        raise refusal("it runs through onnx.reference, so it has no gradient")

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        is_traced = any(isinstance(each, Tracer) for each in inputs)
        results = iter(apply(self._op, inputs, NoSettings()) if is_traced else self._on_arrays(inputs))
        return tuple(next(results) if name else None for name in self._node.output)


def operator_for(
    node: Any, reads: Sequence[str], opsets: Mapping[str, int], types: Mapping[str, Any], skeleton: Skeleton
) -> Operator | None:
    """None if `onnx.reference` does not know it either."""
    if not (isinstance(node.op_type, str) and node.domain in opsets and onnx.defs.has(node.op_type, node.domain)):
        return None
    inputs = [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in dict.fromkeys(reads)]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output if name])
    skeleton.fill(graph)
    if node.op_type == "RoiAlign" and opsets.get("", 16) < 16:  # onnx.reference would take the later default
        graph.node[0].attribute.append(helper.make_attribute("coordinate_transformation_mode", "output_half_pixel"))
        opsets = {**opsets, "": 16}
    try:
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()])
        return Operator(_Evaluated(model, reads), name=node.op_type, is_eager=True, is_reference=True)
    except (NotImplementedError, RuntimeError):
        return None
