"""Reads and writes ONNX files. In between, a model is a small skeleton, with its large tensors apart as arrays."""

import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from numkern.kernels.core.specs import read_only
from numkern.onnx._limits import MOST_NESTING, as_text, checked_shape, quoted

Source = Any  # a path, bytes or a ModelProto

_SMALL = 128  # elements. Shape inference reads such tensors
_APART = "#"  # starts the location of a tensor that is held apart, as in the onnx package
_MOST_FILE_BYTES = 2_000_000_000  # protobuf ends at 2 GiB


def graphs_in(graph: Any, depth: int = 0) -> Iterator[Any]:
    """A graph or a function, and all its subgraphs."""
    if depth > MOST_NESTING:
        raise ValueError(f"the model's subgraphs are nested more than {MOST_NESTING} deep")
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph, depth + 1)


def subgraphs_of(node: Any) -> list[Any]:
    return [graph for each in node.attribute for graph in (*[each.g] * each.HasField("g"), *each.graphs)]


def _tensors_in(*wholes: Any) -> Iterator[Any]:
    for graph in (each for whole in wholes for each in graphs_in(whole)):
        yield from getattr(graph, "initializer", ())
        for attribute in (each for node in graph.node for each in node.attribute):
            yield from (*[attribute.t] * attribute.HasField("t"), *attribute.tensors)


def _parsed(source: Source) -> Any:
    model = onnx.ModelProto()
    try:
        if isinstance(source, onnx.ModelProto):
            list(graphs_in(source.graph))  # before protobuf recurses through them
            model.CopyFrom(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            model.ParseFromString(bytes(source))
        elif isinstance(source, str | os.PathLike):
            model = onnx.load(source, "protobuf", load_external_data=False)
        else:
            raise TypeError(f"source is a {type(source).__name__}, but must be a path, bytes or an onnx.ModelProto")
    except DecodeError:
        model.Clear()
    if not (model.HasField("graph") and model.opset_import and model.graph.output):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the source"
        raise ValueError(f"{name} is not an ONNX model, or is cut short, or is nested too deeply")
    return model


def _array_of(tensor: Any, folder: str | None) -> np.ndarray:
    try:
        checked_shape(tensor.dims, np.uint8)
        if external_data_helper.uses_external_data(tensor):
            if folder is None:
                raise ValueError("its data is in another file, so the model must be loaded from its path")
            external_data_helper.load_external_data_for_tensor(tensor, folder)
        return read_only(numpy_helper.to_array(tensor))
    except (KeyError, OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the tensor {quoted(tensor.name)} cannot be read: {as_text(error)}") from None


class Skeleton(NamedTuple):
    model: Any
    arrays: list[np.ndarray]

    @classmethod
    def read(cls, source: Source) -> "Skeleton":
        model, arrays = _parsed(source), list[np.ndarray]()
        folder = os.path.dirname(os.path.abspath(source)) if isinstance(source, str | os.PathLike) else None
        for tensor in _tensors_in(model.graph, *model.functions):
            if (array := _array_of(tensor, folder)).size > _SMALL:
                empty = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
                empty.data_location = onnx.TensorProto.EXTERNAL
                empty.external_data.add(key="location", value=f"{_APART}{len(arrays)}")
                tensor.CopyFrom(empty)
                arrays.append(array)
        return cls(onnx.ModelProto.FromString(model.SerializeToString()), arrays)  # only a new message frees the data

    def array_of(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = (_array_of(each, None) for each in (tensor.values, tensor.indices))
            dense = np.zeros(checked_shape(tensor.dims, values.dtype), values.dtype)
            dense.flat[np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim == 2 else places] = values
            return read_only(dense)
        if external_data_helper.uses_external_data(tensor):
            return self.arrays[int(tensor.external_data[0].value.removeprefix(_APART))]
        return _array_of(tensor, None)

    def fill(self, *wholes: Any) -> None:
        """Puts the data back into copies of its graphs or functions."""
        for tensor in filter(external_data_helper.uses_external_data, _tensors_in(*wholes)):
            tensor.CopyFrom(numpy_helper.from_array(self.array_of(tensor), tensor.name))

    def whole(self, weights: Mapping[str, np.ndarray]) -> Any:
        (model := onnx.ModelProto()).CopyFrom(self.model)
        for name, tensor in named_tensors(model.graph):
            if name in weights:
                tensor.CopyFrom(numpy_helper.from_array(weights[name], tensor.name))
        self.fill(model.graph, *model.functions)
        return model

    def save(self, path: Path, weights: Mapping[str, np.ndarray]) -> None:
        """The file appears whole or not at all. A huge one's data has a new name, so the old file keeps its own."""
        model, path, mark = self.whole(weights), path.resolve(), uuid.uuid4().hex[:8]
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot save the model in {path.parent}, which is no folder")
        draft, data = (path.with_name(f"{path.name}.{mark}.{end}") for end in ("part", "data"))
        is_huge = sum(array.nbytes for array in self.arrays) > _MOST_FILE_BYTES
        try:
            onnx.save(
                model, draft, "protobuf", save_as_external_data=is_huge, location=data.name, convert_attribute=True
            )
            for written in (draft, *[data] * is_huge):
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            data.unlink(missing_ok=True)
            raise


def named_tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    """Its initializers, and the tensors of its Constant nodes."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].HasField("t"):
            yield node.output[0], node.attribute[0].t
