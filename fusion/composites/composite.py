"""Makes an op of a traced function, its *body*. Its kernels are that body, compiled as a fused function would be."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from numkern.dispatch.fused.copies import prepare_copy
from numkern.dispatch.ops.gpu import CAN_RUN_PRIMITIVES
from numkern.dispatch.ops.rules import promote, result_spec
from numkern.dispatch.options import Options, exactly
from numkern.dispatch.registry import GENERAL, LAST_RESORT, OPS, Call, Kernel, Op, Outcome
from numkern.fusion.gradients.backward import gradients, is_differentiable
from numkern.fusion.gradients.rules import Forward
from numkern.fusion.graph import indexing, operations, views
from numkern.fusion.graph.nodes import Node, Value
from numkern.fusion.rewrites import custom
from numkern.fusion.rewrites.inlining import BODIES
from numkern.fusion.running.compiler import compiled
from numkern.fusion.running.workspace import SHARED_WORKSPACE_BYTES, Workspace
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer, value_of
from numkern.kernels.core.devices import Device
from numkern.kernels.core.specs import Prepared, Spec, working_dtype

Array = Any  # a traced one, which NumPy's functions take
AsGiven = Annotated[Any, "in its own dtype"]  # such as labels, or None
Body = Callable[..., Any]  # takes an array or None for each of the op's, and then its settings

_STEP_BYTES = 32 << 10  # what a body's plans keep alive, roughly
_workspace = Workspace(SHARED_WORKSPACE_BYTES)


class Problem(NamedTuple):
    """What a tuned kernel of a `composite` is asked to compute."""

    inputs: tuple[Spec | None, ...]
    y: Spec
    settings: Any


def stop_gradient(x: Array) -> Array:
    return Tracer(x.tracing, views.stop_gradient(x.value))


def picked(x: Array, indices: Array, axis: int) -> Array:
    """`np.take_along_axis` for indices that are known to be in range."""
    return Tracer(x.tracing, indexing.take_along_axis(x.value, indices.value, axis, checked=False))


def _results(body: Body, trace: Trace, inputs: Sequence[Value | None], dtype: np.dtype, settings: Any) -> list[Any]:
    """The body gets its arrays in that dtype, but for those whose parameters are annotated as `AsGiven`."""
    kinds = (parameter.annotation for parameter in inspect.signature(body).parameters.values())
    pairs = zip(inputs, kinds, strict=False)
    values = (each if kind is AsGiven else each and operations.astype(each, dtype) for each, kind in pairs)
    arrays = [each and Tracer(trace, each, is_argument=True) for each in values]
    answer = body(*arrays, settings)
    return [None if each is None else value_of(trace, each) for each in (answer if type(answer) is tuple else [answer])]


def _options(call: Call, on_reference: bool) -> Options:
    """Users' kernels and rewrites are for the calls that users make. A layer must not be found in its own body."""
    theirs = [kernel.name for op in OPS.values() for kernel in op.kernels if kernel.from_user]
    excluded = frozenset([*theirs, "layers", *(rewrite.name for rewrite in custom.registered())]) - {
        "reference",
        "simd",
        "cuda",
    }
    return Options(frozenset(), excluded, frozenset(["reference"] * on_reference), call.threads, autotune=False)


def _prepare(body: Body, on_reference: bool, call: Call) -> Prepared:
    """The reference kernel computes in float64."""
    specs, results = list(filter(None, call.specs)), list(filter(None, call.results))
    dtype = np.dtype(np.float64) if on_reference else working_dtype(call.dtype)
    dense = [Spec.dense(each.shape, each.dtype.newbyteorder("="), each.memory_order()) for each in results]

    def traced(trace: Trace) -> tuple[list[Value], list[Value]]:
        values = _results(body, trace, [each and trace.input(each) for each in call.specs], dtype, call.settings)
        pairs = zip((value for value, wanted in zip(values, call.results, strict=True) if wanted), dense, strict=True)
        ordered = [views.identity(operations.astype(y, to.dtype), tuple(to.memory_order())) for y, to in pairs]
        return trace.inputs, ordered

    with exactly(_options(call, on_reference)):
        inputs, outputs = Trace(snapshots=True, device=call.where).run(traced)
        program = compiled(call.where, inputs, specs, outputs)
    copies = [None if a.lies_like(b) else prepare_copy(a, b, call) for a, b in zip(dense, results, strict=True)]

    def run(*arrays: Any) -> None:
        given = [array for array in arrays if array is not None]
        into = [spec.empty(y) if copy else y for copy, spec, y in zip(copies, dense, given, strict=False)]
        program.run(given[len(into) :], _workspace, into)
        for copy, y, values in zip(copies, given, into, strict=False):
            if copy:
                copy.run(y, values)

    return Prepared(run, _STEP_BYTES + sum(program.holdings().values()))


def gradient_by_body(body: Body, f: Forward) -> list[Any]:
    """The body is traced again, so the backward pass keeps nothing of it but its inputs."""
    trace, inputs = f.y.tracing, [each and views.identity(each) for each in f.node.inputs]
    results = _results(body, trace, inputs, working_dtype(f.y.dtype), f.settings)
    seeds = [(y, dy.value) for y, dy in zip(results, f.cotangents, strict=True) if dy is not None]
    varying = [each for each in inputs if each and is_differentiable(each)]
    found = dict(zip(varying, gradients(trace, seeds, varying), strict=True))
    return [Tracer(trace, found[each]) if each in found else None for each in inputs]


def body_of(op: Op, *, differentiable: bool = False, inlined: bool = False) -> Callable[[Body], Body]:
    """Gives an op that has its own rule the kernels of a body. A tuned kernel that it has comes before them.

    If the op may overwrite an input, the body's other results must not read that input after its first is known.
    """

    def decorate(body: Body) -> Body:
        tuned, plain = (functools.partial(_prepare, body, on_reference) for on_reference in (False, True))
        op.add(Kernel("composite", GENERAL + 100, tuned, frozenset({"simd"}), device="cpu"))
        op.add(Kernel("cuda", GENERAL + 100, tuned, requires=CAN_RUN_PRIMITIVES, device="cuda"))
        op.add(Kernel("reference", LAST_RESORT, plain))
        if differentiable:
            op.gradient = functools.partial(gradient_by_body, body)
        if inlined:
            BODIES[op] = functools.partial(_expanded, body)
        return body

    return decorate


@functools.lru_cache(1024)  # planning asks several times, and each would trace
def _rule(body: Body, names: tuple[str, ...], *arguments: Any) -> Outcome:
    *specs, out, settings = arguments
    first, promoted = specs[0], promote(allow_complex=False, **dict(zip(names, specs, strict=True)))
    dtype = first.dtype.newbyteorder("=") if first.dtype.kind == "f" else promoted

    def traced(trace: Trace) -> list[Value]:
        return _results(body, trace, [each and trace.input(each) for each in specs], working_dtype(dtype), settings)

    (y,) = Trace(snapshots=True).run(traced)
    spec = result_spec(y.shape, dtype, out, like=first if first.shape == y.shape else None)
    return Outcome(spec, Problem(tuple(specs), spec, settings), getattr(settings, "layout", None))


def _expanded(body: Body, node: Node, device: Device) -> Value:
    def traced(trace: Trace) -> list[Value]:
        return _results(body, trace, node.inputs, working_dtype(node.result.dtype), node.settings)

    return operations.astype(Trace(snapshots=True, device=device).run(traced)[0], node.result.dtype)


def composite(body: Body, *, inlined: bool = False, **traits: Any) -> Op:
    """A public op with one result, named after the body, which also gives it its checks, shape and gradient.

    The result has the first array's dtype if that is floating, and otherwise the one that all promote to. If it is
    `inlined`, a fused function gets the body's nodes, which can then merge with their neighbours. `traits` are `Op`'s.
    """
    names = tuple(inspect.signature(body).parameters)[:-1]
    op = Op(body.__name__.lstrip("_"), names, functools.partial(_rule, body, names), **traits)
    body_of(op, differentiable=True, inlined=inlined)(body)
    return op
