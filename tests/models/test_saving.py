"""What `save` does to the files that are there already."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import random
from support.onnx_models import in_onnx_runtime, one_node

import numkern as nk

W = random((20, 30))
PROTO, FEEDS = one_node("Mul", [np.ones_like(W), W], constant=[1])


@pytest.fixture
def huge(monkeypatch):
    monkeypatch.setattr("numkern.onnx.reading.file._MOST_FILE_BYTES", 100)


def save(path, factor=1):
    nk.onnx.load(PROTO).save(path, {"x1": factor * W})


def holds(path, factor):
    return (nk.onnx.load(path)(**FEEDS) == factor * W).all()


def modes_in(folder):
    return [stat.S_IMODE(each.stat().st_mode) for each in sorted(folder.iterdir())]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_the_model_and_its_data_keep_their_mode(tmp_path, huge, mode):
    (path := tmp_path / "m.onnx").write_bytes(b"")
    path.chmod(mode)
    for factor in (1, 2):
        save(path, factor)
        assert modes_in(tmp_path) == [mode, mode] and holds(path, factor)
    assert (in_onnx_runtime(path, FEEDS)[0] == 2 * W).all()


def test_private_data_stays_private(tmp_path, huge):
    save(path := tmp_path / "m.onnx")
    path.chmod(0o644)
    next(tmp_path.glob("*.data")).chmod(0o600)
    save(path)
    assert modes_in(tmp_path) == [0o644, 0o600]


def test_a_link_stays_a_link(tmp_path, huge):
    (folder := tmp_path / "store").mkdir()
    (link := tmp_path / "latest.onnx").symlink_to(folder / "m.onnx")
    for factor in (1, 2):
        save(link, factor)
        assert link.is_symlink() and holds(link, factor) and len(list(folder.iterdir())) == 2


def test_a_pipe_gets_the_bytes(tmp_path, request):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(pipe, 2)
        assert pipe.is_fifo() and holds(reader.read(), 2)
    request.getfixturevalue("huge")
    with pytest.raises(ValueError, match="must be a regular file"):
        save(pipe)


@pytest.mark.parametrize("backup", [None, shutil.copy, os.link])
def test_old_data_goes_unless_another_model_needs_it(tmp_path, backup):
    proto = onnx.load_from_string(PROTO.SerializeToString())
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    if backup:
        backup(path, tmp_path / "m.onnx.bak")
    save(path, 2)
    assert holds(path, 2) and (holds(tmp_path / "m.onnx.bak", 1) if backup else list(tmp_path.iterdir()) == [path])


def test_a_failure_loses_nothing(tmp_path, huge, monkeypatch):
    save(path := tmp_path / "m.onnx")
    before, replace = set(tmp_path.iterdir()), Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: os.close(-1))
    with pytest.raises(OSError):
        save(path, 2)
    assert holds(path, 1) and set(tmp_path.iterdir()) == before

    def interrupted(*paths):
        replace(*paths)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(path, 2)
    assert holds(path, 2)
