"""Trains a 2-D LSTM and a bidirectional LSTM with CTC to read strips of scikit-learn's handwritten digits."""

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
SIDE, POOL, MOST_DIGITS, WIDEST_GAP, BLANK = 8, 2, 6, 3, 10
WIDTH = MOST_DIGITS * (SIDE + WIDEST_GAP)
FILTERS, GRID_UNITS, UNITS = 16, 32, 48
BATCH, PEAK_RATE = 8, 0.004


class Strips(NamedTuple):
    images: np.ndarray  # (H, W, N, C), with zeros to the right of a short strip
    widths: np.ndarray
    labels: np.ndarray  # (N, MOST_DIGITS). Nothing says where in its strip a digit is
    digits: np.ndarray  # how many each has


def batches_of(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Iterator[Strips]:
    """Every digit once, in a random order, in strips of random lengths and with random gaps."""
    cuts = np.cumsum(rng.integers(1, MOST_DIGITS + 1, len(images)))
    strips = np.split(rng.permutation(len(images)), cuts[cuts < len(images)])
    for first in range(0, len(strips), BATCH):
        pixels, (widths, digits) = np.zeros((SIDE, WIDTH, BATCH, 1), np.float32), np.zeros((2, BATCH), int)
        batch = Strips(pixels, widths, np.zeros((BATCH, MOST_DIGITS), int), digits)
        for n, strip in enumerate(strips[first : first + BATCH]):
            line = np.hstack(
                [np.pad(image, ((0, 0), (int(rng.integers(WIDEST_GAP + 1)), 0))) for image in images[strip]]
            )
            batch.images[:, : line.shape[1], n, 0], batch.widths[n] = line, line.shape[1]
            batch.labels[n, : len(strip)], batch.digits[n] = labels[strip], len(strip)
        yield batch


def initial_weights(rng: np.random.Generator) -> Arrays:
    shapes = {
        "filters": (FILTERS, 1, 3, 3),
        "w_x": (4, 5 * GRID_UNITS, FILTERS),
        "w_h": (4, 5 * GRID_UNITS, GRID_UNITS),
        "w_v": (4, 5 * GRID_UNITS, GRID_UNITS),
        "w_ih": (2, 4 * UNITS, GRID_UNITS),
        "w_hh": (2, 4 * UNITS, UNITS),
        "head": (BLANK + 1, 2 * UNITS),
    }
    weights = {name: rng.standard_normal(shape, np.float32) / math.sqrt(shape[-1]) for name, shape in shapes.items()}
    biases = {"conv_b": (FILTERS,), "grid_b": (4, 5 * GRID_UNITS), "lstm_b": (2, 4 * UNITS), "head_b": (BLANK + 1,)}
    weights |= {name: np.zeros(shape, np.float32) for name, shape in biases.items()}
    weights["head_b"][BLANK] = 3.5  # most columns are blanks, and the LSTMs would saturate to learn that
    return weights


def network(w: Arrays, strips: Strips) -> tuple[np.ndarray, np.ndarray]:
    """The log-probabilities of the digits and the blank, as (columns, N, 11), and each strip's number of columns."""
    maps = nk.conv(strips.images, w["filters"], w["conv_b"], padding="same", activation="tanh", layout="HWNC")
    maps, lengths = nk.pool(maps, POOL, layout="HWNC"), (strips.widths + POOL - 1) // POOL
    sizes = np.stack([np.full_like(lengths, SIDE // POOL), lengths], 1)
    columns = nk.mdlstm(maps, w["w_x"], w["w_h"], w["w_v"], w["grid_b"], sizes=sizes).sum((0, 1))
    read = nk.lstm(nk.layer_norm(columns), w["w_ih"], w["w_hh"], w["lstm_b"], lengths=lengths).y
    return nk.log_softmax(nk.linear(read, w["head"], w["head_b"])), lengths


def loss_of(weights: Arrays, strips: Strips) -> np.ndarray:
    log_probs, lengths = network(weights, strips)
    return nk.ctc_loss(log_probs, strips.labels, lengths, strips.digits, blank=BLANK)


@nk.fuse(freeze=True)
def step(weights: Arrays, moments: dict[str, Any], strips: Strips, rate: float) -> tuple[Any, Arrays, dict[str, Any]]:
    """One update with Adam."""
    loss, gradients = nk.value_and_grad(loss_of)(weights, strips)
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


def edits_between(written: str, read: str) -> int:
    """Levenshtein's distance."""
    row = list(range(len(read) + 1))
    for i, digit in enumerate(written, 1):
        above, row = row, [i]
        for j, guess in enumerate(read):
            row.append(min(above[j] + (digit != guess), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def report(weights: Arrays, batches: Iterator[Strips]) -> None:
    predict, pairs = nk.fuse(lambda strips: nk.ctc_decode(*network(weights, strips), blank=BLANK), freeze=True), []
    for strips in batches:
        for labels, digits, guesses, count in zip(strips.labels, strips.digits, *predict(strips), strict=True):
            pairs.append((as_text(labels[:digits]), as_text(guesses[:count])))
    for written, read in pairs[:5]:
        print(f"{written:>{MOST_DIGITS}} reads as {read}")
    errors = sum(edits_between(*pair) for pair in pairs) / sum(len(written) for written, _ in pairs)
    print(f"Held-out accuracy: {1 - errors:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--epochs", type=int, default=25, help="passes over the training digits")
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
