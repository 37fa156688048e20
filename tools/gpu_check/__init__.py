"""Everything that needs a GPU, as one command: `python -m tools.gpu_check`."""

import faulthandler
import os
import signal
import sys

STEP_VARIABLE = "XPLOSS_GPU_STEP"
REHEARSAL_VARIABLE = "XPLOSS_GPU_REHEARSAL"
REHEARSAL = REHEARSAL_VARIABLE in os.environ
"""Whether this process is a step of a rehearsal."""

NOT_NEEDED = ["array_api_strict", "dask", "distributed", "gmpy2", "highfis", "keras", "lightgbm"]
NOT_NEEDED += ["monai", "polars", "pytorch_metric_learning", "rax", "xgboost"]

if STEP_VARIABLE in os.environ:
    # A step that runs out of time is interrupted. It says where it was, even within a kernel.
    faulthandler.register(signal.SIGINT, os.dup(2), chain=True)

if REHEARSAL:  # which then proves that the steps do without them
    sys.modules.update(dict.fromkeys(NOT_NEEDED))
