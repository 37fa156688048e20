"""For every loss under `jax.jit` on an H100: the bytes moved, over the least possible.

The least is to read each input once and to write each gradient once. The worst are printed first.
"""

import argparse
import math
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np

import xploss
import xploss.jax
from benchmarks import h100, jobs, peers
from xploss._plan import VALUE

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}
ELEMENTWISE, ROWS, OTHERS = "elementwise", "rows", "sorts, scans and products"
CLASSES, FEATURES = 32000, 768

LIMITS = {ELEMENTWISE: 1.02, ROWS: 1.8, OTHERS: math.inf}


class Traffic(NamedTuple):
    kind: str
    loss: str
    dtype: str
    shape: tuple[int, ...]
    ours: float
    peer: str
    theirs: float

    @property
    def misses(self):
        """Whether it is above its limit, or above optax by more than a few numbers for each row."""
        is_behind = self.peer == "optax" and self.kind != OTHERS and self.ours > self.theirs + 0.05
        return is_behind or self.ours > LIMITS[self.kind]


def job_of(name, dtype, row=None):
    row = row or (CLASSES if isinstance(jobs.loss_named(name), xploss.Multiclass) else FEATURES)
    job = jobs.draw(name, 2**24, "plain", seed=0, row=row)
    dtypes = [DTYPES[dtype] if x.dtype.kind == "f" else np.int32 for x in job.inputs]
    shapes = [x.shape for x in job.inputs]
    if len({shape[0] for shape in shapes}) == 1 and shapes[0][1:] == (row,):
        shapes = [(8192 if row > 4096 else 65536, *shape[1:]) for shape in shapes]
    inputs = [np.broadcast_to(kind(0), shape) for shape, kind in zip(shapes, dtypes, strict=True)]
    return job._replace(inputs=inputs)


def over_least(function, job):
    text = h100.compiled_text(jax.value_and_grad(function, job.trained), *job.inputs)
    least = [*job.inputs, *(job.inputs[index] for index in job.trained)]
    return h100.bytes_moved(text) / sum(x.nbytes for x in least)


def measure(name, dtype, row=None):
    job = job_of(name, dtype, row)
    spec, (peer, theirs) = job.loss._spec, peers.in_jax(job)
    streams = spec.has_plan and spec.hooks.is_arithmetic(VALUE) and "Lovasz" not in name
    kind = OTHERS if not streams else ROWS if job.loss._has_rows else ELEMENTWISE
    ours = over_least(xploss.jax.function(job.loss), job)
    return Traffic(kind, name, dtype, job.inputs[0].shape, ours, peer, over_least(theirs, job))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the losses' names")
    parser.add_argument("--row", type=int, help=f"not {CLASSES} classes or {FEATURES} features")
    parser.add_argument("--check", action="store_true", help="fail if one misses its limit")
    options = parser.parse_args()
    names = [name for name in (*jobs.LOSSES, jobs.DENSE) if re.search(options.pattern, name)]
    cases = [(name, dtype, options.row) for name in names for dtype in DTYPES]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        found = sorted(pool.map(measure, *zip(*cases, strict=True)), key=lambda x: -x.ours)
    for kind in (ROWS, ELEMENTWISE, OTHERS):
        print(f"\n{kind}")
        for x in (x for x in found if x.kind == kind):
            figures = f"xploss {x.ours:6.2f}  {x.peer:7} {x.theirs:6.2f}{'  misses' * x.misses}"
            print(f"  {x.loss:28} {x.dtype:9} {'×'.join(map(str, x.shape)):14} {figures}")
    sys.exit(options.check and any(x.misses for x in found))


if __name__ == "__main__":
    main()
