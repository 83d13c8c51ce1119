"""Trains a small convolutional network on scikit-learn's handwritten digits, and plots its progress."""

import argparse
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numkern as nk

Arrays = dict[str, np.ndarray]
CHANNELS = (1, 32, 32, 64)
BATCH, PEAK_RATE, MOMENTUM = 32, 0.02, 0.9


def initial_state(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    """The weights, and the running statistics of batch norm."""
    weights = {"head": np.zeros((10, CHANNELS[-1] * 4 * 4), np.float32), "bias": np.zeros(10, np.float32)}
    statistics = {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(CHANNELS)):
        weights[f"filters{i}"] = rng.standard_normal((outputs, inputs, 3, 3), np.float32) * math.sqrt(2 / (9 * inputs))
        weights[f"scale{i}"], weights[f"shift{i}"] = np.ones(outputs, np.float32), np.zeros(outputs, np.float32)
        statistics[f"mean{i}"], statistics[f"var{i}"] = np.zeros(outputs, np.float32), np.ones(outputs, np.float32)
    return weights, statistics


def network(weights: Arrays, statistics: Arrays, x: np.ndarray, training: bool) -> tuple[np.ndarray, Arrays]:
    """The logits, and in training the new statistics."""
    updated: dict[str, Any] = {}
    for i in range(len(CHANNELS) - 1):
        x = nk.conv(x, weights[f"filters{i}"], padding="same")
        norm = weights[f"scale{i}"], weights[f"shift{i}"], statistics[f"mean{i}"], statistics[f"var{i}"]
        if training:
            x, _, _, updated[f"mean{i}"], updated[f"var{i}"] = nk.batch_norm_train(x, *norm)
        else:
            x = nk.batch_norm(x, *norm)
        x = nk.relu(x)
    return nk.linear(nk.pool(x, 2).reshape(len(x), -1), weights["head"], weights["bias"]), updated


def loss_of(weights: Arrays, statistics: Arrays, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, Arrays]:
    logits, statistics = network(weights, statistics, images, training=True)
    return nk.cross_entropy(logits, labels), statistics


@nk.fuse
def step(
    weights: Arrays, velocity: Arrays, statistics: Arrays, images: np.ndarray, labels: np.ndarray, rate: float
) -> tuple[np.ndarray, Arrays, Arrays, Arrays]:
    """The forward pass, the backward pass and the update are rewritten together."""
    (loss, statistics), gradients = nk.value_and_grad(loss_of, has_aux=True)(weights, statistics, images, labels)
    velocity = {name: MOMENTUM * velocity[name] + gradients[name] for name in weights}
    return loss, {name: weights[name] - rate * velocity[name] for name in weights}, velocity, statistics


@nk.fuse
def predict(weights: Arrays, statistics: Arrays, images: np.ndarray) -> np.ndarray:
    return network(weights, statistics, images, training=False)[0]


def train(epochs: int, seed: int) -> tuple[list[float], list[float]]:
    """After each epoch, its mean loss and the accuracy on a quarter of the images, which training never sees."""
    pixels, digits = load_digits(return_X_y=True)
    images, held_out, labels, held_out_labels = train_test_split(
        (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8), digits, stratify=digits, random_state=seed
    )
    rng, batches = np.random.default_rng(seed), len(images) // BATCH
    weights, statistics = initial_state(rng)
    velocity = {name: np.zeros_like(value) for name, value in weights.items()}
    losses, accuracies = [0.0] * epochs, []
    with Progress() as progress:
        bar = progress.add_task("Compiling", total=epochs * batches)
        for epoch in range(epochs):
            rate = PEAK_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2
            for batch in rng.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
                loss, weights, velocity, statistics = step(
                    weights, velocity, statistics, images[batch], labels[batch], rate
                )
                losses[epoch] += float(loss) / batches
                progress.advance(bar)
            accuracies.append(np.mean(predict(weights, statistics, held_out).argmax(1) == held_out_labels))
            progress.update(bar, description=f"Epoch {epoch + 1}: loss {losses[epoch]:.4f}, {accuracies[-1]:.1%}")
    return losses, accuracies


def plot(losses: list[float], accuracies: list[float], path: Path) -> None:
    figure, epochs = Figure((8, 3), layout="constrained"), range(1, len(losses) + 1)
    left, right = figure.subplots(1, 2)
    left.plot(epochs, losses, marker=".")
    left.set(xlabel="Epoch", title="Training loss", yscale="log")
    right.plot(epochs, 100 * np.array(accuracies), marker=".")
    right.set(xlabel="Epoch", title="Held-out accuracy, %")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10, help="passes over the training images")
    parser.add_argument("--seed", type=int, default=0, help="for the split, the weights and the batches")
    parser.add_argument("--plot", type=Path, default=Path("digits.png"), metavar="FILE", help="where the plot goes")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")

    losses, accuracies = train(arguments.epochs, arguments.seed)
    print(f"Held-out accuracy: {accuracies[-1]:.1%}")
    try:
        plot(losses, accuracies, arguments.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {arguments.plot}: {error}")
    print(f"The plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
