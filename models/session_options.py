"""The options of an `InferenceSession`, under ONNX Runtime's names. It takes that package's own objects too."""

import enum
from dataclasses import dataclass, field
from typing import Any, NoReturn


class GraphOptimizationLevel(enum.IntEnum):
    """numkern's rewrites run at every level."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def refusing(what: str, instead: str) -> Any:
    """Returns a method for something of ONNX Runtime's that numkern does not do."""

    def refuse(self: Any, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError(f"numkern does not support {what}; {instead}")

    return refuse


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"these options have no configuration with the key {key!r}")
    return entries[key]


@dataclass(eq=False, slots=True, kw_only=True)
class SessionOptions:
    """`intra_op_num_threads` is honoured. Asking for a file to be written raises, and the others change nothing."""

    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = ExecutionOrder.DEFAULT
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """It does nothing, since a model is as fast with its axes open."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def has_providers(self) -> bool:
        return False

    add_initializer = refusing("initializers in options", "call numkern.onnx.load(...).apply(weights, ...)")
    add_external_initializers = refusing("external data in options", "load the model from its path")
    add_external_initializers_from_files_in_memory = add_external_initializers
    register_custom_ops_library = refusing("compiled operators", "pass Python functions as operators=")


@dataclass(eq=False, slots=True, kw_only=True)
class RunOptions:
    """A run that starts with `terminate` set raises. The others change nothing."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    add_active_adapter = refusing("adapters", "pass their weights as inputs")


# The entries of a session's configuration that ask for what numkern does not do, with the value that does so.
_REFUSED_ENTRIES = {"ep.context_enable": "1", "session.load_model_format": "ORT", "session.save_model_format": "ORT"}


def _has_entry(options: Any, key: str, value: str) -> bool:
    try:
        return options.get_session_config_entry(key) == value
    except RuntimeError:
        return False


def check_session_options(options: Any) -> None:
    if not hasattr(options, "intra_op_num_threads"):
        raise TypeError(f"sess_options is a {type(options).__name__}, but must be a SessionOptions")
    if not hasattr(options.intra_op_num_threads, "__index__"):
        raise TypeError(f"intra_op_num_threads is {options.intra_op_num_threads!r}, but must be an int")
    if options.optimized_model_filepath:
        raise NotImplementedError("numkern writes no optimised file; leave optimized_model_filepath empty")
    if options.enable_profiling:
        raise NotImplementedError("numkern writes no profile; unset enable_profiling, and run numkern bench --model")
    for key, value in _REFUSED_ENTRIES.items():
        if _has_entry(options, key, value):
            raise NotImplementedError(f"numkern reads only .onnx files and writes none, so leave {key} unset")
