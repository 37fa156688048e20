"""The cases of the benchmark, and how a worker process prepares and times one."""

import compileall
import pickle
import statistics
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import xploss
from benchmarks import jobs, runners
from benchmarks.timing import Ratio, race

NUMPY, EAGER, COMPILED, JAX = MAIN_ROUTES = ("NumPy", "eager torch", "torch.compile", "jax.jit")
ROUTES = {
    EAGER: runners.in_eager_torch,
    COMPILED: runners.in_compiled_torch,
    JAX: runners.in_jax,
    "torch.func.grad": runners.in_torch_func,
    "a tensor subclass": runners.on_a_subclass,
    "eager torch, a new batch size on each call": runners.with_new_sizes,
    "eager torch, kernels off": runners.without_kernels(runners.in_eager_torch),
    "jax.jit, kernels off": runners.without_kernels(runners.in_jax),
}
COMMON = ("CrossEntropyLoss", jobs.DENSE, "BCEWithLogitsLoss", "HuberLoss", "CosineEmbeddingLoss")
COMMON += ("TripletMarginLoss",)

SIZES, VARIED, FURTHER = "sizes", "variants", "further"
MEDIUM, LARGE, REUSED = "1M", "16M", "16M-reused"
FIRST_CALL = "first-call"
PLAIN = "plain"
DRAWN_SIZES = (1000, 100_000, 10_000_000)
FEWEST_COUNTED = 25_000
"""Below this, a call's time is that of Python."""


class Case(NamedTuple):
    section: str
    loss: str
    size: int
    variant: str = PLAIN


class Result(NamedTuple):
    """A row of the data file."""

    section: str
    route: str
    loss: str
    variant: str
    size: int
    shape: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    ratio_low: float | None = None
    ratio: float | None = None
    ratio_high: float | None = None
    over_floor: float | None = None


def draw_cases(seed, variants):
    """Neighbours are alike, so that they take about as long to prepare."""
    names = [*jobs.LOSSES, jobs.DENSE]
    for size in DRAWN_SIZES:
        yield from (Case(SIZES, name, size) for name in names)
    for name in names:
        rng = jobs.generator(name, seed)
        for variant in rng.permutation(jobs.variants_of(name)).tolist()[:variants]:
            yield Case(VARIED, name, jobs.log_uniform(rng, FEWEST_COUNTED, 4_000_000), variant)
    yield from (Case(FURTHER, name, size) for size in (100_000, 4_000_000) for name in COMMON)
    for section, rows in [(MEDIUM, 1024), (LARGE, 16384), (REUSED, 16384)]:
        yield from (Case(section, name, rows * 1000) for name in names)


def job_of(case, seed):
    if case.section in (MEDIUM, LARGE, REUSED):  # the same in every run
        return jobs.draw(case.loss, case.size, case.variant, seed=0, row=1000)
    return jobs.draw(case.loss, case.size, case.variant, seed)


class Race:
    """The runners of one case, by route and side. They are compiled, and checked to agree."""

    def __init__(self, case, seed, skipped=()):
        self.case, self.job = case, job_of(case, seed)
        self.runners, self.peers = {}, {}
        torch.compiler.reset()
        for route, make in ROUTES.items():
            if route not in skipped and (route in MAIN_ROUTES) != (case.section == FURTHER):
                self.peers[route], self.runners[route, "peer"] = make(self.job, ours=False)
                if case.section in (SIZES, VARIED, FURTHER):
                    self.runners[route, "ours"] = make(self.job, ours=True)[1]
        if case.section != FURTHER:
            self.runners[NUMPY, "ours"] = runners.on_numpy(self.job)
        self._check()
        if case.section != FURTHER and (run := runners.by_scikit_learn(self.job)):
            self.peers[NUMPY], self.runners[NUMPY, "peer"] = "scikit-learn", run
        if case.section == LARGE:
            self.runners[NUMPY, "floor"] = runners.floor(self.job)

    def _check(self):
        """A time means nothing unless both sides do the same job."""
        want = _first_result(runners.on_numpy(self.job))
        for (route, side), run in self.runners.items():
            got = _first_result(run)
            if side == "ours" or self.case.variant != jobs.HALF:  # where peers lose all digits
                error = np.linalg.norm(got - want)
                assert error <= 5e-3 * np.linalg.norm(want) + 1e-5, (self.case, route, side, error)

    def results(self, rounds):
        # After a product in NumPy, OpenBLAS's threads spin for a tenth of a second.
        settle = 0.12 if self.case.loss in jobs.OF_PRODUCTS else 0.005
        timings = race(self.runners, rounds, settle=settle, too_slow=0.08)
        found = []
        for route in [route for route, side in timings if side == "ours"]:
            rivals = self.peers if route == NUMPY else [route]
            best = min(rivals, key=lambda route: timings[route, "peer"].median)
            peer = self.peers[best] + f" in {best}" * (best != route)
            ours, theirs = timings[route, "ours"], timings[best, "peer"]
            # Best against best: a slow round of the floor would flatter us.
            floor = timings.get((route, "floor"))
            over_floor = floor and min(ours.seconds) / min(floor.seconds)
            section, loss, size, variant = self.case
            pred = self.job.inputs[0]
            shape = "×".join(map(str, pred.shape)) + f" {pred.dtype}" * (variant == jobs.HALF)
            times = ours.median, peer, theirs.median, *Ratio.of(theirs, ours), over_floor
            found.append(Result(section, route, loss, variant, size, shape, *times))
        return found


def _first_result(run):
    result = run()
    result = result[0] if isinstance(result, tuple) else result
    return np.asarray(result.double() if torch.is_tensor(result) else result, dtype="float64")


_prepared = []


def prepare(*arguments):
    """Keeps a `Race` in this process, for `time_prepared`."""
    warnings.filterwarnings("ignore", "reduction: 'mean' divides")  # torch.nn.KLDivLoss
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    _prepared[:] = [Race(*arguments)]


def time_prepared(rounds):
    return _prepared.pop().results(rounds)


_TIME_A_CALL = """
import pickle, sys, time, numpy
stored = sys.stdin.buffer.read()
start = time.perf_counter()
pickle.loads(stored)()
print(time.perf_counter() - start)
"""


def first_call(name, seed):
    """The time to import xploss, and compile and run a loss, in a process that has NumPy."""
    compileall.compile_dir(Path(xploss.__file__).parent, quiet=1)  # as pip does
    job = job_of(case := Case(SIZES, name, 100_000), seed)
    command, stored = [sys.executable, "-c", _TIME_A_CALL], pickle.dumps(runners.on_numpy(job))
    seconds = [float(subprocess.check_output(command, input=stored)) for _ in range(3)]
    shape = "×".join(map(str, job.inputs[0].shape))
    return Result(FIRST_CALL, NUMPY, name, PLAIN, case.size, shape, statistics.median(seconds))
