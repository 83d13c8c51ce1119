"""The disk cache of machine code: one file per program, named by a hash of all that went into it.

Numba's own cache misses edits to called functions, and processes that share its index can store each other's code.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

_IMPORT = re.compile(rb"\nfrom (numkern[\w.]*) import (\([^)]*\)|.*)")  # with `^`, a search takes far longer
_NAME = re.compile(rb"\w+")
_DIGEST_BYTES = hashlib.sha256().digest_size
_TOOLS = repr((sys.version, numba.__version__, np.__version__)).encode()
_INSTALLATION = os.fsencode(sys.prefix + __file__)
_OUR_NAME = re.compile(r".+-[0-9a-f]{32}\.(bin|[0-9a-f]{16}\.draft)")
_DAY, _KEPT_DAYS = 24 * 3600, 30  # without being used
_LARGEST_BYTES = 64 << 20  # far more than any program has


def folder() -> Path:
    if chosen := os.environ.get("NUMKERN_CACHE_DIR"):
        return Path(chosen)
    if numbas := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(numbas, "numkern")
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.devnull if caches.startswith("~") else caches, "numkern")  # a container's user may have no home


def make_folder(path: Path) -> None:
    path.mkdir(mode=0o755, parents=True, exist_ok=True)  # an image may be built by root and run by another user


def source_digest(module: str) -> bytes:
    """A hash of a loaded module and of all that it imports from numkern.

    Ask for it at import: by the time a kernel compiles, the files may belong to a newer version than the running one.
    Code outside numkern gets a new hash each time, since it may be redefined or read what its source does not show.
    """
    return _own_digest(module) if module.startswith("numkern.") else os.urandom(_DIGEST_BYTES)


@functools.cache
def _own_digest(module: str) -> bytes:
    try:
        with open(sys.modules[module].__file__ or "", "rb", buffering=0) as file:
            source = file.read()
    except (AttributeError, OSError):
        return os.urandom(_DIGEST_BYTES)  # without the source, no stored program can be trusted
    digest = hashlib.sha256(source)
    for package, names in _IMPORT.findall(b"\n" + source):
        for name in map(bytes.decode, (package, *(package + b"." + name for name in _NAME.findall(names)))):
            if name in sys.modules and name != module:
                digest.update(_own_digest(name))
    return digest.digest()


class Entry:
    """A program's file. It starts with the program's place, then a checksum.

    The place is the program's name, its `target` and this installation. A new file takes over from the older ones of
    its place: an upgrade removes what it outdates, and leaves the files of other installations alone.
    """

    def __init__(self, name: str, sources: bytes, target: bytes = b"") -> None:
        self.path = folder() / f"{name}-{_digest(sources, target, _TOOLS).hex()[:32]}.bin"
        self._place = _digest(name.encode(), target, _INSTALLATION)

    def load(self) -> bytes | None:
        """A missing, damaged or unwritable file only costs the time to compile."""
        try:
            with self.path.open("rb") as file:
                status, payload = os.fstat(file.fileno()), payload_in(file.read())
        except OSError:
            return None
        # The file is code that is about to run, so another user's is not taken.
        if (hasattr(os, "getuid") and status.st_uid not in (0, os.getuid())) or payload is None:
            return None
        if time.time() - status.st_mtime > _DAY:
            with contextlib.suppress(OSError):
                os.utime(self.path)  # which marks it as in use
        return payload

    def save(self, payload: bytes) -> None:
        with contextlib.suppress(OSError):
            make_folder(self.path.parent)
            draft = self.path.with_suffix(f".{os.urandom(8).hex()}.draft")
            try:
                with open(draft, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
                    file.write(self._place + _digest(payload) + payload)
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)
            self._prune()

    def load_or_make(self, make: Callable[[], bytes]) -> bytes:
        payload = self.load()
        if payload is None:
            self.save(payload := make())
        return payload

    def _prune(self) -> None:
        """The folder may be one that the user keeps other things in."""
        for path in self.path.parent.iterdir():
            if path != self.path and _OUR_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    if self._is_stale(path):
                        path.unlink()

    def _is_stale(self, path: Path) -> bool:
        """A name proves nothing, so a file counts as ours only if it holds its own checksum."""
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_BYTES:
            return False
        if time.time() - status.st_mtime <= _KEPT_DAYS * _DAY and not self._takes_over_from(path):
            return False
        is_empty_draft = path.suffix == ".draft" and not status.st_size  # as a killed process leaves it
        return is_empty_draft or payload_in(path.read_bytes()) is not None

    def _takes_over_from(self, path: Path) -> bool:
        if path.suffix != ".bin" or path.name.rpartition("-")[0] != self.path.name.rpartition("-")[0]:
            return False
        with path.open("rb") as file:
            return file.read(_DIGEST_BYTES) == self._place


def payload_in(contents: bytes) -> bytes | None:
    """That of an entry's file, unless it is damaged."""
    checksum, payload = contents[_DIGEST_BYTES : 2 * _DIGEST_BYTES], contents[2 * _DIGEST_BYTES :]
    return payload if _digest(payload) == checksum else None


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()
