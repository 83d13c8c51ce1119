"""Writes a box of results into the output array, through the epilogue."""

from typing import NamedTuple

import numpy as np

from numkern.kernels.blocks.cpu.boxes import Box, Strides, corner
from numkern.kernels.blocks.cpu.matrix import Matrix, matrix_of, storage_of
from numkern.kernels.compiler.simd import NATIVE, Bytes, Floats, routine
from numkern.kernels.core.specs import Spec
from numkern.kernels.pointwise.cpu.epilogue import SPARE_BLOCKS, Steps, finish, steps_of
from numkern.kernels.pointwise.problem import Epilogue
from numkern.kernels.runtime.cpu.scratch import Layout, Region, floats_at


class Output(NamedTuple):
    steps: Steps
    storage: int
    y: Strides
    bias_storage: int
    bias: Strides
    spare: Region


def plan_output(y: Spec, bias: Spec | None, epilogue: Epilogue, values: int, dtype: np.dtype, layout: Layout) -> Output:
    """For boxes of up to that many values."""
    return Output(
        steps_of(epilogue, bias is not None, dtype),
        storage_of(y.dtype, dtype),
        Strides(*y.strides[-5:]),
        storage_of(bias.dtype, dtype) if bias else NATIVE,
        Strides(*bias.strides[-5:]) if bias else Strides(0, 0, 0, 0, 0),
        layout.floats(SPARE_BLOCKS * values),
    )


@routine
def write_box(
    output: Output, values: Floats, pitch: Strides, box: Box, channels: int, bias: Bytes, y: Bytes, scratch: Floats
) -> None:
    """`values` holds the box with its channels last. `bias` and `y` point to the first of those channels."""
    to, add, width = output.y, output.bias, box.w.length
    rows_join = pitch.h == width * pitch.w and to.h == width * to.w and add.h == width * add.w
    rows_at_once = box.h.length if rows_join else 1
    y, bias = y + corner(to, box), bias + corner(add, box)
    for n in range(box.n.length):
        for d in range(box.d.length):
            for h in range(0, box.h.length, rows_at_once):
                finish(
                    output.steps,
                    matrix_of(values + (n * pitch.n + d * pitch.d + h * pitch.h), pitch.w),
                    Matrix(bias + (n * add.n + d * add.d + h * add.h), output.bias_storage, add.w, add.c),
                    Matrix(y + (n * to.n + d * to.d + h * to.h), output.storage, to.w, to.c),
                    rows_at_once * width,
                    channels,
                    floats_at(scratch, output.spare),
                )


@routine
def write_planes(
    output: Output, values: Floats, pitch: Strides, box: Box, channels: int, bias: Bytes, y: Bytes, scratch: Floats
) -> None:
    """The same for `values` that keep each channel's rows together."""
    to, add, spare = output.y, output.bias, floats_at(scratch, output.spare)
    y, bias = y + corner(to, box), bias + corner(add, box)
    for n in range(box.n.length):
        for c in range(channels):
            for d in range(box.d.length):
                finish(
                    output.steps,
                    matrix_of(values + (n * pitch.n + c * pitch.c + d * pitch.d), pitch.h),
                    Matrix(bias + (n * add.n + c * add.c + d * add.d), output.bias_storage, add.h, add.w),
                    Matrix(y + (n * to.n + c * to.c + d * to.d), output.storage, to.h, to.w),
                    box.h.length,
                    box.w.length,
                    spare,
                )
