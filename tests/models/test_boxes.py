"""NonMaxSuppression and RoiAlign, beside ONNX Runtime."""

import numpy as np
import pytest
from support import assert_close, random
from support.onnx_models import check_against_onnx_runtime, one_node

import numkern as nk

f32 = np.float32


def run(op, inputs, **attributes):
    proto, feeds = one_node(op, inputs, **attributes)
    return nk.onnx.load(proto)(**feeds)


@pytest.mark.parametrize("seed", range(24))
def test_suppression_keeps_onnx_runtimes_boxes(seed):
    """Whole coordinates and few scores make ties of both kinds, and boxes that are flipped or have no area."""
    rng = np.random.default_rng(seed)
    count = rng.choice([1, 15, 16, 17, 300, 1000])
    boxes = rng.integers(-2, 7, (2, count, 4)) if seed % 2 else rng.uniform(0, 50, (2, count, 4))
    scores = rng.integers(-3, 4, (2, 3, count)) / 4 if seed % 3 else rng.standard_normal((2, 3, count))
    settings = [
        np.array([rng.choice([1, 20, 2**62])]),
        f32([rng.choice([0, 0.25, 1 / 3, 0.5, 1])]),
        f32([rng.choice([-0.5, 0, 0.25])]),
    ]
    inputs = [f32(boxes), f32(scores), *settings[: 3 - (seed % 5 == 0) - (seed % 10 == 0)]]
    check_against_onnx_runtime(*one_node("NonMaxSuppression", inputs, center_point_box=int(seed % 4 > 1)))


def test_suppression_at_its_edges():
    boxes, limit = f32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5], [np.nan, 0, 1, 1]]]), np.array([9])
    kept = run("NonMaxSuppression", [boxes, f32([[[-np.inf, np.nan, -0.0, 0.0]]]), limit])
    assert kept[:, 2].tolist() == [2, 3, 0]
    scores = f32([[[1, 2, 3, 4]]])
    for inputs in (
        [boxes, scores],
        [boxes, scores, -limit],
        [boxes[:, :0], scores[..., :0], limit],
        [boxes, scores, limit, f32([0]), f32([4])],
    ):
        assert run("NonMaxSuppression", inputs).shape == (0, 3)
    assert run("NonMaxSuppression", [boxes[:, ::-1], scores[..., ::-1], limit])[:, 2].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="iou_threshold"):
        run("NonMaxSuppression", [boxes, scores, limit, f32([1.5])])
    with pytest.raises(ValueError, match="boxes has shape"):
        run("NonMaxSuppression", [boxes[:, :3], scores, limit])


@pytest.mark.parametrize("seed", range(32))
def test_alignment_gives_onnx_runtimes_values(seed):
    """Few regions are sampled from the planes, and many from a copy with its channels last."""
    rng = np.random.default_rng(seed)
    x = random((2, rng.choice([1, 3, 9, 140]), 30, 23), seed=seed)
    count = rng.choice([1, 40])
    corners = rng.integers(-6, 40, (count, 2, 2)) if seed % 2 else rng.uniform(-6, 40, (count, 2, 2))
    attributes = {
        "mode": "max" if seed % 4 > 2 else "avg",
        "output_height": int(rng.choice([1, 3, 9])),
        "output_width": int(rng.choice([2, 8])),
        "sampling_ratio": int(rng.choice([0, 0, 1, 2, 7])),
        "spatial_scale": float(rng.choice([1, 0.5, 0.7])),
        **({"coordinate_transformation_mode": "output_half_pixel"} if seed % 3 == 0 else {}),
    }
    inputs = [x, f32(np.sort(corners, 1).reshape(count, 4)), rng.integers(2, size=count)]
    check_against_onnx_runtime(*one_node("RoiAlign", inputs, opset=11 if seed % 6 == 1 else 16, **attributes))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("side", [4, 200])
def test_alignment_keeps_nan_in_its_bins(mode, side):
    x = np.ones((1, 2, side, side), f32)
    x[0, 1, 0, 0] = np.nan
    y = run("RoiAlign", [x, f32([[0, 0, 4, 4]]), np.array([0])], mode=mode, output_height=2, output_width=2)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 1, 0, 0]]


def test_alignment_at_its_edges():
    x, first = random((1, 3, 8, 8)), np.array([0])
    expected = run("RoiAlign", [x, f32([[1, 1, 6, 7]]), first])
    for dtype in ("f2", "f8"):
        y = run("RoiAlign", [x.astype(dtype), np.array([[1, 1, 6, 7]], dtype), first])
        assert y.dtype == dtype
        assert_close(y, expected, 2e-3)
    assert_close(run("RoiAlign", [x[:, :, ::-1].copy()[:, :, ::-1], f32([[1, 1, 6, 7]]), first]), expected)
    assert run("RoiAlign", [x, np.zeros((0, 4), f32), first[:0]]).shape == (0, 3, 1, 1)
    for far in (1e9, 1e30, 3e38):  # It would take years to visit each sample.
        assert abs(run("RoiAlign", [x, f32([[-far, -far, far, far]]), first])).max() < 1e-9
    assert not run("RoiAlign", [x, f32([[5, 5, 1, 1]]), first]).any()
    with pytest.raises(ValueError, match="finite"):
        run("RoiAlign", [x, f32([[0, 0, np.nan, 1]]), first])
    for image in (-1, 1):
        with pytest.raises(IndexError, match="batch indices"):
            run("RoiAlign", [x, f32([[0, 0, 1, 1]]), np.array([image])])


def test_alignment_is_a_step_of_a_fused_function():
    proto, feeds = one_node("RoiAlign", [random((1, 3, 8, 8)), f32([[1, 1, 6, 7]]), np.array([0])], output_height=2)
    model = nk.onnx.load(proto)
    fused = nk.fuse(lambda x: model(x + 1, feeds["x1"], feeds["x2"]) - 1)
    for _ in range(3):
        assert_close(fused(feeds["x0"]), model(**feeds))
