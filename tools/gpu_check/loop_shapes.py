"""Launches every loop shape, for compute-sanitizer to watch."""

import numpy as np

from tests.cuda.layouts import LAYOUTS, classes, weighted
from tools.gpu_check import REHEARSAL
from tools.gpu_check.device import CUPY


def calls():
    one_of_each = {layout.loops: layout for layout in reversed(LAYOUTS)}.values()
    for layout in one_of_each if REHEARSAL else LAYOUTS:
        yield layout.loss, *layout.make()
    for length in (3,) if REHEARSAL else (3, 301, 2051):
        (logits, _), _ = classes(3, length)
        yield weighted(length), [logits, np.array([-1, length, 2**40])], {}  # which index nothing


def main():
    with CUPY.activate(float64=True):
        if not REHEARSAL:
            CUPY.cupy.cuda.set_allocator(None)  # within a pool's block, an overrun goes unseen
        done = 0
        for loss, inputs, keywords in calls():
            path = loss.explain(*map(CUPY.asarray, inputs))
            assert "fused CUDA kernel" in path, path
            CUPY.run(loss, "value_and_grad", *inputs, **keywords)
            done += 1
    print(f"{done} calls")


if __name__ == "__main__":
    main()
