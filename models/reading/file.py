"""Reads ONNX files. A model is then a small skeleton, with its large tensors apart as arrays."""

import io
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from numkern.kernels.core.specs import read_only
from numkern.onnx.limits import MOST_NESTING, as_text, checked_shape, quoted
from numkern.onnx.reading import wire

Source = Any  # a path, bytes or a ModelProto

_SMALL = 128  # elements. Shape inference reads such tensors
_MOST_AXES = 64  # NumPy's limit
_APART = "#"  # starts the location of a tensor that is held apart, as in the onnx package
_ORT_FORMAT = b"ORTM"  # It is the identifier of that flatbuffer.
_MOST_FILE_BYTES = 2_000_000_000  # protobuf ends at 2 GiB
_DTYPES = {code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()}
# The raw data of NumPy's own numbers is an array's memory as it stands, on a little-endian machine.
_UNPACKED = {code: dtype for code, dtype in _DTYPES.items() if dtype.isbuiltin == 1 and not dtype.hasobject}


def graphs_in(graph: Any, depth: int = 0) -> Iterator[Any]:
    """A graph or a function, and all its subgraphs."""
    if depth > MOST_NESTING:
        raise ValueError(f"the model's subgraphs are nested more than {MOST_NESTING} deep")
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph, depth + 1)


def subgraphs_of(node: Any) -> list[Any]:
    graphs = []
    for attribute in node.attribute[:]:  # protobuf makes a list in less time than it takes to end an iteration
        if attribute.HasField("g"):
            graphs.append(attribute.g)
        if attribute.graphs:
            graphs += attribute.graphs
    return graphs


def _tensors_in(*wholes: Any) -> Iterator[Any]:
    for graph in (each for whole in wholes for each in graphs_in(whole)):
        yield from getattr(graph, "initializer", ())
        defaults = getattr(graph, "attribute_proto", ())
        for attribute in (*defaults, *(each for node in graph.node for each in node.attribute)):
            yield from (*[attribute.t] * attribute.HasField("t"), *attribute.tensors)


def tensors_of(model: Any) -> Iterator[Any]:
    return _tensors_in(model.graph, *model.functions)


def _parts_of(source: Source) -> wire.Parts:
    if isinstance(source, bytes | bytearray | memoryview):
        return wire.parts_of(io.BytesIO(bytes(source)))
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return wire.parts_of(file)
    raise TypeError(f"source is a {type(source).__name__}, but must be a path, bytes or an onnx.ModelProto")


def _parsed(source: Source) -> tuple[Any, dict[int, np.ndarray]]:
    """Returns the model, and the raw data that its initializers at some places lack."""
    model = onnx.ModelProto()
    serialised = b""
    raw_data: dict[int, np.ndarray] = {}
    try:
        if isinstance(source, onnx.ModelProto):
            list(graphs_in(source.graph))  # before protobuf recurses through them
            model.CopyFrom(source)
        else:
            serialised, raw_data = _parts_of(source)
            model.ParseFromString(serialised)
    except DecodeError:
        model.Clear()
    if not (model.HasField("graph") and model.opset_import and model.graph.output):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the source"
        if serialised[4:8] == _ORT_FORMAT:
            raise ValueError(f"{name} is in ONNX Runtime's .ort format; load the .onnx file that it was converted from")
        raise ValueError(f"{name} is not an ONNX model, or is cut short, or is nested too deeply")
    return model, raw_data


def _data_folder(tensor: Any, path: str) -> str:
    """If the path is a link, the data lies beside the link or else beside the file."""
    folder = os.path.dirname(os.path.abspath(path))
    location = next((each.value for each in tensor.external_data if each.key == "location"), "")
    return folder if os.path.lexists(os.path.join(folder, location)) else os.path.dirname(os.path.realpath(path))


def _array_of(tensor: Any, path: str | None) -> np.ndarray:
    try:
        checked_shape(tensor.dims, np.uint8)
        if external_data_helper.uses_external_data(tensor):
            if path is None:
                raise ValueError("its data is in another file, so the model must be loaded from its path")
            external_data_helper.load_external_data_for_tensor(tensor, _data_folder(tensor, path))
        return read_only(numpy_helper.to_array(tensor))
    except (KeyError, OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the tensor {quoted(tensor.name)} cannot be read: {as_text(error)}") from None


def _array_from(raw_data: np.ndarray, tensor: Any, path: str | None) -> np.ndarray:
    """Returns a view of the raw data if the tensor is a plain one. The onnx package unpacks or refuses any other."""
    dtype = _UNPACKED.get(tensor.data_type) if sys.byteorder == "little" else None
    shape = tuple(tensor.dims)
    is_plain = not (tensor.HasField("segment") or external_data_helper.uses_external_data(tensor))
    is_large = len(shape) <= _MOST_AXES and min(shape, default=0) > 0 and math.prod(shape) > _SMALL
    if dtype is not None and is_plain and is_large and math.prod(shape) * dtype.itemsize == raw_data.size:
        return raw_data.view(dtype).reshape(shape)
    tensor.raw_data = raw_data.tobytes()
    return _array_of(tensor, path)


def _set_values(tensor: Any, array: np.ndarray) -> None:
    new = numpy_helper.from_array(array, tensor.name)
    new.metadata_props.extend(tensor.metadata_props)
    tensor.CopyFrom(new)


def _untie(graph: Any) -> None:
    """PyTorch's older exporter stores equal parameters once, and gives the others their names through an Identity.

    Each becomes a tensor again, so that it can be trained. Parameters that are really shared have only one name.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    at_the_ends = {each.name for each in (*graph.input, *graph.output)}
    for place, node in reversed(list(enumerate(graph.node))):
        is_alias = node.op_type == "Identity" and not node.domain and len(node.input) == len(node.output) == 1
        if is_alias and node.input[0] in tensors and at_the_ends.isdisjoint((*node.input, *node.output)):
            graph.initializer.append(tensors[node.input[0]])
            graph.initializer[-1].name = node.output[0]
            del graph.node[place]


class Skeleton(NamedTuple):
    model: Any
    arrays: list[np.ndarray]

    @classmethod
    def read(cls, source: Source) -> "Skeleton":
        model, raw_data = _parsed(source)
        arrays: list[np.ndarray] = []
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        for place, tensor in enumerate(tensors_of(model)):  # the main graph's initializers come first
            array = _array_from(raw_data.pop(place), tensor, path) if place in raw_data else _array_of(tensor, path)
            if array.size > _SMALL:
                empty = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
                empty.metadata_props.extend(tensor.metadata_props)
                empty.data_location = onnx.TensorProto.EXTERNAL
                empty.external_data.add(key="location", value=f"{_APART}{len(arrays)}")
                tensor.CopyFrom(empty)
                arrays.append(array)
        if model.producer_name == "pytorch":
            _untie(model.graph)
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
            _set_values(tensor, self.array_of(tensor))

    @property
    def is_huge(self) -> bool:
        """Whether it is too large for one file."""
        return sum(array.nbytes for array in self.arrays) > _MOST_FILE_BYTES

    def whole(self, replaced: Mapping[int, np.ndarray]) -> Any:
        """Returns the model with its data. The arrays replace the tensors at those places of `named_tensors`."""
        (model := onnx.ModelProto()).CopyFrom(self.model)
        for place, each in enumerate(named_tensors(model.graph)):
            if place in replaced:
                _set_values(each.tensor, replaced[place])
        self.fill(model.graph, *model.functions)
        return model


class NamedTensor(NamedTuple):
    name: str
    tensor: Any
    is_initializer: bool


def named_tensors(main: Any) -> Iterator[NamedTensor]:
    """Yields the initializers and the tensors of Constant nodes, also from the subgraphs."""
    for graph in graphs_in(main):
        yield from (NamedTensor(tensor.name, tensor, True) for tensor in graph.initializer)
        for node in graph.node:
            if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].HasField("t"):
                yield NamedTensor(node.output[0], node.attribute[0].t, False)
