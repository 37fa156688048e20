"""Times value and gradient on the CPU beside the peers: `python -m benchmarks.cpu [words]`.

With words, it runs only the cases whose section and name hold them all. With `--write`, their rows
replace those in docs/benchmarks.csv, from which the figures of docs/benchmarks.md are made.
"""

import argparse
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import torch

import xploss
from benchmarks import peers, report
from benchmarks.routes import ROUTES
from benchmarks.runners import by_numpy, by_peers, by_torch, floor, inputs_for
from benchmarks.timing import Ratio, Timing, race

CORE = [*peers.PLAIN, "MSELoss", "BCEWithLogitsLoss", "CrossEntropyLoss"]
LARGE, MEDIUM, SMALL, VOCABULARY = (16384, 1000), (1024, 1000), (128, 10), (512, 32000)


def loss_and_inputs(name, shape, dtype="float32"):
    """Capsules have 16 dimensions, and the generalised Dice loss 4 classes."""
    loss, size = peers.loss_named(name.split()[0]), shape[0] * shape[1]
    if len(shape) == 4:
        loss = loss.replace(axis=1)
    elif name in ("CapsuleMarginLoss", "GeneralizedDiceLoss"):
        shape = (size // 160, 10, 16) if name == "CapsuleMarginLoss" else (size // 320, 80, 4)
    elif name == "BoxIoULoss":
        shape = (size // 4, 4)
    inputs = inputs_for(loss, shape, dtype)
    if name == "BoxIoULoss":
        inputs = [np.sort(x.reshape(-1, 2, 2), axis=1).reshape(shape) for x in inputs]
    if name.endswith("dense"):
        inputs[1] = torch.softmax(torch.from_numpy(inputs[0][::-1].copy()), -1).numpy()
    return loss, inputs


def compare(ours, others, rounds, floor_run=None, factor=1.0):
    timings = race({"ours": ours, **others, **({"floor": floor_run} if floor_run else {})}, rounds)
    peer = min(others, key=lambda name: timings[name].median)
    ratio = Ratio.of(timings[peer], timings["ours"], factor)
    # Best against best: a slow round of the floor would flatter us.
    over_floor = min(timings["ours"].seconds) / min(timings["floor"].seconds) if floor_run else None
    return report.Result(timings["ours"].median, peer, timings[peer].median, *ratio, over_floor)


def numpy_beside_peers(name, shape, rounds, *, dtype="float32", with_floor=False):
    loss, inputs = loss_and_inputs(name, shape, dtype)
    floor_run = floor(inputs) if with_floor else None
    return compare(by_numpy(loss, inputs), by_peers(loss, inputs), rounds, floor_run)


def numpy_beside_torch(name, shape, rounds):
    loss, inputs = loss_and_inputs(name, shape)
    return compare(
        by_numpy(loss, inputs), {"torch": by_torch(peers.in_torch(loss), inputs)}, rounds
    )


def on_route(name, shape, rounds, *, route):
    loss, inputs = loss_and_inputs(name, shape)
    if (runners := route.runners(loss, inputs)) is None:
        return None
    for run in runners[1].values():  # a time means nothing unless both do the same job
        got, want = (x()[0].item() for x in (runners[0], run))
        np.testing.assert_allclose(got, want, 5e-3, 1e-5, err_msg=name)
    return compare(*runners, rounds)


def beside_plain_case(name, shape, rounds, *, variant):
    """The ratio is per byte that the call has to move."""
    loss, plain = loss_and_inputs(name, shape)
    inputs, keywords, rng = plain, {}, np.random.default_rng(0)
    if variant == "Fortran order":
        inputs = [np.asfortranarray(x) for x in plain]
    elif variant == "ten times the rows":
        inputs = [np.concatenate([x] * 10) for x in plain]
    else:
        units = plain[1].shape if isinstance(loss, xploss.Pointwise) else shape[:1]
        keywords = {"where": rng.random(units) < 0.9, "sample_weight": rng.random(shape[0], "f")}

    def moved(arrays):
        return arrays[0].nbytes + sum(x.nbytes for x in arrays)

    factor = moved([*inputs, *keywords.values()]) / moved(plain)
    ours, others = by_numpy(loss, inputs, **keywords), {"the plain case": by_numpy(loss, plain)}
    return compare(ours, others, rounds, factor=factor)


def cases():
    """Each case's section, loss and shape, and the function of those two that times it."""
    every, entropy = peers.timed_losses(), "CrossEntropyLoss"
    with_floor = partial(numpy_beside_peers, with_floor=True)
    yield from ((report.HEADLINE, name, LARGE, with_floor) for name in every)
    yield report.HEADLINE, entropy, VOCABULARY, with_floor
    for name in CORE:
        yield "NumPy, 1M", name, MEDIUM, numpy_beside_peers
        yield "NumPy, 16M in float64", name, LARGE, partial(numpy_beside_peers, dtype="float64")
        yield "NumPy, a tiny batch", name, SMALL, numpy_beside_torch
    for shape in [(2**20, 10), (16, 21, 224, 224)]:
        yield "NumPy, short and strided rows", entropy, shape, numpy_beside_peers
    for variant in ("a mask and weights", "Fortran order", "ten times the rows"):
        for name in CORE[-3:]:
            yield (
                f"{report.PER_BYTE}: {variant}",
                name,
                LARGE,
                partial(beside_plain_case, variant=variant),
            )
    for route in ROUTES:
        for name in [*every, f"{entropy} dense"] if route.every_loss else report.COMMON:
            for shape in route.shapes if name in report.COMMON else [route.usual_shape]:
                yield route.name, name, shape, partial(on_route, route=route)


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
        loss, inputs = loss_and_inputs(name, LARGE)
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
    parser.add_argument("--common", action="store_true", help="only the common losses")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--suffix", default="", help="added to each section's name")
    arguments = parser.parse_args()

    results = {}
    for section, name, shape, run in cases():
        key = section + arguments.suffix, name, "×".join(map(str, shape))
        chosen = all(word in " ".join(key) for word in arguments.words)
        chosen &= name in report.COMMON or not arguments.common
        if chosen and (result := run(name, shape, arguments.rounds)):
            results[key] = result
            print(*key, result, sep=" | ", flush=True)
    print(report.by_section(results))
    if arguments.write:
        report.write(results, first_call(), extra_memory())


if __name__ == "__main__":
    main()
