"""The part of a convolution's epilogue that the microkernel applies while the sums are still in registers."""

import math
from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides, by_value, corner, dense_pitch, in_elements
from numkern.kernels.blocks.cpu.matrix import Matrix, copy, matrix_of
from numkern.kernels.blocks.cpu.microkernel import Ending
from numkern.kernels.compiler.simd import Bytes, Floats, Table, cast, inline, lanes, routine
from numkern.kernels.conv.problem import Conv
from numkern.kernels.core.sizes import ramp
from numkern.kernels.pointwise.cpu.epilogue import changes_values, steps_of
from numkern.kernels.pointwise.cpu.output import Output, plan_output, write_box
from numkern.kernels.pointwise.problem import Epilogue
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at, table_at


class Sums(NamedTuple):
    """Of one panel of one box."""

    output: Output
    rest: Output  # what is left to do after the registers
    in_place: bool  # they may be made in y
    in_registers: bool
    floor: float
    width: int
    y: Strides  # in elements
    y_rows: Region
    rows: Table
    room: Region
    bias_room: Region


def _fits_in_registers(conv: Conv) -> bool:
    """A bias for each filter, a residual and a relu."""
    (alpha, beta, activation, _, gains), bias = conv.epilogue, conv.bias
    per_filter = bias is None or all(bias.strides[axis] == 0 or bias.shape[axis] == 1 for axis in (-5, -3, -2, -1))
    has_work = bias is not None or beta != 0 or activation is not None
    return alpha == 1 and beta in (0, 1) and not gains and per_filter and has_work


def plan_sums(conv: Conv, pixels: int, width: int, dtype: np.dtype, layout: Layout) -> Sums:
    epilogue, y, in_registers = conv.epilogue, in_elements(conv.y, dtype), _fits_in_registers(conv)
    output, clips = plan_output(conv.y, conv.bias, epilogue, pixels * width, dtype, layout), epilogue.function == "relu"
    rest = Epilogue() if clips else epilogue._replace(beta=0)
    return Sums(
        output,
        output._replace(steps=steps_of(rest, False, dtype)),
        in_place=y is not None and y.c == 1 and (epilogue.beta == 0 or in_registers),
        in_registers=in_registers,
        floor=0.0 if clips else -math.inf,
        width=width,
        y=y or Strides(0, 0, 0, 0, 0),
        y_rows=layout.table(pixels),
        rows=ramp(pixels, width),
        room=layout.floats(pixels * width),
        bias_room=layout.floats(width),
    )


class Target(NamedTuple):
    data: Floats
    rows: Table
    in_place: bool
    finishes: bool  # in registers


@inline
def begin(sums: Sums, box: Box, filters: int, bias: Bytes, y: Bytes, scratch: Floats) -> Target:
    """The caller has listed the box's `y_rows`, and has once filled `bias_room` with zeros."""
    output, in_place = sums.output, sums.in_place and filters % lanes(scratch) == 0
    finishes = sums.in_registers and (in_place or output.steps.beta == 0)
    if finishes and output.steps.has_bias:
        biases = matrix_of(floats_at(scratch, sums.bias_room), 0)
        copy(Matrix(bias, output.bias_storage, 0, output.bias.c), biases, 1, filters, scratch)
    if in_place:
        return Target(cast(y, scratch) + corner(sums.y, box), table_at(scratch, sums.y_rows), True, finishes)
    return Target(floats_at(scratch, sums.room), sums.rows, False, finishes)


@inline
def ending_of(sums: Sums, target: Target, is_first: bool, is_last: bool, scratch: Floats) -> Ending:
    """For one part of the sum."""
    accumulate = not is_first or (target.finishes and sums.output.steps.beta != 0)
    return Ending(accumulate, target.finishes and is_last, floats_at(scratch, sums.bias_room), sums.floor)


@routine
def end(sums: Sums, target: Target, box: Box, filters: int, bias: Bytes, y: Bytes, scratch: Floats) -> None:
    output = sums.rest if target.finishes else sums.output
    if not target.in_place or changes_values(output.steps):
        pitch = by_value(sums.y) if target.in_place else dense_pitch(box, sums.width)
        write_box(output, target.data, pitch, box, filters, bias, y, scratch)
