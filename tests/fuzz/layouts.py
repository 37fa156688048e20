"""Arrays in odd layouts, beside unreadable pages, so that a step past either end crashes."""

import ctypes
import mmap

import numpy as np

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _guarded(size, gap, *, at_end):
    """`size` bytes, `gap` bytes from an unreadable page. As floats, those around them are NaN."""
    page = mmap.PAGESIZE
    body = (size + gap) // page * page + page
    memory = np.frombuffer(mmap.mmap(-1, body + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in (0, page + body):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + body - size - gap if at_end else page + gap
    return memory[start : start + size]


def lay_out(rng, x, *, tidy, writable=False):
    """An array like `x`, which if not `tidy` may be transposed, stepped, reversed or unaligned.

    Unless it is `writable`, it may also be a broadcast or a sliding window, and so repeat values.
    """
    if not x.size:
        return x
    order = range(x.ndim) if tidy or rng.random() < 0.5 else rng.permutation(x.ndim)
    odd = not tidy and rng.random() < 0.6

    def oddly(share):
        return odd and rng.random() < share

    step, strides = x.itemsize + oddly(0.1), [0] * x.ndim
    for axis in reversed(order):
        step *= 2 if oddly(0.2) else 1
        strides[axis] = -step if oddly(0.2) else step
        step *= x.shape[axis] + oddly(0.2)
    if x.ndim and not writable:
        if oddly(0.2):
            strides[rng.integers(x.ndim)] = 0
        elif oddly(0.15):
            strides = [x.itemsize] * x.ndim

    reaches = [stride * (size - 1) for stride, size in zip(strides, x.shape, strict=True)]
    size, first = sum(map(abs, reaches)) + x.itemsize, -sum(min(reach, 0) for reach in reaches)
    memory = _guarded(size, int(oddly(0.15)), at_end=rng.random() < 0.7)
    result = np.ndarray(x.shape, x.dtype, memory, first, strides)
    result[...] = x
    return result
