"""Random draws. They are steps of the program, so each call has new ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern.dispatch.ops.rules import result_spec
from numkern.dispatch.registry import GENERAL, Kernel, Op, Outcome
from numkern.fusion.graph import operations
from numkern.fusion.tracing.recording import enclosing_trace
from numkern.fusion.tracing.tracer import Tracer
from numkern.kernels.core.sizes import Sizeless
from numkern.kernels.core.specs import Prepared, xp_of
from numkern.onnx.limits import checked_shape
from numkern.onnx.operators.table import Array, Known, beside, dtype_of, number, operator


class _Stream(Sizeless):
    """One node's draws. With a seed they repeat from one load of the model to the next."""

    def __init__(self, seed: float | None) -> None:
        self._seeded = None if seed is None else np.random.RandomState(int(seed) % 2**32)

    def draw(self, y: Any, method: str) -> None:
        source = self._seeded or np.random.default_rng()  # a new one, since a fork would share an old one's state
        values = np.asarray(getattr(source, method)(y.shape), y.dtype)
        y[...] = xp_of(y).asarray(np.minimum(values, 1 - np.finfo(y.dtype).epsneg) if method == "random" else values)


class _Settings(NamedTuple):
    stream: _Stream
    method: str
    shape: tuple[int, ...]
    dtype: np.dtype


_DRAW = Op(
    "draw", (), lambda out, settings: Outcome(result_spec(settings.shape, settings.dtype, out), settings), public=False
)
_DRAW.add(Kernel("numpy", GENERAL, lambda call: Prepared(lambda y: call.problem.stream.draw(y, call.problem.method))))


def _drawn(stream: _Stream, method: str, shape: Sequence[int], dtype: np.dtype) -> Array:
    trace = enclosing_trace()
    assert trace is not None
    settings = _Settings(stream, method, checked_shape(shape), np.promote_types(dtype, np.float32))
    return Tracer(trace, operations.call(_DRAW, [], settings).result)


def _random(*names: str) -> Callable[[Callable[..., Any]], Any]:
    return operator(*names, is_always_traced=True, state=lambda attributes: _Stream(attributes.get("seed")))


@_random("RandomNormal", "RandomNormalLike")
def _normal(
    x: Array = None,
    *,
    state: _Stream,
    mean: float,
    scale: float,
    dtype: int | None = None,
    seed: Any = None,
    shape: Any = None,
) -> Array:
    own = x.dtype if dtype is None else dtype_of(dtype)
    return (_drawn(state, "standard_normal", shape if x is None else x.shape, own) * scale + mean).astype(own)


@_random("RandomUniform", "RandomUniformLike")
def _uniform(
    x: Array = None,
    *,
    state: _Stream,
    high: float,
    low: float,
    dtype: int | None = None,
    seed: Any = None,
    shape: Any = None,
) -> Array:
    own = x.dtype if dtype is None else dtype_of(dtype)
    return (_drawn(state, "random", shape if x is None else x.shape, own) * (high - low) + low).astype(own)


@_random("Bernoulli")
def _bernoulli(p: Array, *, state: _Stream, dtype: int | None = None, seed: Any = None) -> Array:
    return (_drawn(state, "random", p.shape, p.dtype) < p).astype(p.dtype if dtype is None else dtype_of(dtype))


@_random("Multinomial")
def _multinomial(logits: Array, *, state: _Stream, dtype: int, sample_size: int, seed: Any = None) -> Array:
    """The largest logit after Gumbel noise."""
    noise = np.log(-np.log(_drawn(state, "random", (len(logits), sample_size, logits.shape[1]), np.dtype(np.float64))))
    return (logits[:, None] - noise).argmax(2).astype(dtype_of(dtype))


@_random("Dropout")
def _dropout(
    x: Array, ratio: Known = None, training_mode: Known = None, *, state: _Stream, opset: int, seed: Any = None
) -> tuple[Array, Array]:
    p = 0.5 if ratio is None else number(ratio)
    if training_mode is None or not number(training_mode) or not p:
        return x, np.broadcast_to(beside(x, True, bool if opset >= 10 else x.dtype), x.shape)
    if not 0 <= p < 1:
        raise ValueError(f"ratio is {p}, but must be from 0 to less than 1")
    is_kept = _drawn(state, "random", x.shape, x.dtype) >= p
    return np.where(is_kept, x * (1 / (1 - p)), 0), is_kept
