"""Times the losses of large models on a GPU, beside their peers in torch and JAX.

It prints a Markdown table, and fails if a route does, or if ours is behind a peer.
"""

import math
import sys
import traceback

import jax
import numpy as np
import torch

from benchmarks import large
from tools.gpu_check import REHEARSAL
from tools.gpu_check.device import JAX_PLATFORM, TORCH
from tools.gpu_check.gpu_times import LEVEL, measure, peak_bytes

SMALL = {
    "Linear cross-entropy": large.linear(8, 4, 100),
    "CLIP": large.clip(8, 4),
    "Dice and cross-entropy": large.dice_and_entropy(2, 3, 4, 4),
}


def steps_of(case, framework):
    """Ours first. A rehearsal leaves out the compiled peers, which take long to build."""
    arrays, peers = case.arrays(), getattr(case, f"{framework}_peers")
    functions = {large.OURS: case.loss, **peers}
    functions = {k: f for k, f in functions.items() if not (REHEARSAL and "compiled" in k)}
    if framework == "jax":
        return {name: large.jax_step(f, arrays) for name, f in functions.items()}
    return {name: large.torch_step(f, arrays, TORCH.device) for name, f in functions.items()}


def on_host(results):
    return [x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in results]


def run(case, framework):
    """The cells of a row, and whether ours is level with every peer."""
    steps, timings = steps_of(case, framework), {}
    ours = on_host(steps[large.OURS]())
    for name, step in steps.items():
        try:
            theirs = on_host(step())
        except (ModuleNotFoundError, AttributeError):  # a peer that this machine or torch lacks
            continue
        large.check_agreement(name, ours, theirs, case.tolerance)
        timings[name] = measure(step)
    own = timings.pop(large.OURS)
    speed = min((x.milliseconds / own.milliseconds for x in timings.values()), default=math.nan)
    peak = math.nan if REHEARSAL or framework == "jax" else peak_bytes(steps[large.OURS])
    peers = "; ".join(f"{name}: {timing}" for name, timing in timings.items())
    return [str(own), peers, f"{speed:.2f}×", f"{peak / 1e6:.0f}"], not speed < LEVEL


def main():
    jax.config.update("jax_default_matmul_precision", "float32")  # as torch's is by default
    jobs = [(*x, y) for x in (SMALL if REHEARSAL else large.CASES).items() for y in large.STEPS]
    columns = ["case", "in", "xploss, ms", "peers, ms", "speed / best peer's", "peak, MB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    working = meeting = 0
    with TORCH.activate(float64=False), jax.default_device(jax.devices(JAX_PLATFORM)[0]):
        for name, case, framework in jobs:
            try:
                cells, level = run(case, framework)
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
    main()
