"""Times every loss on every route beside its peers: `python -m benchmarks.cpu [patterns]`.

With patterns, it runs only the cases whose section, loss, variant and size match them all. It
prints the worst cases first.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tqdm import tqdm

from benchmarks import cases, jobs, report

WORKERS = 2
"""They compile at the same time, which takes longest, and then time their cases in turn."""

# glibc then keeps large blocks, as a caching allocator would, and no peer pays for page faults.
REUSED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17000000000",
    "MALLOC_ARENA_MAX": "1",
}


def run(chosen, options):
    """Yields the results, in fresh processes."""
    spawn = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, spawn) for _ in range(WORKERS)]
    for start in tqdm(range(0, len(chosen), WORKERS), chosen[0].section, mininterval=30):
        prepared = [
            worker.submit(cases.prepare, case, options.seed, options.skip)
            for worker, case in zip(workers, chosen[start:], strict=False)
        ]
        errors = [future.exception() for future in prepared]
        for worker, case, error in zip(workers, chosen[start:], errors, strict=False):
            if error:
                yield RuntimeError(f"{case}: {error!r}")
            else:
                yield from worker.submit(cases.time_prepared, options.rounds).result()
    for worker in workers:
        worker.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as Huber, hvp, 16M or first-call")
    parser.add_argument("--seed", type=int, default=37, help="draws the shapes and variants")
    parser.add_argument("--variants", type=int, default=2, help="the most for each loss")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip", nargs="+", default=[], choices=cases.ROUTES, metavar="ROUTE")
    parser.add_argument("--csv", type=Path, help="a file to keep the results in")
    parser.add_argument("--write", action="store_true", help="update the docs with the results")
    options = parser.parse_args()
    if options.write and (options.patterns or options.skip):
        parser.error("--write needs a whole run")

    def matches(*parts):
        return all(re.search(x, " ".join(map(str, parts))) for x in options.patterns)

    every = cases.draw_cases(options.seed, options.variants)
    chosen = [x for x in every if matches(x.section, x.loss, x.variant, x.size)]
    results, failures = [], []
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool would start up during a timing
    for section, group in itertools.groupby(chosen, lambda case: case.section):
        with mock.patch.dict(os.environ, REUSED_MEMORY if section == cases.REUSED else {}):
            for found in run([*group], options):
                (failures if isinstance(found, Exception) else results).append(found)
        if options.csv:
            report.save(options.csv, results)
    names = [name for name in jobs.LOSSES if matches(cases.FIRST_CALL, name)]
    results += [cases.first_call(name, options.seed) for name in names]

    print(report.worst_first(results), report.by_route(results), *failures, sep="\n\n")
    if options.csv:
        report.save(options.csv, results)
    if failures:
        sys.exit(f"{len(failures)} cases failed.")
    if options.write:
        report.write(results)


if __name__ == "__main__":
    main()
