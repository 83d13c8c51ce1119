"""`numkern.ndimage` on images and volumes."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from numkern.benchmarks.cases.families import Case


@dataclass(frozen=True)
class Filtering(Case):
    """`op` is a function of `ndimage`. Only `correlate` has a second array."""

    def arrays(self) -> list[Any]:
        rng, dtype = np.random.default_rng(0), np.dtype(self.dtype)
        x = rng.random(self.shapes[0]) * (1 if dtype.kind == "f" else np.iinfo(dtype).max)
        weights = [rng.random(shape) for shape in self.shapes[1:]]
        return [x.astype(dtype), *(each / each.sum() for each in weights)]

    def run_by(self, ndimage: Any, arrays: list[Any]) -> functools.partial[Any]:
        return functools.partial(getattr(ndimage, self.op), *arrays, **self.settings)


def _cases(group: str, shape: tuple[int, ...], **sizes: tuple[int, ...]) -> list[Case]:
    cases: list[Case] = []
    for name, values in sizes.items():
        op = {"correlate": name, "opening": "grey_opening", "box": "uniform_filter"}.get(name, f"{name}_filter")
        for size in values:
            shapes = (shape, (size,) * len(shape)) if name == "correlate" else (shape,)
            settings = {} if name == "correlate" else {"sigma" if name == "gaussian" else "size": size}
            for dtype in ("float32", "uint8", "uint16"):
                cases.append(Filtering(group, f"{name}-{size}-{dtype}", op, shapes, settings, dtype=dtype))
    return cases


CASES = [
    *_cases(
        "ndimage-2d",
        (2000, 2000),
        gaussian=(1, 4),
        box=(5, 21),
        correlate=(3, 7),
        maximum=(3, 15),
        median=(3, 5, 11),
        opening=(7,),
    ),
    *_cases(
        "ndimage-3d", (100, 200, 200), gaussian=(2,), box=(7,), correlate=(3,), maximum=(7,), median=(3,), opening=(5,)
    ),
]
