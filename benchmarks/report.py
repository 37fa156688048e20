"""Writes the measured part of docs/benchmarks.md, and its chart."""

import importlib.metadata
import platform
import re
from pathlib import Path

import llvmlite.binding as llvm
from matplotlib.figure import Figure

from benchmarks.runners import THREADS

DOCS = Path(__file__).parents[1] / "docs"
MARKER = "<!-- Everything below is written by benchmarks/cpu.py. -->\n"
HEADLINE = "NumPy, float32, 16M elements"
LIBRARIES = ("numpy", "llvmlite", "torch", "jax", "optax", "scikit-learn")


def row(name, result):
    target = "none" if result.target is None else f"{result.target:.2g}"
    cells = [name, result.ours, f"{result.peer}, {result.theirs}", result.ratio]
    cells += [f"{result.over_floor:.2f}"] if result.over_floor else []
    return (
        "| "
        + " | ".join(map(str, [*cells, target + ("" if result.met else ", **missed**")]))
        + " |"
    )


def _table(results):
    has_floor = any(result.over_floor for result in results.values())
    heads = [
        "Case",
        "xploss",
        "Beside",
        "Ratio (quartiles)",
        *["Time over the floor"] * has_floor,
        "Target",
    ]
    lines = ["| " + " | ".join(heads) + " |", "|" + "---|" * len(heads)]
    return "\n".join(lines + [row(name, result) for name, result in results.items()])


def _machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    return (
        f"{model[1] if model else platform.processor()} ({llvm.get_host_cpu_name()}), "
        f"{THREADS} threads, {platform.system()}, Python {platform.python_version()}, {versions}"
    )


def _chart(results):
    ordered = sorted(results.items(), key=lambda item: item[1].ratio.median)
    ratios = [result.ratio for _, result in ordered]
    figure = Figure(figsize=(8, 0.19 * len(ordered) + 1), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [name for name, _ in ordered],
        [ratio.median for ratio in ratios],
        xerr=[[r.median - r.low for r in ratios], [r.high - r.median for r in ratios]],
        color=["tab:blue" if ratio.median >= 1 else "tab:red" for ratio in ratios],
        error_kw={"linewidth": 0.8},
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=HEADLINE, xlabel="the fastest peer's time over ours")
    axes.margins(y=0.01)
    axes.tick_params(axis="y", labelsize=8)
    figure.savefig(DOCS / "benchmarks.png", dpi=100)


def write(sections, rounds, first_call, extra_memory):
    _chart(sections[HEADLINE])
    parts = [
        "## Results",
        f"{_machine()}. {rounds} rounds.",
        "![Each loss's speed beside its fastest peer](benchmarks.png)",
        *(f"### {section}\n\n{_table(results)}" for section, results in sections.items()),
        "### First call and memory",
        "Importing xploss and the first call of cross-entropy, which compiles it, take "
        f"{first_call} beyond importing NumPy.",
        "At 16M elements, the losses of the 1M table allocate at most "
        f"{extra_memory[0] / 1024:.0f} KiB for the value, and {extra_memory[1] / 1024:.0f} KiB "
        "beyond the gradient for both.",
    ]
    page = DOCS / "benchmarks.md"
    method = page.read_text("utf-8").partition(MARKER)[0]
    page.write_text(method + MARKER + "\n" + "\n\n".join(parts) + "\n", "utf-8")
