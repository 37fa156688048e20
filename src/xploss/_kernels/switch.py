"""The one switch that turns kernels off."""

enabled = True


class use_kernels:
    """Turns the fused kernels on or off for the whole process.

    With kernels off, every loss runs its formulas as plain array code, which a debugger can step
    through. Call it to set the switch, or use it in a `with` statement to set it for a block.

    Examples:
        >>> import xploss
        >>> with xploss.use_kernels(False):
        ...     print(xploss.MSELoss().explain([1.0], [0.0]))
        MSELoss runs as plain NumPy code, because kernels are switched off.
    """

    def __init__(self, on: bool) -> None:
        global enabled
        self._before, enabled = enabled, on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global enabled
        enabled = self._before
