"""The examples. Those on real weights are skipped where Hugging Face cannot be reached."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import zarr
from PIL import Image
from support import ROOT, assert_close, random

import numkern as nk

CLASSIFY = runpy.run_path(str(ROOT / "examples/classify.py"))


def load_model(name):
    try:
        return CLASSIFY["load_model"](name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def run(example, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / f"examples/{example}.py", *arguments],
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def pytorch_logits(images, weights):
    torch = pytest.importorskip("torch")
    f, p = torch.nn.functional, {name: torch.from_numpy(value) for name, value in weights.items()}

    def layer(x, conv, norm, stride=1):
        x = f.conv2d(x, p[f"{conv}.weight"], None, stride, p[f"{conv}.weight"].shape[2] // 2)
        return f.batch_norm(
            x, p[f"{norm}.running_mean"], p[f"{norm}.running_var"], p[f"{norm}.weight"], p[f"{norm}.bias"]
        )

    x = f.max_pool2d(layer(torch.from_numpy(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in p if name.startswith("layer")}):
        stride, deep = 2 if block.endswith("0") and block != "layer1.0" else 1, f"{block}.conv3.weight" in p
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 if deep else stride).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2", stride if deep else 1)
        y = layer(y.relu(), f"{block}.conv3", f"{block}.bn3") if deep else y
        x = (
            y + (x if y.shape == x.shape else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride))
        ).relu()
    return f.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"]).numpy()


@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_logits_match_pytorch(model):
    weights, recipe = load_model(model)
    images = CLASSIFY["as_batch"](CLASSIFY["read_photo"](None), recipe)
    logits = CLASSIFY["resnet"](images, weights)
    assert logits.argmax() == 285
    assert_close(CLASSIFY["classifier"](weights)(images), nk.softmax(logits), 1e-4)
    assert_close(logits, pytorch_logits(images, weights), 1e-4)


def test_classify_prints_five_classes(tmp_path):
    load_model("resnet18")
    lines = run("classify").stdout.splitlines()
    assert len(lines) == 5 and "285  Egyptian cat" in lines[0]
    Image.fromarray(skimage.data.cat()[..., 0].astype(np.uint16) * 257).save(tmp_path / "grey.png")
    assert "cat" in run("classify", tmp_path / "grey.png").stdout


def test_classify_explains_a_bad_photo():
    done = run("classify", __file__)
    assert done.returncode == 1 and "as a photograph" in done.stderr and "Traceback" not in done.stderr


def test_train_digits_learns_and_plots(tmp_path):
    done = run("train_digits", "--plot", tmp_path / "digits.png")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Held-out accuracy: (.*)%", done.stdout)[1]) >= 97
    assert Image.open(tmp_path / "digits.png").size == (800, 300)


def test_train_digits_explains_bad_options(tmp_path):
    assert "at least 1" in run("train_digits", "--epochs", "0").stderr
    done = run("train_digits", "--epochs", "1", "--plot", tmp_path / "absent/digits.png")
    assert "accuracy" in done.stdout and done.stderr.startswith("Cannot write")


@pytest.mark.slow
def test_read_digits_learns():
    done = run("read_digits", "--epochs", "12")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Held-out accuracy: (.*)%", done.stdout)[1]) >= 90
    assert "at least 1" in run("read_digits", "--epochs", "0").stderr


@pytest.mark.slow
def test_segment_learns_and_draws(tmp_path):
    done = run("segment", "--steps", "400", "--plot", tmp_path / "masks.png")
    assert done.returncode == 0, done.stderr
    assert min(map(float, re.findall(r"over union (.*)%", done.stdout))) >= 75
    assert Image.open(tmp_path / "masks.png").size == (1200, 450)
    assert "at least 1" in run("segment", "--steps", "0").stderr


def test_search_ranks_and_draws(tmp_path):
    done = run("search", "--plot", tmp_path / "search.png")
    if done.stderr.startswith("Cannot get"):
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    assert {line.split()[1] for line in done.stdout.splitlines()[:3]} == {"Wrap", "Knead", "An"}
    assert Image.open(tmp_path / "search.png").size == (1000, 320)


def test_kalman_agrees_with_numpy_and_plots(tmp_path):
    done = run("kalman", "--tracks", "3000", "--plot", tmp_path / "kalman.png")
    assert done.returncode == 0, done.stderr
    difference, seen, filtered = map(float, re.search(r"by (\S+)\n.*: (\S+) as seen, (\S+)", done.stdout).groups())
    assert difference < 1e-9 and filtered < 0.6 * seen
    assert Image.open(tmp_path / "kalman.png").size == (1200, 400)
    assert "at least 1" in run("kalman", "--tracks", "0").stderr


@pytest.mark.slow
def test_filter_volume_outgrows_its_worker():
    done = run("filter_volume", "--workers", "1", "--memory", "600MB")
    assert done.returncode == 0, done.stderr
    times, difference = map(float, re.search(r"is (\S+) times.*100% Completed.*by (\S+)", done.stdout, re.S).groups())
    assert times >= 4 and difference < 1e-5 and "Restarting" not in done.stderr


def test_filter_volume_takes_a_users_volume_and_overwrites_nothing(tmp_path):
    volume, paths = random((50, 41, 30), np.uint16), [tmp_path / "in.zarr", "--out", tmp_path / "out.zarr"]
    assert "Cannot read" in run("filter_volume", *paths).stderr
    zarr.create_array(paths[0], data=volume, chunks=(16, 20, 7))
    done = run("filter_volume", *paths)
    assert done.returncode == 0, done.stderr
    assert "exists already" in run("filter_volume", *paths).stderr
    edges = scipy.ndimage.gaussian_gradient_magnitude(scipy.ndimage.median_filter(volume, 3), 1, np.float32, radius=3)
    assert_close(zarr.open_array(paths[2])[...], nk.pool(edges, (4, 4, 4), ceil_mode=True))
