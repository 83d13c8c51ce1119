"""Trains a 2-D LSTM and a bidirectional LSTM to read strips of scikit-learn's handwritten digits."""

import argparse
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numkern as nk

Arrays = dict[str, np.ndarray]
SIDE, POOL, MOST_DIGITS, NO_DIGIT = 8, 2, 6, -100
FILTERS, GRID_UNITS, UNITS = 16, 32, 48
BATCH, PEAK_RATE = 8, 0.005


class Strips(NamedTuple):
    images: np.ndarray  # (H, W, N, C), with zeros to the right of a short strip
    digits: np.ndarray  # how many each has
    labels: np.ndarray  # (MOST_DIGITS, N)


def batches_of(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Strips]:
    """Every digit once, in a random order, in strips of random widths."""
    cuts = np.cumsum(rng.integers(1, MOST_DIGITS + 1, len(images)))
    strips = np.split(rng.permutation(len(images)), cuts[cuts < len(images)])
    for first in range(0, len(strips), BATCH):
        pixels = np.zeros((SIDE, SIDE * MOST_DIGITS, BATCH, 1), np.float32)
        batch = Strips(pixels, np.zeros(BATCH, int), np.full((MOST_DIGITS, BATCH), NO_DIGIT))
        for n, strip in enumerate(strips[first : first + BATCH]):
            batch.images[:, : SIDE * len(strip), n, 0] = np.hstack(list(images[strip]))
            batch.digits[n], batch.labels[: len(strip), n] = len(strip), labels[strip]
        yield batch


def initial_weights(rng: np.random.Generator) -> Arrays:
    shapes = {
        "filters": (FILTERS, 1, 3, 3),
        "w_x": (4, 5 * GRID_UNITS, FILTERS),
        "w_h": (4, 5 * GRID_UNITS, GRID_UNITS),
        "w_v": (4, 5 * GRID_UNITS, GRID_UNITS),
        "w_ih": (2, 4 * UNITS, GRID_UNITS),
        "w_hh": (2, 4 * UNITS, UNITS),
        "head": (10, 2 * UNITS),
    }
    weights = {name: rng.standard_normal(shape, np.float32) / math.sqrt(shape[-1]) for name, shape in shapes.items()}
    biases = {"conv_b": (FILTERS,), "grid_b": (4, 5 * GRID_UNITS), "lstm_b": (2, 4 * UNITS), "head_b": (10,)}
    return weights | {name: np.zeros(shape, np.float32) for name, shape in biases.items()}


def network(w: Arrays, strips: Strips) -> np.ndarray:
    """The logits, as (MOST_DIGITS, N, 10)."""
    maps = nk.conv(strips.images, w["filters"], w["conv_b"], padding="same", activation="tanh", layout="HWNC")
    maps = nk.pool(maps, POOL, layout="HWNC")
    side = SIDE // POOL
    sizes = np.where([True, False], side, side * strips.digits[:, None])
    columns = nk.mdlstm(maps, w["w_x"], w["w_h"], w["w_v"], w["grid_b"], sizes=sizes).sum((0, 1))
    read = nk.lstm(columns, w["w_ih"], w["w_hh"], w["lstm_b"], lengths=sizes[:, 1]).y
    return nk.linear(read.reshape(MOST_DIGITS, side, BATCH, -1).mean(1), w["head"], w["head_b"])


@nk.fuse
def step(weights: Arrays, moments: dict[str, Any], strips: Strips, rate: float) -> tuple[Any, Arrays, dict[str, Any]]:
    """One update with Adam."""
    loss, gradients = nk.value_and_grad(lambda w: nk.cross_entropy(network(w, strips), strips.labels))(weights)
    moments = {
        name: (0.9 * mean + 0.1 * gradients[name], 0.99 * square + 0.01 * gradients[name] ** 2)
        for name, (mean, square) in moments.items()
    }
    weights = {name: weights[name] - rate * mean / (np.sqrt(square) + 1e-8) for name, (mean, square) in moments.items()}
    return loss, weights, moments


def train(images: np.ndarray, labels: np.ndarray, epochs: int, rng: np.random.Generator) -> Arrays:
    weights = initial_weights(rng)
    moments = {name: (np.zeros_like(value), np.zeros_like(value)) for name, value in weights.items()}
    with Progress() as progress:
        bar = progress.add_task("Compiling", total=epochs)
        for epoch in range(epochs):
            rate, losses = PEAK_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2, []
            for strips in batches_of(images, labels, rng):
                loss, weights, moments = step(weights, moments, strips, rate)
                losses.append(loss)
            progress.update(bar, advance=1, description=f"Epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    return weights


def as_text(digits: np.ndarray) -> str:
    return "".join(map(str, digits))


def report(weights: Arrays, batches: Iterator[Strips]) -> None:
    predict, pairs = nk.fuse(lambda strips: network(weights, strips), freeze=True), []
    for strips in batches:
        guesses = predict(strips).argmax(2)
        pairs += [(strips.labels[:count, n], guesses[:count, n]) for n, count in enumerate(strips.digits) if count]
    for written, read in pairs[:5]:
        print(f"{as_text(written):>{MOST_DIGITS}} reads as {as_text(read)}")
    print(f"Held-out accuracy: {np.concatenate([written == read for written, read in pairs]).mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training digits")
    parser.add_argument("--seed", type=int, default=0, help="for the split, the weights and the strips")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or not 0 <= arguments.seed < 2**32:
        parser.error("--epochs must be at least 1, and --seed from 0 to 2**32 - 1")

    pixels, digits = load_digits(return_X_y=True)
    images, held_out, labels, held_out_labels = train_test_split(
        (pixels / 16).reshape(-1, SIDE, SIDE), digits, stratify=digits, random_state=arguments.seed
    )
    rng = np.random.default_rng(arguments.seed)
    report(train(images, labels, arguments.epochs, rng), batches_of(held_out, held_out_labels, rng))


if __name__ == "__main__":
    main()
