"""Integer products that give floats, as dynamic quantisation leaves them."""

from typing import Any

import numpy as np

from numkern.onnx.operators.checks import check_shape
from numkern.onnx.operators.microsoft.table import Flag, contributed
from numkern.onnx.operators.quantised import dequantised, dynamically_quantised, matmul_integer
from numkern.onnx.operators.recurrent import Layer, looped_lstm
from numkern.onnx.operators.straight_through import to_floats
from numkern.onnx.operators.table import Array, like, wide, with_attributes_of


@contributed("MatMulIntegerToFloat")
def integer_product(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Array = None, b_zero: Array = None, bias: Array = None
) -> Array:
    """ONNX Runtime's optimiser may pass the two scales in either order. They broadcast as in the Mul that they were."""
    check_shape("the bias", bias, b.shape[-1:])
    y = to_floats(matmul_integer(a, b, a_zero, b_zero), np.float32) * (wide(a_scale) * wide(b_scale))
    return like(y if bias is None else y + bias, a_scale)


@contributed("DynamicQuantizeMatMul")
def _dynamic_product(a: Array, b: Array, b_scale: Array, b_zero: Array = None, bias: Array = None) -> Array:
    steps, scale, zero = dynamically_quantised(a)
    return integer_product(steps, b, scale, b_scale, zero, b_zero, bias)


class _QuantisedLayer(Layer):
    """Each product rounds its input to 8 bits: the whole sequence at once, and the state in each step."""

    def product(self, kind: int, direction: int, x: Array) -> Array:
        return super().product(kind, direction, dequantised(*dynamically_quantised(x)))


def _recurrent_weights(name: str, steps: Array, scale: Array, zero: Array) -> Array:
    """They are stored transposed, with a scale for each direction or for each of its units."""
    if steps.ndim != 3:
        raise ValueError(f"{name} has shape {steps.shape}, but must be (directions, inputs, 4 * units)")
    directions, _, gates = steps.shape
    for each in (scale, zero):
        check_shape(f"the scale or zero point of {name}", each, (directions,), (directions, gates))
    scale, zero = (each.reshape(directions, 1, -1) for each in (scale, zero))
    return ((steps.astype(np.float32) - zero.astype(np.float32)) * scale).mT


@contributed("DynamicQuantizeLSTM", most_outputs=3, is_always_traced=True)
@with_attributes_of(Layer)
def _dynamic_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h0: Array = None,
    c0: Array = None,
    p: Array = None,
    w_scale: Array = ...,
    w_zero: Array = ...,
    r_scale: Array = ...,
    r_zero: Array = ...,
    *,
    input_forget: Flag = 0,
    **shared: Any,
) -> tuple[Array, ...]:
    w, r = _recurrent_weights("W", w, w_scale, w_zero), _recurrent_weights("R", r, r_scale, r_zero)
    layer = _QuantisedLayer((x, w, r, b, lengths), (h0, c0), ["sigmoid", "tanh", "tanh"], **shared)
    return looped_lstm(layer, p, input_forget)
