"""Checks and times an ONNX model beside the installed runtimes, and finds where its time goes."""

import functools
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numkern.benchmarks import peers
from numkern.benchmarks.harness.timing import Run, best_seconds
from numkern.benchmarks.peers.runtimes import RUNTIMES
from numkern.dispatch.explain import Attempt
from numkern.fusion.running.template import AnyProgram
from numkern.onnx import Model
from numkern.onnx.limits import as_text, checked_shape, quoted
from numkern.onnx.model import explanation_of
from numkern.onnx.reading.graph import Node
from numkern.onnx.signature import refuse_unknown

OURS = "numkern"
TOLERANCE = 2e-3  # of the largest output. A deep network's rounding errors can grow so far, in any runtime
_PROFILED_RUNS = 5


class TimedStep(NamedTuple):
    op: str
    kernel: str
    source: str
    seconds: float


class ModelResult(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    seconds: float
    peer_seconds: dict[str, float]
    differences: dict[str, float | None]  # from each peer's outputs, relative to their largest. None for other shapes
    failures: dict[str, str]  # of the peers that cannot run it
    is_random: bool  # so that its outputs cannot be compared
    is_quantised: bool  # Then one value that rounds the other way changes all that follows.
    steps: list[TimedStep]
    declined_rewrites: list[Attempt]  # Each was meant for its node, but could not be applied.


def feeds_for(model: Model, shapes: Mapping[str, tuple[int, ...]], values: Mapping[str, Any]) -> dict[str, Any]:
    """Random floats, and ones for the integers, which are in range as indices and as masks. Open sizes default to 1."""
    for name in (*shapes, *values):
        refuse_unknown("input", name, [each.name for each in model.inputs])
    given = {name: np.shape(each) for name, each in values.items() if np.size(each) > 1} | dict(shapes)
    known = (zip(each.shape or (), given.get(each.name, ()), strict=False) for each in model.inputs)
    named = {axis: size for pairs in known for axis, size in pairs if isinstance(axis, str)}
    rng, feeds = np.random.default_rng(0), {}
    for name, dtype, declared in model.inputs:
        if dtype is None or dtype.kind not in "biuf" or (declared is None and name not in given):
            raise ValueError(
                f"the input {quoted(name)} must be a tensor of numbers, with a shape from the file or --shape"
            )
        sizes = [size if isinstance(size, int) else named.get(size or "", 1) for size in declared or ()]
        shape = checked_shape(given.get(name, sizes))
        made = values.get(name, rng.standard_normal(shape) if dtype.kind == "f" else 1)
        feeds[name] = np.array(
            np.broadcast_to(np.reshape(made, ()) if np.size(made) == 1 else made, shape), dtype, order="C"
        )
    return feeds


def _difference(ours: list[Any], theirs: list[Any]) -> float | None:
    worst = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if not isinstance(a, np.ndarray) or a.dtype.kind not in "biuf":
            continue
        a, b = (np.asarray(each, np.float64) for each in (a, b))
        if a.shape != b.shape or not np.array_equal(a[~(finite := np.isfinite(a) & np.isfinite(b))], b[~finite], True):
            return None
        worst = max(worst, abs(a[finite] - b[finite]).max(initial=0) / (abs(b[finite]).max(initial=0) or 1))
    return float(worst)


def _rounds_its_data(node: Node) -> bool:
    """ONNX Runtime does so in a MatMulNBits of accuracy level 4."""
    words = "QuantizeLinear", "DynamicQuantize", "QLinear"
    return any(word in node.operator.name for word in words) or node.attributes.get("accuracy_level") == 4


def _seconds_of(part: Any, details: Any, model: Model) -> list[float]:
    if isinstance(part, AnyProgram):
        return part.seconds_of_steps(details, model._store.workspace)
    start = time.perf_counter()
    details()
    return [time.perf_counter() - start]


def profile_of(model: Model, call: Run) -> list[TimedStep]:
    """A step in a loop counts as often as it runs."""
    steps = []
    for part, runs in model._parts_of(call).items():
        best = np.min([_seconds_of(part, runs[0], model) for _ in range(_PROFILED_RUNS)], 0) * len(runs)
        named = zip(explanation_of(part).steps, best.tolist(), strict=True)
        steps += [TimedStep(step.op, step.kernel, step.source, seconds) for step, seconds in named]
    return steps


def measure_model(model: Model, source: Any, feeds: dict[str, Any], rounds: int) -> ModelResult:
    call = functools.partial(model.run, None, feeds)
    runs: dict[str, Run] = {OURS: call}
    ours, differences, failures = call(), {}, {}
    is_random = _difference(ours, call()) != 0
    for peer in (name for name in RUNTIMES if name in peers.installed()):
        try:
            differences[peer], runs[peer] = _difference(ours, (run := RUNTIMES[peer](source, feeds))()), run
        except Exception as error:  # each has classes of its own
            failures[peer] = as_text(error)[:300]
    seconds = best_seconds(runs, rounds)
    shapes, steps = {name: array.shape for name, array in feeds.items()}, profile_of(model, call)
    is_quantised = any(map(_rounds_its_data, model._graph.nodes))
    declined = [attempt for attempt in dict.fromkeys(model._explained(call).rewrites) if attempt.declined]
    return ModelResult(
        shapes, seconds.pop(OURS), seconds, differences, failures, is_random, is_quantised, steps, declined
    )
