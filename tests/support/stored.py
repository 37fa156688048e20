"""Results that are slow to compute, kept between runs under a key of all that they depend on.

Nothing here is committed: a fresh clone computes each result once.
"""

import atexit
import functools
import hashlib
import pickle
import sqlite3
from pathlib import Path

import mpmath

PATH = Path(__file__).parents[2] / ".pytest_cache" / "oracle.sqlite"


@functools.cache
def _database(path):
    path.parent.mkdir(exist_ok=True)
    database = sqlite3.connect(path, timeout=600, isolation_level=None)  # every worker writes to it
    database.execute("PRAGMA synchronous = OFF")
    database.execute("CREATE TABLE IF NOT EXISTS results (key PRIMARY KEY, result)")
    atexit.register(database.close)
    return database


def stored(key, compute):
    """What `compute()` gave when it was first called for a key with the same `repr`."""
    key = key, mpmath.__version__  # whose numbers one version cannot read from another's pickle
    database, digest = _database(PATH), hashlib.sha256(repr(key).encode()).digest()
    if found := database.execute("SELECT result FROM results WHERE key = ?", [digest]).fetchall():
        return pickle.loads(found[0][0])
    result = compute()
    database.execute("REPLACE INTO results VALUES (?, ?)", [digest, pickle.dumps(result)])
    return result
