"""Times the losses of large models on a GPU, beside their peers in torch and JAX.

It takes a key of `CASES`, and prints a Markdown table. It fails if a route does, if ours is behind
a peer, or if no peer ran.
"""

import functools
import math
import sys
import traceback

import jax
import torch

from benchmarks import large
from tools.gpu_check import REHEARSAL
from tools.gpu_check.device import JAX_PLATFORM, TORCH
from tools.gpu_check.gpu_times import LEVEL, measure, peak_bytes

CASES = {
    "head": {
        "Linear cross-entropy, 8192 × 4096 × 128256, bfloat16": large.linear(
            *((8, 4, 100) if REHEARSAL else (8192, 4096, 128256))
        )._replace(dtype="bfloat16", tolerance=3e-2)
    },
    "others": {
        "CLIP": large.clip(8, 4),
        "Dice and cross-entropy": large.dice_and_entropy(2, 3, 4, 4),
    }
    if REHEARSAL
    else large.CASES,
}


def steps_of(case, arrays, framework):
    """Ours first. A rehearsal leaves out the compiled peers, which take long to build."""
    peers = getattr(case, f"{framework}_peers")
    functions = {large.OURS: case.loss, **peers}
    functions = {k: f for k, f in functions.items() if not (REHEARSAL and "compiled" in k)}
    if framework == "jax":
        return {k: large.jax_step(f, arrays, case.dtype) for k, f in functions.items()}
    return {k: large.torch_step(f, arrays, case.dtype, TORCH.device) for k, f in functions.items()}


def check_agreement(peer, ours, theirs, tolerance):
    """On the GPU: a head's gradient would take seconds to bring to the host."""
    for pair in zip(ours, theirs, strict=True):
        got, want = (torch.from_dlpack(x).float() for x in pair)
        assert (got - want).norm() < tolerance * want.norm(), f"{peer} disagrees"


def run(case, arrays, framework):
    """The cells of a row, and whether ours is level with every peer."""
    steps, timings = steps_of(case, arrays, framework), {}
    ours = steps[large.OURS]()
    for name, step in steps.items():
        try:
            theirs = step()
        except (ModuleNotFoundError, AttributeError):  # a peer that this machine or torch lacks
            continue
        check_agreement(name, ours, theirs, case.tolerance)
        timings[name] = measure(step, calls=1 if REHEARSAL else 3)
    own = timings.pop(large.OURS)
    speed = min((x.milliseconds / own.milliseconds for x in timings.values()), default=math.nan)
    peak = math.nan if REHEARSAL or framework == "jax" else peak_bytes(steps[large.OURS])
    peers = "; ".join(f"{name}: {timing}" for name, timing in timings.items())
    return [str(own), peers, f"{speed:.2f}×", f"{peak / 1e6:.0f}"], speed >= LEVEL


def main(group):
    jax.config.update("jax_default_matmul_precision", "float32")  # as torch's is by default
    jobs = [(*x, y) for x in CASES[group].items() for y in large.STEPS]
    columns = ["case", "in", "xploss, ms", "peers, ms", "speed / best peer's", "peak, MB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    working = meeting = 0
    arrays_of = functools.lru_cache(1)(lambda make: make())  # both frameworks get the same
    with TORCH.activate(float64=False), jax.default_device(jax.devices(JAX_PLATFORM)[0]):
        for name, case, framework in jobs:
            try:
                cells, level = run(case, arrays_of(case.arrays), framework)
                working, meeting = working + 1, meeting + level
            except Exception:
                cells = ["FAILED"]
                traceback.print_exc(limit=-3, file=sys.stdout)
            print(f"| {' | '.join([name, framework, *cells])} |")
            torch.cuda.empty_cache()
    verdict = "their times mean nothing" if REHEARSAL else f"{meeting} are level with every peer"
    print(f"\nOf {len(jobs)} cases, {working} ran, and {verdict}")
    sys.exit(working < len(jobs) or (meeting < len(jobs) and not REHEARSAL))


if __name__ == "__main__":
    main(sys.argv[1])
