"""Short programs that must end well: `python -m tests.processes.programs NAME`.

Each imports what it uses itself, since a first import is part of what can go wrong.
"""

import faulthandler
import os
import sys
import threading
import time
import warnings

import numpy as np

SIZE = 200_000
"""Enough for every route to run a kernel, and to share it between threads."""

RACES, OTHERS = {}, {}
"""The programs by name. Those with a race are run several times."""


def race(program):
    return RACES.setdefault(program.__name__, program)


def other(program):
    return OTHERS.setdefault(program.__name__, program)


def together(call, items):
    """The results of calls that begin at the same moment, each in a thread of its own."""
    from concurrent.futures import ThreadPoolExecutor

    start = threading.Barrier(len(items))
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(lambda item: (start.wait(), call(item))[1], items))


def in_background(function, count=1):
    """Calls it over and over, until the process ends."""

    def repeat():
        while True:
            function()

    for _ in range(count):
        threading.Thread(target=repeat, daemon=True).start()


def first_calls(value_and_grad, ones):
    """`value_and_grad(loss, pred, target)` from several threads, and again from this one."""
    import xploss

    def check(job):
        loss, *want = job
        value, grad = value_and_grad(loss, ones(SIZE), 0 * ones(SIZE))
        got = float(value), *(SIZE * float(x) for x in (grad.min(), grad.max()))
        np.testing.assert_allclose(got, [*want, want[1]], rtol=1e-5)

    jobs = [(xploss.MSELoss(), 1, 2), (xploss.L1Loss(), 1, 1), (xploss.HuberLoss(), 0.5, 1)]
    jobs += [(xploss.LogCoshLoss(), np.log(np.cosh(1)), np.tanh(1)), jobs[0]]
    together(check, jobs)
    for job in jobs:
        check(job)


def by_method(loss, pred, target):
    return loss.value_and_grad(pred, target)


def by_autograd(loss, pred, target):
    value = loss(pred.requires_grad_(), target)
    value.backward()
    return value.detach(), pred.grad


def check_one_large_call():
    import xploss

    assert xploss.MSELoss()(np.ones(SIZE), np.zeros(SIZE)) == 1


def check_children(count, program):
    """Forks again and again, and runs the program in each child."""
    import signal

    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    for _ in range(count):
        time.sleep(0.005)
        if not (child := os.fork()):
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(60)
            program()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, "a child hung or failed"


# First calls from several threads, on each route


@race
def threads_on_numpy():
    first_calls(by_method, np.ones)


@race
def threads_on_torch():
    import torch

    first_calls(by_autograd, torch.ones)


@race
def threads_on_torch_func():
    import torch

    first_calls(lambda loss, *x: torch.func.grad_and_value(loss)(*x)[::-1], torch.ones)


@race
def threads_on_compiled_torch():
    """Dynamo itself traces in one thread at a time. Our kernels first run in the others."""
    import torch

    def compiled(loss, *inputs):
        return by_autograd(torch.compile(loss.__call__, backend="aot_eager"), *inputs)

    first_calls(compiled, torch.ones)


@race
def threads_on_jax():
    import jax

    first_calls(by_method, jax.numpy.ones)


@race
def threads_on_jitted_jax():
    import jax

    first_calls(lambda loss, *x: jax.jit(jax.value_and_grad(loss.__call__))(*x), jax.numpy.ones)


@race
def threads_on_dask():
    import dask
    import dask.array as da

    first_calls(lambda *x: dask.compute(*by_method(*x)), lambda n: da.ones(n, chunks=n // 4))


@race
def threads_on_sorts_scans_and_products():
    import xploss

    rng = np.random.default_rng(0)
    x, grades = rng.normal(size=(64, 200)), rng.integers(4, size=(64, 200))
    calls = [(xploss.ListMLELoss(), x, grades), (xploss.PairwiseLogisticLoss(), x, grades)]
    calls += [(xploss.LinearHead(xploss.CrossEntropyLoss()), x, x, grades[:, 0])] + calls[:1] * 2
    got = together(lambda call: call[0].grad(*call[1:]), calls)
    with xploss.use_kernels(False):
        for (loss, *inputs), grad in zip(calls, got, strict=True):
            np.testing.assert_allclose(grad, loss.grad(*inputs), atol=1e-12)


@race
def threads_on_a_busy_machine():
    """A helper may then get its first job before it has begun to wait for one."""
    import xploss
    from xploss._kernels.cpu import threads

    threads.available_cpus = lambda: 32
    in_background(lambda: np.sort(np.arange(10**6)[::-1]), count=4)
    for _ in range(20):
        assert xploss.MSELoss()(np.ones(10 * SIZE), np.zeros(10 * SIZE)) == 1


@other
def greenlets():
    from gevent import monkey

    monkey.patch_all()
    first_calls(by_method, np.ones)


@race
def threads_of_gevent():
    import gevent.monkey

    gevent.monkey.patch_all()
    import xploss  # noqa: F401

    for call in [gevent.get_hub().threadpool.spawn(check_one_large_call) for _ in range(4)]:
        call.get(timeout=60)


@other
def threads_with_small_stacks():
    from tests.cases import FIRST_CASES

    threading.stack_size(256 * 1024)
    together(lambda case: case.loss.value_and_grad(*case.sample()), FIRST_CASES[::8])
    first_calls(by_method, np.ones)


# Ctrl-C


def interrupt_once(owner, name, error):
    """The next call of this function does its work, and then raises."""
    real = getattr(owner, name)

    def interrupted(*arguments, **options):
        setattr(owner, name, real)
        real(*arguments, **options)
        raise error

    setattr(owner, name, interrupted)


@other
def interrupted_first_calls():
    import pytest
    import torch

    import xploss
    from xploss._kernels.cpu import jit

    wrapped = RuntimeError("as Python 3.11 raises it from a class's body")
    wrapped.__cause__ = KeyboardInterrupt()
    loss, x = xploss.MSELoss(), torch.ones(SIZE)
    for place in [
        (torch.library.Library, "define", KeyboardInterrupt()),
        (torch.library, "register_vmap", KeyboardInterrupt()),
        (jit, "host", wrapped),
        (jit, "emit", TimeoutError()),
    ]:
        interrupt_once(*place)
        with pytest.raises((KeyboardInterrupt, TimeoutError)):
            loss(x, x)
    assert "fused CPU kernel" in loss.explain(x, x)
    assert torch.vmap(loss)(x[None], 0 * x[None]) == 1


# Forks


@race
def fork_during_the_first_call():
    import xploss  # noqa: F401

    in_background(check_one_large_call)
    check_children(4, check_one_large_call)


@race
def fork_while_compiling():
    import itertools

    import xploss

    def compile_another(numbers=itertools.count(1)):  # noqa: B008
        with xploss.use_kernels(True):
            loss = xploss.CrossEntropyLoss(ignore_index=-next(numbers))
            loss.explain(np.zeros((2, 3)), [0, 1])
        xploss._cache.clear()

    def child():
        with xploss.use_kernels(True):
            assert "fused" in xploss.HuberLoss(reduction="sum").explain([1.0], [0.0])

    in_background(compile_another)
    check_children(12, child)


@race
def fork_during_the_first_torch_call():
    """Within torch's own limits: without its threads, and with no first use of an operation."""
    import torch

    import xploss

    torch.set_num_threads(1)
    pred, target = torch.ones(SIZE), torch.zeros(SIZE)
    pred[0].item()

    def call():
        assert xploss.MSELoss()(pred, target).item() == 1

    (thread := threading.Thread(target=call)).start()
    check_children(4, call)
    thread.join()


# Exits and evictions


@race
def exit_while_threads_compute():
    check_one_large_call()
    in_background(check_one_large_call, count=3)
    time.sleep(0.02)


@race
def exit_while_a_thread_compiles():
    import xploss

    powers = iter(np.linspace(1.1, 1.9, 10_000).tolist())
    in_background(lambda: xploss.TweedieLoss(next(powers)).grad(np.ones(9), np.ones(9)))
    time.sleep(0.3 + np.random.default_rng().random() / 5)


@other
def exit_stops_other_threads_from_compiling():
    import atexit

    def explain():
        return xploss.MSELoss().explain([1.0], [0.0])

    def after_our_own_handler():
        asked.set()
        thread.join()
        os._exit(not ("the process is ending" in said[0] and "fused" in explain_here()))

    def explain_here():
        return xploss.L1Loss().explain([1.0], [0.0])

    atexit.register(after_our_own_handler)  # the last to be registered runs first
    import xploss

    asked, said = threading.Event(), []
    thread = threading.Thread(target=lambda: (asked.wait(), said.append(explain())), daemon=True)
    thread.start()
    sys.exit(1)  # unless the handler says otherwise


@race
def evictions_while_threads_compute():
    import gc

    import xploss

    def evict():
        xploss._cache.clear()
        gc.collect()
        time.sleep(0.05)

    def by_many_calls(*job):
        return [by_method(*job) for _ in range(30)][-1]

    in_background(evict)
    first_calls(by_many_calls, np.ones)


@other
def evictions_under_compiled_code():
    import gc

    import jax
    import torch

    import xploss

    steps = [
        (jax.jit(xploss.HuberLoss().__call__), jax.numpy.ones(SIZE)),
        (torch.compile(xploss.HuberLoss().__call__, backend="aot_eager"), torch.ones(SIZE)),
    ]
    for power in (1.25, 1.5, 1.75):
        assert [float(step(x, 0 * x)) for step, x in steps] == [0.5, 0.5]
        xploss._cache.clear()
        gc.collect()
        xploss.TweedieLoss(power)([1.0], [1.0])  # a compilation frees what is no longer used


# A machine that cannot build or run a kernel


def check_one_warning(libraries, reason):
    import xploss

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", RuntimeWarning)
        for xp in libraries:
            for loss in (xploss.MSELoss(), xploss.L1Loss()):
                assert loss(xp.ones(SIZE), xp.zeros(SIZE)) == 1
            assert reason in loss.explain(xp.ones(SIZE), xp.zeros(SIZE))
    assert [reason in str(x.message) for x in warned] == [True], warned


@other
def without_llvm():
    sys.modules["llvmlite.binding"] = None
    import jax
    import torch

    check_one_warning([np, torch, jax.numpy], "cannot be compiled or linked")


@other
def without_a_function_of_the_c_library():
    from xploss._kernels.cpu import runtime

    runtime._YIELD = "no_such_function"
    check_one_warning([np], "cannot be compiled or linked")


@other
def with_an_xla_that_refuses_our_version():
    import jax

    from xploss._backends.jax import ffi

    ffi._MINOR_VERSIONS = (999, 0)
    check_one_warning([jax.numpy], "cannot be registered with XLA")


@other
def without_memory_for_the_rows():
    """The rows of this CTC take 10 GB, and its inputs 1 MB."""
    import resource

    import jax
    import psutil
    import pytest
    import torch

    import xploss

    frames, labels, loss = 40_000, 15_000, xploss.CTCLoss()
    inputs = np.full((frames, 1, 4), -1.4, "f"), 1 + np.arange(labels)[None] % 3, [frames], [labels]
    inputs = list(map(np.asarray, inputs))
    jitted = jax.jit(jax.grad(loss.__call__)).lower(*inputs).compile()
    tensors = list(map(torch.tensor, inputs))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
    with pytest.raises(MemoryError):
        loss.grad(*inputs)
    with pytest.raises(RuntimeError, match="allocate memory"):
        loss.grad(*tensors)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        jax.block_until_ready(jitted(*inputs))


# Each adapter, at a size where the kernels run on several threads


def check_kernels_against_formulas(job):
    """`job()` must compile a kernel, and give the same numbers without one."""
    import xploss
    from xploss._kernels.cpu.jit import compile_kernel

    xploss._cache.clear()
    got = job()
    assert compile_kernel.cache_info().currsize, "no kernel was compiled"
    with xploss.use_kernels(False):
        want = job()
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-4 * np.abs(np.asarray(y)).max())


def table(rows, classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, classes)).astype("float32")
    return x, (x + rng.normal(size=x.shape)).argmax(1), rng.uniform(size=rows).astype("float32")


@other
def torch_adapters():
    import torch

    import xploss.torch

    x, y, weight = map(torch.tensor, table(4000, 50))
    head = xploss.torch.LinearHead(xploss.CrossEntropyLoss())
    for loss in [
        xploss.torch.CrossEntropyLoss(weight=weight[:50]),
        xploss.torch.functional.cross_entropy,
        xploss.torch.module(xploss.CrossEntropyLoss() + 0.5 * xploss.FocalLoss()),
        lambda x, y: head(x, x[:50].detach(), y),
        lambda x, y: xploss.CrossEntropyLoss().sum_and_weight(x, y, sample_weight=weight)[0],
    ]:
        check_kernels_against_formulas(lambda loss=loss: by_autograd(loss, x.clone(), y))


@other
def jax_adapters():
    import jax

    import xploss.jax

    x, y, weight = map(jax.numpy.asarray, table(4000, 50))
    loss = xploss.CrossEntropyLoss()
    for f in [
        lambda x, weight: xploss.jax.cross_entropy_loss(x, y, sample_weight=weight),
        lambda x, weight: xploss.jax.function(loss + xploss.FocalLoss())(x, y),
        lambda x, weight: xploss.LinearHead(loss)(x, x[:50], y, sample_weight=weight),
        lambda x, weight: sum(loss.sum_and_weight(x, y)),
        lambda x, weight: sum(loss.sum_and_weight(x, y, sample_weight=weight)),
    ]:
        check_kernels_against_formulas(lambda f=f: jax.jit(jax.grad(f, (0, 1)))(x, weight))


def keras_on(backend):
    os.environ["KERAS_BACKEND"] = backend
    warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
    import keras

    import xploss.keras

    x, y, _ = table(2048, 40)

    def fit(batch_size):
        model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(40, None, False, "zeros")])
        model.compile("sgd", xploss.keras.loss(xploss.CrossEntropyLoss()))
        weights = {label: 1 + label % 3 for label in range(40)}
        model.fit(x, y, batch_size, class_weight=weights, shuffle=False, verbose=0)
        return model.get_weights()

    check_kernels_against_formulas(lambda: [*fit(None), *fit(1024)])


@other
def keras_on_jax():
    keras_on("jax")


@other
def keras_on_torch():
    keras_on("torch")


@other
def boosters_and_the_scorer_under_joblib():
    import joblib
    from sklearn.model_selection import cross_val_score

    import xploss.sklearn
    from xploss.boosting import LGBMRegressor, XGBRegressor

    x, y, _ = table(80_000, 3)
    loss = xploss.HuberLoss()
    scoring = xploss.sklearn.scorer(loss)
    with joblib.parallel_config("threading", n_jobs=2):
        for model in (LGBMRegressor(loss=loss, verbose=-1), XGBRegressor(loss=loss)):
            model.set_params(n_estimators=3)
            check_kernels_against_formulas(
                lambda model=model: cross_val_score(model, x, y, cv=2, scoring=scoring)
            )


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(300, exit=True)
    warnings.simplefilter("error", RuntimeWarning)  # as a kernel that gives way raises
    threading.excepthook = lambda x: (threading.__excepthook__(x), os._exit(1))
    (RACES | OTHERS)[sys.argv[1]]()
