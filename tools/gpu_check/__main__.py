"""Checks and times xploss on a GPU, within a limit of time.

Each step has a process of its own, since a fault on a GPU spoils all later work in its process.
A step that fails or overruns does not stop the next. Output is printed as it comes, and the last
lines are a table of the results.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.gpu_check import REHEARSAL_VARIABLE, STEP_VARIABLE

ROOT = Path(__file__).parents[2]
SANITIZERS = ("memcheck", "initcheck", "racecheck", "synccheck")
GRACE_SECONDS = 5
"""For an interrupted command to report what it has found."""


class Step(NamedTuple):
    name: str
    seconds: float
    """Its share of the time, which the steps before it must leave."""
    commands: dict[str, list[str]]
    """They run side by side. The last line that each prints is its summary."""
    is_slow: bool = False
    """Whether it may also take the time that is spare. A quick step that overruns is hung."""


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    summary: str

    def __str__(self):
        return f"| {self.name} | {self.verdict} | {self.seconds:.0f} s | {self.summary[:160]} |"


def test_files():
    """Those with a test that takes a backend. Others may import what a GPU machine lacks."""
    takes_backend = re.compile(rb"def test_\w+\([^)]*\bxp\b").search
    found = {path for path in ROOT.glob("tests/**/test_*.py") if takes_backend(path.read_bytes())}
    found.add(ROOT / "tests/cuda/test_on_gpu.py")
    found.remove(ROOT / "tests/contract/test_labelled.py")  # it needs polars and Dask
    return sorted(map(str, found))


def pytest_command(workers, *arguments):
    """With no plugin but those named: one of another project's may warn, which ends the run."""
    command = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "-q"]
    command += ["-p", "xdist", "-p", "tools.gpu_check.progress", "--tb", "short"]
    return [*command, "-n", str(workers), "--dist", "loadgroup", *arguments]


def steps(rehearse):
    """The figures that matter most come first, and then the steps from the quickest on."""

    def script(name, *arguments):
        return [sys.executable, "-m", f"tools.gpu_check.{name}", *arguments]

    launches = {name: script("first_launch", name) for name in ("cupy", "torch", "jax")}
    workers = 1 if rehearse else min(os.cpu_count(), 16)
    suite = pytest_command(workers, "-p", "tools.gpu_check.suite", "--matrix", *test_files())
    loops = script("loop_shapes")
    sanitized = {
        tool: ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *loops]
        for tool in SANITIZERS
    }
    return [
        Step("launch", 45, launches),
        Step("cross-entropy", 70, {"": script("gpu_times", "cross-entropy")}, is_slow=True),
        Step("head", 50, {"": script("large_times", "head")}, is_slow=True),
        Step("cpu-threads", 20, {"": script("cpu_threads")}),
        Step("sanitizer", 60, {"left out": loops} if rehearse else sanitized, is_slow=True),
        Step("suite", 180, {"": suite}, is_slow=True),
        Step("pointwise", 65, {"": script("gpu_times", "pointwise")}, is_slow=True),
        Step("large-times", 65, {"": script("large_times", "others")}, is_slow=True),
    ]


def run_step(step, seconds, environment, log):
    """Gives a result for each command. Every line goes at once to the screen and to `log`."""
    limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", str(seconds)]
    start = time.monotonic()

    def say(line):
        for file in (sys.stdout, log):
            file.write(line + "\n")
            file.flush()

    def relay(part, process):
        """Returns the last line that is not blank."""
        last = ""
        for line in process.stdout:
            say(f"{part}: " * bool(part) + line.rstrip("\n"))
            last = line.strip("= \n") or last
        return last

    def end(process):
        """With the workers that it started, which would else keep the GPU and the pipe."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def wait(process):
        status = process.wait()
        end(process)
        return status, time.monotonic() - start

    say(f"\n## {step.name}, in at most {seconds:.0f} s\n")
    with ThreadPoolExecutor(2 * len(step.commands)) as threads, contextlib.ExitStack() as stack:
        running = []
        for part, command in step.commands.items():
            process = subprocess.Popen(
                limit + command,
                cwd=ROOT,
                env={**environment, STEP_VARIABLE: step.name},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(end, process)  # on Ctrl-C
            running.append(
                (part, threads.submit(wait, process), threads.submit(relay, part, process))
            )
        for part, ending, summary in running:
            status, elapsed = ending.result()
            verdict = "ok" if status == 0 else "OUT OF TIME" if elapsed >= seconds else "FAILED"
            say(
                str(
                    result := Result(
                        f"{step.name} {part}".strip(), verdict, elapsed, summary.result()
                    )
                )
            )
            yield result


def run_steps(chosen, seconds, environment, logs=None):
    """If the shares add up to more than `seconds`, each shrinks in proportion."""
    deadline = time.monotonic() + seconds
    for index, step in enumerate(chosen):
        left, shares = deadline - time.monotonic(), sum(x.seconds for x in chosen[index:])
        spare = max(left - shares, 0) if step.is_slow else 0
        allowed = max(step.seconds * min(left / shares, 1) + spare, 0.1)
        with open(logs / f"{step.name}.log" if logs else os.devnull, "w") as log:
            yield from run_step(step, allowed, environment, log)


def main():
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="run the same steps small, on the emulator"
    )
    names = [step.name for step in steps(rehearse=False)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="run these steps")
    parser.add_argument("--seconds", type=float, default=570, help="the time for all of them")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each step's output there")
    arguments = parser.parse_args()

    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",  # each worker of the suite has a core
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes 75% of the GPU's memory
    }
    if arguments.rehearse:
        environment |= {REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    if arguments.logs:
        arguments.logs.mkdir(parents=True, exist_ok=True)

    chosen = [step for step in steps(arguments.rehearse) if step.name in arguments.only]
    results = list(run_steps(chosen, arguments.seconds, environment, arguments.logs))
    print("\n## A rehearsal: nothing ran on a GPU" if arguments.rehearse else "\n## Results")
    print("\n| Step | Result | Time | Summary |\n|---|---|---|---|", *results, sep="\n")
    sys.exit(any(result.verdict != "ok" for result in results))


if __name__ == "__main__":
    main()
