"""The one switch that turns kernels off."""

from xploss._locking import lock

enabled = True

_settings: list["use_kernels"] = []
"""The newest one holds. Blocks in several threads need not end in the order that they began."""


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
                del _settings[-2]  # no block can return to it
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
