"""Writes a model's file in place of an old one, whose permissions it keeps. A failure leaves the old one whole."""

import contextlib
import mmap
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import set_external_data, uses_external_data

from numkern.onnx.reading.file import tensors_of

_LEAST_EXTERNAL_BYTES = 1024  # as in the onnx package. Shape inference must be able to read the small tensors


def save(model: Any, path: Path, is_huge: bool) -> None:
    """A huge model's tensors move into a second file. That has a new name, so the old model keeps its own."""
    if path.exists() and not path.is_file():
        _write_into(model, path, is_huge)
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save the model in {path.parent}, which is no folder")
    mark = uuid.uuid4().hex[:8]
    draft, data = (path.with_name(f"{path.name}.{mark}.{end}") for end in ("part", "data"))
    old = [path] if path.exists() else []
    old_data = _data_files_of(path)
    is_shared = path.exists() and path.stat().st_nlink > 1  # so the old model lives on under another name
    is_written = False
    try:
        if is_huge:
            with _created(data, old + old_data) as file:
                _move_tensors(model, file, data.name)
        with _created(draft, old) as file:
            file.write(model.SerializeToString())
        is_written = True
        draft.replace(path)
    except BaseException:
        if draft.exists() or not is_written:  # Ctrl-C may come just after the renaming
            draft.unlink(missing_ok=True)
            data.unlink(missing_ok=True)
        raise
    if old_data and not is_shared:
        _remove_orphans(old_data, path)


def _write_into(model: Any, path: Path, is_huge: bool) -> None:
    """A pipe or a device must stay what it is."""
    if is_huge:
        raise ValueError(f"the model needs a second file for its data, so {path} must be a regular file")
    path.write_bytes(model.SerializeToString())


@contextlib.contextmanager
def _created(path: Path, replaced: Sequence[Path]) -> Iterator[BinaryIO]:
    """Yields a new file that nobody may read who could not read all those that it replaces."""
    mode = 0o600 if replaced else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if replaced:
            _inherit(path, replaced)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _inherit(path: Path, replaced: Sequence[Path]) -> None:
    """Takes the first one's owner and access lists, as far as the system allows, and the rights that all give."""
    first = replaced[0].stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, first.st_gid)
            os.chown(path, first.st_uid, -1)
    mode = 0o777
    for each in map(Path.stat, replaced):
        mode &= each.st_mode if each.st_gid == path.stat().st_gid else each.st_mode & ~stat.S_IRWXG
    with contextlib.suppress(PermissionError):  # from a file system that has no modes
        shutil.copystat(replaced[0], path)
        path.chmod(mode)


def _move_tensors(model: Any, file: BinaryIO, location: str) -> None:
    for tensor in tensors_of(model):
        if len(values := tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
            set_external_data(tensor, location, file.tell(), len(values))
            file.write(values)
            tensor.ClearField("raw_data")


def _data_files_of(path: Path) -> list[Path]:
    """Returns the regular files in its folder that hold the tensors of the model there, if there is one."""
    try:
        tensors = list(filter(uses_external_data, tensors_of(onnx.load(path, "protobuf", load_external_data=False))))
        names = {each.value for tensor in tensors for each in tensor.external_data if each.key == "location"}
        files = (path.parent / name for name in sorted(names))
        inside = (each for each in files if each == each.resolve() and each.is_relative_to(path.parent))
        return [each for each in inside if each.is_file() and each != path]
    except (DecodeError, OSError, TypeError, ValueError):
        return []


def _mentions(path: Path, name: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(os.fsencode(name)) >= 0


def _remove_orphans(old_data: Sequence[Path], path: Path) -> None:
    """A file stays if another model beside it, such as a backup, names it too, or if that cannot be found out."""
    with contextlib.suppress(OSError):
        alike = (each for each in path.parent.iterdir() if ".onnx" in each.name or each.suffix == path.suffix)
        files = (each for each in alike if each.suffix != ".data" and each.is_file() and each.stat().st_size)
        others = [each for each in files if each.resolve() not in (path, *old_data)]
        for data in old_data:
            if not any(_mentions(other, data.name) for other in others):
                data.unlink()
