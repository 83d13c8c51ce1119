"""The arithmetic of each recurrent cell, forwards and backwards, written once for every device.

A cell takes one or two *stages*. In each, some of its state is multiplied by weights, and a rule then turns those
sums into new state. Rules read and write *rows*, which consist of blocks of one value for each unit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numkern.kernels.compiler.simd import Floats, Vector, inline, load, store, tiny, where
from numkern.kernels.compiler.simd.special import sigmoid, tanh

Row = Any  # each device has its own, with its own `read` and `write`. Those below are the CPU's


class VectorRow(NamedTuple):
    data: Floats
    units: int
    used: int  # of the lanes


class Cell(NamedTuple):
    sums: Row
    old: Row  # the state that reaches the cell
    new: Row  # for the next cell in its row of the grid. In a sequence it is `old` itself
    below: Row  # for the cell in the next row
    given: Row  # the projected input, or backwards the saved gates
    written: Row  # the saved gates, or backwards their gradients. It may be `given` itself
    kept: Row  # the state that reached the cell, saved for the backward pass
    outer: Row  # y, or backwards dy


Rule = Callable[[Cell, bool], None]  # it is also told whether to save

# The blocks of a sequence's state. Backwards they hold gradients, and those of the gates follow.
C, H, MORE = range(3)
_UPDATE = HIDDEN_BIAS = C  # a GRU has no c
# Those of a grid's state. Backwards, the gradients of the gates above and before take the place of h.
_C_ABOVE, _C_BEFORE, H_ABOVE, H_BEFORE = range(4)
_GATES_ABOVE, _GATES_BEFORE = 2, 7


class Stage(NamedTuple):
    rules: range  # their places in RULES. Each is done for all cells before the next
    source: int  # the first block of the state that is multiplied
    depth: int  # in blocks
    sums: int


class Design(NamedTuple):
    gates: int
    saved: int  # the blocks of `written`
    kept: int
    forward: tuple[Stage, ...]
    backward: tuple[Stage, ...]


# Forwards, the LSTMs leave tanh(c) to a second rule: a processor overlaps short chains of instructions better.
DESIGNS = {
    "lstm": Design(4, 4, 2, (Stage(range(2), H, 1, 4),), (Stage(range(2, 3), MORE, 4, 1),)),
    "gru": Design(3, 4, 1, (Stage(range(3, 4), H, 1, 3),), (Stage(range(4, 5), MORE, 3, 1),)),
    "gru_reset_first": Design(
        3,
        3,
        2,
        (Stage(range(5, 6), H, 1, 2), Stage(range(6, 7), MORE, 1, 1)),
        (Stage(range(7, 8), MORE, 2, 1), Stage(range(8, 9), C, 1, 1)),
    ),
    "mdlstm": Design(5, 5, 4, (Stage(range(9, 11), H_ABOVE, 2, 5),), (Stage(range(11, 12), _GATES_ABOVE, 10, 1),)),
}


@inline
def read(row: VectorRow, block: int) -> Vector:
    return load(row.data + block * row.units, row.used)


@inline
def write(row: VectorRow, block: int, values: Vector) -> None:
    store(row.data + block * row.units, values, row.used)


@inline
def _faded(gradient: Vector) -> Vector:
    """One that has faded into the subnormal numbers counts as 0. It would slow down every earlier step."""
    return where(abs(gradient) < tiny(gradient), 0.0, gradient)


@inline
def _total(at: Cell, gate: int) -> Vector:
    return read(at.given, gate) + read(at.sums, gate)


@inline
def _write_two(row: Row, first: int, a: Vector, b: Vector) -> None:
    write(row, first, a)
    write(row, first + 1, b)


@inline
def _write_four(row: Row, first: int, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    _write_two(row, first, a, b)
    _write_two(row, first + 2, c, d)


@inline
def lstm(at: Cell, saving: bool) -> None:
    i, f, g, o = sigmoid(_total(at, 0)), sigmoid(_total(at, 1)), tanh(_total(at, 2)), sigmoid(_total(at, 3))
    old_c = read(at.old, C)
    if saving:
        _write_four(at.written, 0, i, f, g, o)
        _write_two(at.kept, 0, read(at.old, H), old_c)
    _write_two(at.new, C, f * old_c + i * g, o)


@inline
def lstm_output(at: Cell, saving: bool) -> None:
    h = read(at.new, H) * tanh(read(at.new, C))
    write(at.new, H, h)
    write(at.outer, 0, h)


@inline
def lstm_back(at: Cell, saving: bool) -> None:
    i, f, g, o = read(at.given, 0), read(at.given, 1), read(at.given, 2), read(at.given, 3)
    old_c = read(at.kept, 1)
    squashed = tanh(f * old_c + i * g)
    dh = read(at.outer, 0) + read(at.sums, 0) + read(at.old, H)
    dc = read(at.old, C) + dh * o * (1 - squashed * squashed)
    di, df = _faded(dc * g * (i * (1 - i))), _faded(dc * old_c * (f * (1 - f)))
    dg, do = _faded(dc * i * (1 - g * g)), _faded(dh * squashed * (o * (1 - o)))
    _write_four(at.written, 0, di, df, dg, do)
    _write_four(at.new, MORE, di, df, dg, do)
    _write_two(at.new, C, _faded(dc * f), dh * 0)  # h reaches this step through the gates alone


@inline
def _blend(at: Cell, update: Vector, candidate: Vector) -> None:
    h = candidate + update * (read(at.old, H) - candidate)
    write(at.new, H, h)
    write(at.outer, 0, h)


@inline
def _blend_back(at: Cell) -> tuple[Vector, Vector]:
    """The gradients before the update gate and the candidate."""
    z, n = read(at.given, 1), read(at.given, 2)
    dh = read(at.outer, 0) + read(at.sums, 0) + read(at.old, H)
    dz, dn = _faded(dh * (read(at.kept, 0) - n) * (z * (1 - z))), _faded(dh * (1 - z) * (1 - n * n))
    _write_two(at.written, 1, dz, dn)
    write(at.new, H, _faded(dh * z))
    return dz, dn


@inline
def gru(at: Cell, saving: bool) -> None:
    r, z, hidden = sigmoid(_total(at, 0)), sigmoid(_total(at, 1)), read(at.sums, 2) + read(at.old, HIDDEN_BIAS)
    n = tanh(read(at.given, 2) + r * hidden)
    if saving:
        _write_four(at.written, 0, r, z, n, hidden)
        write(at.kept, 0, read(at.old, H))
    _blend(at, z, n)


@inline
def gru_back(at: Cell, saving: bool) -> None:
    r, hidden = read(at.given, 0), read(at.given, 3)
    dz, dn = _blend_back(at)
    dr, d_hidden = _faded(dn * hidden * (r * (1 - r))), _faded(dn * r)
    write(at.written, 0, dr)
    write(at.written, 3, d_hidden)
    _write_two(at.new, MORE, dr, dz)
    write(at.new, MORE + 2, d_hidden)


@inline
def gru_reset(at: Cell, saving: bool) -> None:
    r, z, old_h = sigmoid(_total(at, 0)), sigmoid(_total(at, 1)), read(at.old, H)
    if saving:
        _write_two(at.written, 0, r, z)
        _write_two(at.kept, 0, old_h, r * old_h)
    write(at.new, _UPDATE, z)
    write(at.new, MORE, r * old_h)


@inline
def gru_blend(at: Cell, saving: bool) -> None:
    n = tanh(read(at.given, 2) + read(at.sums, 0))
    if saving:
        write(at.written, 2, n)
    _blend(at, read(at.old, _UPDATE), n)


@inline
def gru_blend_back(at: Cell, saving: bool) -> None:
    dz, dn = _blend_back(at)
    write(at.new, C, dn)
    write(at.new, MORE + 1, dz)


@inline
def gru_reset_back(at: Cell, saving: bool) -> None:
    r, behind_reset = read(at.given, 0), read(at.sums, 0)
    dr = _faded(behind_reset * read(at.kept, 0) * (r * (1 - r)))
    write(at.written, 0, dr)
    _write_two(at.new, H, read(at.old, H) + behind_reset * r, dr)


@inline
def mdlstm(at: Cell, saving: bool) -> None:
    i, f, share, o = sigmoid(_total(at, 0)), sigmoid(_total(at, 1)), sigmoid(_total(at, 2)), sigmoid(_total(at, 3))
    g, above, before = tanh(_total(at, 4)), read(at.old, _C_ABOVE), read(at.old, _C_BEFORE)
    if saving:
        _write_four(at.written, 0, i, f, share, o)
        write(at.written, 4, g)
        _write_four(at.kept, 0, read(at.old, H_ABOVE), read(at.old, H_BEFORE), above, before)
    c = i * g + f * (share * above + (1 - share) * before)
    write(at.below, _C_ABOVE, c)
    write(at.new, _C_BEFORE, c)
    write(at.new, H_BEFORE, o)


@inline
def mdlstm_output(at: Cell, saving: bool) -> None:
    h = read(at.new, H_BEFORE) * tanh(read(at.new, _C_BEFORE))
    write(at.below, H_ABOVE, h)
    write(at.new, H_BEFORE, h)
    write(at.outer, 0, h)


@inline
def _send_back(at: Cell, gate: int, gradient: Vector) -> None:
    gradient = _faded(gradient)
    write(at.written, gate, gradient)
    write(at.below, _GATES_ABOVE + gate, gradient)
    write(at.new, _GATES_BEFORE + gate, gradient)


@inline
def mdlstm_back(at: Cell, saving: bool) -> None:
    i, f, share, o = read(at.given, 0), read(at.given, 1), read(at.given, 2), read(at.given, 3)
    g, above, before = read(at.given, 4), read(at.kept, 2), read(at.kept, 3)
    mixed = share * above + (1 - share) * before
    squashed = tanh(i * g + f * mixed)
    dh = read(at.outer, 0) + read(at.sums, 0)
    dc = _faded(read(at.old, _C_ABOVE) + read(at.old, _C_BEFORE) + dh * o * (1 - squashed * squashed))
    _send_back(at, 0, dc * g * (i * (1 - i)))
    _send_back(at, 1, dc * mixed * (f * (1 - f)))
    _send_back(at, 2, dc * f * (above - before) * (share * (1 - share)))
    _send_back(at, 3, dh * squashed * (o * (1 - o)))
    _send_back(at, 4, dc * i * (1 - g * g))
    write(at.below, _C_ABOVE, dc * f * share)
    write(at.new, _C_BEFORE, dc * f * (1 - share))


_OF_GRUS = (gru, gru_back, gru_reset, gru_blend, gru_blend_back, gru_reset_back)
RULES = (lstm, lstm_output, lstm_back, *_OF_GRUS, mdlstm, mdlstm_output, mdlstm_back)
