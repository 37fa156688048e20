"""Each way in which a loss can run, behind one interface."""

import contextlib
import functools
import importlib.util
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import xploss
import xploss.jax
from tests.cuda import emulator
from tests.cuda.posing import posing
from tests.support import xla


def _call(loss, method, /, *args, **keywords):
    """`method` is the name of one, or a function that takes the loss first."""
    return (method if callable(method) else getattr(type(loss), method))(loss, *args, **keywords)


class Backend:
    """NumPy. The other backends override what differs."""

    raises_on_bad_values = True
    """If false, a target outside its domain gives NaN."""
    has_half_precision = True
    slow = False
    """Whether a new loss costs it so much that the default run gives it only some cases."""
    is_route = False
    """Whether it is another way to the kernels of a backend that the default run tests fully."""
    needs = ()
    """The abilities that a case must have to run here."""

    def __init__(self, name, *, kernels):
        self.name = name
        self.kernels = kernels

    @property
    def runs_kernels(self):
        return self.kernels

    @contextlib.contextmanager
    def activate(self, *, float64):
        with xploss.use_kernels(self.kernels):
            yield

    def asarray(self, array):
        view = array.view()
        view.flags.writeable = False
        return view

    def to_numpy(self, result):
        assert isinstance(result, np.ndarray | np.generic)
        return np.asarray(result)

    def invoke(self, loss, method, args, arrays, options):
        return _call(loss, method, *args, **arrays, **options)

    def run(self, loss, method, *inputs, **keywords):
        """Calls a method of a loss on this library's copies of NumPy arrays."""
        options = {name: x for name, x in keywords.items() if not isinstance(x, np.ndarray)}
        given = [list(inputs), {name: x for name, x in keywords.items() if name not in options}]
        args, arrays = jax.tree.map(self.asarray, given)
        before = jax.tree.map(lambda x: self.to_numpy(x).tobytes(), [args, arrays])
        results = self.invoke(loss, method, args, arrays, options)
        assert jax.tree.map(lambda x: self.to_numpy(x).tobytes(), [args, arrays]) == before
        return jax.tree.map(self.to_numpy, results)


class Strict(Backend):
    has_half_precision = False

    def asarray(self, array):
        return importlib.import_module("array_api_strict").asarray(array)  # a GPU check lacks it

    def to_numpy(self, result):
        assert result.__array_namespace__().__name__ == "array_api_strict"
        return np.from_dlpack(result)


class Dask(Backend):
    """Each array is cut along its first axis."""

    raises_on_bad_values = False
    needs = ("dask",)

    def asarray(self, array):
        chunks = (2, *array.shape[1:])[: array.ndim]
        return importlib.import_module("dask.array").from_array(array, chunks, name=False)

    def to_numpy(self, result):
        return np.asarray(result.compute(scheduler="synchronous"))


class Torch(Backend):
    def gradients(self, function, loss, *inputs, of, **keywords):
        """Those of `function(loss, *inputs)` for the inputs at the indices `of`, by autodiff."""
        tensors = [self.asarray(x).requires_grad_(i in of) for i, x in enumerate(inputs)]
        arrays = {name: self.asarray(x) for name, x in keywords.items()}
        value = self.invoke(loss, function, tensors, arrays, {})
        return [*map(self.to_numpy, torch.autograd.grad(value, [tensors[i] for i in of]))]

    def asarray(self, array):
        if array.dtype == ml_dtypes.bfloat16:
            return self.asarray(array.view(np.int16)).view(torch.bfloat16)
        usable = array.flags.writeable and min(array.strides, default=0) >= 0
        return torch.from_numpy(array if usable else array.copy())

    def to_numpy(self, result):
        if result.dtype == torch.bfloat16:
            return result.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        return result.numpy(force=True)


_traced_apart = jax.make_user_context()


def _transformed(loss, *inputs, transform, function, of, **keywords):
    return transform(lambda *inputs: _call(loss, function, *inputs, **keywords), of)(*inputs)


class Jax(Backend):
    slow = True

    def gradients(self, function, loss, *inputs, **keywords):
        return self.run(
            loss, _transformed, *inputs, transform=jax.grad, function=function, **keywords
        )

    @contextlib.contextmanager
    def activate(self, *, float64):
        # The switch is read as a function is traced, and JAX keeps its traces.
        with (
            jax.enable_x64(float64),
            super().activate(float64=float64),
            _traced_apart(self.kernels),
        ):
            yield

    def asarray(self, array):
        return jax.numpy.asarray(array)

    def to_numpy(self, result):
        assert isinstance(result, jax.Array)
        return np.asarray(result)


class JittedJax(Jax):
    """The loss is an argument of the jitted function, so its parameters are traced too."""

    raises_on_bad_values = False

    def invoke(self, loss, method, args, arrays, options):
        return _jitted(loss, args, arrays, method, tuple(options.items()))


# Every loss meets users' machine code here, even where XLA_FLAGS asks for less.
@jax.jit(static_argnums=(3, 4), compiler_options=xla.AS_USERS_COMPILE)
def _jitted(loss, args, arrays, method, options):
    return _call(loss, method, *args, **arrays, **dict(options))


@contextlib.contextmanager
def kernels_at_every_size():
    """Within it, JAX and traced torch run kernels even where the formulas would be quicker."""
    with (
        mock.patch("xploss._backends.jax.autodiff.FEWEST_IN_EXAMPLE", 0),
        mock.patch("xploss._backends.torch.custom_op.FEWEST_COMPILED", 0),
        mock.patch("xploss._backends.torch.custom_op.FEWEST_IN_EXAMPLE", 0),
        _traced_apart("at every size"),
    ):
        yield


class _Route:
    raises_on_bad_values = False
    slow = is_route = True

    @contextlib.contextmanager
    def activate(self, *, float64):
        with super().activate(float64=float64), kernels_at_every_size():
            yield


class JaxKernels(_Route, JittedJax):
    """Kernels within a jitted program."""


@contextlib.contextmanager
def as_on_an_accelerator():
    """Within it, JAX gets the program that a GPU or a TPU would, and runs it on the CPU."""
    with mock.patch("jax.default_backend", return_value="gpu"), _traced_apart("accelerator"):
        yield


class JaxPasses(JittedJax):
    """The program for an accelerator."""

    is_route = True
    runs_kernels = False  # with kernels on, XLA gets the rewritten formulas

    @contextlib.contextmanager
    def activate(self, *, float64):
        with super().activate(float64=float64), as_on_an_accelerator():
            yield


class MappedTorch(_Route, Torch):
    """Kernels under `torch.func`. The call is the second of two examples."""

    def invoke(self, loss, method, args, arrays, options):
        def call(args, arrays):
            return _call(loss, method, *args, **arrays, **options)

        results = torch.func.vmap(call)(
            *jax.tree.map(lambda x: x.expand(2, *x.shape), (args, arrays))
        )
        return jax.tree.map(lambda x: x[1], results)

    def gradients(self, function, loss, *inputs, **keywords):
        transform = torch.func.grad
        return self.run(
            loss, _transformed, *inputs, transform=transform, function=function, **keywords
        )


class CompiledTorch(_Route, Torch):
    """Kernels within one compiled graph. Inductor would have nothing to do there but call them."""

    def invoke(self, loss, method, args, arrays, options):
        torch.compiler.reset()
        compiled = torch.compile(_call, backend="aot_eager", fullgraph=True)
        return compiled(loss, method, *args, **arrays, **options)


def _span(array):
    """The memory under a view as a flat array, and the view's offset in it, in elements.

    An upload makes a view dense, so this is uploaded and the view is made again on the device. It
    lies as far from an aligned address as the view does from the start of its base.
    """
    if not array.size or any(stride % array.itemsize for stride in array.strides):
        return None
    low, high = np.lib.array_utils.byte_bounds(array)
    start = array.base.ctypes.data if isinstance(array.base, np.ndarray) else low
    padding = (low - start) % 256 // array.itemsize
    flat = np.zeros(padding + (high - low) // array.itemsize, array.dtype)
    offset = padding + (array.ctypes.data - low) // array.itemsize
    memory = flat.view("uint8"), offset * array.itemsize, array.strides
    np.ndarray(array.shape, array.dtype, *memory)[...] = array
    return flat, offset


class CuPy(Backend):
    raises_on_bad_values = False

    def activate(self, *, float64):
        if reason := why_no_gpu():
            pytest.skip(reason)
        self.cupy = importlib.import_module("cupy")
        return super().activate(float64=float64)

    def asarray(self, array):
        if not (span := _span(array)):
            return self.cupy.asarray(array.copy())
        flat, offset = span
        start = self.cupy.asarray(flat)[offset:]
        return self.cupy.lib.stride_tricks.as_strided(start, array.shape, array.strides)

    def to_numpy(self, result):
        assert isinstance(result, self.cupy.ndarray)
        return result.get()


class EmulatedCuPy(CuPy):
    """The CuPy backend and its CUDA source, run on the CPU."""

    slow = True

    @contextlib.contextmanager
    def activate(self, *, float64):
        with emulator.installed() as self.cupy, xploss.use_kernels(self.kernels):
            yield


class CudaTorch(Torch):
    raises_on_bad_values = False
    device = "cuda"
    compile = staticmethod(torch.compile)

    def activate(self, *, float64):
        if not torch.cuda.is_available():
            pytest.skip("torch finds no GPU")
        return super().activate(float64=float64)

    def asarray(self, array):
        if min(array.strides, default=0) < 0 or not (span := _span(array)):
            return super().asarray(array.copy()).to(self.device)
        flat, offset = span
        strides = [stride // array.itemsize for stride in array.strides]
        return super().asarray(flat).to(self.device).as_strided(array.shape, strides, offset)

    def to_numpy(self, result):
        assert result.is_cuda
        return super().to_numpy(result)


class EmulatedCudaTorch(CudaTorch):
    """CPU tensors pose as CUDA tensors, and the emulator runs their kernels."""

    slow = is_route = True
    device = "cpu"
    compile = staticmethod(functools.partial(torch.compile, backend="aot_eager"))

    @contextlib.contextmanager
    def activate(self, *, float64):
        with posing(), xploss.use_kernels(self.kernels):
            yield


@functools.cache
def why_no_gpu():
    """Why CuPy cannot run here, or None if it can."""
    if not importlib.util.find_spec("cupy"):
        return "CuPy is not installed"
    return None if importlib.import_module("cupy").is_available() else "CuPy finds no GPU"


BACKENDS = [
    Backend("numpy", kernels=True),
    Backend("numpy-plain", kernels=False),
    Strict("strict", kernels=False),
    Torch("torch", kernels=True),
    Torch("torch-plain", kernels=False),
    Jax("jax", kernels=False),
    JittedJax("jax-jit", kernels=False),
    JaxKernels("jax-kernels", kernels=True),
    JaxPasses("jax-passes", kernels=True),
    MappedTorch("torch-vmap", kernels=True),
    EmulatedCuPy("cuda-emulated", kernels=True),
    CuPy("cupy", kernels=True),
    CudaTorch("torch-cuda", kernels=True),
    EmulatedCudaTorch("torch-cuda-emulated", kernels=True),
]

COMPILED_TORCH = CompiledTorch("torch-compiled", kernels=True)
"""Tracing each call of the whole suite would double its time, so tests ask for this one."""

ROUTES = [*BACKENDS, COMPILED_TORCH, Dask("dask", kernels=True)]
"""Every way to run a loss, for the tests of the conventions."""

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed it")


def over_backends(backends):
    return pytest.mark.parametrize("xp", backends, ids=lambda xp: xp.name, indirect=True)
