"""Everyday NumPy, as functions of x of shape (4, 5, 6), y of shape (5, 6) and `IDS`."""

import numpy as np
import scipy.special

IDS = np.array([[3, 0, -1], [3, 3, 2]])
KNOWN_MASK = np.arange(30).reshape(5, 6) % 3 == 0


def slices_assigned(x, y, i):
    z = x * 2
    z[1, ::2] = y[:3]
    z[:, 0] += y[1]
    z[::-1, :, -1] *= 3
    z[2:] = z[:2]
    return z


def views_follow_writes(x, y, i):
    z = x + 1
    row, turned = z[0], z.transpose(2, 0, 1)
    turned[1] = 7
    row -= y
    return z, row, turned


def rows_filled(x, y, i):
    z, w = np.empty_like(x), np.zeros((4, 6), x.dtype, like=x)
    for n, each in enumerate(x):
        z[n] = each * y
        w[n] = w[n - 1] + each[0]
    return z, w


def assigned_by_arrays(x, y, i):
    z = x.copy()
    z[i[0, :2], 1] = y[:2]
    z[z > 1] = 1
    z[[2, 2], 0] = y[3:]
    z[:, KNOWN_MASK] += 1
    return z


EVERYDAY = {
    "rows": lambda x, y, i: (x[i], y[[0, 0, 4]], x[i[0, 0]], x[:, i], x[..., i[1]], x[None, i, 1:]),
    "several_axes": lambda x, y, i: (x[i, i], x[i, :, i[0]], x[:, i, 2], x[1, :, i], y[np.arange(2), i[:, 0]]),
    "known_mask": lambda x, y, i: (x[:, KNOWN_MASK], y[KNOWN_MASK[:, 0]]),
    "take": lambda x, y, i: (np.take(x, i, 1), y.take(i), x.take(i * 9, 2, mode="wrap"), y.take(i * 2, 0, mode="clip")),
    "take_along_axis": lambda x, y, i: np.take_along_axis(y[:2], i, 1),
    **{f.__name__: f for f in (slices_assigned, views_follow_writes, rows_filled, assigned_by_arrays)},
    "extremes": lambda x, y, i: (x.max(), np.min(x, (0, 2), keepdims=True), x.argmax(), np.argmin(x, 1, keepdims=True)),
    "spread": lambda x, y, i: (x.var(), np.std(x, 1, ddof=1)),
    "prod": lambda x, y, i: (x.prod(0), np.prod(y[:2, :2]), x.cumsum(1), np.cumsum(y)),
    "truths": lambda x, y, i: ((x > 2).any(), np.all(x > -1, 1), x.any(0), np.count_nonzero(x > 0, 2)),
    "norms": lambda x, y, i: (
        [np.linalg.norm(y, order, 1, True) for order in (None, 1, 3, np.inf)] + [np.linalg.norm(x)]
    ),
    "matrix_norms": lambda x, y, i: [np.linalg.norm(x.astype(float), each, (1, 2)) for each in ("fro", "nuc", 1, 2)],
    "reduce": lambda x, y, i: [each.reduce(x, 1) for each in (np.add, np.maximum, np.subtract, np.logical_or)],
    "logaddexp": lambda x, y, i: (np.logaddexp.reduce(x, 1), np.maximum.accumulate(y), np.add.outer(y[0], y[:, 0])),
    "stacks": lambda x, y, i: (np.stack([x[0], y], -1), np.hstack([y, x[1]]), np.vstack([y[0], y]), np.hstack([*y])),
    "integers_joined": lambda x, y, i: (np.concatenate([i, i + 1], 1), np.concatenate([x, y], None), np.stack([*i])),
    "split": lambda x, y, i: (*np.split(x, 2, -1), *np.split(y, [1, 1, 9]), *np.array_split(y, 3)),
    "repeat": lambda x, y, i: (np.repeat(x, 2, 1), y.repeat([0, 1, 2, 1, 3], 0), y.repeat(2), np.tile(y, (2, 1, 3))),
    "roll": lambda x, y, i: (np.roll(x, 7), np.roll(x, (1, -8), (0, 2)), np.flip(x), np.flip(x, 1), np.fliplr(y)),
    "triangles": lambda x, y, i: (np.tril(x), np.triu(x, 2), np.tril(y, -9), np.diag(y[0], -1), np.diag(y)),
    "diagonals": lambda x, y, i: (np.diagonal(x), x.diagonal(-1, 2, 1), y.diagonal(9), np.trace(x, 1, 1, 2), y.trace()),
    "einsum": lambda x, y, i: [np.einsum(each, x, y) for each in ("bij,kj->bik", "...ij,ij", "bij,kl->lb", "bij,ij->")],
    "einsum_alone": lambda x, y, i: (np.einsum("ii->i", y[:, :5]), np.einsum("bji", x), np.einsum("ab,cb,cd", y, y, y)),
    "dot": lambda x, y, i: (np.dot(x, y.T), y.dot(y[0]), np.dot(y[0], y[1]), np.dot(y, x.mT), np.inner(x, y)),
    "tensordot": lambda x, y, i: (
        np.tensordot(x, y),
        np.tensordot(x, y, (1, 0)),
        np.outer(y, x[0, 0]),
        np.vecdot(x, y),
    ),
    "round": lambda x, y, i: (np.round(x), x.round(1), np.round(x * 20, -1)),
    "sort": lambda x, y, i: (np.sort(x), np.sort(x, None), np.sort(y, 0), np.argsort(x, 1, kind="stable")),
    "diff": lambda x, y, i: (np.diff(x), np.diff(x, 2, 0), np.diff(x, axis=0, prepend=y[None])),
    "nan_to_num": lambda x, y, i: np.nan_to_num(np.where(x > 1, np.nan, np.where(x < -1, -np.inf, x)), neginf=-5),
    "full_like": lambda x, y, i: (np.full_like(x, 3) * x, np.full_like(y, y[0, 0]), np.full_like(i, 2.5) + i),
    "shifts": lambda x, y, i: (i << 3, i >> 1, 1 << abs(i), x * 2),
    "special": lambda x, y, i: (scipy.special.erf(x), scipy.special.expit(y)),
}
FOR_FLOATS = {"logaddexp", "special"}
