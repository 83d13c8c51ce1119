"""The operators on text in which `onnx.reference` departs from the specification."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern.onnx.operators.table import operator

_on_text = functools.partial(operator, is_opaque=True, takes_any_type=True)
_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}


def _parsed(text: str, dtype: np.dtype) -> Any:
    """A whole number keeps all its digits."""
    return int(text) if dtype.kind in "iu" and re.fullmatch(r"\s*[-+]?\d+\s*", text) else float(text)


def cast_text(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts numbers to strings, or strings to numbers."""
    if x.dtype.kind not in "OU":
        values = [_SPECIAL.get(text, text.removesuffix(".0")) for text in map(str, x.flat)]
    else:
        values = [text if dtype.hasobject else _parsed(text, dtype) for text in x.flat]
    return np.array(values, dtype).reshape(x.shape)


@_on_text("StringNormalizer")
def _normalize(
    x: np.ndarray, *, case_change_action: str, is_case_sensitive: int, locale: str = "", stopwords: Sequence[str] = ()
) -> np.ndarray:
    if x.shape not in ((x.size,), (1, x.size)):
        raise ValueError(f"its input has shape {x.shape}, but must be one row")
    fold = str if is_case_sensitive else str.lower
    change: Any = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}[case_change_action]
    dropped = set(map(fold, stopwords))
    return np.array([change(word) for word in x.flat if fold(word) not in dropped] or [""], object, ndmin=x.ndim)


@_on_text("RegexFullMatch")
def _full_match(x: np.ndarray, *, pattern: str = "") -> np.ndarray:
    """In RE2, whose syntax ONNX uses, classes such as that of the digits hold only ASCII."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise ValueError("its pattern has a POSIX class, which Python's re would misread")
    try:
        compiled = re.compile(pattern, re.ASCII)
    except re.error as error:
        raise ValueError(f"Python's re cannot read its pattern: {error}") from None
    return np.array([compiled.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)
