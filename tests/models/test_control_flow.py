"""Sizes that depend on values, If, Loop, Scan and sequences."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import check_gradients, random, run_python
from support.onnx_models import check_against_onnx_runtime, parsed

import numkern as nk

POSITIVES = """g (float[N] x) => (float[M] y, float[M] z) <float zero = {0}, int64 first = {0}, int64 one = {1}> {
    is_positive = Greater (x, zero)
    [finding] places = NonZero (is_positive)
    columns = Transpose (places)
    y = GatherND (x, columns)
    count = Size (y)
    steps = Range (first, count, one)
    weights = CastLike (steps, x)
    z = Mul (y, weights)
}"""
CHOICE = """g (double[N] x) => (double[N] y) <double zero = {0}, double[1] w = {3}> {
    total = ReduceSum <keepdims = 0> (x)
    is_positive = Greater (total, zero)
    y = If (is_positive) <
        then_branch = a () => (double[N] scaled) { scaled = Mul (x, w) },
        else_branch = b () => (double[N] squared) { squared = Mul (x, x) }>
}"""
LOOP = """g (int64 count, double[N] x) => (double[N] y, double[T, N] all) <double[1] w = {1.5}, bool yes = {1}> {
    [repeating] y, all = Loop (count, yes, x) <body = b
    (int64 i, bool c, double[N] old) => (bool again, double[N] new, double[N] seen) {
        scaled = Mul (old, w)
        new = Add (scaled, x)
        seen = Sin (new)
        again = AGAIN
    }>
}"""
WHILE = LOOP.replace(
    "again = AGAIN",
    "most = ReduceMax <keepdims = 0> (new) limit = Constant <value = double {50}> () again = Less (most, limit)",
)
LOOP = LOOP.replace("AGAIN", "Identity (c)")
SCAN = """g (double[2] start, double[2, T] x) => (double[2] last, double[2, T] all) {
    last, all = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
        scan_input_directions = [1],
        body = b (double[2] old, double[2] step) => (double[2] new, double[2] seen) {
            new = Mul (old, step)
            seen = Neg (new)
        }>
}"""
SEQUENCES = """g (float[N, 3] x) => (float[3, N] y, float[3] second) <int64 one = {1}, bool yes = {1}> {
    rows = SplitToSequence <keepdims = 0> (x)
    second = SequenceAt (rows, one)
    count = SequenceLength (rows)
    empty = SequenceEmpty ()
    made = Loop (count, yes, empty) <body = b (int64 i, bool c, seq(float[3]) old) => (bool again, seq(float[3]) new) {
        row = SequenceAt (rows, i)
        doubled = Add (row, row)
        new = SequenceInsert (old, doubled)
        again = Identity (c)
    }>
    y = ConcatFromSequence <axis = 1, new_axis = 1> (made)
}"""


@pytest.mark.parametrize("seed", range(4))
def test_values_follow_each_calls_inputs(seed):
    x, count = random(7, "float64", seed), np.array(5 * seed + 1)
    cases = [
        (POSITIVES, [{"x": each.astype("f")} for each in (x, -x, -abs(x), x[:3])]),
        (CHOICE, [{"x": x}, {"x": -x}]),
        (LOOP, [{"count": count, "x": x}, {"count": count + 1, "x": x[:2]}]),
        (WHILE, [{"count": count, "x": x}, {"count": count, "x": 9 * x}]),
        (SCAN, [{"start": x[:2], "x": random((2, 3 + seed), "float64")}]),
        (SEQUENCES, [{"x": random((2 + seed, 3))}]),
    ]
    for text, calls in cases:
        shared = nk.onnx.load(parsed(text))
        for feeds in calls:
            np.testing.assert_equal(shared(**feeds), check_against_onnx_runtime(parsed(text), feeds)(**feeds))


def calls_in(f):
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        f()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", ["sequence", "scan_output"])
def test_the_work_of_a_loop_grows_with_its_steps_and_no_faster(name, is_fused):
    text = SEQUENCES.replace(
        "new = SequenceInsert (old, doubled)", "more = SequenceInsert (old, doubled) new = Identity (more)"
    )
    model = nk.onnx.load(parsed(text if name == "sequence" else LOOP))

    def work(steps):
        run = model if name == "sequence" else lambda x: model(steps, x[0])
        return calls_in(lambda: (nk.fuse(run) if is_fused else run)(np.ones((steps, 3), "f")))

    work(9)
    assert work(320) < 9 * work(40)


def test_first_calls_from_several_threads():
    x = random((5, 3))
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            results = pool.map(nk.onnx.load(parsed(SEQUENCES)), [x] * 8)
            assert all((y == 2 * x.T).all() for y, _ in results)


def test_sequences_that_grow_from_one_do_not_mix():
    model = nk.onnx.load(
        parsed("""g (float[1] x, float[1] y) => (float[N] a, float[N] b, float[N] c) {
        empty = SequenceEmpty ()
        one = SequenceInsert (empty, x)
        same = SequenceInsert (one, x)
        other = SequenceInsert (one, y)
        a = ConcatFromSequence <axis = 0> (same)
        b = ConcatFromSequence <axis = 0> (other)
        c = ConcatFromSequence <axis = 0> (one)
    }""")
    )
    for _ in range(2):
        assert [each.tolist() for each in model([1.0], [2.0])] == [[1, 1], [1, 2], [1]]


def test_a_loop_of_no_steps():
    y, everything = nk.onnx.load(parsed(LOOP))(0, [1.0, 2.0])
    assert y.tolist() == [1, 2] and not everything.size


@pytest.mark.parametrize("sign", [1, -1])
def test_gradients(sign):
    choice, loop, scan = (nk.onnx.load(parsed(each)) for each in (CHOICE, LOOP, SCAN))
    x, w = sign * abs(random(2, "float64")), np.array([0.7])
    check_gradients(lambda w, x: choice.apply({"w": w}, x), w, x)
    check_gradients(lambda w, x: loop.apply({"w": w}, 4, x), w, x)
    check_gradients(scan, x, random((2, 5), "float64"))


def test_what_cannot_be_traced_is_named():
    with pytest.raises(TypeError, match=r"'finding' \(NonZero\).*depends on traced values"):
        nk.vjp(nk.onnx.load(parsed(POSITIVES)), random(5))
    with pytest.raises(TypeError, match=r"'repeating' \(Loop\).*depends on traced values"):
        nk.vjp(lambda x: nk.onnx.load(parsed(WHILE))(9, x), random(5, "float64"))


def test_ctrl_c_stops_an_endless_loop():
    code = """
        import os, signal, sys, threading, onnx.parser
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = nk.onnx.load(onnx.parser.parse_model(sys.argv[1]))
        model(3, [1.0])
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model(2**62, [1.0])
        except KeyboardInterrupt:
            print("stopped", model(1, [1.0])[0])
    """
    assert run_python(code, '<ir_version: 10, opset_import: ["": 21]>' + LOOP).stdout == "stopped [2.5]\n"


def test_the_branch_not_taken_spoils_nothing():
    model = nk.onnx.load(
        parsed("""g (double[N] x, int64 i) => (double[N] y) <double zero = {0}> {
        least = ReduceMin <keepdims = 0> (x)
        is_positive = Greater (least, zero)
        y = If (is_positive) <
            then_branch = a () => (double[N] r) { roots = Sqrt (x) one = Gather (x, i) r = Add (roots, one) },
            else_branch = b () => (double[N] n) { n = Neg (x) }>
    }""")
    )
    step = nk.fuse(nk.value_and_grad(lambda x, i: model(x, i).sum()))
    value, gradient = step(np.array([-4.0, 0, 1]), np.array(7))
    assert value == 3 and gradient.tolist() == [-1, -1, -1]
    value, gradient = step(np.array([4.0, 1]), np.array(1))
    assert value == 5 and gradient.tolist() == [0.25, 2.5]


def test_an_index_out_of_range_names_its_node_in_a_fused_function():
    model = nk.onnx.load(parsed("g (float[N] x, int64 i) => (float y) { [picking] y = Gather (x, i) }"))
    with pytest.raises(IndexError, match="picking"):
        nk.fuse(lambda x, i: model(x, i))(random(3), np.array(7))
