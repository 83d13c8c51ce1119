"""The linear models and support vector machines of `ai.onnx.ml`."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from numkern.dispatch.ops.rules import check_choice
from numkern.onnx.operators.features import Numbers, as_rows, classical, labels_of

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LEAST_PROBABILITY = 1e-7  # of a pair of classes, as in LIBSVM


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _probit(p: float) -> float:
    return statistics.NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -np.inf, 1.0: np.inf}.get(p, np.nan)


def transformed(scores: np.ndarray, how: str, dtype: type = np.float32) -> np.ndarray:
    """Applies a `post_transform` to each row."""
    check_choice("post_transform", how, TRANSFORMS)
    if how == "LOGISTIC":
        scores = _logistic(scores)
    elif how == "PROBIT":
        scores = np.vectorize(_probit, [float])(scores)
    elif how != "NONE":
        scores = np.where(scores == 0, -np.inf, scores) if how == "SOFTMAX_ZERO" else scores
        powers = np.exp(scores - scores.max(1, keepdims=True))
        scores = powers / powers.sum(1, keepdims=True)
    return scores.astype(dtype)


def for_both_classes(score: np.ndarray) -> np.ndarray:
    """Takes the one column that is the second class's margin."""
    return np.concatenate([-score, score], 1)


def _linear(x: np.ndarray, coefficients: Numbers, intercepts: Numbers) -> np.ndarray:
    rows = as_rows(x)
    return rows @ np.reshape(coefficients, (-1, rows.shape[1])).T + np.array(intercepts or 0)


@classical("LinearRegressor")
def _regress(
    x: np.ndarray, *, post_transform: str, targets: int, coefficients: Numbers = (), intercepts: Numbers = ()
) -> np.ndarray:
    scores = _linear(x, coefficients, intercepts)
    return transformed(scores.reshape(len(scores), targets), post_transform)


@classical("LinearClassifier")
def _classify(
    x: np.ndarray,
    *,
    coefficients: Numbers,
    multi_class: int,
    post_transform: str,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Numbers = (),
) -> tuple[np.ndarray, np.ndarray]:
    scores, labels = _linear(x, coefficients, intercepts), labels_of(classlabels_ints, classlabels_strings)
    if scores.shape[1] > 1:
        return labels[scores.argmax(1)], transformed(scores, post_transform)
    is_second = (scores[:, 0] > 0).astype(np.int64)
    if len(labels) != 2:
        return is_second, transformed(scores, post_transform)
    return labels[is_second], transformed(for_both_classes(scores), post_transform)


def _kernels(x: np.ndarray, support_vectors: Numbers, kind: str, parameters: Numbers) -> np.ndarray:
    """Returns a row for each sample, and a column for each support vector."""
    check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    rows = as_rows(x)
    vectors = np.reshape(support_vectors, (-1, rows.shape[1]))
    gamma, offset, degree = parameters or (0, 0, 0)
    if kind == "RBF":
        return np.exp(-gamma * np.stack([np.square(rows - each).sum(1) for each in vectors], 1))
    products = rows @ vectors.T
    if kind == "LINEAR":
        return products
    return (gamma * products + offset) ** degree if kind == "POLY" else np.tanh(gamma * products + offset)


@classical("SVMRegressor")
def _svm_regress(
    x: np.ndarray,
    *,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    coefficients: Numbers = (),
    kernel_params: Numbers = (),
    rho: Numbers = (),
    support_vectors: Numbers = (),
) -> np.ndarray:
    features = _kernels(x, support_vectors, kernel_type, kernel_params) if n_supports else x
    scores = _linear(features, coefficients, rho)
    return transformed(np.where(scores > 0, 1.0, -1.0) if one_class else scores, post_transform)


def _coupled(wins: np.ndarray) -> np.ndarray:
    """Returns the classes' probabilities, given each one's against each other: Wu, Lin and Weng's second method."""
    count = wins.shape[1]
    system = np.ones((len(wins), count + 1, count + 1))
    system[:, :count, :count] = np.eye(count) * np.square(wins).sum(1, keepdims=True) - wins * wins.mT
    system[:, count, count] = 0
    return np.linalg.solve(system, np.eye(count + 1)[count])[:, :count]


@classical("SVMClassifier")
def _svm_classify(
    x: np.ndarray,
    *,
    kernel_type: str,
    post_transform: str,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Numbers = (),
    kernel_params: Numbers = (),
    prob_a: Numbers = (),
    prob_b: Numbers = (),
    rho: Numbers = (),
    support_vectors: Numbers = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[np.ndarray, np.ndarray]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    if not sum(vectors_per_class):
        scores = _linear(x, coefficients, rho[:1])
        return labels[scores.argmax(1)], transformed(scores, post_transform)

    # Each pair of classes has a score, whose sign is a vote.
    kernels, count = _kernels(x, support_vectors, kernel_type, kernel_params), len(vectors_per_class)
    factors = np.reshape(coefficients, (count - 1, kernels.shape[1]))
    owned = [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))]
    first, second = np.triu_indices(count, 1)
    columns = [
        kernels[:, owned[i]] @ factors[j - 1, owned[i]] + kernels[:, owned[j]] @ factors[i, owned[j]]
        for i, j in zip(first, second, strict=True)
    ]
    scores = np.stack(columns, 1) + rho
    votes = (np.where(scores > 0, first, second)[..., None] == np.arange(count)).sum(1)
    if prob_a:
        wins = np.zeros((len(scores), count, count))
        wins[:, first, second] = _logistic(-(scores * prob_a + prob_b)).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        wins[:, second, first] = 1 - wins[:, first, second]
        scores = _coupled(wins)
    elif count == 2:
        scores = for_both_classes(scores)
    return labels[votes.argmax(1)], transformed(scores, post_transform)
