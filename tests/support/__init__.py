"""Helpers for the tests: random arrays, the forms an array can take in memory, and comparison with the oracles."""

import os
import re
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np

import numkern as nk
from numkern.dispatch.registry import OPS
from numkern.fusion.tracing.trees import flatten, unflatten
from numkern.kernels.runtime.cpu import scratch
from support import layer_oracles, oracles

ROOT = Path(__file__).parents[2]
SUM = "assert (nk.global_pool(np.ones((64, 64, 999), 'f'), mode='sum') == 999).all()"  # a call that uses threads
TOLERANCES = {2: 2e-3, 4: 1e-5, 8: 1e-13}  # by the size of a real number, relative to the largest output
NO_COMPILER = "from numkern.kernels.compiler.simd import compiler; del compiler.typed"


def random(shape, dtype=np.float32, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        return np.asarray(rng.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape), dtype)
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values, dtype)


def _inside(array, canvas):
    canvas[...] = array
    return canvas


def _canvas(shape, dtype):
    return np.full(shape, np.nan if dtype.kind in "fc" else 1, dtype)


def _permuted(array, order):
    return _inside(array, np.empty([array.shape[i] for i in order], array.dtype).transpose(np.argsort(order)))


FORMS = {
    "c_order": lambda a: a.copy(),
    "fortran": lambda a: a.copy(order="F"),
    "channels_last": lambda a: _permuted(a, [0, *range(2, a.ndim), 1]) if a.ndim > 1 else a.copy(),
    "reversed": lambda a: _inside(a, np.empty_like(a)[..., *[slice(None, None, -1)] * a.ndim]),
    "cropped": lambda a: _inside(a, _canvas([n + 2 for n in a.shape], a.dtype)[..., *[slice(1, -1)] * a.ndim]),
    "gapped": lambda a: _inside(a, _canvas((*a.shape, 2), a.dtype)[..., 1]),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: _inside(a, np.empty(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)),
    "record_field": lambda a: _inside(a, np.zeros(a.shape, [("tag", "u1"), ("value", a.dtype)])["value"]),
}


# As other libraries store their weights, or as a part of a larger filter.
WEIGHT_FORMS = {
    "c_order": FORMS["c_order"],
    "hwio": lambda a: _permuted(a, [*range(2, a.ndim), 1, 0]) if a.ndim > 1 else a.copy(),
    "ohwi": FORMS["channels_last"],
    "cropped": FORMS["cropped"],
}


def expected_of(op, *args, **kwargs):
    if not kwargs.get("beta"):
        kwargs.pop("out", None)
    with np.errstate(all="ignore"):
        expected = getattr(layer_oracles if hasattr(layer_oracles, op) else oracles, op)(*args, **kwargs)
    return expected if isinstance(expected, tuple) else np.asarray(expected)


def assert_close(actual, expected, tolerance=None, terms=0):
    """Beside the largest expected value, or if the values are what is left of larger `terms`, beside those."""
    if isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours is None) == (theirs is None)
            if theirs is not None:
                assert_close(ours, np.asarray(theirs), tolerance, terms)
        return
    assert actual.shape == expected.shape
    if tolerance is None:
        tolerance = TOLERANCES[actual.real.dtype.itemsize] if actual.dtype.kind in "fc" else 0
    floor = float(np.finfo(actual.dtype).smallest_subnormal) if actual.dtype.kind in "fc" else 0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=terms)
    np.testing.assert_allclose(actual.astype(expected.dtype), expected, rtol=0, atol=max(tolerance * scale, floor))


def only(op, name):
    namesakes = [kernel.name for kernel in OPS[op].kernels if name in kernel.tags - {kernel.name}]
    return nk.options(require=name, exclude=namesakes)


def accepting_kernels(op, *args, **kwargs):
    names = []
    for kernel in OPS[op].kernels:
        try:
            with only(op, kernel.name):
                names.append(nk.explain(getattr(nk, op), *args, **kwargs).steps[0].kernel)
        except ValueError as error:
            assert "no kernel accepts" in str(error)
    assert names
    return names


def cancelling_terms(op, kernel, args, kwargs, expected):
    """Their size in the few calls whose results may all be far smaller, and otherwise 0."""

    def largest(array):
        return float(np.abs(array[np.isfinite(array)].astype(complex)).max(initial=0))

    if kernel == "fft":  # as its documentation says
        return largest(args[0]) * largest(args[1])
    if kernel == "winograd" and kwargs.get("activation") and not kwargs.get("beta"):  # which may flatten the largest
        return largest(expected_of(op, *args, **kwargs | {"activation": None}))
    if op == "batch_norm_grad" and args[0].size <= 2 * args[2].size:  # one or two samples normalise to constants
        return largest(args[0]) * largest(args[2])
    if op == "gru" and args[0].dtype.kind != "f":  # whole numbers saturate z, and the oracle's 1 - z too
        return 1
    is_sum = op.startswith("conv") or op in ("gemm", "global_pool", "pool", "batch_norm")
    return 1 if is_sum and arrays_in(expected)[0].size < 8 else 0  # a few random sums may all be near 0


def check_every_kernel(op, *args, **kwargs):
    """Each accepting kernel gives the oracle's values and leaves the inputs alone. Returns the first result."""
    expected, out = expected_of(op, *args, **kwargs), kwargs.get("out")
    inputs = [
        (arg, arg.copy())
        for arg in args
        if isinstance(arg, np.ndarray) and (out is None or not np.shares_memory(arg, out))
    ]
    old = None if out is None else out.copy()
    for name in accepting_kernels(op, *args, **kwargs):
        if out is not None:
            out[...] = old
        with only(op, name):
            result = getattr(nk, op)(*args, **kwargs)
        assert out is None or result is out
        try:
            assert_close(result, expected, terms=cancelling_terms(op, name, args, kwargs, expected))
        except AssertionError as error:
            error.add_note(f"kernel: {name}")
            raise
        for array, before in inputs:
            np.testing.assert_array_equal(array, before)
    return result[0] if isinstance(result, tuple) else result


def arrays_in(value):
    return [np.asarray(leaf) for leaf in flatten(value)[0] if leaf is not None]


def check_fused(f, *args, tolerance=None, freeze=False):
    """Fused, f gives what it gives alone, twice, and leaves its arguments alone. Returns the explanation."""
    before, fused = [array.copy() for array in arrays_in(args)], nk.fuse(f, freeze=freeze)
    with np.errstate(all="ignore"):
        expected = f(*args)
    for result in [fused(*args), fused(*args)]:
        assert flatten(result)[1] == flatten(expected)[1]
        for ours, theirs in zip(arrays_in(result), arrays_in(expected), strict=True):
            assert ours.dtype == theirs.dtype.newbyteorder("=")
            assert_close(ours, theirs, tolerance)
    for array, copy in zip(arrays_in(args), before, strict=True):
        np.testing.assert_array_equal(array, copy)
    return nk.explain(fused, *args)


def ops_of(explanation):
    return [step.op for step in explanation.steps]


def fired(explanation):
    return {attempt.rewrite for attempt in explanation.rewrites if not attempt.declined}


def check_gradients(f, *args, step=1e-6, tolerance=1e-6):
    """vjp agrees with central differences along a random direction for each argument."""

    def along(cotangents, results):
        return sum(np.vdot(c, y).real for c, y in zip(arrays_in(cotangents), arrays_in(results), strict=True))

    result, pullback = nk.vjp(f, *args)
    leaves, tree = flatten(result)
    cotangent = unflatten(tree, [None if y is None else random(y.shape, y.dtype, 90 + i) for i, y in enumerate(leaves)])
    gradients, (leaves, tree) = pullback(cotangent), flatten(args)
    for i, (x, gradient) in enumerate(zip(leaves, flatten(gradients)[0], strict=True)):
        if x.dtype.kind not in "fc":
            assert gradient is None
            continue
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        direction = random(x.shape, x.dtype, 70 + i)
        moved = ([*leaves[:i], x + sign * step * direction, *leaves[i + 1 :]] for sign in (1, -1))
        after, before = (along(cotangent, f(*unflatten(tree, each))) for each in moved)
        error = abs(along(gradient, direction) - (after - before) / (2 * step))
        assert error <= tolerance * max(np.linalg.norm(gradient), abs(after), 1), f"argument {i}"
    return gradients


def scratch_of(function, *args, **kwargs):
    """The most bytes that a call holds beyond its results."""
    with nk.options(threads=4):
        function(*args, **kwargs)
        scratch._spare.clear()
        tracemalloc.start()
        results = function(*args, **kwargs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(
        each.nbytes for each in (results if isinstance(results, tuple) else [results]) if each is not None
    )


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_python(code, *arguments, check=True, **environment):
    """Run code in a new interpreter, in which a fallback is an error."""
    prelude = "import warnings, numpy as np, numkern as nk\nwarnings.simplefilter('error', nk.FallbackWarning)\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
