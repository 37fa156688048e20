"""Decides when the formulas run in place of kernels: at the user's wish, or after a failure."""

import contextlib
import warnings
from collections.abc import Iterator

from xploss._graph.nodes import NotFusableError
from xploss._locking import lock

enabled = True

_settings: list["use_kernels"] = []
"""The settings, oldest first. The newest applies. This is not a stack, because `with` blocks in
several threads need not end in the reverse of the order in which they began."""


class use_kernels:
    """Turns the fused kernels on or off for the whole process.

    With kernels off, every loss runs its formulas as plain array code. Call it to set the switch,
    or use it in a `with` statement to set it for a block.

    Examples:
        >>> import xploss
        >>> with xploss.use_kernels(False):
        ...     print(xploss.MSELoss().explain([1.0], [0.0]))
        MSELoss runs as plain NumPy code, because kernels are switched off.
    """

    def __init__(self, on: bool) -> None:
        self._on, self._open = on, False
        with lock:
            if len(_settings) > 1 and not (_settings[-1]._open or _settings[-2]._open):
                del _settings[-2]  # it is overridden for good: no `with` block can restore it
            _keep([*_settings, self])

    def __enter__(self) -> None:
        with lock:
            self._open = True
            _keep(_settings if self in _settings else [*_settings, self])

    def __exit__(self, *exception: object) -> None:
        with lock:
            index, self._open = _settings.index(self), False
            _keep(_settings[:index] + [later for later in _settings[index:] if later._open])


def _keep(settings: list[use_kernels]) -> None:
    global enabled, _settings
    _settings, enabled = settings, settings[-1]._on if settings else True


_warned: set[str] = set()


@contextlib.contextmanager
def giving_way(kernels: str, problem: str) -> Iterator[None]:
    """Turns any error into a `NotFusableError`, and warns the first time for each `kernels`.

    The arguments go into the message, as in "CUDA kernels" and "cannot be compiled".
    """
    try:
        yield
    except NotFusableError:
        raise
    except Exception as error:  # the compilers and drivers each raise their own exceptions
        # A Ctrl-C, or a timeout that a signal handler raises, is not a failure of the kernels.
        # Python 3.11 wraps a Ctrl-C during an import in another exception.
        if isinstance(cause := error.__cause__ or error, KeyboardInterrupt | TimeoutError):
            raise cause from None
        reason = f"the {kernels} {problem} ({type(error).__name__}: {str(error).strip()})"
        with lock:
            is_first = kernels not in _warned
            _warned.add(kernels)
        if is_first:
            warnings.warn(f"xploss runs slower code, because {reason}.", RuntimeWarning, 3)
        raise NotFusableError(reason) from None
