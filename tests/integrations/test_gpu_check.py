"""The command that checks a GPU, where there is none."""

import os
import re
import subprocess
import sys
import time

import pytest

from tests.cuda import toolchain
from tools.gpu_check import NOT_NEEDED, REHEARSAL_VARIABLE
from tools.gpu_check.__main__ import ROOT, Step, pytest_command, run_steps

pytestmark = [
    pytest.mark.second_tier,
    pytest.mark.skipif(sys.platform != "linux", reason="the command is for Linux"),
]


def python(*arguments, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_rehearsal_passes_every_step(tmp_path):
    toolchain.require_compiler()
    done = python("-m", "tools.gpu_check", "--rehearse", "--logs", tmp_path / "logs")
    assert done.returncode == 0, done.stdout + done.stderr
    table = done.stdout.rpartition("nothing ran on a GPU")[2]
    assert table.count("| ok |") == 10
    assert "passed" in table
    assert len(list((tmp_path / "logs").iterdir())) == 8
    assert "bfloat16 | torch |" in (tmp_path / "logs" / "head.log").read_text()


def test_a_rehearsal_cannot_import_what_a_gpu_machine_need_not_have():
    program = f"import tools.gpu_check, importlib.util as u; print(*map(u.find_spec, {NOT_NEEDED}))"
    assert set(python("-c", program, **{REHEARSAL_VARIABLE: "1"}).stdout.split()) == {"None"}


def test_it_fails_without_a_gpu():
    done = python("-m", "tools.gpu_check", "--only", "pointwise")
    assert done.returncode == 1
    assert "| pointwise | FAILED |" in done.stdout


def running(program):
    return {"": [sys.executable, "-uc", program]}


def test_it_goes_on_past_a_crash_a_hang_and_a_missing_program(tmp_path):
    """The hang is in native code, and has started a process that ignores the interruption."""
    hang = """
import ctypes, subprocess, tools.gpu_check
subprocess.Popen(["sh", "-c", "trap '' INT; sleep 600"])
ctypes.PyDLL(None).sleep(600)
"""
    steps = [
        Step("hang", 3, running(hang)),
        Step("crash", 60, running("import os; os.abort()")),
        Step("missing", 60, {"": ["no-such-program"]}),
        Step("last", 60, running("print('first'); print('summary')")),
    ]
    results = list(run_steps(steps, 200, os.environ, tmp_path))
    assert [result.verdict for result in results] == ["OUT OF TIME", "FAILED", "FAILED", "ok"]
    assert str(results[-1]).endswith("| summary |")
    assert (
        '(most recent call first):\n  File "<string>", line 4'
        in (tmp_path / "hang.log").read_text()
    )


def test_a_log_is_written_while_its_step_runs(tmp_path):
    program = f"""
import pathlib, time
print("begun")
while "begun" not in pathlib.Path({str(tmp_path / "step.log")!r}).read_text(): time.sleep(0.01)
"""
    (result,) = run_steps([Step("step", 30, running(program))], 30, os.environ, tmp_path)
    assert result.verdict == "ok"


@pytest.mark.parametrize(("seconds", "limits"), [(1000, [100, 700, 300]), (300, [50, 120, 300])])
def test_a_slow_step_gets_the_time_that_is_spare(capsys, monkeypatch, seconds, limits):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    done = {"": ["true"]}
    steps = [Step("a", 100, done), Step("b", 200, done, is_slow=True), Step("c", 300, done)]
    list(run_steps(steps, seconds, os.environ))
    assert list(map(int, re.findall(r"at most (\d+)", capsys.readouterr().out))) == limits


def test_a_failure_is_printed_at_once_and_a_hung_test_is_named_with_its_stack(tmp_path):
    (tmp_path / "test_some.py").write_text("""
import ctypes
def test_fails(): assert 1 + 1 == 3
def test_hangs(): ctypes.PyDLL(None).sleep(600)
def test_passes(): pass
""")
    # A plugin that is installed on the machine, and would end the run as it loads.
    (metadata := tmp_path / "noisy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: noisy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pytest11]\nnoisy = no_such_module\n")
    step = Step("suite", 100, {"": pytest_command(1, "--hung-after", "2", str(tmp_path))})
    (result,) = run_steps([step], 100, os.environ | {"PYTHONPATH": str(tmp_path)}, tmp_path)
    log = (tmp_path / "suite.log").read_text()
    assert log.index("assert (1 + 1) == 3") < log.index("line 4 in test_hangs")
    assert re.search("FAILED .*test_some.py::test_hangs", log)
    assert result.summary.startswith("2 failed, 1 passed")
