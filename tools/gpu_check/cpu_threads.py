"""Times the CPU kernels' value and gradient, from one thread to all."""

import os
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import xploss
from tools.gpu_check import REHEARSAL
from tools.pages import table

SHAPE = (2**8 if REHEARSAL else 2**14, 2**10)
LOSSES = (xploss.MSELoss(), xploss.BCEWithLogitsLoss(), xploss.CrossEntropyLoss())


def seconds_per_call(loss):
    rng = np.random.default_rng(0)
    pred, target = rng.standard_normal(SHAPE, "float32"), rng.random(SHAPE, "float32")
    if isinstance(loss, xploss.Multiclass):
        target = target.argmax(axis=-1)
    assert "fused CPU kernel" in loss.explain(pred, target)
    times = timeit.repeat(lambda: loss.value_and_grad(pred, target), number=1, repeat=15)
    return statistics.median(times)


def with_threads(count):
    """In a new process, as a user would set the limit."""
    os.environ["OMP_NUM_THREADS"] = str(count)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return np.array(list(process.map(seconds_per_call, LOSSES)))


def main():
    cpus = len(os.sched_getaffinity(0))
    counts = sorted({2**power for power in range(1 if REHEARSAL else cpus.bit_length())} | {cpus})
    times = {count: with_threads(count) for count in counts}
    rows = [
        (str(count), *(f"{t * 1e3:.2f} ms" for t in seconds)) for count, seconds in times.items()
    ]
    print(f"{SHAPE[0]}×{SHAPE[1]} elements in float32.\n")
    print(table(("Threads", *(type(loss).__name__ for loss in LOSSES)), rows))
    gains = times[1] / times[cpus]
    print(f"\n{cpus} threads are {gains.min():.1f} to {gains.max():.1f} times as fast as one")


if __name__ == "__main__":
    main()
