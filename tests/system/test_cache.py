"""The disk cache, and `numkern warm`."""

import os
import re
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import NO_COMPILER, ROOT, blocks_in, run_python

from numkern.cli.main import main
from numkern.kernels.compiler import cache
from numkern.kernels.compiler.simd import host

# The kernel that is quickest to compile.
CALL = "assert nk.global_pool(np.ones((1, 1, 99), 'f'), mode='sum') == 99"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMKERN_THREADS", "1")
    return tmp_path / "cache"


def test_it_is_reused_and_survives_damage(folder):
    def files():
        run_python(CALL)
        return {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    first = files()
    assert len(first) == 3 and files() == first
    damaged = next(folder.glob("launch*"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert {path for path, time in files().items() if time != first[path]} == {damaged}


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:40], lambda b: b[:-1] + b"?", lambda b: bytes(len(b))])
def test_a_damaged_file_is_made_again(folder, damage):
    entry = cache.Entry("kernel", b"source")
    entry.save(b"code")
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert entry.load_or_make(lambda: b"new code") == entry.load() == b"new code"


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize("patience, on_terminal, lines", [(0.01, True, 1), (0.01, False, 0), (99, True, 0)])
def test_a_long_compilation_says_so_once_and_only_on_a_terminal(folder, patience, on_terminal, lines):
    code = f"import numpy as np, numkern as nk; nk.kernels.compiler.notice._patience = {patience}; {CALL}"
    ours, theirs = os.openpty() if on_terminal else os.pipe()
    for _ in range(2):  # the second finds the cache filled
        assert not subprocess.check_output([sys.executable, "-c", code], stderr=theirs)
    os.write(theirs, b"end\n")
    with open(ours) as output:
        said = list(iter(output.readline, "end\n"))
    assert len(said) == lines and all("compiling" in line for line in said)


def test_rare_paths_compile_only_when_a_call_needs_them(folder):
    def names_after(code):
        run_python(code)
        return {path.name.partition(".float")[0] for path in folder.glob("*.float32-*")}

    usual = names_after("nk.relu(np.ones(9, 'f'))")
    assert usual == {"pointwise.map", "epilogue.finish", "matrix.copy"}
    assert names_after("assert nk.tanh(np.zeros(1, 'f2')) == 0") - usual == {"epilogue.activate", "matrix.convert"}


def test_four_processes_compile_at_once(folder):
    with ThreadPoolExecutor(4) as starters:
        list(starters.map(run_python, [CALL] * 4))
    assert len(list(folder.iterdir())) == 3
    run_python(f"{NO_COMPILER}; {CALL}")


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs Unix permissions")
def test_a_read_only_install_and_home(installed, tmp_path):
    (home := tmp_path / "home").mkdir()
    before = [home, *installed.parent.rglob("*")]
    for path in before:
        path.chmod(0o555)
    # Permissions do not bind root, so the test refuses as the system would.
    code = f"""
        import os, sys
        assert nk.__file__.startswith(sys.argv[1])
        def refuse(event, args):
            if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
                raise PermissionError(args[0])
        if not os.getuid():
            sys.addaudithook(refuse)
        {CALL}
    """
    unset = dict.fromkeys(("NUMKERN_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), "")
    run_python(code, installed, HOME=str(home), PYTHONPATH=str(installed.parent), PYTHONDONTWRITEBYTECODE="1", **unset)
    assert [home, *home.iterdir(), *installed.parent.rglob("*")] == before


def test_without_a_home_nothing_is_written(monkeypatch, tmp_path):
    for name in ("NUMKERN_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    assert cache.Entry("kernel", b"").load_or_make(lambda: b"code") == b"code" and not list(tmp_path.iterdir())


def test_an_upgrade_leaves_no_stale_code_and_no_old_file(installed, folder):
    run_python(CALL, PYTHONPATH=str(installed.parent))
    before = set(folder.iterdir())
    kernel = installed / "kernels/mapreduce/cpu/reduce.py"
    kernel.write_text(kernel.read_text("utf-8").replace("fold_matrix(plan.how,", "fold_matrix(0,"), "utf-8")
    run_python(CALL.replace("== 99", "== 1"), PYTHONPATH=str(installed.parent))  # it takes the maximum now
    assert [path.name[:11] for path in before ^ set(folder.iterdir())] == ["reduce.fold"] * 2


@pytest.mark.parametrize(
    "subject, kernels", [("norm", {"batch_norm", "lrn", "moments", "softmax"}), ("index", {"index"})]
)
def test_a_new_record_recompiles_only_its_subjects_kernels(installed, subject, kernels):
    def keys():
        code = """
            from numkern.kernels.runtime.cpu.routines import ROUTINES
            print(*(f"{name}:{kernel.sources.hex()}" for name, kernel in ROUTINES.items()))
        """
        return set(run_python(code, PYTHONPATH=str(installed.parent)).stdout.split())

    before = keys()
    with (installed / f"kernels/{subject}/problem.py").open("a") as file:
        file.write("class New(NamedTuple):\n    x: Spec\n")
    assert {key.partition(".")[0] for key in keys() - before} == kernels


def test_an_edit_changes_the_keys_of_the_kernels_that_import_it(installed):
    code = """
        from numkern.kernels.compiler.cache import source_digest
        print(*(source_digest(f"numkern.kernels.{name}").hex() for name in ("conv.cpu.gemm", "mapreduce.cpu.parts")))
    """
    conv, reduce = run_python(code, PYTHONPATH=str(installed.parent)).stdout.split()
    with (installed / "kernels/pointwise/activations.py").open("a") as file:
        file.write("# edited\n")
    conv_after, reduce_after = run_python(code, PYTHONPATH=str(installed.parent)).stdout.split()
    assert conv != conv_after and reduce == reduce_after


def test_a_kernel_in_a_script_is_never_stale(tmp_path):
    script = """
        import sys
        from typing import NamedTuple
        import numpy as np
        from numkern import relu
        from numkern.kernels.compiler.simd import Floats
        from numkern.kernels.runtime.cpu.job import Job, Kernel
        from numkern.kernels.runtime.cpu.tasks import Tasks

        class Plan(NamedTuple):
            at: int

        for value in map(float, sys.argv[1:]):
            @Kernel
            def put(tasks: Tasks, scratch: Floats, plan: Plan, y: Floats) -> None:
                y[plan.at] = value

            Job(put, np.dtype(float), Plan(0), tasks=1, cycles=1, threads=1)(y := np.zeros(1))
            print(y[0])
    """
    (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
    for values in (["2.0", "3.0"], ["5.0"]):
        assert subprocess.check_output([sys.executable, path, *values], text=True).split() == values


def test_pruning_takes_only_what_is_outdated_or_unused(folder, monkeypatch):
    def saved(*key):
        (entry := cache.Entry(*key)).save(b"code")
        return entry

    with monkeypatch.context() as patch:
        patch.setattr(cache, "_INSTALLATION", b"elsewhere")
        anothers = saved("kernel", b"their version")
    saved("kernel", b"old version")
    other_target, unused, used = saved("kernel", b"old version", b"neon"), saved("unused", b""), saved("used", b"")
    abandoned, users = unused.path.with_suffix(f".{'0' * 16}.draft"), folder / "notes.bin"
    for path in (unused.path, used.path, abandoned, users):
        path.touch()
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    used.load()
    new = saved("kernel", b"new version")
    assert set(folder.iterdir()) == {users, *(entry.path for entry in (anothers, other_target, used, new))}


def test_pruning_spares_a_users_files_that_are_named_like_ours(folder):
    (ours := cache.Entry("ours", b"")).save(b"code")
    digest = "d41d8cd98f00b204e9800998ecf8427e"
    users = {f"weights-{digest}.bin": b"w" * 99, f"empty-{digest}.bin": b"", f"a-{digest}.{'0' * 16}.draft": b"text"}
    for name, contents in users.items():
        (folder / name).write_bytes(contents)
    ours.path.rename(folder / "kept")
    (folder / f"link-{digest}.bin").symlink_to("kept")
    before = set(folder.iterdir())
    for path in before:
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    cache.Entry("kernel", b"source").save(b"code")
    assert before < set(folder.iterdir())


def test_warm_fills_an_empty_cache_that_other_users_can_read(folder, capsys):
    mask = os.umask(0o022)
    try:
        assert main(["warm", "reduce.fold", "--dtype", "float16"]) == 0
    finally:
        os.umask(mask)
    assert "6 programs" in capsys.readouterr().out
    assert all(path.stat().st_mode & 0o066 == 0o044 for path in (folder, *folder.iterdir()))
    run_python(f"{NO_COMPILER}; {CALL}; nk.global_pool(np.ones((9, 9, 10**5), 'f2'))", NUMKERN_THREADS="2")


@pytest.mark.skipif("+avx2" not in host.CPU_FEATURES, reason="needs AVX2")
def test_a_cache_for_a_named_cpu_serves_another_model(folder, monkeypatch):
    (recipe,) = blocks_in("docs/compiling.md", "sh")
    for name, value in re.findall(r"(\w+)=(\S+)", recipe):
        monkeypatch.setenv(name, value)
    assert main(["warm", "reduce.fold", "--dtype", "float32"]) == 0
    (folder / "sitecustomize.py").write_text("import llvmlite.binding as b; b.get_host_cpu_name = lambda: 'haswell'")
    run_python(f"{NO_COMPILER}; {CALL}", PYTHONPATH=str(folder))


def test_after_warm_no_op_compiles():
    assert main(["warm"]) == 0
    code = f"""
        {NO_COMPILER}
        from support.op_table import CASES
        for case in CASES:
            for dtype in ("float16", "float32", "float64"):
                getattr(nk, case.op)(*case.args(dtype), **case.kwargs)
        for dtype in "fd":
            a = np.tile(np.eye(3, dtype=dtype), (99, 1, 1))
            nk.value_and_grad(lambda a: np.sin(a @ a + 1).take([0, 0]).cumsum().sum())(a)
            for name in set(nk.linalg.__all__) - {{"LinAlgError"}}:
                getattr(nk.linalg, name)(*[a] * (1 + name.startswith("solve")))
    """
    run_python(code, PYTHONPATH=str(ROOT / "tests"))


def test_warm_lists_and_explains(folder, capsys):
    assert main(["warm", "--list", "winograd.forward.*32"]) == 0
    assert capsys.readouterr().out == "winograd.forward.convolve.float32\n" and not folder.exists()
    assert main(["warm", "--list", "relu_grad.gate.float32"]) == 0
    assert capsys.readouterr().out == "chain.evaluate.float32\nfamilies.chain_exponentials.float32\n"
    assert main(["warm", "nonsense"]) == 1 and "no kernel's name" in capsys.readouterr().err
    folder.touch()
    assert main(["warm"]) == 1 and "set NUMKERN_CACHE_DIR" in capsys.readouterr().err
    run_python(CALL)  # a call only loses time
