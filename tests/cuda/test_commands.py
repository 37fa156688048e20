"""The example."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import xploss

ROOT = Path(__file__).parents[2]


def test_the_example_reports_the_mean_over_all_samples(cupy, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "gpu_evaluation.py"), run_name="__main__")
    mean = re.search(r"mean loss over 10000 samples: (\S+)", capsys.readouterr().out)[1]

    rng = np.random.default_rng(0)
    centres = 0.5 * rng.standard_normal((100, 64), "float32")
    x, labels = map(np.concatenate, zip(*example["load_batches"](centres, rng), strict=True))
    want = xploss.CrossEntropyLoss(ignore_index=-1)(x @ centres.T, labels)
    assert float(mean) == pytest.approx(want, abs=1e-4)
