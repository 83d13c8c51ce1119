"""Activations, sums, batch norm and softmax."""

import numpy as np

from numkern.kernels.problems import BatchNorm, Epilogue, Pointwise, Prepared, Softmax, Spec, working_dtype

quietly = np.errstate(all="ignore")  # NaN and infinity are data here, as in the tuned kernels


def activate(x: np.ndarray, name: str | None, slope: float) -> np.ndarray:
    if name is None:
        return x
    if name == "relu":
        return np.where(x < 0, x * slope if slope else 0, x)
    from scipy.special import expit, ndtr

    return {
        "relu6": lambda: np.clip(x, 0, 6),
        "sigmoid": lambda: expit(x),
        "tanh": lambda: np.tanh(x),
        "gelu": lambda: x * ndtr(x),
        "silu": lambda: x * expit(x),
        "hardswish": lambda: x * (np.clip(x + 3, 0, 6) / 6),
    }[name]()


def finish(
    values: np.ndarray, epilogue: Epilogue, bias_spec: Spec | None, bias: np.ndarray | None, y: np.ndarray
) -> None:
    if epilogue.alpha != 1:
        values = epilogue.alpha * values
    if bias_spec is not None and bias is not None:
        values = values + bias_spec.view(bias)
    if epilogue.beta != 0:
        values = values + epilogue.beta * y.astype(values.dtype)
    y[...] = activate(values, epilogue.activation, epilogue.slope)


def prepare(problem: Pointwise) -> Prepared:
    @quietly
    def run(y: np.ndarray, x: np.ndarray, addend: np.ndarray | None = None) -> None:
        finish(problem.x.view(x).astype(working_dtype(y.dtype)), problem.epilogue, problem.addend, addend, y)

    return Prepared(run)


def prepare_batch_norm(problem: BatchNorm) -> Prepared:
    @quietly
    def run(y: np.ndarray, x: np.ndarray, *statistics: np.ndarray) -> None:
        scale, shift, mean, var = (each.astype(np.float64).reshape(problem.statistics_shape) for each in statistics)
        y[...] = (x - mean) * (scale / np.sqrt(var + problem.eps)) + shift

    return Prepared(run)


def prepare_softmax(problem: Softmax) -> Prepared:
    @quietly
    def run(y: np.ndarray, x: np.ndarray) -> None:
        logits = problem.x.view(x).astype(working_dtype(y.dtype))
        logits -= logits.max(-1, keepdims=True)
        total = np.exp(logits).sum(-1, keepdims=True, dtype=np.float64)
        problem.y.view(y)[...] = logits - np.log(total) if problem.log else np.exp(logits) / total

    return Prepared(run)
