"""`make wheel`: numkern's ordinary wheel, with the CPU kernels' machine code added to it.

The code is compiled from the unpacked wheel itself, by one process for each level of x86-64. None of it is run, so
any x86-64 machine can build all levels.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from numkern.kernels.compiler import notice, prebuilt
from numkern.kernels.compiler.simd import host
from numkern.kernels.runtime.cpu import launcher
from numkern.kernels.runtime.cpu.pool import Pool
from numkern.kernels.runtime.cpu.routines import ROUTINES

ROOT = Path(__file__).resolve().parents[1]


def add_own_level() -> None:
    """To the package that this process has imported."""
    notice.keep_quiet()
    programs = [routine.program(dtype) for routine in ROUTINES.values() for dtype in routine.dtypes]
    (folder := prebuilt.FOLDER / host.SHAPE).mkdir(parents=True)
    for program in (*programs, launcher.program(), *Pool.programs()):
        assert program.address  # so it has been stored by now
        shutil.copy(program.file, folder / prebuilt.file_name(program.name, program.sources))


def _add_all_levels(site: Path, work: Path) -> None:
    compilers = []
    for shape, level in prebuilt.LEVELS.items():
        target = {"NUMBA_CPU_NAME": level.cpu, "NUMBA_CPU_FEATURES": level.features, "NUMKERN_SIMD": shape}
        places = {"PYTHONPATH": str(site), "NUMKERN_CACHE_DIR": str(work / shape), "NUMBA_BOUNDSCHECK": "0"}
        compilers.append(
            subprocess.Popen([sys.executable, "-B", __file__, "--level"], env=os.environ | target | places)
        )
    failures = [compiler.wait() for compiler in compilers]
    if any(failures):
        sys.exit("the kernels did not compile")


def _python(*args: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *args], check=True, stdout=subprocess.DEVNULL)


def build(dist: Path) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        # From a copy, since setuptools would add whatever an earlier build has left in the checkout.
        shutil.copytree(ROOT, work / "source", ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
        _python("pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", work, work / "source")
        (wheel,) = work.glob("*.whl")
        if host.X86:
            _python("wheel", "unpack", "--dest", work / "unpacked", wheel)
            (site,) = (work / "unpacked").iterdir()
            _add_all_levels(site, work)
            _python("wheel", "pack", "--dest-dir", work, site)
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            _python("wheel", "tags", "--remove", "--platform-tag", platform, wheel)
            (wheel,) = work.glob("*.whl")
        else:
            print("Only x86-64 has machine code built ahead, so this wheel will compile its kernels on first use.")
        dist.mkdir(exist_ok=True)
        for older in dist.glob("numkern-*.whl"):
            older.unlink()
        return Path(shutil.copy(wheel, dist))


if __name__ == "__main__":
    if sys.argv[1:] == ["--level"]:
        add_own_level()
    else:
        print(build(Path(sys.argv[1])))
