"""The transforms of Winograd's F(4x4, 3x3), on vectors of channels.

A 4x4 tile of outputs is `Aᵀ[(Bᵀ d B) * (G g Gᵀ)]A`: the input transform of 6x6 inputs d, times the filter transform
of 3x3 weights g, through the output transform. That takes 36 products in place of 144.
The interpolation points are 0, ±A, ±B and infinity. In float32 these A and B have a quarter of the error of the
usual 1 and 2, and all their powers are still exact. The weight gradient is the transpose:
`Gᵀ[(Bᵀ d B) * (A dy Aᵀ)]G`.
"""

from numkern.kernels.compiler.simd import Floats, Vector, inline, lanes, load, store

TILE = 4
SIDE = 6
PLANES = SIDE * SIDE

_A, _B = 0.75, 1.5
_AA, _BB = _A * _A, _B * _B
_AABB, _AA_BB, _AAA, _BBB = _AA * _BB, _AA + _BB, _AA * _A, _BB * _B
_AT_ZERO, _AT_A, _AT_B = 1 / _AABB, 1 / (2 * _AA * (_AA - _BB)), 1 / (2 * _BB * (_BB - _AA))
_ODD_AT_A, _ODD_AT_B = _A * _AT_A, _B * _AT_B
# A row of a filter is transformed by taking it as a polynomial at each point, times a gain.
POINTS, END_GAINS = ((_A, _AT_A), (_B, _AT_B)), (_AT_ZERO, 1.0)

Three = tuple[Vector, Vector, Vector]
Four = tuple[Vector, Vector, Vector, Vector]
Six = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


@inline
def _input_transform(d: Six) -> Six:
    even_a, odd_a = d[4] - _BB * d[2], d[3] - _BB * d[1]
    even_b, odd_b = d[4] - _AA * d[2], d[3] - _AA * d[1]
    first, last = d[4] - _AA_BB * d[2] + _AABB * d[0], d[5] - _AA_BB * d[3] + _AABB * d[1]
    return first, even_a + _A * odd_a, even_a - _A * odd_a, even_b + _B * odd_b, even_b - _B * odd_b, last


@inline
def _filter_transform(g: Three) -> Six:
    even_a, even_b = _AT_A * (g[0] + _AA * g[2]), _AT_B * (g[0] + _BB * g[2])
    odd_a, odd_b = _ODD_AT_A * g[1], _ODD_AT_B * g[1]
    return _AT_ZERO * g[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[2]


@inline
def _output_transform(m: Six) -> Four:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        _A * odd_a + _B * odd_b,
        _AA * even_a + _BB * even_b,
        m[5] + _AAA * odd_a + _BBB * odd_b,
    )


@inline
def _output_transpose(y: Four) -> Six:
    """The transpose of `_output_transform`."""
    even_a = y[0] + _AA * y[2]
    odd_a = _A * y[1] + _AAA * y[3]
    even_b = y[0] + _BB * y[2]
    odd_b = _B * y[1] + _BBB * y[3]
    return y[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, y[3]


@inline
def _filter_transpose(m: Six) -> Three:
    """The transpose of `_filter_transform`."""
    even_a, even_b = _AT_A * (m[1] + m[2]), _AT_B * (m[3] + m[4])
    middle = _ODD_AT_A * (m[1] - m[2]) + _ODD_AT_B * (m[3] - m[4])
    return _AT_ZERO * m[0] + even_a + even_b, middle, m[5] + _AA * even_a + _BB * even_b


@inline
def _load_four(source: Floats, step: int) -> Four:
    return load(source), load(source + step), load(source + 2 * step), load(source + 3 * step)


@inline
def _store_three(target: Floats, step: int, v: Three) -> None:
    store(target, v[0])
    store(target + step, v[1])
    store(target + 2 * step, v[2])


@inline
def _load_three(source: Floats, step: int) -> Three:
    return load(source), load(source + step), load(source + 2 * step)


@inline
def _load_six(source: Floats, step: int) -> Six:
    return _load_three(source, step) + _load_three(source + 3 * step, step)


@inline
def _store_four(target: Floats, step: int, v: Four) -> Vector:
    store(target, v[0])
    store(target + step, v[1])
    store(target + 2 * step, v[2])
    store(target + 3 * step, v[3])
    return (v[0] + v[1]) + (v[2] + v[3])


@inline
def _store_six(target: Floats, step: int, v: Six) -> None:
    _store_four(target, step, (v[0], v[1], v[2], v[3]))
    store(target + 4 * step, v[4])
    store(target + 5 * step, v[5])


@inline
def transform_input(x: Floats, down: int, across: int, planes: Floats, step: int) -> None:
    """Transform 6x6 input pixels into 36 vectors, `step` apart."""
    a = _input_transform(_load_six(x, down))
    b = _input_transform(_load_six(x + across, down))
    c = _input_transform(_load_six(x + 2 * across, down))
    x += 3 * across
    d = _input_transform(_load_six(x, down))
    e = _input_transform(_load_six(x + across, down))
    f = _input_transform(_load_six(x + 2 * across, down))
    _store_six(planes, step, _input_transform((a[0], b[0], c[0], d[0], e[0], f[0])))
    _store_six(planes + 6 * step, step, _input_transform((a[1], b[1], c[1], d[1], e[1], f[1])))
    _store_six(planes + 12 * step, step, _input_transform((a[2], b[2], c[2], d[2], e[2], f[2])))
    _store_six(planes + 18 * step, step, _input_transform((a[3], b[3], c[3], d[3], e[3], f[3])))
    _store_six(planes + 24 * step, step, _input_transform((a[4], b[4], c[4], d[4], e[4], f[4])))
    _store_six(planes + 30 * step, step, _input_transform((a[5], b[5], c[5], d[5], e[5], f[5])))


@inline
def transform_filter(w: Floats, down: int, across: int, planes: Floats, step: int) -> None:
    """Transform 3x3 weights into 36 vectors, `step` apart."""
    a = _filter_transform(_load_three(w, down))
    b = _filter_transform(_load_three(w + across, down))
    c = _filter_transform(_load_three(w + 2 * across, down))
    _store_six(planes, step, _filter_transform((a[0], b[0], c[0])))
    _store_six(planes + 6 * step, step, _filter_transform((a[1], b[1], c[1])))
    _store_six(planes + 12 * step, step, _filter_transform((a[2], b[2], c[2])))
    _store_six(planes + 18 * step, step, _filter_transform((a[3], b[3], c[3])))
    _store_six(planes + 24 * step, step, _filter_transform((a[4], b[4], c[4])))
    _store_six(planes + 30 * step, step, _filter_transform((a[5], b[5], c[5])))


@inline
def transform_filter_columns(w: Floats, down: int, across: int, rows: Floats, step: int) -> None:
    """Transform only the columns of 3x3 weights, into 6 rows of 3 vectors. The rows are `step` apart."""
    _store_six(rows, step, _filter_transform(_load_three(w, down)))
    _store_six(rows + lanes(rows), step, _filter_transform(_load_three(w + across, down)))
    _store_six(rows + 2 * lanes(rows), step, _filter_transform(_load_three(w + 2 * across, down)))


@inline
def transform_output(planes: Floats, step: int, y: Floats, down: int, across: int) -> Vector:
    """Transform 36 vectors, `step` apart, into 4x4 output pixels. Return their sum, finite only if they are."""
    row = SIDE * step
    a = _output_transform(_load_six(planes, row))
    b = _output_transform(_load_six(planes + step, row))
    c = _output_transform(_load_six(planes + 2 * step, row))
    planes += 3 * step
    d = _output_transform(_load_six(planes, row))
    e = _output_transform(_load_six(planes + step, row))
    f = _output_transform(_load_six(planes + 2 * step, row))
    return (
        _store_four(y, across, _output_transform((a[0], b[0], c[0], d[0], e[0], f[0])))
        + _store_four(y + down, across, _output_transform((a[1], b[1], c[1], d[1], e[1], f[1])))
        + _store_four(y + 2 * down, across, _output_transform((a[2], b[2], c[2], d[2], e[2], f[2])))
        + _store_four(y + 3 * down, across, _output_transform((a[3], b[3], c[3], d[3], e[3], f[3])))
    )


@inline
def transform_output_grad(dy: Floats, down: int, across: int, planes: Floats, step: int) -> None:
    """Transform 4x4 output gradients into 36 vectors, `step` apart."""
    a, b = _output_transpose(_load_four(dy, down)), _output_transpose(_load_four(dy + across, down))
    c, d = _output_transpose(_load_four(dy + 2 * across, down)), _output_transpose(_load_four(dy + 3 * across, down))
    _store_six(planes, step, _output_transpose((a[0], b[0], c[0], d[0])))
    _store_six(planes + 6 * step, step, _output_transpose((a[1], b[1], c[1], d[1])))
    _store_six(planes + 12 * step, step, _output_transpose((a[2], b[2], c[2], d[2])))
    _store_six(planes + 18 * step, step, _output_transpose((a[3], b[3], c[3], d[3])))
    _store_six(planes + 24 * step, step, _output_transpose((a[4], b[4], c[4], d[4])))
    _store_six(planes + 30 * step, step, _output_transpose((a[5], b[5], c[5], d[5])))


@inline
def transform_filter_grad(planes: Floats, step: int, dw: Floats, down: int, across: int) -> None:
    """Transform 36 vectors, `step` apart, into the gradients of 3x3 weights."""
    row = SIDE * step
    a, b = _filter_transpose(_load_six(planes, row)), _filter_transpose(_load_six(planes + step, row))
    c, d = _filter_transpose(_load_six(planes + 2 * step, row)), _filter_transpose(_load_six(planes + 3 * step, row))
    e, f = _filter_transpose(_load_six(planes + 4 * step, row)), _filter_transpose(_load_six(planes + 5 * step, row))
    _store_three(dw, across, _filter_transpose((a[0], b[0], c[0], d[0], e[0], f[0])))
    _store_three(dw + down, across, _filter_transpose((a[1], b[1], c[1], d[1], e[1], f[1])))
    _store_three(dw + 2 * down, across, _filter_transpose((a[2], b[2], c[2], d[2], e[2], f[2])))
