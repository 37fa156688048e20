"""What happens when this machine cannot build or run a kernel: the formulas run instead."""

import contextlib
import warnings
from collections.abc import Iterator

from xploss._graph.nodes import NotFusableError
from xploss._locking import lock

_warned: set[str] = set()


@contextlib.contextmanager
def giving_way(kernels: str, problem: str) -> Iterator[None]:
    """Turns any error into a `NotFusableError`, with a warning for the first on these `kernels`.

    Examples of the arguments are "CUDA kernels" and "cannot be compiled".
    """
    try:
        yield
    except NotFusableError:
        raise
    except Exception as error:  # each library on the way has exceptions of its own
        # Python 3.11 wraps a Ctrl-C during an import, and a signal handler may raise a timeout.
        if isinstance(cause := error.__cause__ or error, KeyboardInterrupt | TimeoutError):
            raise cause from None
        reason = f"the {kernels} {problem} ({type(error).__name__}: {str(error).strip()})"
        with lock:
            is_first = kernels not in _warned
            _warned.add(kernels)
        if is_first:
            warnings.warn(f"xploss runs slower code, because {reason}.", RuntimeWarning, 3)
        raise NotFusableError(reason) from None
