"""Results that are slow to compute, kept between runs under a key of all that they depend on.

Nothing here is committed: a fresh clone computes each result once.
"""

import hashlib
import os
import pickle
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".pytest_cache" / "oracle"


def stored(key, compute):
    """What `compute()` gave when it was last called for a key with the same `repr`."""
    path = FOLDER / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # other processes write here too
        draft.write_bytes(pickle.dumps(compute()))
        draft.replace(path)
    return pickle.loads(path.read_bytes())
