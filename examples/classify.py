"""Names what a photograph shows, with a pretrained ResNet that runs on numkern alone."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import numkern as nk

Weights = dict[str, np.ndarray]


def conv_norm(x: np.ndarray, weights: Weights, conv: str, norm: str, stride: int = 1) -> np.ndarray:
    w = weights[f"{conv}.weight"]
    y = nk.conv(x, w, stride=stride, padding=w.shape[-1] // 2, layout="NHWC")
    scale, shift, mean, var = (weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
    return nk.batch_norm(y, scale, shift, mean, var, layout="NHWC")


def residual_block(x: np.ndarray, weights: Weights, name: str, stride: int) -> np.ndarray:
    """Two 3x3 convolutions, or in the deeper ResNets a 3x3 between two 1x1. The first 3x3 takes the stride."""
    *inner, last = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
    y = x
    for i, step in enumerate(inner, 1):
        y = nk.relu(conv_norm(y, weights, f"{name}.conv{i}", f"{name}.bn{i}", step))
    y = conv_norm(y, weights, f"{name}.conv{len(inner) + 1}", f"{name}.bn{len(inner) + 1}", last)
    if f"{name}.downsample.0.weight" in weights:
        x = conv_norm(x, weights, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return nk.relu(nk.add(x, y))


def resnet(images: np.ndarray, weights: Weights) -> np.ndarray:
    """The logits of a batch of NHWC images."""
    x = nk.relu(conv_norm(images, weights, "conv1", "bn1", stride=2))
    x = nk.pool(x, 3, stride=2, padding=1, layout="NHWC")
    for layer in range(1, 5):
        block = 0
        while f"layer{layer}.{block}.conv1.weight" in weights:
            x = residual_block(x, weights, f"layer{layer}.{block}", stride=2 if layer > 1 and block == 0 else 1)
            block += 1
    return nk.linear(nk.global_pool(x, layout="NHWC"), weights["fc.weight"], weights["fc.bias"])


def classifier(weights: Weights) -> Callable[[np.ndarray], np.ndarray]:
    """Fused, each convolution is one step with its batch norm, residual and relu, on weights that are packed once."""
    return nk.fuse(lambda images: nk.softmax(resnet(images, weights)), freeze=True)


def read_photo(path: Path | None) -> Image.Image:
    if path is None:
        return Image.fromarray(skimage.data.cat())
    photo = ImageOps.exif_transpose(Image.open(path))
    if photo.mode.startswith("I;16"):  # Pillow would clip 16-bit values, not scale them
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return photo.convert("RGB")


def as_batch(photo: Image.Image, recipe: dict[str, Any]) -> np.ndarray:
    """Crop, scale and normalise a photograph as the model's configuration says."""
    side = min(photo.size) * recipe["crop_pct"]
    left, top = (photo.width - side) / 2, (photo.height - side) / 2
    pixels = photo.resize(recipe["input_size"][1:], Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return ((np.asarray(pixels) / 255 - recipe["mean"]) / recipe["std"]).astype(np.float32)[None]


def read_config(repository: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_text(encoding="utf-8"))


def load_model(model: str) -> tuple[Weights, dict[str, Any]]:
    repository = f"timm/{model}.a1_in1k"
    return load_file(hf_hub_download(repository, "model.safetensors")), read_config(repository)["pretrained_cfg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, metavar="PHOTO", help="the default is scikit-image's cat")
    parser.add_argument("--model", choices=["resnet18", "resnet50"], default="resnet18")
    arguments = parser.parse_args()
    try:
        photo = read_photo(arguments.photo)
    except OSError as error:
        sys.exit(f"Cannot read {arguments.photo} as a photograph: {error}")
    try:
        weights, recipe = load_model(arguments.model)
        class_names = read_config("microsoft/resnet-50")["id2label"]
    except OSError as error:
        sys.exit(f"Cannot download {arguments.model} from Hugging Face: {error}")

    probabilities = classifier(weights)(as_batch(photo, recipe))[0]
    for label in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[label]:6.1%}  {label:3}  {class_names[str(label)]}")


if __name__ == "__main__":
    main()
