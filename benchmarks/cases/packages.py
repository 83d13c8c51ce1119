"""Other people's packages that run on ONNX Runtime, from end to end, on inputs whose sizes change."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from numkern.benchmarks.cases.downloads import MINILM, PIPER, downloaded
from numkern.benchmarks.cases.new_shapes import UNTIMED_CALLS, Feeds, Series, Sizes
from numkern.dispatch.options import current

Call = Callable[[Feeds], Sequence[np.ndarray]]  # It returns all outputs.

_WORDS = (
    "the a of and river morning window carries quiet engine seven letters across garden yellow before travel "
    "market remember stone bright under paper winter small answer between north table light slowly"
)


@dataclass(frozen=True)
class PackageSeries(Series):
    """The label names the package. `start` loads it, and returns a function that gives its answers as arrays."""

    start: Callable[[], Call]
    feeds: Callable[[np.random.Generator, Sizes], Feeds]
    tolerance: float = 1e-4  # This is relative to the largest value of an answer.
    module: str = "onnxruntime"  # The package finds InferenceSession there.

    group = "packages"

    def inputs(self) -> list[Feeds]:
        rng = np.random.default_rng(0)
        return [self.feeds(rng, each) for each in self.shuffled_sizes()[: UNTIMED_CALLS + self.calls]]

    def started_with(self, session: type) -> Call:
        """Both runtimes take turns in one process, and a package may load a model late. So each call sets the class."""
        holder = importlib.import_module(self.module)
        opened = mock.Mock(wraps=session)
        with mock.patch.object(holder, "InferenceSession", opened):
            call = self.start()

        def patched(feeds: Feeds) -> Sequence[np.ndarray]:
            with mock.patch.object(holder, "InferenceSession", opened):
                answers = call(feeds)
            if not opened.called:
                raise ValueError(f"{self.label} does not take its InferenceSession from {self.module}")
            return answers

        return patched


def _words(rng: np.random.Generator, count: int) -> str:
    return " ".join(rng.choice(_WORDS.split(), count))


def _codes(text: str) -> np.ndarray:
    return np.array(list(map(ord, text)))


def _magika() -> Call:
    from magika import Magika

    magika = Magika()

    def identify(feeds: Feeds) -> list[np.ndarray]:
        results = magika.identify_paths(feeds["paths"].tolist())
        return [np.array([each.score for each in results]), _codes(" ".join(each.output.label for each in results))]

    return identify


def _files(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    """Returns some of NumPy's own files, which are of many kinds."""
    paths = sorted(str(path) for path in Path(np.__file__).parent.rglob("*.*") if path.suffix not in ("", ".pyc"))
    return {"paths": rng.choice([each for each in paths if Path(each).is_file()], sizes)}


def _rapidocr() -> Call:
    from rapidocr import RapidOCR

    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": current().threads}
    reader = RapidOCR(params={"Global.log_level": "error", **threads})

    def read(feeds: Feeds) -> list[np.ndarray]:
        result = reader(feeds["page"])
        return [_codes("\n".join(result.txts)), np.array(result.scores), result.boxes]

    return read


def _page(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    from PIL import Image, ImageDraw

    height, width = sizes
    page = Image.new("RGB", (width, height), "white")
    for top in range(20, height - 60, 70):
        ImageDraw.Draw(page).text((20, top), _words(rng, int(rng.integers(1, width // 120))), "black", font_size=28)
    return {"page": np.array(page)}


def _piper() -> Call:
    from piper_tts import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(downloaded(*PIPER), downloaded(PIPER[0], f"{PIPER[1]}.json"))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak(feeds: Feeds) -> list[np.ndarray]:
        chunks = voice.synthesize(feeds["text"].item(), without_noise)
        return [np.concatenate([each.audio_float_array for each in chunks])]

    return speak


def _sentence(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    return {"text": np.array(_words(rng, *sizes) + ".")}


def _fastembed() -> Call:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name, file = MINILM
    for each in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        downloaded(name, f"{each}.json")
    if name not in [each["model"] for each in TextEmbedding.list_supported_models()]:
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384, model_file=file)
    model = TextEmbedding(name, specific_model_path=str(downloaded(*MINILM).parents[1]), threads=current().threads)
    return lambda feeds: [np.stack(list(model.embed(feeds["texts"].tolist())))]


def _texts(rng: np.random.Generator, sizes: Sizes) -> Feeds:
    count, most_words = sizes
    return {"texts": np.array([_words(rng, int(rng.integers(3, most_words))) for _ in range(count)])}


CASES = [
    # ONNX Runtime's own scores are up to 2e-3 from those in float64.
    PackageSeries("magika", (range(1, 41),), 30, _magika, _files, tolerance=1e-2),
    PackageSeries(
        "rapidocr",
        (range(200, 700, 10), range(400, 1000, 10)),
        15,
        _rapidocr,
        _page,
        module="rapidocr.inference_engine.onnxruntime.main",
    ),
    PackageSeries("piper_tts", (range(3, 37),), 25, _piper, _sentence, tolerance=1e-2),
    PackageSeries("fastembed", (range(1, 17), range(8, 80)), 50, _fastembed, _texts),
]
