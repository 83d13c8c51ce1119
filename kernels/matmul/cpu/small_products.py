"""Stacks of products too small for a register tile, with one product in each lane as in the linear algebra."""

import numpy as np

from numkern.kernels.compiler.simd import Floats, Vector, inline, splat
from numkern.kernels.conv.complex_parts import part_of
from numkern.kernels.core.specs import Prepared, Spec, working_dtype
from numkern.kernels.linalg import cpu as linalg
from numkern.kernels.linalg.failures import FINE
from numkern.kernels.linalg.lines import add_products, fill
from numkern.kernels.linalg.problem import Matrices
from numkern.kernels.linalg.views import Block, all_of, row, transposed
from numkern.kernels.linalg.work import Work, block_at
from numkern.kernels.matmul.problem import Gemm
from numkern.kernels.pointwise.cpu import pointwise
from numkern.kernels.pointwise.problem import Epilogue, Pointwise


@inline
def _product(work: Work, memory: Floats) -> Vector:
    a, b, x = block_at(memory, work.a), block_at(memory, work.b), block_at(memory, work.x)
    if x.rows > x.columns:
        a, b, x = transposed(b), transposed(a), transposed(x)
    fill(all_of(x), 0.0)
    for i in range(x.rows):
        add_products(row(x, i), 1.0, row(a, i), b)
    return splat(FINE, memory)


@inline
def _parts(pairs: Block) -> tuple[Block, Block]:
    """The real and the imaginary one, of a matrix in which they alternate."""
    real = Block(pairs.data, pairs.rows, pairs.columns // 2, pairs.down, 2 * pairs.across)
    return real, Block(pairs.data + pairs.across, real.rows, real.columns, real.down, real.across)


@inline
def _complex_product(work: Work, memory: Floats) -> Vector:
    a, b, x = _parts(block_at(memory, work.a)), _parts(block_at(memory, work.b)), _parts(block_at(memory, work.x))
    fill(all_of(block_at(memory, work.x)), 0.0)
    for i in range(x[0].rows):
        add_products(row(x[0], i), 1.0, row(a[0], i), b[0])
        add_products(row(x[0], i), -1.0, row(a[1], i), b[1])
        add_products(row(x[1], i), 1.0, row(a[0], i), b[1])
        add_products(row(x[1], i), 1.0, row(a[1], i), b[0])
    return splat(FINE, memory)


_KERNEL, _COMPLEX_KERNEL = (linalg.kernel_for(each, __name__) for each in (_product, _complex_product))


def unfit(gemm: Gemm) -> str | None:
    """The reason why `prepare` cannot take the product, if there is one."""
    if gemm.y.dtype.kind != "c":
        return None
    if gemm.bias or gemm.epilogue != Epilogue():
        return "takes a complex product only with no epilogue"
    arrays = gemm.a, gemm.b, gemm.y
    has_rows = all(x.dtype.kind == "c" and (x.shape[-1] == 1 or x.strides[-1] == x.dtype.itemsize) for x in arrays)
    return None if has_rows else "takes a complex product only of complex matrices with contiguous rows"


def _as_pairs(matrices: Spec) -> Spec:
    real = part_of(matrices).dtype
    return Spec((*matrices.shape[:-1], 2 * matrices.shape[-1]), (*matrices.strides[:-1], real.itemsize), real)


def prepare(gemm: Gemm, threads: int) -> Prepared:
    if gemm.y.dtype.kind == "c":
        left, right, result = map(_as_pairs, (gemm.a, gemm.b, gemm.y))
        pairs = Matrices("gemm", result.dtype, ("x",), False, left, result, right, check_finite=False)
        product = linalg.job_for(_COMPLEX_KERNEL, pairs, threads)
        return Prepared(lambda y, a, b, bias: product(a, b, y), product.nbytes)
    is_plain = gemm.bias is None and gemm.epilogue == Epilogue()
    sums = gemm.y if is_plain else Spec.dense(gemm.y.shape, working_dtype(gemm.y.dtype))
    problem = Matrices("gemm", gemm.y.dtype, ("x",), False, gemm.a, sums, gemm.b, check_finite=False)
    job = linalg.job_for(_KERNEL, problem, threads)
    if is_plain:
        return Prepared(lambda y, a, b, bias: job(a, b, y), job.nbytes)
    finish = pointwise.prepare(Pointwise(sums, gemm.bias, gemm.y, gemm.epilogue), threads)

    def run(y: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> None:
        job(a, b, products := sums.empty())
        finish.run(y, products, bias)

    return Prepared(run, job.nbytes + finish.nbytes)
