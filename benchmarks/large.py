"""Times the losses of large models beside their peers, and measures their peak memory.

    python -m benchmarks.large [--only NAME ...] [--frameworks torch jax] [--memory]

Each figure is for the value and all the gradients, in float32, on two threads. A case joins by one
entry in `CASES`.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
import torch
from torch.nn import functional as F

import xploss
import xploss.jax
import xploss.torch
from benchmarks import formulas
from benchmarks.timing import Ratio, race

OURS = "xploss"
THREADS = 2
SIDE = 20_000
"""Peak memory is measured where the scores would be so many rows and columns."""


class Case(NamedTuple):
    """Each function takes the arrays, and is differentiated for those that hold floats."""

    arrays: Callable[[], list[np.ndarray]]
    loss: Callable
    torch_peers: dict[str, Callable]
    jax_peers: dict[str, Callable]
    square_arrays: Callable[[], list[np.ndarray]] | None = None
    """Arrays whose scores are `SIDE` by `SIDE`."""
    tolerance: float = 1e-4
    """How far a peer's result may be from ours, for its size."""
    dtype: str = "float32"
    """What the floats are converted to."""


def normal(*shape, scale=1.0):
    return np.random.default_rng(shape).standard_normal(shape, dtype="float32") * np.float32(scale)


def labels(count, classes):
    return np.random.default_rng(0).integers(classes, size=count)


def with_compiled(function):
    return {"compiled": torch.compile(function, dynamic=False), "eager": function}


def linear(tokens, features, classes, *, measures_memory=False):
    def arrays(tokens, classes):
        weight = normal(classes, features, scale=features**-0.5)
        return [normal(tokens, features), weight, labels(tokens, classes)]

    def chunked(*arrays):
        return F.linear_cross_entropy(*arrays, options=torch.nn.LinearCrossEntropyOptions())

    def by_optax(hidden, weight, target):
        logits = hidden @ weight.T
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, target).mean()

    plain = with_compiled(lambda hidden, weight, y: F.cross_entropy(hidden @ weight.T, y))
    return Case(
        partial(arrays, tokens, classes),
        xploss.LinearHead(xploss.CrossEntropyLoss()),
        {"compiled": plain["compiled"], "torch's chunked": chunked},
        {"optax": by_optax},
        partial(arrays, SIDE, SIDE) if measures_memory else None,
    )


def clip(count, features):
    def arrays(count):
        return list(normal(2, count, features))

    def in_torch(queries, keys):
        scores = F.normalize(queries) / 0.07 @ F.normalize(keys).T
        own = torch.arange(len(scores), device=scores.device)
        return (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2

    def in_jax(queries, keys):
        scores = unit(queries) / 0.07 @ unit(keys).T
        return -sum(jax.nn.log_softmax(scores, axis).diagonal().mean() for axis in (0, 1)) / 2

    peers = with_compiled(in_torch), {"plain": in_jax}
    return Case(partial(arrays, count), xploss.CLIPLoss(), *peers, partial(arrays, SIDE))


def supervised_contrastive(count, features):
    def arrays(count):
        return [normal(count, features), labels(count, 100)]

    def by_peer(embeddings, labels):
        from pytorch_metric_learning.losses import SupConLoss

        return SupConLoss()(embeddings, labels)

    def in_jax(embeddings, labels):
        others = ~jax.numpy.eye(len(labels), dtype=bool)
        log_p = jax.nn.log_softmax(unit(embeddings) / 0.1 @ unit(embeddings).T, where=others)
        return -log_p.mean(1, where=others & (labels[:, None] == labels)).mean()

    peers = {"pytorch-metric-learning": by_peer}, {"plain": in_jax}
    return Case(partial(arrays, count), xploss.SupConLoss(), *peers, partial(arrays, SIDE))


def ctc(frames, samples, classes, length):
    """Each side takes logits, so its time includes the log-softmax."""

    def arrays():
        targets = 1 + labels((samples, length), classes - 1)
        return [
            normal(frames, samples, classes),
            targets,
            *np.full((samples, 2), [frames, length]).T,
        ]

    def ours(logits, *others):
        in_torch = isinstance(logits, torch.Tensor)
        return xploss.CTCLoss()((F if in_torch else jax.nn).log_softmax(logits, -1), *others)

    def by_optax(logits, targets, durations, lengths):
        late, spare = np.arange(frames) >= durations[:, None], np.arange(length) >= lengths[:, None]
        each = optax.losses.ctc_loss(logits.swapaxes(0, 1), 1.0 * late, targets, 1.0 * spare)
        return (each / lengths).mean()

    peer = {"torch.nn": lambda logits, *others: F.ctc_loss(logits.log_softmax(-1), *others)}
    return Case(arrays, ours, peer, {"optax": by_optax}, tolerance=1e-2)


def dice_and_entropy(*shape):
    def arrays():
        pixels = (shape[0], 1, *shape[2:])
        return [normal(*shape), labels(pixels, shape[1])]

    def by_peer(logits, labels):
        from monai.losses import DiceCELoss

        return DiceCELoss(softmax=True, to_onehot_y=True)(logits, labels)

    def plain(log_p, p, one_hot):
        pixels = tuple(range(2, len(shape)))
        both, sizes = (p * one_hot).sum(pixels), (p + one_hot).sum(pixels)
        return 1 - ((2 * both + 1e-5) / (sizes + 1e-5)).mean() - (log_p * one_hot).sum(1).mean()

    def in_torch(logits, labels):
        classes = torch.arange(shape[1], device=labels.device).view(-1, *[1] * len(shape[2:]))
        return plain(logits.log_softmax(1), logits.softmax(1), (labels == classes).float())

    def in_jax(logits, labels):
        one_hot = jax.nn.one_hot(labels[:, 0], shape[1], axis=1)
        return plain(jax.nn.log_softmax(logits, 1), jax.nn.softmax(logits, 1), one_hot)

    peers = {"compiled": with_compiled(in_torch)["compiled"], "MONAI": by_peer}, {"plain": in_jax}
    return Case(arrays, xploss.DiceCELoss(class_axis=1), *peers)


def structure(*shape):
    def arrays():
        clean = normal(*shape, scale=0.1) + 0.5
        return [clean + normal(1, *shape, scale=0.05)[0], clean]

    def by_peer(pred, target):
        from monai.losses import SSIMLoss

        return SSIMLoss(2)(pred, target)

    def plain(pred, target):
        return formulas.ssim(None, pred, target).mean()

    peers = {"compiled": with_compiled(plain)["compiled"], "MONAI": by_peer}, {"plain": plain}
    return Case(arrays, xploss.SSIMLoss(channel_axis=1), *peers, tolerance=1e-3)


def unit(x):
    return x / jax.numpy.linalg.norm(x, axis=1, keepdims=True)


CASES = {
    "Linear cross-entropy, 2048 × 576 × 49152": linear(2048, 576, 49152),
    "Linear cross-entropy, 2048 × 256 × 32000": linear(2048, 256, 32000, measures_memory=True),
    "CLIP, 8192 × 128": clip(8192, 128),
    "Supervised contrastive, 4096 × 128": supervised_contrastive(4096, 128),
    "Dice and cross-entropy, 2 × 14 × 80 × 80 × 80": dice_and_entropy(2, 14, 80, 80, 80),
    "SSIM, 8 × 3 × 256 × 256": structure(8, 3, 256, 256),
    "CTC, 400 × 32 × 1000, targets of 80": ctc(400, 32, 1000, 80),
}


def torch_step(function, arrays, dtype="float32", device="cpu"):
    tensors = [torch.as_tensor(x, device=device) for x in arrays]
    dtype = getattr(torch, dtype)
    tensors = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in tensors]

    def step():
        value = function(*tensors)
        return value.detach(), *torch.autograd.grad(value, [x for x in tensors if x.requires_grad])

    return step


def jax_step(function, arrays, dtype="float32"):
    real = [index for index, x in enumerate(arrays) if x.dtype.kind == "f"]
    arrays = [
        x.astype(dtype) if i in real else x for i, x in enumerate(map(jax.numpy.asarray, arrays))
    ]
    step = partial(jax.jit(jax.value_and_grad(function, real)), *arrays)
    return lambda: jax.block_until_ready(jax.tree.leaves(step()))


STEPS = {"torch": torch_step, "jax": jax_step}


def check_agreement(peer, ours, theirs, tolerance):
    """A time means nothing unless the results are right."""
    for got, want in zip(map(np.asarray, ours), map(np.asarray, theirs), strict=True):
        assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want), f"{peer} disagrees"


def time_case(case, framework, rounds):
    arrays, peers = case.arrays(), getattr(case, f"{framework}_peers")
    steps = {name: STEPS[framework](f, arrays) for name, f in {OURS: case.loss, **peers}.items()}
    ours = steps[OURS]()
    for name in peers:
        check_agreement(name, ours, steps[name](), case.tolerance)
    timings = race(steps, rounds)
    shown = (f"{x}: {timings[x]}, {Ratio.of(timings[x], timings[OURS])}" for x in peers)
    return f"{timings[OURS]} | {'; '.join(shown)}"


def resident(kind):
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_memory(case, framework):
    """The rise in resident memory during a step, less the gradients. It needs Linux."""
    step = STEPS[framework](case.loss, case.square_arrays())
    step()
    time.sleep(1)  # XLA frees its scratch after the results are ready
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    gradients = sum(x.nbytes for x in step())
    used = resident("VmHWM") - before - gradients
    return f"{used / 1e6:.0f} MB | {used / (4 * SIDE**2):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--frameworks", nargs="+", default=[*STEPS], choices=STEPS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="measure memory in place of time")
    options = parser.parse_args()
    if options.memory and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # Otherwise glibc keeps what the first step freed, and the second would seem to need none.
        fresh = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        sys.exit(subprocess.call([sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=fresh))
    torch.set_num_threads(THREADS)
    if options.memory:
        print(f"| Case, at {SIDE} × {SIDE} scores | In | Peak | Share of the scores |")
    else:
        print("| Case | In | xploss | Each peer's time, and that over ours (quartiles) |")
    print("|---|---|---|---|")
    for name, case in CASES.items():
        for framework in options.frameworks if any(x in name for x in options.only) else ():
            if not options.memory:
                print(f"| {name} | {framework} | {time_case(case, framework, options.rounds)} |")
            elif case.square_arrays:
                print(f"| {name.split(',')[0]} | {framework} | {measure_memory(case, framework)} |")


if __name__ == "__main__":
    main()
