"""Trains a small U-Net to find discs, squares and triangles in noisy pictures, and draws its masks."""

import argparse
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from rich.progress import Progress

import numkern as nk

Arrays = dict[str, np.ndarray]
CLASSES = {"background": "white", "disc": "tab:blue", "square": "tab:orange", "triangle": "tab:green"}
WIDTHS, GROUPS = (16, 32, 48, 64), 4
SIDE, SHAPES, BATCH, PEAK_RATE = 48, 3, 8, 0.004


def pictures(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """NHWC images, and each pixel's class. The colours are random, so only its outline tells what a shape is."""
    images, masks = np.zeros((count, SIDE, SIDE, 3), np.float32), np.zeros((count, SIDE, SIDE), int)
    images += rng.uniform(0, 0.3, (count, 1, 1, 3))
    for n, _ in np.ndindex(count, SHAPES):
        down, across = (np.indices((SIDE, SIDE)) - rng.uniform(6, SIDE - 6, (2, 1, 1))) / rng.uniform(5, 10)
        outlines = np.hypot(down, across), np.maximum(abs(down), abs(across)), np.maximum(2 * abs(across) - down, down)
        kind = rng.integers(len(outlines))
        images[n, outlines[kind] < 1], masks[n, outlines[kind] < 1] = rng.uniform(0.3, 1, 3), 1 + kind
    return images + 0.1 * rng.standard_normal(images.shape, np.float32), masks


def initial_weights(rng: np.random.Generator) -> Arrays:
    blocks = {f"down{i}": pair for i, pair in enumerate(itertools.pairwise((3, *WIDTHS)))}
    blocks |= {f"up{i}": (width + below, width) for i, (width, below) in enumerate(itertools.pairwise(WIDTHS))}
    weights = {"head": np.zeros((len(CLASSES), WIDTHS[0]), np.float32), "bias": np.zeros(len(CLASSES), np.float32)}
    for name, (first, width) in blocks.items():
        for i, inputs in enumerate((first, width)):
            weights[f"{name}.filters{i}"] = rng.standard_normal((width, inputs, 3, 3), np.float32) / math.sqrt(
                9 * inputs
            )
            weights[f"{name}.scale{i}"] = np.ones(width, np.float32)
            weights[f"{name}.shift{i}"] = np.zeros(width, np.float32)
    return weights


def block(w: Arrays, name: str, x: np.ndarray) -> np.ndarray:
    for i in range(2):
        x = nk.conv(x, w[f"{name}.filters{i}"], padding="same", layout="NHWC")
        x = nk.silu(nk.group_norm(x, GROUPS, w[f"{name}.scale{i}"], w[f"{name}.shift{i}"], layout="NHWC"))
    return x


def unet(w: Arrays, images: np.ndarray) -> np.ndarray:
    """Each pixel's logits."""
    levels = [block(w, "down0", images)]
    for i in range(1, len(WIDTHS)):
        levels.append(block(w, f"down{i}", nk.pool(levels[-1], 2, layout="NHWC")))
    x = levels.pop()
    for i, skipped in reversed(list(enumerate(levels))):
        x = block(w, f"up{i}", nk.concat([skipped, nk.resize(x, scale=2, mode="linear", layout="NHWC")], -1))
    return nk.linear(x, w["head"], w["bias"])


@nk.fuse(freeze=True)
def step(weights: Arrays, moments: Any, images: np.ndarray, masks: np.ndarray, rate: float) -> tuple[Any, Arrays, Any]:
    """One update with Adam. The rate's warm-up takes the place of its correction for the moments' start at 0."""
    loss, gradients = nk.value_and_grad(lambda w: nk.cross_entropy(unet(w, images), masks))(weights)
    moments = {
        name: (0.9 * mean + 0.1 * gradients[name], 0.99 * square + 0.01 * gradients[name] ** 2)
        for name, (mean, square) in moments.items()
    }
    weights = {name: weights[name] - rate * mean / (np.sqrt(square) + 1e-8) for name, (mean, square) in moments.items()}
    return loss, weights, moments


def train(steps: int, rng: np.random.Generator) -> Arrays:
    weights = initial_weights(rng)
    moments = {name: (np.zeros_like(value), np.zeros_like(value)) for name, value in weights.items()}
    with Progress() as progress:
        bar = progress.add_task("Compiling", total=steps)
        for done in range(steps):
            rate = PEAK_RATE * min((done + 1) / 30, 1 - done / steps)
            loss, weights, moments = step(weights, moments, *pictures(BATCH, rng), rate)
            progress.update(bar, advance=1, description=f"Loss {loss:.3f}")
    return weights


def draw(images: np.ndarray, masks: np.ndarray, found: np.ndarray, path: Path) -> None:
    figure, colours = Figure((1.5 * len(images), 4.5), layout="constrained"), ListedColormap(list(CLASSES.values()))
    rows = {"Picture": images.clip(0, 1), "Truth": masks, "U-Net": found}
    for axes, (title, row) in zip(figure.subplots(3, len(images)), rows.items(), strict=True):
        for each, picture in zip(axes, row, strict=True):
            each.imshow(picture, colours, vmin=0, vmax=len(CLASSES) - 1, interpolation="nearest")
            each.set(xticks=[], yticks=[])
        axes[0].set_ylabel(title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=600, help=f"updates, each on {BATCH} new pictures")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the pictures")
    parser.add_argument("--plot", type=Path, default=Path("masks.png"), metavar="FILE", help="where the masks go")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")

    rng = np.random.default_rng(arguments.seed)
    weights, (images, masks) = train(arguments.steps, rng), pictures(64, rng)
    found = nk.fuse(lambda images: unet(weights, images).argmax(-1))(images)
    for kind, name in enumerate(CLASSES):
        both, either = (found == kind) & (masks == kind), (found == kind) | (masks == kind)
        print(f"{name:>10}: intersection over union {both.sum() / either.sum():.1%}")
    try:
        draw(images[:8], masks[:8], found[:8], arguments.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {arguments.plot}: {error}")
    print(f"The masks are in {arguments.plot}")


if __name__ == "__main__":
    main()
