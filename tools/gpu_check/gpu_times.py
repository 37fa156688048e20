"""Times value and gradient on a GPU, beside torch, torch.compile, optax and a copy.

It takes a key of `CASES`, prints a Markdown table, and fails if a route does or a target is missed.
"""

import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import jax
import optax
import torch
from torch.nn import functional

import xploss
import xploss.jax
import xploss.torch
from tools.gpu_check import REHEARSAL
from tools.gpu_check.device import JAX_PLATFORM, TORCH

OURS = ("xploss", "module", "compiled module", "xploss under jit")
PEERS = ("torch", "torch.compile", "optax")
ROUNDS, CALLS = (2, 1) if REHEARSAL else (7, 20)

SHARE_OF_COPY = 0.85
TIMES_EAGER = 2.0
LEVEL = 0.95
"""The least speed, relative to the fastest peer's, that counts as level with it."""
MEMORY_OVER_GRADIENT = 1.01


class Case(NamedTuple):
    loss: xploss.Loss
    shape: tuple[int, ...]
    in_torch: Callable
    in_optax: str

    @property
    def has_labels(self):
        return isinstance(self.loss, xploss.Multiclass)


class Timing(NamedTuple):
    milliseconds: float
    spread: float
    """The range of the rounds, relative to their median."""

    def __str__(self):
        return f"{self.milliseconds:.3f} ±{self.spread / 2:.0%}"


CASES = {
    "cross-entropy": [
        Case(
            xploss.CrossEntropyLoss(),
            shape,
            functional.cross_entropy,
            "softmax_cross_entropy_with_integer_labels",
        )
        for shape in [(4096, 128256), (8192, 32000)]
    ],
    "pointwise": [
        Case(xploss.MSELoss(), (2**26,), functional.mse_loss, "squared_error"),
        Case(xploss.HuberLoss(), (2**26,), functional.huber_loss, "huber_loss"),
        Case(
            xploss.BCEWithLogitsLoss(),
            (2**26,),
            functional.binary_cross_entropy_with_logits,
            "sigmoid_binary_cross_entropy",
        ),
    ],
}


def measure(call, calls=CALLS):
    times = []
    for _ in range(1 + ROUNDS):  # the first compiles
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / calls)
    median = statistics.median(times[1:])
    return Timing(median, (max(times[1:]) - min(times[1:])) / median)


def by_autograd(function, pred, target):
    leaf = pred.detach().requires_grad_()

    def call():
        value = function(leaf, target)
        return value, torch.autograd.grad(value, leaf)[0]

    return call


def by_jax(function, pred, target):
    step = jax.jit(jax.value_and_grad(function))
    narrow = target if target.is_floating_point() else target.int()
    arrays = [jax.dlpack.from_dlpack(x) for x in (pred, narrow)]
    assert arrays[0].device in jax.devices(JAX_PLATFORM)
    return lambda: step(*arrays)


def routes(case, pred, target):
    """For each, what makes its call."""
    module, per_unit = xploss.torch.module(case.loss), getattr(optax.losses, case.in_optax)

    def compiled(function):
        return by_autograd(TORCH.compile(function, dynamic=False), pred, target)

    return {
        "xploss": lambda: lambda: case.loss.value_and_grad(pred, target),
        "module": lambda: by_autograd(module, pred, target),
        "compiled module": lambda: compiled(module),
        "xploss under jit": lambda: by_jax(case.loss, pred, target),
        "torch": lambda: by_autograd(case.in_torch, pred, target),
        "torch.compile": lambda: compiled(case.in_torch),
        "optax": lambda: by_jax(lambda x, y: per_unit(x, y).mean(), pred, target),
    }


def check_results(case, pred, target, results):
    """A time means nothing unless the results are right."""
    wide = pred.float(), target if case.has_labels else target.float()
    want_value, want_grad = by_autograd(case.in_torch, *wide)()
    value, grad = (x if torch.is_tensor(x) else torch.from_dlpack(x) for x in results)
    torch.testing.assert_close(value, want_value, rtol=1e-4, atol=0)
    # The floor is for torch's own error where the gradient cancels.
    floor, tolerance = 1e-6 / target.numel(), max(torch.finfo(pred.dtype).eps, 1e-4)
    torch.testing.assert_close(grad.float(), want_grad, rtol=tolerance, atol=floor)


def time_routes(case, pred, target):
    """A `Timing` for each route that works."""
    timings = {}
    torch.compiler.reset()
    for name, make in routes(case, pred, target).items():
        try:
            call = make()
            if name in OURS:
                check_results(case, pred, target, call())
            timings[name] = measure(call)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-3)}")
    return timings


def peak_bytes(call):
    """Beyond what is allocated already. On tensors, xploss takes all its memory from torch."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def run(case, dtype):
    """A row of the table, whether every route worked, and whether every target is met."""
    pred = torch.randn(case.shape, dtype=dtype, device=TORCH.device)
    if case.has_labels:
        target = torch.randint(case.shape[-1], case.shape[:-1], device=TORCH.device)
    else:
        target = torch.rand_like(pred)
    path = case.loss.explain(pred, target)
    assert "fused CUDA kernel" in path, path

    spare = torch.empty_like(pred)
    timings = time_routes(case, pred, target) | {"copy": measure(lambda: spare.copy_(pred))}
    ours = timings["xploss"].milliseconds
    speed = {name: timing.milliseconds / ours for name, timing in timings.items()}
    against_best = min(speed.get(name, math.inf) for name in PEERS)
    # A copy reads and writes the prediction once. A loss also reads the target.
    bandwidth = (1 + target.nbytes / (2 * pred.nbytes)) * speed["copy"]
    peak = math.nan if REHEARSAL else peak_bytes(lambda: case.loss.value_and_grad(pred, target))
    memory = peak / pred.nbytes
    fast = speed["torch"] >= TIMES_EAGER if case.has_labels else bandwidth >= SHARE_OF_COPY
    met = fast and against_best >= LEVEL and memory <= MEMORY_OVER_GRADIENT

    name = f"{type(case.loss).__name__} {'×'.join(map(str, case.shape))}"
    times = [str(timings.get(route, "FAILED")) for route in (*OURS, *PEERS, "copy")]
    ratios = [f"{bandwidth:.0%}", f"{against_best:.2f}×", f"{memory:.3f}×", "yes" if met else "NO"]
    return [name, str(dtype).removeprefix("torch."), *times, *ratios], "FAILED" not in times, met


def main(group):
    jobs = [(case, dtype) for case in CASES[group] for dtype in (torch.bfloat16, torch.float32)]
    if REHEARSAL:
        case, dtype = jobs[group == "pointwise"]
        jobs = [(case._replace(shape=(8, 100)), dtype)]
    device = "The emulator" if REHEARSAL else torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "jax", "optax"))
    print(f"{device}; {versions}. Times are in ms.\n")
    columns = ["case", "dtype", *OURS, *PEERS, "copy"]
    columns += ["bandwidth / copy's", "speed / best peer's", "memory / gradient", "targets met"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    working = meeting = 0
    with TORCH.activate(float64=False):
        for case, dtype in jobs:
            try:
                cells, worked, met = run(case, dtype)
            except Exception:
                cells, worked, met = [type(case.loss).__name__, str(dtype), "FAILED"], False, False
                traceback.print_exc(limit=-3, file=sys.stdout)
            print(f"| {' | '.join(cells)} |")
            working, meeting = working + worked, meeting + met
            torch.cuda.empty_cache()
    verdict = "their times mean nothing" if REHEARSAL else f"{meeting} meet every target"
    print(f"\nOf {len(jobs)} cases, {working} ran on every route, and {verdict}")
    sys.exit(working < len(jobs) or (meeting < len(jobs) and not REHEARSAL))


if __name__ == "__main__":
    main(sys.argv[1])
