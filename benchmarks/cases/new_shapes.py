"""Series of calls in which no shape comes twice, as with sentences, photographs and crops."""

import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from numkern.benchmarks.cases import open_models
from numkern.benchmarks.cases.downloads import MINILM, PIPER, downloaded
from numkern.benchmarks.peers import optimisers

Feeds = dict[str, Any]
Sizes = tuple[int, ...]

UNTIMED_CALLS = 4  # These come first in each round, and let a library see which sizes change.

_CACHES = tuple(f"past_{kind}{layer}" for layer in range(open_models.DECODER_LAYERS) for kind in "kv")


@dataclass(frozen=True)
class Series:
    """Calls that each have another shape. `axes` holds the sizes that each open axis may take."""

    label: str
    axes: tuple[range, ...]
    calls: int  # This counts the timed calls of one round.

    group = "new-shapes"

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}"

    def shuffled_sizes(self) -> list[Sizes]:
        """Returns every combination of sizes once, in an order that depends only on the label."""
        sizes = list(itertools.product(*self.axes))
        order = np.random.default_rng(zlib.crc32(self.label.encode())).permutation(len(sizes))
        return [sizes[i] for i in order]


@dataclass(frozen=True)
class ModelSeries(Series):
    """Calls of an ONNX model. Every round has the same inputs, and loads the model again."""

    source: Callable[[], bytes]
    feeds: Callable[[np.random.Generator, Sizes], Feeds]
    tolerance: float = 1e-4  # This is relative to the largest output.
    carried: Sequence[str] = ()  # These inputs take the previous call's outputs, from the second output on.

    def inputs(self) -> list[Feeds]:
        # A cache can only grow, so its sizes are not shuffled.
        sizes = list(itertools.product(*self.axes)) if self.carried else self.shuffled_sizes()
        rng = np.random.default_rng(0)
        return [self.feeds(rng, each) for each in sizes[: UNTIMED_CALLS + self.calls]]


@dataclass(frozen=True)
class OptimisedSeries(ModelSeries):
    """numkern's calls of a model that one of ONNX Runtime's tools has optimised, beside its calls of the original."""

    optimise: Callable[[bytes], bytes] = optimisers.extended

    group = "optimised"


@dataclass(frozen=True)
class FilterSeries(Series):
    """Calls of the `ndimage` function that the label names. Plans outlive a round, so each round has its own shapes."""

    settings: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 5e-5  # This is relative to the largest output.

    def inputs(self, rounds: int) -> list[list[Feeds]]:
        """Returns the calls of each round, on views of one larger image."""
        sizes = self.shuffled_sizes()
        count = UNTIMED_CALLS + self.calls
        if rounds * count > len(sizes):
            raise ValueError(f"{self.name} has too few shapes for so many rounds")
        rng = np.random.default_rng(0)
        image = rng.random([4 * axis[-1] for axis in self.axes], np.float32)

        def crop(shape: Sizes) -> Feeds:
            corner = rng.integers(np.subtract(image.shape, shape))
            return {"input": image[*map(slice, corner, corner + shape)]}

        return [[crop(shape) for shape in sizes[i * count : (i + 1) * count]] for i in range(rounds)]


def _phonemes(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    # These scales turn the noise off, so that the results can be compared.
    scales = np.array([0, 1, 0], np.float32)
    return {"input": rng.integers(14, 60, (1, *sizes)), "input_lengths": np.array(sizes, np.int64), "scales": scales}


def _sentence(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    ids = rng.integers(2000, 20000, (1, *sizes))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _token(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    """Returns one token with empty caches, which every call but the first replaces."""
    empty = np.zeros((1, open_models.DECODER_HEADS, 0, open_models.DECODER_HEAD_WIDTH), np.float32)
    return {"ids": rng.integers(open_models.DECODER_VOCABULARY, size=(1, 1)), **dict.fromkeys(_CACHES, empty)}


def _image(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    return {"images": rng.standard_normal((1, 3, *sizes), np.float32)}


def _strip(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    return {"strip": rng.standard_normal((1, 3, open_models.STRIP_HEIGHT, *sizes), np.float32)}


def _boxes(rng: np.random.Generator, count: int, side: float) -> np.ndarray:
    centres, halves = rng.uniform(0, side, (count, 2)), rng.uniform(side / 50, side / 6, (count, 2))
    return np.hstack([centres - halves, centres + halves]).astype(np.float32)


def _candidates(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    return {"boxes": _boxes(rng, sizes[0], 640)[None], "scores": rng.random((1, 1, *sizes), np.float32)}


@functools.cache
def _maps() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(open_models.REGION_MAPS, np.float32)


def _regions(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    return {"maps": _maps(), "regions": _boxes(rng, sizes[0], 800), "images": np.zeros(sizes, np.int64)}


CASES: list[ModelSeries | FilterSeries] = [
    # Piper magnifies rounding: ONNX Runtime's own waveforms, with and without its optimiser, differ by up to 8e-4.
    ModelSeries("piper", (range(40, 201),), 30, lambda: downloaded(*PIPER).read_bytes(), _phonemes, tolerance=1e-2),
    ModelSeries("minilm", (range(9, 91),), 78, lambda: downloaded(*MINILM).read_bytes(), _sentence),
    ModelSeries("decoder", (range(open_models.DECODER_POSITIONS),), 200, open_models.decoder, _token, carried=_CACHES),
    ModelSeries("detector", (range(256, 513, 32),) * 2, 44, open_models.detector, _image),
    ModelSeries("recogniser", (range(100, 801),), 64, open_models.recogniser, _strip),
    ModelSeries("crnn", (range(100, 801),), 64, open_models.crnn, _strip),
    ModelSeries("non_max_suppression", (range(900, 1101),), 100, open_models.suppression, _candidates, tolerance=0),
    ModelSeries("roi_align", (range(80, 121),), 35, open_models.alignment, _regions),
    FilterSeries("gaussian_filter", (range(12, 81),) * 2, 300, {"sigma": 2}),
    FilterSeries("laplace", (range(12, 81),) * 2, 300),
    FilterSeries("median_filter", (range(12, 41),) * 3, 100, {"size": 3}, tolerance=0),
]
OPTIMISED = [
    replace(OptimisedSeries(**vars(case), optimise=optimise), label=f"{case.label}-{name}")
    for case in CASES
    if case.label in ("minilm", "decoder", "detector")
    for name, optimise in (("extended", optimisers.extended), ("transformers", optimisers.for_transformers))
]
