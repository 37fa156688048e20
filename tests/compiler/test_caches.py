"""What compiled code keeps, what a new size costs, and the switch that turns kernels off."""

import signal
import sys
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xploss
from tests.support.cpu import compiled_signatures, run_script
from xploss import _cache
from xploss._backends.numpy import NumpyMemory
from xploss._kernels import sizes
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.executable import compile_call
from xploss._plan import Spec
from xploss._plan.request import VALUE

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
RESIDENT = """
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
    x = np.ones(8)
    xploss.HuberLoss().value_and_grad(x, x)
    before = resident()
"""


@linux_only
def test_a_compiled_kernel_keeps_little_memory_and_the_caches_count_it():
    script = """
    xploss.TweedieLoss(1.1).value_and_grad(x, x)
    before, counted = resident(), xploss._cache._used
    for step in range(1, 31):
        xploss.TweedieLoss(1.1 + step / 100).value_and_grad(x, x)
    print((resident() - before) / 30, (xploss._cache._used - counted) / 30)
    """
    kept, counted = map(float, run_script(RESIDENT + script).split())
    assert kept < 300_000
    assert kept * _cache.LIMIT / counted < 256e6


@linux_only
def test_the_caches_stay_within_their_limit():
    script = """
    xploss._cache.LIMIT = 4e6
    x = np.ones(20000, "float32")
    for size in range(2, len(x)):
        xploss.MSELoss().value_and_grad(x[:size], x[:size])
    print(resident() - before)
    """
    assert int(run_script(RESIDENT + script)) < 4e6 * 256e6 / _cache.LIMIT + 4e6


def test_a_local_class_is_freed():
    output = run_script("""
        import gc, weakref

        def define():
            class Local(xploss.Residual):
                def formula(self, xp, r):
                    return r * r

            Local()
            return weakref.ref(Local)

        local = define()
        gc.collect()
        print(local())
    """)
    assert output == "None"


def test_a_spec_has_the_same_key_in_any_process():
    script = "xploss.L1Loss(); print(xploss.TweedieLoss(1.25)._spec.key)"
    assert run_script(script) == xploss.TweedieLoss(1.25)._spec.key


def test_a_new_size_needs_no_new_plan():
    loss, logits = xploss.CrossEntropyLoss(ignore_index=-1), np.zeros((300, 40, 10), "float32")
    with (
        compiled_signatures(),
        mock.patch.object(Spec, "plan", autospec=True, side_effect=Spec.plan) as plan,
    ):
        for batch, length in [(200, 20), (201, 20), (299, 25)]:
            value = loss(logits[:batch, :length].copy(), np.zeros((batch, length), int))
            assert value == pytest.approx(np.log(10))
    assert plan.call_count == 1


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.sampled_from([1, 2, 7, 64, 65, 300, 4000]), min_size=3, max_size=3),
    order=st.sampled_from("CF"),
    loss=st.sampled_from([xploss.MSELoss(), xploss.CosineLoss(axis=1), xploss.RMSELoss()]),
)
def test_a_replayed_plan_is_the_one_that_would_be_made_afresh(shape, order, loss):
    like, memory = np.lib.stride_tricks.as_strided, NumpyMemory()
    ordered = shape if order == "C" else shape[::-1]
    strides = 4 * np.cumprod([1, *ordered[:0:-1]])[:: -1 if order == "C" else 1]
    x = like(np.zeros(1, "float32"), shape, strides.tolist())  # which is never read
    operands = loss._operands((x, x), {}, None, None)
    arrays = [None if x is None else memory.describe(memory.locate(x)[0]) for x in operands]

    replayed = compile_call(CpuExecutable, loss._spec, (VALUE,), arrays, "float64")
    given = loss._spec.named(arrays)
    fresh = CpuExecutable.arrange(loss._spec.plan((VALUE,), given, "float64", True), given)()
    assert (replayed.table, replayed.scratch) == (fresh.table, fresh.scratch)
    assert [x.digest for x in replayed.program.kernels] == [x.digest for x in fresh.program.kernels]


@pytest.mark.parametrize("read", [int, float, hash, str, lambda n: len(range(n))])
def test_a_record_serves_only_the_size_that_was_read_out_of_it(read):
    replay = sizes.record(lambda n: (read(n[0]), n[1] + 1), [5, 6])
    assert (replay(5, 8), replay(6, 8)) == ((read(5), 9), None)


def test_overlapping_blocks_in_two_threads_leave_kernels_on():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with xploss.use_kernels(False):
            entered.set()
            leave.wait(10)

    thread = threading.Thread(target=other)
    with xploss.use_kernels(True):
        with xploss.use_kernels(False):
            thread.start()
            entered.wait(10)
        assert "switched off" in xploss.MSELoss().explain([1.0], [0.0])
        leave.set()
        thread.join()
        assert "fused" in xploss.MSELoss().explain([1.0], [0.0])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_a_signal_handler_can_use_a_loss_during_a_compilation():
    output = run_script("""
        import signal
        x, values = np.ones(8), []
        xploss.MSELoss()(x, x)

        def handle(*_):
            values.append(float(xploss.LpLoss(2.0, reduction="sum")(x, 0 * x)))

        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        for step in range(4):
            xploss.TweedieLoss(1.1 + step / 10).value_and_grad(x, x)
        print(values)
    """)
    assert output == "[8.0]"


def test_out_may_be_a_memmap_with_no_temporary(tmp_path):
    pred, loss = np.ones(2**21, "float32"), xploss.MSELoss(reduction="sum")
    out = np.memmap(tmp_path / "grad", "float32", "w+", shape=pred.shape)
    target = loss.grad(pred, pred, out=out).copy()
    tracemalloc.start()
    loss.grad(pred, target, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pred.nbytes / 10
    assert (out == 2).all()
