"""Runs a module's checks on real gloo processes, each of which has that module as its program."""

import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh


def reports_of(module, ranks, folder):
    """For each rank, the traceback of each check, or None if it passed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", module, str(rank), str(ranks), folder],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def assert_passed(reports, check):
    for report in reports:
        if report[check]:
            pytest.fail(report[check], pytrace=False)


def _failure_of(check, mesh):
    torch.manual_seed(0)
    try:
        check(mesh)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def main(checks):
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    store, timeout = dist.FileStore(str(folder / "store"), ranks), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    mesh = init_device_mesh("cpu", (ranks,))
    report = {name: _failure_of(check, mesh) for name, check in checks.items()}
    (folder / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    os._exit(0)  # one of gloo's threads can abort the interpreter's own shutdown
