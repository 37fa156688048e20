"""Forecast verification on xarray and Dask."""

import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.second_tier

PROGRAM = """
import re, dask, psutil
from examples.verification import generated, scores

dask.config.set(num_workers=2)
scores(*generated(2)).compute()
before, (forecast, observed) = psutil.Process().memory_info().rss, generated(390)
found = scores(forecast, observed).compute()
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(forecast.nbytes, peak - before, *found.CRPS.values, *found.RMSE.values)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak of memory")
def test_a_gigabyte_is_scored_for_each_lead_time_in_little_memory(pytestconfig):
    command = [sys.executable, "-c", PROGRAM]
    size, added, *found = map(
        float, subprocess.check_output(command, cwd=pytestconfig.rootpath).split()
    )
    assert size > 1e9
    assert added < 300e6
    # The members and the observation are 20 and 1 draws from one normal distribution.
    spread = np.array([1, 2, 3, 5])
    want = [*(1.05 * spread / np.sqrt(np.pi)), *(np.sqrt(1.05) * spread)]
    np.testing.assert_allclose(found, want, rtol=0.005)
