"""Finds or makes the program of a stage. All its shapes share templates, as far as their guards allow."""

import functools
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.plan import caller, is_trial
from numkern.dispatch.templates import attempted
from numkern.fusion.graph import views
from numkern.fusion.graph.graph import Graph
from numkern.fusion.graph.nodes import Value, source_under_way
from numkern.fusion.rewrites import custom
from numkern.fusion.running.cache import Family, circumstances
from numkern.fusion.running.collector import uncollected
from numkern.fusion.running.compiler import has_user_code, outlined
from numkern.fusion.running.groups import reader_of
from numkern.fusion.running.outline import Outline
from numkern.fusion.running.program import Program
from numkern.fusion.running.template import AnyProgram, Template
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.devices import Device
from numkern.kernels.core.sharing import holdings_of
from numkern.kernels.core.sizes import Symbols, sizes_in, with_terms
from numkern.kernels.core.specs import Spec, read_only
from numkern.onnx.operators.sized import Sized, SizedTrace
from numkern.onnx.reading.graph import Graph as ModelGraph
from numkern.onnx.running.evaluating import each_array, evaluate
from numkern.onnx.running.stages import Stage
from numkern.onnx.running.store import Store
from numkern.onnx.running.symbols import Symbolising, kind_and_numbers

_KNOWN_BYTES = 2 << 10  # of the Python objects around a program, roughly
_MANY_TEMPLATES = 16  # of one stage. More seldom come from thresholds, and mostly from a size that gets pinned.


class Ready(NamedTuple):
    program: AnyProgram | None
    results: list[Any]  # for each output: a plain array, the number of one of the program's results, or a list of such
    sizes: list[np.ndarray]  # the program's last inputs
    held: dict[int, int]

    def holdings(self) -> dict[int, int]:
        return self.held | (self.program.holdings() if self.program else {})


class _Traced(NamedTuple):
    """Its results and its sizes are as `Ready` has them, but may hold sizes."""

    outline: Outline | None
    results: list[Any]
    sizes: list[Sized]


class _StageTemplate(Template):
    traced: _Traced | None = None  # It is None if the stage needs plain numbers here, or fails.
    has_sizes = False  # in that


def _is_due_to_a_node(template: Template) -> bool:
    """Otherwise it is for inputs of another kind, such as ones with an axis of 1."""
    return bool(template.made_because and template.made_because.source)


class Call(NamedTuple):
    """A stage with its inputs."""

    stage: Stage
    device: Device
    given: list[Any]
    arrays: list[Any]  # those in `given`, which may have sequences
    known: list[Any]


class StagePrograms:
    """This is for the stages of one graph, with one choice of the values that are constant."""

    def __init__(self, store: Store, graph: ModelGraph, constants: Mapping[str, Any]) -> None:
        self._store = store
        self._graph = graph
        self._constants = constants

    def ready_for(self, call: Call) -> Ready:
        kind, numbers = kind_and_numbers(call.given, call.arrays, call.known)
        key = (call.stage, call.device, circumstances(), kind)
        family = self._store.programs.family(key, lambda: Family({}))
        if match := family.match(np.array(numbers, np.float64)):
            template, values, words = match
            program = template.program(values, words) if template.outline else None
        else:
            template = self._new_template(call, key, family, numbers)
            values = template.example()
            program = template.first_program() if template.outline else None

        if template.traced is None:
            traced = self._traced(call, list(map(Spec.of, call.arrays)), call.known)
            return self._ready(call, traced.outline and Program(traced.outline), traced.results, [])
        _, results, sizes = with_terms(template.traced, reader_of(values)) if template.has_sizes else template.traced
        return self._ready(call, program, results, sizes)

    def _ready(self, call: Call, program: AnyProgram | None, results: list[Any], sizes: list[Any]) -> Ready:
        plain: list[Any] = []
        each_array(plain.append, [each for each in results if type(each) is not int])
        own = _KNOWN_BYTES + sum(getattr(each, "nbytes", 0) for each in call.known)
        sizes = [self._store.upload(each, call.device) for each in sizes]
        return Ready(program, results, sizes, holdings_of(plain) | {id(sizes): own})

    @uncollected
    def _new_template(self, call: Call, key: Hashable, family: Family, numbers: Sequence[int]) -> Any:
        symbols, reason = Symbols(source_under_way), family.reason_for_another(numbers)
        symbolising, specs = Symbolising(symbols, self._graph.declared), list[Spec]()
        for name, value in zip(call.stage.arrays, call.given, strict=True):
            each_array(lambda array, name=name: specs.append(symbolising.spec(name, array)), value)  # type: ignore[misc]
        known = list(map(symbolising.known, call.stage.known, call.known))

        def made() -> _StageTemplate:
            traced = self._traced(call, specs, known)
            template = _StageTemplate(symbols, traced.outline, reason)
            template.traced = with_terms(traced._replace(outline=None), template.unless_pinned)
            template.has_sizes = bool(sizes_in(template.traced))
            return template

        if not symbols.open_inputs() or custom.registered():
            return _StageTemplate(symbols, None)
        template = attempted(made) or _StageTemplate(symbols, None)
        self._store.programs.add(key, family, template)
        if _is_due_to_a_node(template) and sum(map(_is_due_to_a_node, family.all)) >= _MANY_TEMPLATES:
            self._store.warn_once(functools.partial(_warn_of_templates, str(reason)))
        return template

    @uncollected
    def _traced(self, call: Call, specs: Sequence[Spec], known: Sequence[Any]) -> _Traced:
        stage, finals, others = call.stage, list[Value](), list[Value]()
        trace = SizedTrace(call.device)

        def traced(trace: Trace) -> list[Any]:
            remaining = iter(specs)
            stand_ins = each_array(lambda _: Tracer(trace, trace.input(next(remaining)), is_argument=True), call.given)
            copies = each_array(lambda array: array if type(array) is Sized else np.array(array), list(known))
            values = {**self._constants, **dict(zip(stage.arrays + stage.known, stand_ins + copies, strict=True))}
            for node in stage.nodes:
                evaluate(node, values, trace, self._store.upload, {}, is_needed=node in stage.deciding)
            return [
                each_array(functools.partial(placed, name in self._graph.outputs), values[name])
                for name in stage.outputs
            ]

        def placed(is_final: bool, array: Any) -> Any:
            """The graph's outputs are in C order, and the others lie as suits the kernels. Those count from the end."""
            if not isinstance(array, Tracer):
                return read_only(array)
            if is_final:
                finals.append(views.identity(array.value, tuple(range(array.ndim))))
                return len(finals) - 1
            others.insert(0, array.value)
            return -len(others)

        results = trace.run(traced)
        if not finals and not others:
            return _Traced(None, results, [])
        with call.device.selected():
            graph = Graph.copied(call.device, trace.inputs, finals + others)
        graph.has_plain_twin = False
        if is_trial.get() and has_user_code(graph):
            raise TypeError("a user's kernel must get plain ints")
        all_specs = [*specs, *(each.spec for each in trace.sized)]
        return _Traced(outlined(graph, all_specs, len(others)), results, trace.sized)


def _warn_of_templates(reason: str) -> None:
    warnings.warn(
        f"the model is compiled again and again for new sizes, which is slow, because {reason}; "
        "pad its inputs to fewer shapes",
        RuntimeWarning,
        stacklevel=caller()[1],
    )
