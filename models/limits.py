"""What a file may ask for. It is not trusted."""

import functools
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from numkern.dispatch.cores import memory_limits
from numkern.kernels.core.sizes import Size

MOST_NESTING = 16  # of subgraphs, and of functions that call functions
MOST_NODES = 1_000_000  # once functions are written out
MOST_TRACED_ITERATIONS = 10_000  # of a Loop or a Scan in a trace, which holds each on its own
_LONGEST_NAME = 120


@functools.cache
def _container_limits() -> list[int]:
    return list(memory_limits(Path("/")))


def most_bytes() -> int:
    """For one value: the machine's memory, or the limit of the container or of the process if that is less."""
    if sys.platform == "win32":
        return 1 << 38
    import os
    import resource

    limits = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_container_limits(), *(each for each in limits if each > 0)])


def checked_shape(sizes: Iterable[Any], dtype: Any = np.float64) -> tuple[int, ...]:
    shape = tuple([size if type(size) is Size else int(size) for size in sizes])
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {shape} has a negative size")
    nbytes = math.prod(size or 1 for size in shape) * np.dtype(dtype).itemsize
    if (type(nbytes) is Size or nbytes > 1 << 20) and nbytes > most_bytes():
        raise ValueError(f"an array of shape {shape} is too large: {nbytes / 2**30:.3g} GiB do not fit in memory")
    return shape


def quoted(name: Any) -> str:
    """With its control characters escaped, so that it cannot drive a terminal."""
    return repr(name) if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]!r}"


def as_text(message: object) -> str:
    """For a library's message, which may quote the file."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in " ".join(str(message)[:1000].split()))
