"""The command that checks a GPU, where there is none."""

import os
import subprocess
import sys

from tests.cuda import toolchain
from tools.gpu_check import NOT_NEEDED, REHEARSAL_VARIABLE
from tools.gpu_check.__main__ import ROOT, Step, run_steps


def python(*arguments, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_rehearsal_passes_every_step():
    toolchain.require_compiler()
    done = python("-m", "tools.gpu_check", "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    table = done.stdout.rpartition("nothing ran on a GPU")[2]
    assert table.count("| ok |") == 8
    assert "passed" in table


def test_a_rehearsal_cannot_import_what_a_gpu_machine_need_not_have():
    program = f"import tools.gpu_check, importlib.util as u; print(*map(u.find_spec, {NOT_NEEDED}))"
    assert set(python("-c", program, **{REHEARSAL_VARIABLE: "1"}).stdout.split()) == {"None"}


def test_it_fails_without_a_gpu():
    done = python("-m", "tools.gpu_check", "--only", "gpu-times")
    assert done.returncode == 1
    assert "| gpu-times | FAILED |" in done.stdout


def test_it_goes_on_past_a_crash_a_hang_and_a_missing_program():
    def running(program):
        return {"": [sys.executable, "-c", program]}

    steps = [
        Step("hang", 0.2, running("import time; time.sleep(60)")),
        Step("crash", 60, running("import os; os.abort()")),
        Step("missing", 60, {"": ["no-such-program"]}),
        Step("last", 60, running("print('first'); print('summary')")),
    ]
    results = list(run_steps(steps, os.environ))
    assert [result.verdict for result in results] == ["OUT OF TIME", "FAILED", "FAILED", "ok"]
    assert str(results[-1]).endswith("| summary |")
