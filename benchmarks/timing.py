"""Times several ways of doing one job in turn, so that noise falls on all alike."""

import statistics
import time
from typing import NamedTuple

ROUND_SECONDS = 0.05
SETTLE_SECONDS = 0.01
"""Lets the last runner's threads stop spinning."""


class Timing(NamedTuple):
    seconds: list[float]
    """Per call, in each round."""

    @property
    def median(self):
        return statistics.median(self.seconds)

    def __str__(self):
        units = ("s", 1), ("ms", 1e3), ("µs", 1e6)
        unit, scale = next((x for x in units if self.median * x[1] >= 0.9995), units[-1])
        return f"{self.median * scale:.3g} {unit}"


class Ratio(NamedTuple):
    """One time over another: the median of the rounds' ratios, and their quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, above, below, factor=1.0):
        pairs = zip(above.seconds, below.seconds, strict=True)
        return cls(*statistics.quantiles([factor * a / b for a, b in pairs], method="inclusive"))

    def __str__(self):
        return f"{self.median:.2f} ({self.low:.2f}–{self.high:.2f})"


def _seconds_per_call(run, calls):
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def race(runners, rounds):
    """A `Timing` for each named function."""
    calls = {}
    for name, run in runners.items():
        run()  # compiles
        least = min(_seconds_per_call(run, 1) for _ in range(2))
        if least < 1e-3:
            least = _seconds_per_call(run, 50)
        calls[name] = max(round(ROUND_SECONDS / least), 1 if least > 0.05 else 3)
    timings = {name: Timing([]) for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(SETTLE_SECONDS)
            timings[name].seconds.append(_seconds_per_call(run, calls[name]))
    return timings
