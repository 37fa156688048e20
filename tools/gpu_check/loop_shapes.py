"""Launches every loop shape, each sort and scan, and both halves, for compute-sanitizer."""

import os

import numpy as np

from tests.cases import FIRST_CASES, ordered
from tests.cuda.layouts import LAYOUTS, classes, weighted
from tools.gpu_check import REHEARSAL
from tools.gpu_check.device import CUPY, TORCH


def calls():
    one_of_each = {layout.loops: layout for layout in reversed(LAYOUTS)}.values()
    for layout in one_of_each if REHEARSAL else LAYOUTS:
        yield layout.loss, *layout.make()
    for length in (3,) if REHEARSAL else (3, 301, 2051):
        (logits, _), _ = classes(3, length)
        yield weighted(length), [logits, np.array([-1, length, 2**40])], {}  # which index nothing
    for case in [x for x in ordered.CASES if x in FIRST_CASES][: 1 if REHEARSAL else None]:
        yield case.loss, case.sample(), {}


def whole_calls():
    with CUPY.activate(float64=True):
        if not REHEARSAL:
            CUPY.cupy.cuda.set_allocator(None)
        for loss, inputs, keywords in calls():
            path = loss.explain(*map(CUPY.asarray, inputs))
            assert "fused CUDA kernel" in path, path
            yield CUPY.run(loss, "value_and_grad", *inputs, **keywords)


def calls_in_halves():
    """Only autograd has a forward pass that saves each row's sums for a backward pass."""
    with TORCH.activate(float64=True):
        for length in (301,) if REHEARSAL else (3, 301, 2051):
            logits, labels = map(TORCH.asarray, classes(11, length)[0])
            path = weighted(length).explain(logits.requires_grad_(), labels)
            assert "fused CUDA kernel" in path, path
            weighted(length)(logits, labels).backward()
            yield TORCH.to_numpy(logits.grad)


def main():
    # Neither library may use a pool, within whose blocks an overrun goes unseen.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    print(f"{len([*whole_calls()])} whole calls, and {len([*calls_in_halves()])} in two halves")


if __name__ == "__main__":
    main()
