"""The oracle's results, which take minutes to compute. `nox -s oracle` records them anew.

Each is kept under a digest of all that it depends on. One that is not on record is computed.
"""

import functools
import gzip
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mpmath import mp, mpf

PATH = Path(__file__).parents[1] / "oracle.json.gz"
_USERS = ("tests/contract/test_accuracy.py", "tests/compiler/test_long_rows.py")
_FOLDER = "XPLOSS_RECORD_ORACLE_IN"


@functools.cache
def _record(path):
    return {} if _FOLDER in os.environ else json.loads(gzip.decompress(path.read_bytes()))


def _encoded(x):
    if isinstance(x, dict):
        return {name: _encoded(item) for name, item in x.items()}
    if isinstance(x, list | tuple):
        return list(map(_encoded, x))
    sign, mantissa, exponent, _ = (+mpf(x))._mpf_
    return f"{'-' * sign}{int(mantissa):x}p{int(exponent)}" if mp.isfinite(x) else str(x)


def _decoded(x):
    if not isinstance(x, str):
        return (
            {k: _decoded(y) for k, y in x.items()} if isinstance(x, dict) else [*map(_decoded, x)]
        )
    mantissa, _, exponent = x.partition("p")
    return mp.ldexp(int(mantissa, 16), int(exponent)) if exponent else mpf(x)


def recorded(key, compute, bits):
    """The numbers that `compute()` gives, rounded to so many bits."""
    record, digest = _record(PATH), hashlib.sha256(repr(key).encode()).hexdigest()[:20]
    if digest not in record:
        result = compute()
        with mp.workprec(bits):
            record[digest] = _encoded(result)
        if _FOLDER in os.environ:
            with Path(os.environ[_FOLDER], str(os.getpid())).open("a") as file:
                print(json.dumps([digest, record[digest]]), file=file)
    return _decoded(record[digest])


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "-q", "--tier=both", *_USERS, *sys.argv[1:]]
        subprocess.run(command, env=os.environ | {_FOLDER: folder}, check=True)
        lines = [line for path in Path(folder).iterdir() for line in path.read_text().splitlines()]
    text = json.dumps(dict(map(json.loads, lines)), sort_keys=True, separators=(",", ":"))
    PATH.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
