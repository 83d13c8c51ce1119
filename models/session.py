"""ONNX Runtime's `InferenceSession`, over a `Model`."""

import contextvars
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from numkern.dispatch.gpus import why_no_gpu
from numkern.dispatch.options import options
from numkern.kernels.runtime.cpu.pool import MAX_THREADS
from numkern.onnx.backend import run_on_gpu
from numkern.onnx.model import load
from numkern.onnx.operators.users import UsersOperators
from numkern.onnx.reading.file import Source
from numkern.onnx.reading.graph import declared_shape
from numkern.onnx.session_options import SessionOptions, check_session_options, refusing
from numkern.onnx.signature import refuse_unknown

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FIRST_OVERRIDING_IR = 4  # Before it, a file had to list every initializer among its inputs.

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions = Sequence[Mapping[Any, Any]] | None


def get_available_providers() -> list[str]:
    """Returns the CPU's provider, after CUDA's if there is CuPy with a GPU."""
    return [_CPU] if why_no_gpu() else [_CUDA, _CPU]


def get_all_providers() -> list[str]:
    return [_CUDA, _CPU]


def get_device() -> str:
    return "CPU" if why_no_gpu() else "GPU"


def disable_telemetry_events() -> None:
    """It does nothing, since numkern has no telemetry."""


def set_default_logger_severity(level: int) -> None:
    """It does nothing, since numkern writes no log."""


@dataclasses.dataclass
class NodeArg:
    """An input or an output. A size is a name or None where it may vary."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


@dataclasses.dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


def _element_text(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()


def _type_text(kind: Any) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_text(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    return f"tensor({_element_text(kind.tensor_type.elem_type)})"


def _argument(name: str, kind: Any) -> NodeArg:
    tensor = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    return NodeArg(name, _type_text(kind), list(declared_shape(tensor) or ()))


def _asked_for(providers: Providers, provider_options: ProviderOptions) -> list[tuple[str, Mapping[Any, Any]]]:
    if providers is None:
        return []
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers]
    if provider_options is not None:
        if len(provider_options) != len(providers):
            raise ValueError("provider_options must have a dict for each of the providers")
        pairs = list(zip(providers, provider_options, strict=True))
    if isinstance(providers, str) or not all(map(_is_provider, pairs)):
        raise ValueError("providers must be a list of names, or of pairs of a name and a dict of its options")
    return pairs


def _is_provider(pair: Any) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str) and isinstance(pair[1], Mapping)


def _gpu_among(asked: Sequence[tuple[str, Mapping[Any, Any]]]) -> int | None:
    """Returns the number of the GPU to run on. As in ONNX Runtime, a provider that is lacking only warns."""
    for name, own in asked:
        if name == _CPU:
            break
        if name == _CUDA and not why_no_gpu():
            return int(own.get("device_id", 0))
        warnings.warn(f"{name} is not available; numkern has {', '.join(get_available_providers())}", stacklevel=4)
    return None


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`.

    Args:
        path_or_bytes: An ONNX file, or its bytes.
        sess_options: numkern's `SessionOptions`, or ONNX Runtime's.
        providers: Names, or pairs of a name and its options. The first that numkern has is used, or else the CPU.
        provider_options: A dict for each name. Only CUDA's `device_id` counts.
        operators: As for `load`.
        ignored: ONNX Runtime's further keywords, none of which changes a result.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        operators: UsersOperators | None = None,
        **ignored: Any,
    ) -> None:
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        check_session_options(self._sess_options)
        self._threads = min(self._sess_options.intra_op_num_threads, MAX_THREADS)
        self.set_providers(providers, provider_options)
        # Libraries read this, although it is private.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model = load(path_or_bytes, operators=operators)
        self._output_names = dict.fromkeys(each.name for each in self._model.outputs)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        self._gpu = _gpu_among(_asked_for(providers, provider_options))

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}} if self._gpu is None else {_CUDA: {"device_id": str(self._gpu)}, _CPU: {}}

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_inputs(self) -> list[NodeArg]:
        return self._input_arguments(has_default=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns the inputs that a run may leave out, since the file has values for them."""
        is_overriding = self._model._skeleton.model.ir_version >= _FIRST_OVERRIDING_IR
        return self._input_arguments(has_default=True) if is_overriding else []

    def _input_arguments(self, has_default: bool) -> list[NodeArg]:
        graph = self._model._graph
        pairs = zip(graph.inputs, graph.input_types, strict=True)
        return [_argument(name, kind) for name, kind in pairs if (name in graph.constants) == has_default]

    def get_outputs(self) -> list[NodeArg]:
        """An axis has no name unless the file gives one, although the onnx package's inference makes some up."""
        graph, file = self._model._graph, self._model._skeleton.model.graph
        named = {axis for each in (*file.input, *file.output) for axis in declared_shape(each.type) or ()}
        outputs = list(map(_argument, graph.outputs, graph.output_types))
        for each in outputs:
            each.shape = [axis if isinstance(axis, int) or axis in named else None for axis in each.shape]
        return outputs

    def get_modelmeta(self) -> ModelMetadata:
        file = self._model._skeleton.model
        return ModelMetadata(
            custom_metadata_map=self._model.metadata,
            description=file.doc_string,
            domain=file.domain,
            graph_description=file.graph.doc_string,
            graph_name=file.graph.name,
            producer_name=file.producer_name,
            version=file.model_version if file.HasField("model_version") else 2**63 - 1,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Returns these outputs as NumPy arrays, or all of them for None."""
        if run_options is not None and run_options.terminate:
            raise RuntimeError("the run was not started, since its options have terminate set")
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}], or None")
        for name in output_names or ():
            refuse_unknown("output", name, self._output_names)
        if self._threads <= 0:
            return self._run(output_names, input_feed)
        with options(threads=self._threads):
            return self._run(output_names, input_feed)

    def _run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        return self._model.run(names, feeds) if self._gpu is None else run_on_gpu(self._model, self._gpu, names, feeds)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Runs in a new thread, which then calls `callback(results, user_data, message)`. That is "" on success."""
        feeds = dict(input_feed)

        def run_and_report() -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, message = [], f"{type(error).__name__}: {error}"
            callback(results, user_data, message)

        threading.Thread(target=contextvars.copy_context().run, args=(run_and_report,)).start()

    def enable_fallback(self) -> None:
        """It does nothing, since a run never moves to another provider."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """Returns the name of no file, as ONNX Runtime does without profiling."""
        return ""

    io_binding = refusing("IO binding", "call run, or pass CuPy arrays to a model from numkern.onnx.load")
    run_with_iobinding = io_binding
    run_with_ort_values = refusing("OrtValues", "call run with NumPy arrays")
