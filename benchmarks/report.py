"""Keeps docs/benchmarks.csv, and writes the measured part of docs/benchmarks.md from it."""

import csv
import importlib.metadata
import platform
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
from matplotlib.figure import Figure

from benchmarks.runners import THREADS

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- Everything below is written by benchmarks/cpu.py. -->\n"
HEADLINE, PER_BYTE = "NumPy, 16M", "NumPy, per byte beside the plain case"
LIBRARIES = ("numpy", "llvmlite", "torch", "jax", "optax", "scikit-learn")
COMMON = ("CrossEntropyLoss", "CrossEntropyLoss dense", "BCEWithLogitsLoss", "HuberLoss")
COMMON += ("CosineLoss", "CosineEmbeddingLoss", "TripletMarginLoss")


class Result(NamedTuple):
    seconds: float
    peer: str
    peer_seconds: float
    ratio_low: float
    ratio: float
    ratio_high: float
    over_floor: float | None

    def __str__(self):
        spread = f"{self.ratio_low:.2f}–{self.ratio_high:.2f}"
        times = f"{self.seconds * 1e3:.3g} ms | {self.peer}, {self.peer_seconds * 1e3:.3g} ms"
        return f"{times} | {self.ratio:.2f} ({spread})"


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _sections(results):
    sections = {}
    for (section, name, _), result in results.items():
        sections.setdefault(section, []).append((name, result.ratio))
    return sections


def by_section(results):
    def summary(ratios):
        return [f"{f(ratios):.2f}" if ratios else "" for f in (min, statistics.geometric_mean)]

    rows = [
        [
            section,
            *summary([ratio for name, ratio in found if name in COMMON]),
            len({name.split()[0] for name, _ in found}),
            *summary([ratio for _, ratio in found]),
        ]
        for section, found in _sections(results).items()
    ]
    return _table(["Route", "Common: worst", "mean", "Losses timed", "All: worst", "mean"], rows)


def _machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    return (
        f"{model[1] if model else platform.processor()} ({llvm.get_host_cpu_name()}), "
        f"{THREADS} threads, {platform.system()}, Python {platform.python_version()}, {versions}"
    )


def _chart(results):
    sections = {k: v for k, v in _sections(results).items() if not k.startswith(PER_BYTE)}
    figure = Figure(figsize=(9, 0.36 * len(sections) + 1), layout="constrained")
    axes = figure.subplots()
    for row, found in enumerate(sections.values()):
        ratios = [ratio for _, ratio in found]
        colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), 18, colors, alpha=0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the peer's time over ours; each dot is a loss at one size")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], map(str, ticks))
    axes.set_yticks(range(len(sections)), sections)
    axes.invert_yaxis()
    figure.savefig(DOCS / "benchmarks.png", dpi=100)


def _merged_with_stored(new):
    path, results = DOCS / "benchmarks.csv", {}
    if path.exists():
        for *key, seconds, peer, a, b, c, d, over in [*csv.reader(path.open(encoding="utf-8"))][1:]:
            numbers = map(float, (a, b, c, d))
            results[*key] = Result(float(seconds), peer, *numbers, float(over) if over else None)
    results |= new
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["route", "loss", "shape", *Result._fields])
        for key, result in results.items():
            table.writerow([*key, *(f"{x:.3g}" if isinstance(x, float) else x for x in result)])
    return results


def write(new, first_call, extra_memory):
    results = _merged_with_stored(new)
    _chart(results)
    lost = [
        (x.ratio, key, x)
        for key, x in results.items()
        if x.ratio < 1 and not key[0].startswith((PER_BYTE, "Kernels off"))
    ]
    heads = ["Route", "Loss", "Shape", "xploss", "Peer", "Ratio (quartiles)"]
    parts = [
        "## Results",
        f"{_machine()}.",
        "![Each case's speed beside its peer, by route](benchmarks.png)",
        by_section(results),
        "Importing xploss and the first call of cross-entropy, which compiles it, take "
        f"{first_call} beyond importing NumPy. At 16M elements, the losses timed at 1M allocate at "
        f"most {extra_memory[0] / 1024:.0f} KiB for the value, and {extra_memory[1] / 1024:.0f} "
        "KiB beyond the gradient for both.",
        "## Where the kernels are slower",
        _table(heads, [[*key, result] for _, key, result in sorted(lost)]),
    ]
    page = DOCS / "benchmarks.md"
    method = page.read_text("utf-8").partition(MARKER)[0]
    page.write_text(method + MARKER + "\n" + "\n\n".join(parts) + "\n", "utf-8")
