"""Machine code that is built ahead, and the wheel that holds it."""

import subprocess
import sys
import zipfile

import pytest
from support import NO_COMPILER, ROOT, run_python

from numkern.kernels.compiler import prebuilt
from numkern.kernels.compiler.simd import host

pytestmark = pytest.mark.skipif(not prebuilt.suits_the_host(), reason="needs AVX2")

SUM = "print(nk.global_pool(np.ones((1, 1, 99), 'f'), mode='sum').item())"


def test_code_is_taken_only_if_it_fits_the_source_and_the_processor(installed, tmp_path):
    def compiled_by(code=SUM, **environment):
        cache = tmp_path / f"cache{len(list(tmp_path.iterdir()))}"
        cache.mkdir()
        places = {"PYTHONPATH": str(installed.parent), "NUMKERN_CACHE_DIR": str(cache), "NUMKERN_THREADS": "1"}
        printed = run_python(code, **places, **environment).stdout
        return printed.strip(), sorted(path.name.partition(".")[0].partition("-")[0] for path in cache.iterdir())

    build = f"""
        import runpy
        from numkern.kernels.runtime.cpu.routines import ROUTINES
        for name in ROUTINES.keys() - {{"reduce.fold", "matrix.copy", "matrix.convert"}}:
            del ROUTINES[name]
        runpy.run_path({str(ROOT / "tools/build_wheel.py")!r})["add_own_level"]()
    """
    level = prebuilt.LEVELS[host.SHAPE]
    compiled_by(build, NUMBA_CPU_NAME=level.cpu, NUMBA_CPU_FEATURES=level.features)
    assert compiled_by(f"{NO_COMPILER}; {SUM}") == ("99.0", [])
    assert compiled_by(NUMBA_CPU_FEATURES="+avx", NUMBA_CPU_NAME="sandybridge") == (
        "99.0",
        ["launch", "matrix", "reduce"],
    )

    damaged = next((installed / "kernels/compiler/built" / host.SHAPE).glob("launch*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    kernel = installed / "kernels/mapreduce/cpu/reduce.py"
    kernel.write_text(kernel.read_text("utf-8").replace("fold_matrix(plan.how,", "fold_matrix(0,"), "utf-8")
    assert compiled_by() == ("1.0", ["launch", "reduce"])  # it takes the maximum now


@pytest.mark.slow
def test_the_wheel_compiles_nothing_and_gives_the_same_bits(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/build_wheel.py", tmp_path / "dist"], check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert "x86_64" in wheel.name
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(site := tmp_path / "site")
    narrow, wide = (
        {path.name for path in (site / "numkern/kernels/compiler/built" / level).iterdir()} for level in prebuilt.LEVELS
    )
    assert narrow == wide

    code = """
        import sys, zlib
        from support import arrays_in
        from support.op_table import CASES
        for case in CASES:
            for dtype in ("float16", "float32", "float64"):
                results = arrays_in(getattr(nk, case.op)(*case.args(dtype), **case.kwargs))
                print(case, dtype, [zlib.crc32(each.tobytes()) for each in results])
    """
    places = {"PYTHONPATH": f"{site}:{ROOT / 'tests'}", "NUMKERN_CACHE_DIR": str(tmp_path / "cache"), "PATH": ""}
    from_wheel = run_python(f"\n        {NO_COMPILER}{code}", **places).stdout.splitlines()
    assert from_wheel == run_python(code, PYTHONPATH=str(ROOT / "tests")).stdout.splitlines()
    assert not (tmp_path / "cache").exists()
