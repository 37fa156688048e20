"""Sweeps every loss against mpmath, and writes docs/accuracy.md.

Run it from the repository's root, as `python -m tools.accuracy_table`. It fails if an error of
ours exceeds the bound.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import multiprocessing
import platform
import re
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
from tests.support.oracle import BOUND, MOST_SKIPPED, Oracle
from tests.support.sweep import hard_oracle, outputs_of
from tools.pages import paragraph, table
from tools.rivals import Rival, rivals

SWEPT = [case for case in CASES if case.can("bound", "adapter")]
PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
BATCHES = 16
WORKERS = 2
DTYPES = ("float32", "float64")
PATHS = [backend for backend in BACKENDS if backend.name in ("numpy", "numpy-plain")]
LIBRARIES = ("numpy", "llvmlite", "mpmath", "torch", "jax", "optax", "keras", "scikit-learn")
US = "xploss"
KINDS = ("value", "gradient", "Hessian")

INTRODUCTION = f"""\
Values and derivatives in float32 and float64 are within **{BOUND} (1 + κ) eps** of the exact
result, with the exceptions below. eps is that of the dtype. κ = Σ|x ∂f/∂x| / |f|, over the inputs
and parameters, is how much an output f magnifies their rounding. So an error of about 1 in these
units is what rounding the inputs costs."""

METHOD = f"""\
The second bound is for a result that is a difference of terms that can cancel, such as the
derivatives of a triplet's two distances. It allows {BOUND} eps of the largest term of the textbook
formula. The figures below are in units of whichever of a result's bounds is wider.

## Exceptions

- **Out of range:** a result that the dtype cannot represent, inputs whose difference it cannot, the
  derivatives of a value beyond the square of its largest number, and `hvp` where the Hessian's
  diagonal overflows. A result below the smallest normal number may be 0.
- **Beside a jump,** the result for inputs within 2 ulp also counts as right.
- **Below a floor,** the gradients of `BCELoss` and `GaussianNLLLoss` are torch's, and not the
  value's slope.
- **A parameter's gradient, a second derivative by autodiff, and the gradient of an exported
  model** come from differentiating a formula, and can lose digits where terms cancel. `hvp` and
  `grad_and_hessian` keep the bound.
- **At rare points** in float32, `TripletMarginLoss(p=16)` and `TweedieLoss(3.3)` reach about 11.
  The Hessian of `BoxIoU3DLoss("diou")` reaches 8.4 in float64.
  `NegativeBinomialNLLLoss` may be off by a fraction of eps, however small its value is, for
  a count far below 1 that is not 0.
  The gradient of a softmax loss can cancel for a dense target with several ones in a row.
- **Half precision** is computed in float32 and rounded once.
- **Your own loss** is as accurate as its formulas.

## Method

- **The reference** is each loss's textbook definition in mpmath, with derivatives and κ from
  central differences at 500 bits or more. It shares no code with the closed forms.
- **The inputs** range from the smallest normal number to the largest. They include confident
  right and wrong predictions, near-perfect fits, and points beside each kink and branch point.
  Most parameters are not the defaults. Box coordinates range from 2⁻²⁰ to 2²⁰ only. So do the
  bounds of `AFTLoss`; a distribution's location and target range from 2⁻⁴⁰ to 2⁴⁰; and the
  logarithms that these losses predict lie within ±32.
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
- **The test suite** holds the first batch of these inputs to the bound on every backend, and on the
  kernels under `jax.jit`, `torch.func` and `torch.compile`. It also checks rows of up to 2,111
  elements. `nox -s matrix` runs all of that.

∞ stands for a NaN or an infinity where the result is finite, or for an error too large to
write. An error of 1/eps, which is 8e6 in float32 and 5e15 in float64, leaves no correct digit."""


class Job(NamedTuple):
    case: Case
    rivals: list[Rival]


def jobs(names):
    """Every case of these losses, and the copies with other settings that a peer needs."""
    found = {(case.loss, case.labels, case.variant): Job(case, []) for case in SWEPT}
    for rival in rivals():
        case = rival.case
        found.setdefault((case.loss, case.labels, case.variant), Job(case, [])).rivals.append(rival)
    return [job for job in found.values() if type(job.case.loss).__name__ in names]


def measure(job, dtype, batches):
    """For each library and kind of output, the worst error and a description of it. Then, for each
    exact result, whether it is out of range."""
    case, worst, skipped = job.case, {}, []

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
            skipped += oracle.skipped(dtype)
            for path in PATHS:
                with path.activate(float64=dtype == "float64"):
                    outputs = outputs_of(path, case, oracle.inputs)
                record(US, oracle, outputs, f"{path.name}, seed {seed}")
            for rival, call in calls:
                record(rival.peer.name, oracle, call(oracle.inputs).items(), rival.row.theirs)
    return worst, skipped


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
    """The worst error and its description, by dtype, loss, library and kind of output. Then the
    share of results that are out of range."""
    found, worst, skipped = jobs(names), {}, []
    tasks = list(itertools.product(range(len(found)), DTYPES))
    # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(functools.partial(_measure_by_index, names, batches), tasks)
        for done, (task, (result, unchecked)) in enumerate(zip(tasks, results, strict=True), 1):
            case, dtype = found[task[0]].case, task[1]
            skipped += unchecked
            print(f"{done}/{len(tasks)} {case} {dtype}", file=sys.stderr)
            for (library, kind), error in result.items():
                key = dtype, type(case.loss).__name__, library, kind
                worst[key] = max(error, worst.get(key, error))
    return worst, np.mean(skipped)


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


def label_of_relieved(cls):
    """Its name, with the settings that bring the second bound if it does not always have that."""
    changed = {True: set(), False: set()}
    cases = [case for case in SWEPT if type(case.loss) is cls]
    for case, field in itertools.product(cases, dataclasses.fields(cls)):
        if not np.array_equal(getattr(case.loss, field.name), field.default):
            changed[bool(case.terms)].add(f"`{field.name}`")
    settings = " or ".join(sorted(changed[True] - changed[False]))
    return f"`{cls.__name__}`" + ("" if all(case.terms for case in cases) else f" with {settings}")


def bounds_table():
    plain, either = f"{BOUND} (1 + κ) eps", f"That, or {BOUND} eps of the largest term"
    by_value = {plain: set(), either: set()}
    for case in (case for case in SWEPT if case.terms):
        inputs = case.sample()
        value = either if Oracle(case, inputs, inputs[0]).relieves("value") else plain
        by_value[value].add(label_of_relieved(type(case.loss)))
    rows = [("Any built-in loss that is not named here", plain, plain)]
    rows += [(", ".join(sorted(names)), value, either) for value, names in by_value.items()]
    swept = {type(case.loss) for case in SWEPT}
    others = sorted(
        f"`{name}`"
        for name in xploss.__all__
        if re.fullmatch(r"\w+Loss|LinearHead", name) and getattr(xploss, name) not in swept
    )
    none = "None in these units: it has a matrix product, a scan, a sort or a window"
    return table(
        ("Loss", "Value", "Gradient and Hessian"), [*rows, (", ".join(others), none, "None")]
    )


def page(worst, skipped, names, batches):
    ours = max(error for (_, _, library, _), (error, _) in worst.items() if library == US)
    units = batches * sum(math.prod(job.case.unit_shape()) for job in jobs(names))
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    provenance = (
        f"Our worst error below is **{number(ours)}**, over {units:,} elements or rows in each "
        f"dtype. {skipped:.1%} of their results are out of range, and so not counted. Measured by "
        f"`python -m tools.accuracy_table --batches {batches}` on {platform.machine()}, with "
        f"{versions}."
    )
    parts = [
        "<!-- Written by `python -m tools.accuracy_table`. Do not edit. -->",
        "# Accuracy",
        INTRODUCTION,
        "## Which bound each loss has",
        bounds_table(),
        METHOD,
        "## Worst errors, in (1 + κ) eps",
        paragraph(provenance),
    ]
    for dtype in DTYPES:
        parts += [f"### {dtype}", errors_table(worst, names, dtype)]
    return "\n\n".join(parts) + "\n"


def main():
    every = sorted({type(case.loss).__name__ for case in SWEPT})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=BATCHES, help="seeded batches per case")
    parser.add_argument(
        "--only", nargs="+", choices=every, metavar="LOSS", help="print a page of these losses"
    )
    arguments = parser.parse_args()
    if arguments.batches < 1:
        parser.error(f"--batches is {arguments.batches}, but must be at least 1")

    names = arguments.only or every
    worst, skipped = sweep(names, arguments.batches)
    text = page(worst, skipped, names, arguments.batches)
    if arguments.only:
        print(text)
    else:
        PAGE.write_text(text, encoding="utf-8")
    failures = [
        f"{error:.3g} (1 + κ) eps: {description}"
        for (_, _, library, _), (error, description) in worst.items()
        if library == US and error > BOUND
    ]
    if skipped > MOST_SKIPPED and not arguments.only:
        failures.append(f"{skipped:.1%} of the results are out of range, and so unchecked")
    if failures:
        sys.exit("\n".join([f"The bound of {BOUND} is not met:", *failures]))


if __name__ == "__main__":
    main()
