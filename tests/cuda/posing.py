"""CPU tensors that pose as CUDA tensors, and as much of `torch.cuda` as the tests use."""

import contextlib
import functools
import itertools
import sys
from unittest import mock

import torch

from tests.cuda import emulator, toolchain
from tests.cuda.emulator import state
from xploss._backends.torch import cuda
from xploss._internals import torch as internals

_memory_on = cuda._memory_on.__wrapped__
_handles = itertools.count(1000)


def _gpu_of(x):
    return getattr(x, "gpu", 0)


def _only_for_us(posed, name):
    """A property of tensors. torch's own Python, such as its compiler, still sees the real one."""
    real = getattr(torch.Tensor, name)

    def get(x):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return real.__get__(x) if caller.startswith("torch") else posed(x)

    return property(get)


class Stream(emulator.Stream):
    def __init__(self):
        super().__init__(next(_handles))
        self.cuda_stream = self.ptr

    def wait_stream(self, other=None):
        """An emulated kernel has ended by the time it is launched."""

    synchronize = wait_stream


def _current_stream(device=None):
    stream = Stream()
    stream.ptr = stream.cuda_stream = state.stream
    return stream


class CUDAGraph:
    """It holds xploss's kernels alone. torch's own operations run once, as they are captured."""

    def __init__(self):
        self.launches, self.pool = [], []

    def replay(self):
        for launch in self.launches:
            emulator.execute(launch)


@contextlib.contextmanager
def _capturing(graph):
    def data_ptr(x):
        graph.pool.append(x.untyped_storage())
        return torch._C.TensorBase.data_ptr(x)

    with (
        Stream(),
        mock.patch.object(state, "captured", graph.launches),
        mock.patch.object(torch.Tensor, "data_ptr", data_ptr),
    ):
        yield
    assert len({launch.stream for launch in graph.launches}) == 1, "a kernel left the capture"


def _addmm(total, left, right, _real=torch.addmm, **options):
    """On the CPU, torch's own has no `out_dtype`."""
    if left.device.type == "cpu" and (dtype := options.pop("out_dtype", None)):
        left, right = left.to(dtype), right.to(dtype)
    return _real(total, left, right, **options)


def _emulated(source, names, gpu):
    return [functools.partial(emulator.launch, source, name, gpu) for name in names]


@contextlib.contextmanager
def posing(loader=_emulated):
    """Within it, each tensor is on GPU 0, or on the one that its attribute `gpu` names.

    -1 is the CPU. `loader` takes the place of NVRTC and the driver.
    """
    toolchain.require_compiler()
    replaced = {
        torch.Tensor: {
            "get_device": _gpu_of,
            "is_cuda": _only_for_us(lambda x: _gpu_of(x) >= 0, "is_cuda"),
            "is_cpu": _only_for_us(lambda x: _gpu_of(x) < 0, "is_cpu"),
        },
        torch: {"addmm": _addmm},
        internals: {"raw_stream": lambda gpu: state.stream},
        torch.cuda: {
            "Stream": Stream,
            "stream": lambda stream: stream,
            "current_stream": _current_stream,
            "synchronize": lambda device=None: None,
            "get_device_capability": lambda device=None: (9, 0),
            "CUDAGraph": CUDAGraph,
            "graph": _capturing,
        },
        cuda: {"_load": loader, "_memory_on": _memories(loader)},
    }
    with contextlib.ExitStack() as stack:
        for owner, attributes in replaced.items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **attributes))
        yield


@functools.cache
def _memories(loader):
    return functools.cache(_memory_on)
