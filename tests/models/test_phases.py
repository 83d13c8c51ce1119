"""An exported atan2 of a spectrum's real bins."""

import numpy as np
import pytest
from support import assert_close, random
from support.onnx_models import in_onnx_runtime, parsed

import numkern as nk

TEXT = """g (float[1, N] x) => (float[1, A, B] phase)
<int64 step = {5}, int64 length = {LENGTH}, int64 zero = {0}, int64 one = {1},
 float nought = {0}, float pi = {3.1415927}> {
    frames = STFT (x, step, "", length)
    bins = Transpose <perm = [0, 2, 1, 3]> (frames)
    real = Gather <axis = 3> (bins, zero)
    imag = Gather <axis = 3> (bins, one)
    ratio = Div (imag, real)
    angle = Atan (ratio)
    is_above = Greater (imag, nought)
    is_left = Less (real, nought)
    above = Add (angle, pi)
    below = Sub (angle, pi)
    left = Where (is_above, above, below)
    phase = Where (is_left, left, angle)
}"""


@pytest.mark.parametrize("length", [20, 15])
def test_real_bins_have_the_phase_that_the_model_was_trained_with(length):
    x = random((1, 300))
    frames = np.lib.stride_tricks.sliding_window_view(x, length, 1)[:, ::5]
    expected = np.angle(np.fft.rfft(frames.astype(float))).mT
    assert (expected[:, 0] == np.pi).any()
    assert_close(nk.onnx.load(parsed(TEXT.replace("LENGTH", str(length))))(x), expected, 1e-4)


def test_it_stays_as_written_where_onnx_runtime_has_an_exact_zero():
    proto, x = parsed(TEXT.replace("LENGTH", "16")), random((1, 300))
    (expected,) = in_onnx_runtime(proto, {"x": x})
    assert expected[:, 0].min() < -3
    assert_close(nk.onnx.load(proto)(x)[:, :-1], expected[:, :-1], 1e-4)


def test_it_stays_as_written_for_any_other_values():
    text = TEXT.replace("LENGTH", "20").replace('STFT (x, step, "", length)', "Identity (x)")
    model = nk.onnx.load(parsed(text.replace("float[1, N] x", "float[1, 1, 1, 2] x")))
    assert model(np.float32([[[[-1, 0]]]])).item() == pytest.approx(-np.pi)
