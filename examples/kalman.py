"""Filters many tracks at once with a Kalman filter, and times the same code on numkern and on NumPy."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

import numkern as nk

# A state is a position and a velocity in the plane, and a sensor sees the position.
MOTION = np.eye(4) + np.eye(4, k=2)
KICKS = 0.1 * np.array([[0.5, 0], [0, 0.5], [1, 0], [0, 1]])  # what a random acceleration does in one step
FIRST_SPREAD = np.array([10.0, 10, 1, 1])


class Library(NamedTuple):
    matmul: Callable[..., np.ndarray]
    linalg: Any


class Tracks(NamedTuple):
    positions: np.ndarray  # (steps, tracks, 2)
    seen: np.ndarray
    noise: np.ndarray  # (tracks, 2, 2): each track has a sensor of its own, so no two filters share their matrices


class Estimates(NamedTuple):
    positions: np.ndarray
    log_likelihood: np.ndarray  # of each track


LIBRARIES = {"numkern": Library(nk.gemm, nk.linalg), "NumPy": Library(np.matmul, np.linalg)}


def simulate(count: int, steps: int, seed: int) -> Tracks:
    rng = np.random.default_rng(seed)
    blur = rng.uniform(0.5, 2, (count, 1, 1)) * np.eye(2) + rng.uniform(-0.3, 0.3, (count, 2, 2))
    states, positions = FIRST_SPREAD * rng.standard_normal((count, 4)), np.empty((steps, count, 2))
    for step in range(steps):
        states = states @ MOTION.T + rng.standard_normal((count, 2)) @ KICKS.T
        positions[step] = states[:, :2]
    seen = positions + np.einsum("tij,stj->sti", blur, rng.standard_normal(positions.shape))
    return Tracks(positions, seen, blur @ blur.mT)


def kalman_filter(library: Library, seen: np.ndarray, noise: np.ndarray) -> Estimates:
    (matmul, linalg), count = library, len(noise)
    mean, covariance = np.zeros((count, 4, 1)), np.tile(np.diag(FIRST_SPREAD**2), (count, 1, 1))
    positions, log_likelihood = np.empty_like(seen), np.zeros(count)
    for step, measurement in enumerate(seen):
        mean = matmul(MOTION, mean)
        covariance = matmul(matmul(MOTION, covariance), MOTION.T) + KICKS @ KICKS.T

        surprise, spread = measurement[..., None] - mean[:, :2], covariance[:, :2, :2] + noise
        gain = linalg.solve(spread, covariance[:, :2]).mT
        mean += matmul(gain, surprise)
        covariance -= matmul(gain, covariance[:, :2])

        distance = matmul(surprise.mT, linalg.solve(spread, surprise))[:, 0, 0]
        log_likelihood -= 0.5 * (distance + linalg.slogdet(spread).logabsdet) + math.log(2 * math.pi)
        positions[step] = mean[:, :2, 0]
    return Estimates(positions, log_likelihood)


def timed(library: Library, tracks: Tracks) -> tuple[Estimates, float]:
    kalman_filter(library, tracks.seen[:1], tracks.noise)  # kernels compile on first use
    start = time.perf_counter()
    estimates = kalman_filter(library, tracks.seen, tracks.noise)
    return estimates, time.perf_counter() - start


def error_by_step(positions: np.ndarray, tracks: Tracks) -> np.ndarray:
    return np.sqrt(((positions - tracks.positions) ** 2).sum(-1).mean(-1))


def plot(tracks: Tracks, estimates: Estimates, seconds: dict[str, float], path: Path) -> None:
    figure = Figure((12, 4), layout="constrained")
    paths, errors, times = figure.subplots(1, 3)
    for track in range(min(4, len(tracks.noise))):
        paths.plot(*tracks.seen[:, track].T, ".", color=f"C{track}", alpha=0.4)
        paths.plot(*tracks.positions[:, track].T, color="black", linewidth=0.7)
        paths.plot(*estimates.positions[:, track].T, color=f"C{track}")
    paths.set_title("Tracks (black), as seen and as filtered")
    errors.plot(error_by_step(tracks.seen, tracks), label="Seen")
    errors.plot(error_by_step(estimates.positions, tracks), label="Filtered")
    errors.set(title="Root mean square error", xlabel="Step", ylim=(0, None))
    errors.legend()
    times.bar_label(times.bar(list(seconds), list(seconds.values())), fmt="%.2f")
    times.set(title=f"Seconds for {len(tracks.noise):,} tracks", ylim=(0, 1.1 * max(seconds.values())))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tracks", type=int, default=100_000, help="filtered at once")
    parser.add_argument("--steps", type=int, default=40, help="measurements of each")
    parser.add_argument("--seed", type=int, default=0, help="for the simulation")
    parser.add_argument("--plot", type=Path, default=Path("kalman.png"), metavar="FILE", help="where the plot goes")
    arguments = parser.parse_args()
    if arguments.tracks < 1 or arguments.steps < 1 or arguments.seed < 0:
        parser.error("--tracks and --steps must be at least 1, and --seed at least 0")

    tracks, estimates, seconds = simulate(arguments.tracks, arguments.steps, arguments.seed), {}, {}
    for name, library in LIBRARIES.items():
        estimates[name], seconds[name] = timed(library, tracks)
        print(f"{name}: {seconds[name]:.2f} s")
    difference = max(abs(ours - theirs).max() for ours, theirs in zip(*estimates.values(), strict=True))
    print(
        f"numkern has {seconds['NumPy'] / seconds['numkern']:.1f} times NumPy's speed, and differs by {difference:.0e}"
    )
    seen, filtered = (error_by_step(each, tracks)[-1] for each in (tracks.seen, estimates["numkern"].positions))
    print(f"Error at the last step: {seen:.2f} as seen, {filtered:.2f} filtered")
    try:
        plot(tracks, estimates["numkern"], seconds, arguments.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {arguments.plot}: {error}")
    print(f"The plot is in {arguments.plot}")


if __name__ == "__main__":
    main()
