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
    descents = re.findall(r"(\S+) -> (\S+), .* curves (\S+)", output)
    assert (len(accuracies), len(descents), output.count("fused CPU kernel")) == (2, 3, 2)
    assert min(accuracies) >= 0.95
    assert all(float(end) < float(start) / 4 and float(gap) < 1e-5 for start, end, gap in descents)
    assert picture.read_bytes().startswith(b"\x89PNG")
