"""What to write in place of something that cannot be traced."""

_UNKNOWN_SIZE = (
    "the size of its result would depend on values. Keep the whole array and a mask instead, as in "
    "np.where(mask, x, 0).sum() / mask.sum() or x = np.where(mask, 2 * x, x)"
)
_BY_NAMES = {
    "mask nonzero flatnonzero argwhere extract compress trim_zeros": _UNKNOWN_SIZE,
    "unique unique_values unique_counts": "its result's size would depend on values; np.sort and compare neighbours",
    "bincount histogram": "compare with np.arange(bins) and sum",
    "where": "choose with np.where before or after it",
    "initial": "combine that value with the result",
    "out": "use what it returns",
    "dtype casting": "convert with astype",
    "at": "for sums, np.add.at(y, ids, x) is y + (np.arange(len(y))[:, None] == ids) @ x",
    "correction": "use ddof",
    "order": "transpose it first",
    "cumprod": "use np.multiply.accumulate",
    "put put_along_axis putmask place": "assign with x[indices] = values",
    "inv solve cholesky qr svd eigh eigvalsh slogdet": "call nk.linalg's function of that name",
    "det": "use nk.linalg.slogdet",
    "convolve correlate": "use nk.conv",
    "median quantile percentile partition argpartition": "use np.sort or np.argsort",
    "nansum nanmean nanmax nanmin nanstd nanvar": "replace NaN first, with np.where(np.isnan(x), ..., x)",
    "array2string array_str array_repr": 'to see values when the function runs, write nk.debug_print("{}", x)',
}
_ADVICE = {name: advice for names, advice in _BY_NAMES.items() for name in names.split()}


def instead_of(
    name: str, otherwise: str = "write it with the functions that can, or make it a step with nk.define_op"
) -> str:
    return _ADVICE.get(name, otherwise)
