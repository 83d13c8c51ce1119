"""Finds the edges in a Zarr volume that is several times larger than the memory of its Dask workers."""

import argparse
import contextlib
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from dask.utils import format_bytes, parse_bytes
from distributed import Client, LocalCluster, progress

import numkern as nk
from numkern import ndimage

CHUNK = 96  # voxels along each side
SHRINK = 4  # the result has one voxel for this many along each side
REACH = 4  # of the filters together, in voxels


def strongest_edges(volume: Any) -> Any:
    """`(D / 4, H / 4, W / 4)`. The same code serves a NumPy array, and there it runs at once."""
    despeckled = ndimage.median_filter(volume, 3)
    edges = ndimage.gaussian_gradient_magnitude(despeckled, 1, output=np.float32, radius=REACH - 1)
    return nk.pool(edges, (SHRINK,) * 3, ceil_mode=True)


def foam(block_id: tuple[int, ...]) -> np.ndarray:
    """One chunk of a gyroid: solid on one side of a surface that winds through all of space."""
    z, y, x = np.ix_(*(np.arange(i * CHUNK, (i + 1) * CHUNK, dtype=np.float32) / 20 for i in block_id))
    return (np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x) > 0).astype(np.float32)


def write(array: Any, path: Path, label: str) -> None:
    """Dask's bar counts tasks. The store's chunks are the array's own, so no two tasks write to one file."""
    array = array.rechunk(array.chunksize)
    target = zarr.create_array(path, shape=array.shape, chunks=array.chunksize, dtype=array.dtype)
    print(f"{label}: {array.shape}, {format_bytes(array.nbytes)}", flush=True)
    work = da.store(array, target, lock=False, compute=False).persist()
    progress(work)
    print()
    work.compute()  # raises what a task raised


def made_up_volume(least_bytes: int, path: Path) -> Any:
    """It is long and thin, like a drill core, so that the chunks which wait for a neighbour's halo are few."""
    count = math.ceil(least_bytes / (4 * CHUNK**3 * 16))
    chunks = ((CHUNK,) * count, (CHUNK,) * 4, (CHUNK,) * 4)
    write(da.map_blocks(foam, chunks=chunks, meta=np.empty((0, 0, 0), np.float32)), path, "Making a volume")
    return da.from_zarr(path)


def opened(path: Path) -> Any:
    try:
        volume = da.from_zarr(zarr.open_array(path, mode="r"))
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"Cannot read {path} as a Zarr array: {error}")
    if volume.ndim != 3 or volume.dtype.kind not in "biuf" or not volume.size:
        sys.exit(f"{path} holds {volume.dtype} of shape {volume.shape}, but must be a 3-D array of real numbers")
    return volume


def corner_difference(volume: Any, result: Any) -> float:
    """From the same filters in memory, over a corner that has the borders of chunks in it."""
    side = 3 * CHUNK // 2 // SHRINK
    expected = strongest_edges(volume[(slice(side * SHRINK + REACH),) * 3].compute())
    return float(abs(result[:side, :side, :side] - expected[:side, :side, :side]).max())


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volume", nargs="?", type=Path, help="a 3-D Zarr array (default: a made-up one)")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new Zarr array for the result (default: none is kept)"
    )
    parser.add_argument("--workers", type=int, default=2, help="processes, with one thread each (default: 2)")
    parser.add_argument("--memory", type=parse_bytes, default="750MB", help="the limit of each (default: 750MB)")
    arguments = parser.parse_args()
    if arguments.workers < 1 or arguments.memory < 600e6:
        parser.error("--workers must be at least 1, and --memory at least 600MB")
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out} exists already")
    return arguments


def main() -> None:
    arguments = parsed_arguments()
    volume, memory = opened(arguments.volume) if arguments.volume else None, arguments.workers * arguments.memory
    # This compiles the kernels into the cache. The compiler would take much of a small worker's memory.
    strongest_edges(np.zeros((CHUNK,) * 3, np.float32 if volume is None else volume.dtype))

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # A worker pauses at 80% of its limit. If its libraries alone take that much, it would never resume.
        stack.enter_context(dask.config.set({"distributed.worker.memory.pause": False}))
        workers = {"n_workers": arguments.workers, "threads_per_worker": 1, "memory_limit": arguments.memory}
        cluster = stack.enter_context(LocalCluster(host="127.0.0.1", dashboard_address=None, **workers))
        stack.enter_context(Client(cluster))
        if volume is None:
            volume = made_up_volume(4 * memory, folder / "volume.zarr")
        print(f"The volume is {volume.nbytes / memory:.1f} times the memory of all workers, {format_bytes(memory)}")

        out, start = arguments.out or folder / "result.zarr", time.perf_counter()
        try:
            write(strongest_edges(volume), out, "Filtering")
        except OSError as error:
            sys.exit(f"Cannot write {out}: {error}")
        print(f"It took {time.perf_counter() - start:.0f} s")
        print(f"A corner differs by {corner_difference(volume, zarr.open_array(out)):.0e} from the same in memory")


if __name__ == "__main__":
    main()
