"""Takes away each private name of a framework in turn, and checks the results without it.

A name is gone only while xploss is imported, since the framework still needs it itself.
"""

import importlib
import os
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

import numpy as np

X = np.random.default_rng(0).normal(size=(2, 200, 100)).astype("float32")
VALUE, GRAD = np.mean((X[0] - X[1]) ** 2), 2 * (X[0] - X[1]) / X[0].size


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6 * np.abs(np.asarray(want)).max())


def use_torch(name):
    import torch

    import xploss.torch

    loss, (x, y) = xploss.torch.MSELoss(), torch.tensor(X)
    functions = [loss, lambda x, y: xploss.LinearHead(xploss.MSELoss())(x, torch.eye(100), y)]
    if "functorch" not in name or "active" in name:  # the rest take the same ways, and take long
        functions.append(torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True))
    for function in functions:
        (value := function(leaf := x.clone().requires_grad_(), y)).backward()
        assert_close(value.item(), VALUE)
        assert_close(leaf.grad, GRAD)
    assert_close(torch.func.grad(loss)(x, y), GRAD)
    assert_close(torch.func.vmap(torch.func.grad(loss))(x, y) / len(x), GRAD)
    assert_close(torch.func.jvp(lambda x: loss(x, y), (x,), (x,))[1], (GRAD * X[0]).sum())


def use_jax(name):
    import jax

    import xploss.jax

    x, y = jax.numpy.asarray(X)
    head = xploss.LinearHead(xploss.MSELoss(reduction="none"))
    for function in (xploss.jax.mse_loss, lambda x, y: head(x, np.eye(100, dtype="f"), y).mean()):
        value, grad = jax.jit(jax.value_and_grad(function))(x, y)
        assert_close(value, VALUE)
        assert_close(grad, GRAD)
    assert_close(jax.vmap(jax.grad(xploss.jax.mse_loss))(x, y) / len(x), GRAD)


def use_keras(name):
    import keras

    import xploss.keras

    tokens, labels = np.array([[1, 2, 0], [3, 0, 0]]), np.array([[0, 1, 2], [2, 0, 0]])
    for masks in (True, False):
        model = keras.Sequential([keras.layers.Embedding(4, 3, mask_zero=masks)])
        model.compile(loss=xploss.keras.loss(loss := xploss.CrossEntropyLoss()))
        got, logits = model.test_on_batch(tokens, labels), model.get_weights()[0][tokens]
        assert_close(got, loss(logits, labels, where=tokens >= masks))


def names_of(framework):
    importlib.import_module(f"xploss._internals.{framework}")
    return sys.modules["xploss._internals"].wanted


def use_without(framework, name):
    resolve = pkgutil.resolve_name
    with mock.patch("pkgutil.resolve_name", lambda x: resolve(x + "_gone" * (x == name))):
        importlib.import_module(f"xploss.{framework}")
    assert name in names_of(framework)
    globals()[f"use_{framework}"](name)


def compile_without(name):
    """Dynamo's two names are needed before torch is imported, so they are not among the rest."""
    import torch

    import xploss.torch
    from xploss._internals import dynamo
    from xploss._plan import spec

    if name == "TracingContext":
        dynamo.sys = SimpleNamespace(modules={})
    else:
        for function in (dynamo.torch_is_compiling, dynamo.preload, spec._compiled_key):
            delattr(function, name)
    x, y = torch.tensor(X)
    for function in (xploss.torch.MSELoss(), xploss.torch.functional.mse_loss, xploss.MSELoss()):
        compiled = torch.compile(function, backend="aot_eager")
        assert_close(torch.autograd.grad(compiled(x.requires_grad_(), y), x)[0], GRAD)


def in_a_fork(function, *arguments):
    """The framework is imported only once, and xploss anew in each child."""
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        return child.submit(function, *arguments).result()


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    framework = sys.argv[1]
    importlib.import_module("torch._dynamo" if framework == "torch" else framework)
    names = [x for x in in_a_fork(names_of, framework) if x.startswith(framework)]
    assert names
    for name in names:
        print(name, flush=True)
        in_a_fork(use_without, framework, name)
    for name in ("TracingContext", "_dynamo_marked_constant") if framework == "torch" else ():
        in_a_fork(compile_without, name)
