"""The trained models that some benchmarks take from Hugging Face."""

import importlib.util
from pathlib import Path

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


class Unavailable(Exception):
    """A package or a file that a benchmark needs is missing, so the benchmark is left out."""


def require(*packages: str) -> None:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise Unavailable(f"pip install {' '.join(missing)}")


def downloaded(repository: str, file: str) -> Path:
    """Returns the file's place in Hugging Face's cache. The network is used only if the file is not there yet."""
    require("huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # Its HTTP client has error classes of its own.
        raise Unavailable(f"cannot download {file} from {repository} ({type(error).__name__})") from error
