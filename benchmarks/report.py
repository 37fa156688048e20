"""Keeps the results in a data file, and writes the measured part of docs/benchmarks.md from it."""

import csv
import importlib.metadata
import platform
import re
import statistics
from collections import defaultdict
from pathlib import Path

import llvmlite.binding as llvm
from matplotlib.figure import Figure

from benchmarks import cases
from benchmarks.cases import FIRST_CALL, MAIN_ROUTES, Result
from benchmarks.runners import THREADS
from tools.pages import paragraph, table

DOCS = Path(__file__).parents[1] / "docs"
DATA, PAGE = DOCS / "benchmarks.csv", DOCS / "benchmarks.md"
LIBRARIES = ("numpy", "llvmlite", "torch", "jax", "optax", "scikit-learn")
NUMPY_SECTIONS = {
    cases.MEDIUM: "1M elements",
    cases.LARGE: "16M elements",
    cases.REUSED: "16M elements, with memory reused",
}
_NUMBERS = ("seconds", "peer_seconds", "ratio_low", "ratio", "ratio_high", "over_floor")


def save(path, results):
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [[f"{x:.3g}" if isinstance(x, float) else x for x in row] for row in results]
        csv.writer(file, lineterminator="\n").writerows([Result._fields, *rows])


def load(path):
    def parsed(row):
        numbers = {name: float(row[name]) if row[name] else None for name in _NUMBERS}
        return Result(**row | numbers | {"size": int(row["size"])})

    with path.open(encoding="utf-8") as file:
        return [*map(parsed, csv.DictReader(file))]


def _grouped(results, key):
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def _is_large(result):
    """Whether it counts in a route's one figure."""
    return result.section in (cases.SIZES, cases.VARIED) and result.size >= cases.FEWEST_COUNTED


def _kind(result):
    if result.section in NUMPY_SECTIONS:
        return NUMPY_SECTIONS[result.section]
    return f"{result.size:,} elements" if result.variant == cases.PLAIN else result.variant


def _figure(ratio):
    return f"{ratio:.2f}" if ratio < 1.5 else f"{ratio:.1f}"


def _summary(results, average=statistics.geometric_mean):
    ratios = [x.ratio for x in results]
    return f"{_figure(average(ratios))} ({_figure(min(ratios))})" if ratios else ""


def _slower(results):
    return f"{sum(x.ratio < 1 for x in results)} of {len(results)}"


def worst_first(results, count=60):
    def times(x):
        return [f"{seconds * 1e3:.3g}" for seconds in (x.seconds, x.peer_seconds)]

    counted = [x for x in results if x.ratio and x.size >= cases.FEWEST_COUNTED]
    rows = [
        [f"{x.ratio:.2f}", x.route, x.loss, _kind(x), x.shape, *times(x), x.peer]
        for x in sorted(counted, key=lambda x: x.ratio)[:count]
    ]
    return table(["Ratio", "Route", "Loss", "Case", "Shape", "ms", "Peer's ms", "Peer"], rows)


def by_route(results):
    """The tables and figures that sum the results up."""
    sections, parts = _grouped(results, lambda x: x.section), []
    routes = _grouped(sections[cases.SIZES] + sections[cases.VARIED], lambda x: x.route)
    rows = []
    for route in filter(routes.__contains__, MAIN_ROUTES):
        columns = _grouped(routes[route], lambda x: x.section == cases.SIZES and x.size)
        large = [*filter(_is_large, routes[route])]
        each = [_summary(columns[size]) for size in (*cases.DRAWN_SIZES, False)]
        rows.append([route, _summary(large), _slower(large), *each])
    heads = [f"{size:,}" for size in cases.DRAWN_SIZES]
    heads = ["Route", f"From {cases.FEWEST_COUNTED:,} elements", "Slower", *heads, "Variants"]
    parts += [table(heads, rows)] * bool(rows)

    rows = [
        [name, _summary(found), _figure(statistics.median(x.ratio for x in found)), _slower(found)]
        for section, name in NUMPY_SECTIONS.items()
        if (found := sections[section])
    ]
    parts += [table(["NumPy, in rows of 1,000", "Mean (worst)", "Median", "Slower"], rows)] * bool(
        rows
    )

    further = _grouped(sections[cases.FURTHER], lambda x: x.route)
    rows = [[route, _summary(found)] for route, found in further.items()]
    parts += [table(["Six common losses, on other routes", "Mean (worst)"], rows)] * bool(rows)

    if calls := sections[FIRST_CALL]:
        slowest = max(calls, key=lambda x: x.seconds)
        text = (
            "Importing xploss and the first call of a loss, which compiles it, take "
            f"{statistics.median(x.seconds for x in calls):.2f} s at the median, and at most "
            f"{slowest.seconds:.2f} s (`{slowest.loss}`)."
        )
        parts.append(paragraph(text))
    return "\n\n".join(parts)


def _machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    return paragraph(
        f"{model[1] if model else platform.processor()} ({llvm.get_host_cpu_name()}), "
        f"{THREADS} threads, {platform.system()}, Python {platform.python_version()}, {versions}."
    )


def _chart(results):
    drawn = [x for x in results if x.section in (cases.SIZES, cases.VARIED)]
    drawn.sort(key=lambda x: MAIN_ROUTES.index(x.route))
    groups = _grouped(
        drawn, lambda x: f"{x.route}, {_kind(x) if x.section == cases.SIZES else x.section}"
    )
    figure = Figure(figsize=(9, 0.3 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for row, found in enumerate(groups.values()):
        ratios = [x.ratio for x in found]
        colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), 16, colors, alpha=0.35, linewidths=0)
        axes.scatter(statistics.geometric_mean(ratios), row, 160, "black", marker="|")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the peer's time over ours; a dot is a loss, and a bar the mean")
    axes.set_xticks(ticks := [0.2, 0.5, 1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    figure.savefig(DOCS / "benchmarks.png", dpi=100)


def write(results):
    """Rewrites the data file, the chart, and the page between its pairs of comments."""
    save(DATA, results)
    results, page = load(DATA), PAGE.read_text("utf-8")
    _chart(results)
    parts = {"figures": by_route(results), "machine": _machine()}
    for name, text in parts.items():
        start, end = f"<!-- measured: {name} -->\n", "<!-- end -->"
        before, rest = page.split(start)
        page = f"{before}{start}\n{text}\n\n{rest[rest.index(end) :]}"
    PAGE.write_text(page, "utf-8")
