"""Times several ways of doing one job in turn, so that noise falls on all alike."""

import statistics
import time
from typing import NamedTuple

ROUND_SECONDS = 0.01
SLOW_SECONDS = 0.04
"""A call that takes longer needs no settling."""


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
    def of(cls, above, below):
        pairs = zip(above.seconds, below.seconds, strict=False)
        return cls(*statistics.quantiles([a / b for a, b in pairs], method="inclusive"))

    def __str__(self):
        return f"{self.median:.2f} ({self.low:.2f}–{self.high:.2f})"


def _seconds_per_call(run, least):
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < least:
        run()
        calls += 1
    return spent / calls


def race(runners, rounds, *, settle=0.005, too_slow=float("inf")):
    """A `Timing` for each named function. One that takes `too_slow` seconds gets two rounds.

    In each round it first runs for `settle` seconds, while the last one's threads stop spinning.
    """
    timings = {name: Timing([]) for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            seconds = timings[name].seconds
            if len(seconds) < 2 or min(seconds) < too_slow:
                first = _seconds_per_call(run, settle)
                slow = first > max(SLOW_SECONDS, 4 * settle)
                seconds.append(first if slow else _seconds_per_call(run, ROUND_SECONDS))
    return timings
