import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cpu import HAS_CXX

pytestmark = pytest.mark.second_tier

DEMO = Path(__file__).parents[2] / "examples" / "digits.py"


@pytest.mark.parametrize("hides_compiler", [False, True])
def test_the_demo_trains_in_every_framework(tmp_path, hides_compiler):
    picture = tmp_path / "curves.png"
    hidden = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    environment = os.environ | (hidden if hides_compiler else {})
    command = [sys.executable, "-W", "error::RuntimeWarning", DEMO, "--picture", picture]
    output = subprocess.check_output(command, env=environment, text=True)

    is_eager = hides_compiler or not HAS_CXX
    assert ("needs a C++ compiler" in output, "compiled torch" in output) == (
        is_eager,
        not is_eager,
    )
    accuracies = [float(x) for x in re.findall(r"accuracy (\S+)", output)]
    assert (len(accuracies), output.count("fused CPU kernel")) == (5, 3)
    assert min(accuracies) >= 0.95
    assert float(re.search(r"three curves: (\S+)", output)[1]) < 1e-5
    assert output.count("times the speed of") == 3
    assert picture.read_bytes().startswith(b"\x89PNG")
