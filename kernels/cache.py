"""The disk cache of machine code: one file per program, named by a hash of all that went into it.

Numba's own cache misses edits to called functions, and processes that share its index can store each other's code.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

_IMPORT = re.compile(rb"^from (numkern[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size
_TOOLS = repr((sys.version, numba.__version__, np.__version__)).encode()

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    lock = global_compiler_lock
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def folder() -> Path:
    if chosen := os.environ.get("NUMKERN_CACHE_DIR"):
        return Path(chosen)
    if numbas := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(numbas, "numkern")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numkern")


@functools.cache
def source_digest(module: str) -> bytes:
    """A hash of a loaded module and of all that it imports from numkern.

    Ask for it at import: by the time a kernel compiles, the files may belong to a newer version than the running one.
    """
    try:
        source = Path(sys.modules[module].__file__ or "").read_bytes()
    except (AttributeError, OSError):
        return os.urandom(_DIGEST_BYTES)  # without the source, no stored program can be trusted
    digest = hashlib.sha256(source)
    for package, names in _IMPORT.findall(source):
        for name in (package, *(package + b"." + name for name in re.findall(rb"\w+", names))):
            if name.decode() in sys.modules and name.decode() != module:
                digest.update(source_digest(name.decode()))
    return digest.digest()


def path_of(name: str, inputs: bytes) -> Path:
    return folder() / f"{name}-{hashlib.sha256(inputs + _TOOLS).hexdigest()[:32]}.bin"


def load_or_make(name: str, inputs: bytes, make: Callable[[], bytes]) -> bytes:
    path = path_of(name, inputs)
    payload = load(path)
    if payload is None:
        save(path, payload := make())
    return payload


def load(path: Path) -> bytes | None:
    """A missing, damaged or unwritable file only costs the time to compile."""
    try:
        with path.open("rb") as file:
            owner, data = os.fstat(file.fileno()).st_uid, file.read()
    except OSError:
        return None
    digest, payload = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    # The file is code that is about to run, so another user's is not taken.
    trusted = not hasattr(os, "getuid") or owner in (0, os.getuid())
    return payload if trusted and hashlib.sha256(payload).digest() == digest else None


def save(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)
