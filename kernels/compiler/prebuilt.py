"""The machine code that a wheel holds: a folder for each level of x86-64, in which a file is named after its source."""

from pathlib import Path
from typing import NamedTuple

from numkern.kernels.compiler import cache
from numkern.kernels.compiler.simd import host

FOLDER = Path(__file__).with_name("built")


class Level(NamedTuple):
    cpu: str
    features: str  # all that LLVM may use on that CPU


_V3 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse4.2,+xsave"
LEVELS = {
    "avx2": Level("x86-64-v3", _V3),
    "avx512": Level("x86-64-v4", f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"),
}  # by the shape of their vectors


def file_name(name: str, sources: bytes) -> str:
    return f"{name}-{sources.hex()[:32]}.bin"


def suits_the_host() -> bool:
    level = LEVELS.get(host.SHAPE)
    return bool(level and not host.CHECKED and set(level.features.split(",")) <= set(host.CPU_FEATURES.split(",")))


def is_in_use() -> bool:
    return suits_the_host() and (FOLDER / host.SHAPE).is_dir()


def load(name: str, sources: bytes) -> tuple[Path, bytes] | None:
    """None if there is no whole file for this processor, or if the source has been edited since it was made."""
    path = FOLDER / host.SHAPE / file_name(name, sources)
    payload = cache.payload_in(path.read_bytes()) if suits_the_host() and path.is_file() else None
    return (path, payload) if payload else None
