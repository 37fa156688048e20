"""Checks and times xploss on a GPU, in about 8 minutes at most on 16 cores.

Each step has a process of its own, since a fault on a GPU spoils all later work in its process.
A step that fails or overruns does not stop the next. The last lines are a table of the results.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tools.gpu_check import REHEARSAL_VARIABLE

ROOT = Path(__file__).parents[2]
SANITIZERS = ("memcheck", "initcheck", "racecheck", "synccheck")
GRACE_SECONDS = 5
"""For an interrupted command to report what it has found."""


class Step(NamedTuple):
    name: str
    seconds: int
    """Its share of the time. It also gets what earlier steps left over."""
    commands: dict[str, list[str]]
    """They run side by side. The last line that each prints is its summary."""


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str

    def __str__(self):
        summary = self.output.strip().rpartition("\n")[2].strip("= ")
        return f"| {self.name} | {self.verdict} | {self.seconds:.0f} s | {summary[:160]} |"


def test_files():
    """Those with a test that takes a backend. Others may import what a GPU machine lacks."""
    takes_backend = re.compile(rb"def test_\w+\([^)]*\bxp\b").search
    found = {path for path in ROOT.glob("tests/**/test_*.py") if takes_backend(path.read_bytes())}
    found.add(ROOT / "tests/cuda/test_on_gpu.py")
    found.remove(ROOT / "tests/test_labelled.py")  # it needs polars and Dask
    return sorted(map(str, found))


def steps(rehearse):
    def script(name, *arguments):
        return [sys.executable, "-m", f"tools.gpu_check.{name}", *arguments]

    launches = {name: script("first_launch", name) for name in ("cupy", "torch", "jax")}
    workers = 0 if rehearse else min(os.cpu_count(), 16)
    suite = [sys.executable, "-m", "pytest", "-p", "tools.gpu_check.suite", "--matrix", "-q"]
    suite += ["-n", str(workers), "--dist", "loadgroup", "--tb", "short", *test_files()]
    loops = script("loop_shapes")
    sanitized = {
        tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *loops]
        for tool in SANITIZERS
    }
    return [
        Step("launch", 45, launches),
        Step("suite", 180, {"": suite}),
        Step("sanitizer", 55, {"left out": loops} if rehearse else sanitized),
        Step("gpu-times", 115, {"": script("gpu_times")}),
        Step("large-times", 65, {"": script("large_times")}),
        Step("cpu-threads", 20, {"": script("cpu_threads")}),
    ]


def run_step(step, seconds, environment):
    limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", str(seconds)]
    start, running = time.monotonic(), []
    with contextlib.ExitStack() as stack:
        for part, command in step.commands.items():
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                limit + command, cwd=ROOT, env=environment, stdout=log, stderr=log
            )
            stack.callback(process.terminate)  # on Ctrl-C
            running.append((f"{step.name} {part}".strip(), process, log))
        for name, process, log in running:
            status, elapsed = process.wait(), time.monotonic() - start
            verdict = "ok" if status == 0 else "OUT OF TIME" if elapsed >= seconds else "FAILED"
            log.seek(0)
            yield Result(name, verdict, elapsed, log.read())


def run_steps(chosen, environment):
    deadline = time.monotonic()
    for step in chosen:
        deadline = max(deadline, time.monotonic()) + step.seconds
        yield from run_step(step, deadline - time.monotonic(), environment)


def main():
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="run the same steps small, on the emulator"
    )
    names = [step.name for step in steps(rehearse=False)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="run these steps")
    arguments = parser.parse_args()

    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",  # each worker of the suite has a core
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes 75% of the GPU's memory
    }
    if arguments.rehearse:
        environment |= {REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}

    results = []
    chosen = [step for step in steps(arguments.rehearse) if step.name in arguments.only]
    for result in run_steps(chosen, environment):
        print(f"## {result.name}\n\n{result.output}", flush=True)
        results.append(result)
    print("## A rehearsal: nothing ran on a GPU" if arguments.rehearse else "## Results")
    print("\n| Step | Result | Time | Summary |\n|---|---|---|---|", *results, sep="\n")
    sys.exit(any(result.verdict != "ok" for result in results))


if __name__ == "__main__":
    main()
