"""Times value and gradient on the CPU beside the peers: `python -m benchmarks.cpu [words]`.

With words, it runs only the cases whose section and name hold them all. With none, it runs every
case and writes the table and the chart of docs/benchmarks.md.
"""

import argparse
import functools
import subprocess
import sys
import tracemalloc
from typing import NamedTuple

import numpy as np
import torch

import xploss
import xploss.jax
import xploss.torch
from benchmarks import peers, report
from benchmarks.runners import by_jax, by_numpy, by_peers, by_torch, floor, inputs_for
from benchmarks.timing import Ratio, Timing, race

CORE = [*peers.FOUNDING, "MSELoss", "BCEWithLogitsLoss", "CrossEntropyLoss"]
IN_TORCH_NN = CORE[-3:]
LARGE, MEDIUM, SMALL, VOCABULARY = (16384, 1000), (1024, 1000), (128, 10), (512, 32000)
FLOOR_MARGIN = 1.15


class Result(NamedTuple):
    ours: Timing
    peer: str
    theirs: Timing
    ratio: Ratio
    """Higher is better."""
    target: float | None
    over_floor: float | None = None

    @property
    def met(self):
        near_floor = self.over_floor is not None and self.over_floor <= FLOOR_MARGIN
        return self.target is None or self.ratio.median >= self.target or near_floor


def shaped_for(name, shape):
    """Capsules have 16 dimensions, and the generalised Dice loss 4 classes."""
    size = shape[0] * shape[1]
    if name == "CapsuleMarginLoss":
        return (size // 160, 10, 16)
    return (16, size // 64, 4) if name == "GeneralizedDiceLoss" else shape


def compare(ours, others, target, rounds, floor_run=None):
    timings = race({"ours": ours, **others, **({"floor": floor_run} if floor_run else {})}, rounds)
    peer = min(others, key=lambda name: timings[name].median)
    ratio = Ratio.of(timings[peer], timings["ours"])
    # Best against best: a slow round of the floor would flatter us.
    over_floor = min(timings["ours"].seconds) / min(timings["floor"].seconds) if floor_run else None
    return Result(timings["ours"], peer, timings[peer], ratio, target, over_floor)


def numpy_beside_peers(name, shape, target, rounds, *, dtype="float32", with_floor=False):
    loss = peers.loss_named(name).replace(**({"axis": 1} if len(shape) == 4 else {}))
    inputs = inputs_for(loss, shape if len(shape) == 4 else shaped_for(name, shape), dtype)
    floor_run = floor(inputs) if with_floor else None
    return compare(by_numpy(loss, inputs), by_peers(loss, inputs), target, rounds, floor_run)


def beside_eager_torch(name, shape, target, rounds, *, as_module, dtype=None):
    loss = peers.loss_named(name)
    inputs = inputs_for(loss, shaped_for(name, shape))
    ours = (
        by_torch(getattr(xploss.torch, name)(), inputs, dtype)
        if as_module
        else by_numpy(loss, inputs)
    )
    return compare(ours, {"torch": by_torch(peers.in_torch(name), inputs, dtype)}, target, rounds)


def beside_jax(name, shape, rounds):
    loss = peers.loss_named(name)
    inputs, (peer, function) = inputs_for(loss, shaped_for(name, shape)), peers.in_jax(name)
    target = 0.9 if name == "CrossEntropyLoss" else 1.0
    return compare(
        by_jax(xploss.jax.function(loss), inputs), {peer: by_jax(function, inputs)}, target, rounds
    )


def beside_plain_case(name, variant, rounds):
    """The ratio is per byte that the call has to move."""
    loss = peers.loss_named(name)
    plain = inputs = inputs_for(loss, LARGE)
    keywords, rng = {}, np.random.default_rng(0)
    if variant == "Fortran order":
        inputs = [np.asfortranarray(x) for x in plain]
    elif variant == "160M elements":
        inputs = [np.concatenate([x] * 10) for x in plain]
    else:
        units = plain[1].shape if isinstance(loss, xploss.Pointwise) else LARGE[:1]
        keywords = {
            "where": rng.random(units) < 0.9,
            "sample_weight": rng.random(LARGE[0], "float32"),
        }

    def moved(arrays):
        return arrays[0].nbytes + sum(x.nbytes for x in arrays)

    timings = race(
        {"ours": by_numpy(loss, inputs, **keywords), "plain": by_numpy(loss, plain)}, rounds
    )
    ratio = Ratio.of(
        timings["plain"], timings["ours"], moved([*inputs, *keywords.values()]) / moved(plain)
    )
    target = 1 / 1.1 if variant == "160M elements" else 1 / 1.3
    return Result(timings["ours"], "the plain case", timings["plain"], ratio, target)


def cases():
    """Each case's section, its name, and a function of the number of rounds that runs it."""

    def case(section, name, label, function, *args, **keywords):
        return (
            section,
            f"{name} {label}".strip(),
            functools.partial(function, name, *args, **keywords),
        )

    def size(shape):
        return "×".join(map(str, shape))

    entropy = "CrossEntropyLoss"
    for name in sorted(xploss.losses.__all__):
        target = None if name == "SparsemaxLoss" else 3.0
        yield case(report.HEADLINE, name, "", numpy_beside_peers, LARGE, target, with_floor=True)
    yield case(
        report.HEADLINE,
        entropy,
        size(VOCABULARY),
        numpy_beside_peers,
        VOCABULARY,
        3.0,
        with_floor=True,
    )
    for name in CORE:
        yield case("NumPy, float32, 1M elements", name, "", numpy_beside_peers, MEDIUM, 2.0)
    for name in CORE:
        yield case(
            "NumPy, float64, 16M elements",
            name,
            "",
            numpy_beside_peers,
            LARGE,
            2.0,
            dtype="float64",
        )
    for shape in [(2**20, 10), (16, 21, 224, 224)]:
        yield case(
            "NumPy, short and strided rows", entropy, size(shape), numpy_beside_peers, shape, 2.0
        )
    for name in CORE:
        yield case("NumPy, 128×10", name, "", beside_eager_torch, SMALL, 2.0, as_module=False)

    section = "torch module, forward and backward"
    for name, shape in [
        *((n, s) for s in (LARGE, SMALL) for n in IN_TORCH_NN),
        (entropy, VOCABULARY),
    ]:
        target = 1.0 if shape == SMALL else 3.0
        yield case(section, name, size(shape), beside_eager_torch, shape, target, as_module=True)
    yield case(
        section,
        entropy,
        "2048×32000 bfloat16",
        beside_eager_torch,
        (2048, 32000),
        3.0,
        as_module=True,
        dtype=torch.bfloat16,
    )

    for name, shape in [*((n, s) for s in (LARGE, MEDIUM) for n in CORE), (entropy, VOCABULARY)]:
        yield case("JAX function under jit", name, size(shape), beside_jax, shape)
    for variant in ("mask and weights", "Fortran order", "160M elements"):
        for name in IN_TORCH_NN:
            yield case("NumPy, per byte moved", name, variant, beside_plain_case, variant)


FIRST_CALL = """
import time, numpy as np
pred, labels = np.zeros((128, 10), "float32"), np.zeros(128, int)
start = time.perf_counter()
import xploss
xploss.CrossEntropyLoss().value_and_grad(pred, labels)
print(time.perf_counter() - start)
"""


def first_call():
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALL]) for _ in range(5)]
    return Timing([float(run) for run in runs])


def extra_memory():
    """The most bytes that a core loss allocates: for the value, and beyond the gradient."""
    worst = [0, 0]
    for name in CORE:
        loss = peers.loss_named(name)
        inputs = inputs_for(loss, shaped_for(name, LARGE))
        for index, method in enumerate([loss, loss.value_and_grad]):
            method(*inputs)
            tracemalloc.start()
            method(*inputs)
            worst[index] = max(
                worst[index], tracemalloc.get_traced_memory()[1] - index * inputs[0].nbytes
            )
            tracemalloc.stop()
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    sections = {}
    for section, name, run in cases():
        if all(word in f"{section} {name}" for word in arguments.words):
            result = sections.setdefault(section, {})[name] = run(arguments.rounds)
            print(section, report.row(name, result), flush=True)
    if not arguments.words:
        report.write(sections, arguments.rounds, first_call(), extra_memory())


if __name__ == "__main__":
    main()
