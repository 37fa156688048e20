import re
import runpy
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "digits.py"


def test_the_demo_trains_in_every_framework(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "curves.png"
    monkeypatch.setattr(sys, "argv", [str(DEMO), "--picture", str(picture)])
    runpy.run_path(str(DEMO), run_name="__main__")
    output = capsys.readouterr().out

    accuracies = [float(x) for x in re.findall(r"accuracy (\S+)", output)]
    assert (len(accuracies), output.count("fused CPU kernel")) == (5, 3)
    assert min(accuracies) >= 0.95
    assert float(re.search(r"three curves: (\S+)", output)[1]) < 1e-5
    assert output.count("times the speed of") == 3
    assert picture.read_bytes().startswith(b"\x89PNG")
