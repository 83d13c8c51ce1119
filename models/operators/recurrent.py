"""LSTM, GRU and RNN. The usual forms have kernels, and the others are traced loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import numkern as nk
from numkern.dispatch.ops.rules import check_choice
from numkern.fusion.loops.gradient import differentiable_loop
from numkern.fusion.loops.scanning import scanned
from numkern.onnx.operators.checks import check_shape, unless
from numkern.onnx.operators.table import (
    Array,
    beside,
    filled,
    operator,
    positions,
    with_attributes_of,
)

_LOOP = differentiable_loop("recurrence")
# With the defaults of their alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (nk.relu, ()),
    "tanh": (nk.tanh, ()),
    "sigmoid": (nk.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (nk.relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1,)),
    "elu": (lambda x, alpha: np.where(x > 0, x, alpha * nk.elu(x)), (1,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * nk.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


class Layer:
    """Its arrays have the steps first, and then the directions."""

    def __init__(
        self,
        arrays: Sequence[Array],
        states: Sequence[Array],
        usual: list[str],
        *,
        direction: str = "forward",
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: list[str] | None = None,
        clip: float | None = None,
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
        x, self.w, self.r, b, self.lengths = arrays
        if not x.ndim == self.w.ndim == self.r.ndim == 3 or len(self.r) != 1 + (direction == "bidirectional"):
            raise ValueError(
                f"X has shape {x.shape}, W {self.w.shape} and R {self.r.shape}, which do not fit {direction!r}"
            )
        self.x, *self.states = (each.swapaxes(0, 1) if layout and each is not None else each for each in (x, *states))
        self.biases: Any = (None, None) if b is None else np.split(b, 2, 1)
        self.reverse, self._layout, self._clip = direction == "reverse", layout, clip
        names = [name.lower() for name in activations or usual * len(self.r)][: len(usual) * len(self.r)]
        self.is_usual, given = (
            names == usual * len(self.r) and clip is None,
            (iter(activation_alpha), iter(activation_beta)),
        )
        self._functions = []
        for name in names:
            check_choice("an activation", name, list(_ACTIVATIONS))
            function, defaults = _ACTIVATIONS[name]
            self._functions.append(
                (function, [next(each, default) for each, default in zip(given, defaults, strict=False)])
            )

    def in_order(self, order: Sequence[int], *arrays: Array) -> list[Array]:
        """With their gates in numkern's order."""
        n = self.r.shape[2]
        return [
            None if each is None else np.concatenate([each[:, i * n : (i + 1) * n] for i in order], 1)
            for each in arrays
        ]

    def activation(self, direction: int, place: int, x: Array, *, is_clipped: bool = True) -> Array:
        function, numbers = self._functions[direction * len(self._functions) // len(self.r) + place]
        return function(np.clip(x, -self._clip, self._clip) if self._clip is not None and is_clipped else x, *numbers)

    def looped(self, cell: Callable[..., Sequence[Array]]) -> tuple[Array, ...]:
        """`cell(direction, projected x, *states)` gives the new states."""
        (steps, batch, _), runs = self.x.shape, []
        lengths = beside(self.x, np.full(batch, steps)) if self.lengths is None else self._checked_lengths()
        zeros = filled(self.x, (batch, self.r.shape[2]))

        def step(direction: int, *arrays: Array) -> list[Array]:
            *old, projected, is_real = arrays
            new = cell(direction, projected, *old)
            return [*(np.where(is_real, a, b) for a, b in zip(new, old, strict=True)), np.where(is_real, new[0], 0)]

        is_inside = positions(self.x, steps, 2) < lengths[:, None]
        x = self.x if self.lengths is None else np.where(is_inside, self.x, 0)  # Padding may hold anything.
        for d in range(len(self.r)):
            sequences = self.product(0, d, x), is_inside
            start = [zeros if each is None else each[d] for each in self.states]
            runs.append(scanned(_LOOP, functools.partial(step, d), start, sequences, reverse=self.reverse or d == 1))
        *finals, outputs = zip(*runs, strict=True)
        return self.results(np.concatenate(outputs, 2), *map(np.stack, finals))

    def _checked_lengths(self) -> Array:
        steps, batch, _ = self.x.shape
        check_shape("sequence_lens", self.lengths, (batch,))
        error = ValueError("a length in sequence_lens is negative, or more than the steps of X")
        return unless((self.lengths < 0) | (self.lengths > steps), error, self.lengths)

    def product(self, kind: int, direction: int, x: Array) -> Array:
        """The kind is 0 for W, and 1 for R. Each comes with its bias."""
        bias = self.biases[kind]
        return nk.linear(x, (self.w, self.r)[kind][direction], None if bias is None else bias[direction])

    def results(self, y: Array, *finals: Array) -> tuple[Array, ...]:
        if self.lengths is not None and any(each is not None for each in self.states):
            # ONNX is silent on a sequence of no steps, and ONNX Runtime ends it with zeros.
            finals = tuple(np.where(self.lengths[:, None] > 0, each, 0) for each in finals)
        y = y.reshape(*y.shape[:2], len(self.r), self.r.shape[2])
        return (
            (y.swapaxes(0, 1), *(each.swapaxes(0, 1) for each in finals))
            if self._layout
            else (y.swapaxes(1, 2), *finals)
        )


@operator("LSTM", is_always_traced=True)
@with_attributes_of(Layer)
def _lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h0: Array = None,
    c0: Array = None,
    p: Array = None,
    *,
    input_forget: int,
    **shared: Any,
) -> tuple[Array, ...]:
    layer = Layer((x, w, r, b, lengths), (h0, c0), ["sigmoid", "tanh", "tanh"], **shared)
    if layer.is_usual and p is None and not input_forget:
        w, r, b = layer.in_order((0, 2, 3, 1), w, r, None if b is None else layer.biases[0] + layer.biases[1])
        h0, c0 = layer.states
        return layer.results(*nk.lstm(layer.x, w, r, b, h0=h0, c0=c0, lengths=lengths, reverse=layer.reverse))
    return looped_lstm(layer, p, input_forget)


def looped_lstm(layer: Layer, p: Array, input_forget: int) -> tuple[Array, ...]:
    def cell(d: int, projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
        i, o, f, g = np.split(projected + layer.product(1, d, h), 4, 1)
        to_i, to_o, to_f = (0, 0, 0) if p is None else np.split(p[d], 3)
        i = layer.activation(d, 0, i + to_i * c)
        c = (1 - i if input_forget else layer.activation(d, 0, f + to_f * c)) * c + i * layer.activation(d, 1, g)
        return layer.activation(d, 0, o + to_o * c) * layer.activation(d, 2, c, is_clipped=False), c

    return layer.looped(cell)


@operator("GRU", is_always_traced=True)
@with_attributes_of(Layer)
def _gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h0: Array = None,
    *,
    linear_before_reset: int,
    **shared: Any,
) -> tuple[Array, ...]:
    layer = Layer((x, w, r, b, lengths), (h0,), ["sigmoid", "tanh"], **shared)
    if layer.is_usual:
        more: dict[str, Any] = {"lengths": lengths, "reverse": layer.reverse, "reset_after": bool(linear_before_reset)}
        return layer.results(
            *nk.gru(layer.x, *layer.in_order((1, 0, 2), w, r, *layer.biases), h0=layer.states[0], **more)
        )

    def cell(d: int, projected: Array, h: Array) -> tuple[Array]:
        own, recurrent = np.split(projected, 3, 1), np.split(layer.product(1, d, h), 3, 1)
        z, reset = (layer.activation(d, 0, own[i] + recurrent[i]) for i in range(2))
        term = reset * recurrent[2] if linear_before_reset else np.split(layer.product(1, d, reset * h), 3, 1)[2]
        return ((1 - z) * layer.activation(d, 1, own[2] + term) + z * h,)

    return layer.looped(cell)


@operator("RNN", is_always_traced=True)
@with_attributes_of(Layer)
def _rnn(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h0: Array = None, **shared: Any
) -> tuple[Array, ...]:
    layer = Layer((x, w, r, b, lengths), (h0,), ["tanh"], **shared)
    return layer.looped(lambda d, projected, h: [layer.activation(d, 0, projected + layer.product(1, d, h))])
