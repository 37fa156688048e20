"""Sweeps every loss against mpmath, and writes docs/accuracy.md.

Run it from the repository's root, as `python -m tools.accuracy_table`. It fails if an error of
ours exceeds the bound.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import xploss
from tests.cases import CASES
from tests.porting import PYTHON_PEERS
from tests.support.backends import BACKENDS
from tests.support.case import Case
from tests.support.oracle import BOUND
from tests.support.sweep import hard_oracle, outputs_of
from tools.pages import paragraph, table
from tools.rivals import Rival, rivals

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
BATCHES = 16
WORKERS = 2
DTYPES = ("float32", "float64")
PATHS = [backend for backend in BACKENDS if backend.name in ("numpy", "numpy-plain")]
LIBRARIES = ("numpy", "llvmlite", "mpmath", "torch", "jax", "optax", "keras", "scikit-learn")
US = "xploss"
KINDS = ("value", "gradient", "Hessian")

METHOD = f"""\
Every value and derivative is promised to be within **{BOUND} (1 + κ) eps** of the exact result.
eps is that of the dtype. κ = Σ|x ∂f/∂x| / |f|, over the inputs and parameters, is how much an
output f magnifies their rounding. So an error of about 1 in these units is what rounding the
inputs costs.

## Method

- **The reference** is each loss's textbook definition in mpmath, with derivatives and κ from
  central differences at 500 bits or more. It shares no code with the closed forms.
- **The inputs** range from the smallest normal number to the largest. They include confident
  right and wrong predictions, near-perfect fits, and points beside each kink and branch point.
  Most parameters are not the defaults.
- **Our columns** hold the worst error on NumPy, over the fused kernels and the plain formulas.
  "Gradient" covers every real-valued input, and "Hessian" its diagonal and its product with a
  vector.
- **A peer's column** holds its worst error as value / gradient, the gradient being the
  prediction's. The calls are those of the [porting table](porting.md), on inputs that are among
  ours, one unit at a time. optax and Keras run under `jax.jit`, and Keras in float32 only. A
  cell is empty if the peer lacks the loss, takes other inputs for it, or defines it otherwise
  on part of our domain.
- **A peer's error includes its epsilons and clipping**, which it has by design, and its results
  at extreme inputs. It is a worst case and not a typical one.
- **Not counted:** a result that the dtype cannot represent, and inputs whose difference it
  cannot. Beside a jump, the result for inputs within 2 ulp also counts as right.

∞ stands for a NaN or an infinity where the result is finite, or for an error too large to
write. An error of 1/eps, which is 8e6 in float32 and 5e15 in float64, leaves no correct digit."""


class Job(NamedTuple):
    case: Case
    rivals: list[Rival]


def jobs(names):
    """Every case of these losses, and the copies with other settings that a peer needs."""
    found = {(case.loss, case.labels, case.variant): Job(case, []) for case in CASES}
    for rival in rivals():
        case = rival.case
        found.setdefault((case.loss, case.labels, case.variant), Job(case, [])).rivals.append(rival)
    return [job for job in found.values() if type(job.case.loss).__name__ in names]


def measure(job, dtype, batches):
    """For each library and kind of output, the worst error and a description of it."""
    case, worst = job.case, {}

    def record(library, oracle, outputs, where):
        for name, got in outputs:
            kind = {"value": "value", "hessian": "Hessian", "hvp": "Hessian"}.get(name, "gradient")
            error, description = max(oracle.errors(name, got))
            found = error, f"{case}, {dtype}, {where}: {description}"
            worst[library, kind] = max(found, worst.get((library, kind), found))

    with jax.enable_x64(dtype == "float64"):
        calls = [(r, r.prepare(dtype)) for r in job.rivals if dtype in r.peer.dtypes]
        for rival, call in calls:
            check_agreement(rival, call, dtype)
        for seed in range(batches):
            oracle = hard_oracle.__wrapped__(case, dtype, seed)  # each is used once
            for path in PATHS:
                with path.activate(float64=dtype == "float64"):
                    outputs = outputs_of(path, case, oracle.inputs)
                record(US, oracle, outputs, f"{path.name}, seed {seed}")
            for rival, call in calls:
                record(rival.peer.name, oracle, call(oracle.inputs).items(), rival.row.theirs)
    return worst


def check_agreement(rival, call, dtype):
    """Raises if the peer computes something else, which the table would pass off as its error."""
    case, inputs = rival.case, rival.case.sample(dtype)
    with xploss.use_kernels(False):
        value, grad = case.loss.replace(reduction="none").value_and_grad(*inputs)
    for name, got in call(inputs).items():
        want = value if name == "value" else grad
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=rival.row.theirs)


def _measure_by_index(names, batches, task):
    """A case holds lambdas, so a worker is sent its position."""
    index, dtype = task
    return measure(jobs(names)[index], dtype, batches)


def sweep(names, batches):
    """The worst error and its description, by dtype, loss, library and kind of output."""
    found, worst = jobs(names), {}
    tasks = list(itertools.product(range(len(found)), DTYPES))
    # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(functools.partial(_measure_by_index, names, batches), tasks)
        for done, ((index, dtype), result) in enumerate(zip(tasks, results, strict=True), 1):
            case = found[index].case
            print(f"{done}/{len(tasks)} {case} {dtype}", file=sys.stderr)
            for (library, kind), error in result.items():
                key = dtype, type(case.loss).__name__, library, kind
                worst[key] = max(error, worst.get(key, error))
    return worst


def number(error):
    if math.isinf(error):
        return "∞"
    return f"{error:.1f}" if error < 100 else f"{error:.0e}".replace("e+0", "e").replace("e+", "e")


def errors_table(worst, names, dtype):
    peers = [peer.name for peer in PYTHON_PEERS if dtype in peer.dtypes]

    def cells(name, library, kinds):
        found = [worst.get((dtype, name, library, kind)) for kind in kinds]
        return [number(error[0]) if error else "–" for error in found] if any(found) else []

    rows = [
        (f"`{n}`", *cells(n, US, KINDS), *(" / ".join(cells(n, p, KINDS[:2])) for p in peers))
        for n in names
    ]
    return table(("Loss", "Value", "Gradient", "Hessian", *peers), rows)


def page(worst, names, batches):
    ours = max(error for (_, _, library, _), (error, _) in worst.items() if library == US)
    units = batches * sum(math.prod(job.case.unit_shape()) for job in jobs(names))
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    provenance = (
        f"Our worst error below is **{number(ours)}**, over {units:,} elements or rows in each "
        f"dtype. Measured by `python -m tools.accuracy_table --batches {batches}` on "
        f"{platform.machine()}, with {versions}. The test suite runs the first batch on every "
        "backend."
    )
    parts = [
        "<!-- Written by `python -m tools.accuracy_table`. Do not edit. -->",
        "# Accuracy",
        METHOD,
        "## Worst errors, in (1 + κ) eps",
        paragraph(provenance),
    ]
    for dtype in DTYPES:
        parts += [f"### {dtype}", errors_table(worst, names, dtype)]
    return "\n\n".join(parts) + "\n"


def main():
    every = sorted(xploss.losses.__all__)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=BATCHES, help="seeded batches per case")
    parser.add_argument(
        "--only", nargs="+", choices=every, metavar="LOSS", help="print a page of these losses"
    )
    arguments = parser.parse_args()
    if arguments.batches < 1:
        parser.error(f"--batches is {arguments.batches}, but must be at least 1")

    names = arguments.only or every
    worst = sweep(names, arguments.batches)
    text = page(worst, names, arguments.batches)
    if arguments.only:
        print(text)
    else:
        PAGE.write_text(text, encoding="utf-8")
    failures = [
        f"{error:.3g} (1 + κ) eps: {description}"
        for (_, _, library, _), (error, description) in worst.items()
        if library == US and error > BOUND
    ]
    if failures:
        sys.exit("\n".join([f"Over the bound of {BOUND}:", *failures]))


if __name__ == "__main__":
    main()
