"""Makes the ops and fused functions callable from `@njit` code, which must know each result's rank and dtype ahead."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.core.typing.templates import infer_global
from numba.extending import typeof_impl
from numba.np.numpy_support import as_dtype

from numkern.fusion.fused import Frozen, Fused
from numkern.fusion.graph.guessing import is_guessing
from numkern.fusion.tracing import trees
from numkern.fusion.tracing.context import Trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.compiler.njit.calls import PythonFunction
from numkern.kernels.compiler.njit.results import scalar_types, type_for, with_scalars

_TRIAL_SIZES = (240, 1, 2, 3, 4)  # of every axis. The first divides well, and is left over after many strides


def _example(kind: Any, size: int) -> Any:
    """A value of that type. An array has no memory."""
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.Omitted):
        return kind.value
    if isinstance(kind, types.Optional):
        return _example(kind.type, size)
    if isinstance(kind, types.Array):
        return np.broadcast_to(np.ones((), as_dtype(kind.dtype)), (size,) * kind.ndim)
    if isinstance(kind, types.BaseTuple):
        items = [_example(each, size) for each in kind]
        return kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else tuple(items)
    if isinstance(kind, types.List | types.ListType):
        return [_example(kind.dtype, size)]
    if isinstance(kind, types.Number | types.Boolean):
        return with_scalars(as_dtype(kind).type(1).item(), scalar_types(kind))
    return "" if isinstance(kind, types.UnicodeType) else None


def _traced(function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    def call(trace: Trace) -> Any:
        def stand_in(leaf: Any) -> Any:
            return Tracer(trace, trace.input(leaf), is_argument=True) if isinstance(leaf, np.ndarray) else leaf

        is_guessing.set(True)
        traced_args, traced_keywords = trees.mapped(stand_in, (args, keywords))
        return function(*traced_args, **traced_keywords)

    return Trace(snapshots=True).run(call)


def _of_op(op: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """That of the call on arrays of one element, without the settings that would not fit those."""
    if isinstance(out := keywords.get("out"), types.Array):
        return out
    signature = inspect.signature(op)
    with contextlib.suppress(TypeError, ValueError):
        examples: dict[str, Any] = {}
        for name, kind in signature.bind(*args, **keywords).arguments.items():
            is_needed = signature.parameters[name].default is inspect.Parameter.empty
            is_size = all(
                type(leaf) is int or isinstance(leaf, np.integer) for leaf in trees.flatten(_example(kind, 1))[0]
            )
            if is_size and name != "axis":
                examples |= {name: _example(types.unliteral(kind), 1)} if is_needed else {}
            elif (
                not isinstance(kind, types.UnicodeType | types.Boolean) or isinstance(kind, types.Literal) or is_needed
            ):
                examples[name] = _example(kind, 1)
        return type_for(_traced(op, (), examples))
    # The call is wrong, and will say so in its own words when it runs.
    first = next((each for each in (*args, *keywords.values()) if isinstance(each, types.Array)), types.float64[:])
    return first.copy(layout="C", readonly=False)


def _of_fused(fused: Fused, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """That of an earlier call with such arrays, or else of a trace on made-up sizes."""
    errors = []
    for size in _TRIAL_SIZES:
        examples = (
            tuple(_example(kind, size) for kind in args),
            {name: _example(kind, size) for name, kind in keywords.items()},
        )
        if isinstance(fused, Frozen) and (known := fused._traces.results_like(examples)):
            return type_for(known.filled(known.values))
        try:
            return type_for(_traced(fused, *examples))
        except TypingError:
            raise
        except Exception as error:
            errors.append(error)
    raise TypingError(
        f"numkern cannot tell what {fused!r} returns without knowing its arrays' sizes ({errors[0]!r}); call it once "
        "from Python before the @njit function compiles"
    )


def make_callable(ops: Iterable[Callable[..., Any]]) -> None:
    for op in ops:
        infer_global(op, PythonFunction(op, _of_op))


typeof_impl.register(Fused)(lambda fused, context: PythonFunction(fused, _of_fused, has_state=True))
