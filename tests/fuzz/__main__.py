"""Compares the kernels with the formulas, on random calls of every case in odd layouts."""

import argparse
import collections
import faulthandler
import sys
import warnings

import numpy as np

from tests.cases import CASES
from tests.fuzz.calls import Draw
from tests.fuzz.routes import check

FEWEST_ACCEPTED = 0.8
"""The share of calls that must give results. The others test only that each route refuses."""


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="with `--calls 1`, replays that call")
    parser.add_argument(
        "--special", type=float, default=0.2, help="the share with ∞, NaN, huge or subnormal inputs"
    )
    arguments = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")

    cases = [case for case in CASES if case.can("any shape", "adapter")]
    order = np.random.default_rng(arguments.seed).permutation(len(cases))
    counts, failed = collections.Counter(), []
    for number in range(arguments.first, arguments.first + arguments.calls):
        rng = np.random.default_rng([arguments.seed, number])
        call = Draw(rng, cases[order[number % len(cases)]], arguments.special).call()
        if call is None:
            continue
        print(number, call, flush=True)  # first, in case it crashes
        routes, faults = check(rng, call)
        counts.update(routes)
        if faults:
            failed.append(number)
            print(*(f"  WRONG {fault}" for fault in faults), sep="\n")
    print(f"Of {arguments.calls} calls, these gave results: {dict(counts)}. These failed: {failed}")
    sys.exit(bool(failed) or counts["kernel"] < FEWEST_ACCEPTED * arguments.calls)


if __name__ == "__main__":
    main()
