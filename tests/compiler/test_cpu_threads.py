"""The CPU kernels' threads: how many, the same sums on any number, and safety."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import xploss
from tests.support.cpu import run_script
from xploss._kernels.cpu import threads

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(4001, 301)), RNG.integers(301, size=4001)
LOSS = xploss.CrossEntropyLoss()

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and CPU affinity")


@pytest.fixture
def _many_cpus(monkeypatch):
    monkeypatch.setattr(threads, "available_cpus", lambda: 7)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.usefixtures("_many_cpus")
def test_results_are_bit_identical_on_any_number_of_threads(monkeypatch, dtype):
    logits, results = LOGITS.astype(dtype), set()
    for count in (1, 2, 3, 7, 7):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        assert f"on {count} thread" in LOSS.explain(logits, LABELS)
        outputs = (
            *LOSS.value_and_grad(logits, LABELS, sample_weight=LABELS / 7),
            *xploss.DiceLoss().value_and_grad(*np.abs(np.tanh([logits.ravel(), logits.T.ravel()]))),
        )
        results.add(b"".join(x.tobytes() for x in outputs))
    assert len(results) == 1


@pytest.mark.usefixtures("_many_cpus")
def test_tensors_follow_torch(monkeypatch):
    before = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert f"on {count} thread" in LOSS.explain(torch.tensor(LOGITS), LABELS)
    finally:
        torch.set_num_threads(before)


@linux_only
def test_threads_follow_affinity():
    output = run_script("""
        import os, psutil
        before = psutil.Process().num_threads()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(loss(x, 0 * x), psutil.Process().num_threads() - before)
    """)
    assert output == "1.0 0"


@pytest.mark.usefixtures("_many_cpus")
def test_calls_from_several_threads_including_the_first():
    class Fresh(xploss.CrossEntropyLoss):
        pass

    def call(rows):
        return Fresh().value_and_grad(LOGITS[:rows], LABELS[:rows])

    sizes = [4001, 17, 2500, 1] * 8
    with ThreadPoolExecutor(8) as pool:
        for rows, (value, grad) in zip(sizes, pool.map(call, sizes), strict=True):
            want = LOSS.value_and_grad(LOGITS[:rows], LABELS[:rows])
            assert value == want[0]
            assert (grad == want[1]).all()


def test_the_gil_is_released(monkeypatch):
    """This thread sees a half-written result, which it could not if the kernel held the GIL."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    pred, out, seen = np.ones(2**23), np.zeros(2**23), threading.Event()

    def work():
        for _ in range(200):
            out[[0, -1]] = 0
            xploss.BCEWithLogitsLoss().grad(pred, pred, out=out)
            if seen.is_set():
                return

    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        first, last = out[:: len(out) - 1].tolist()
        if first and not last:
            seen.set()
    assert seen.is_set()


@linux_only
def test_a_forked_child_computes_and_compiles():
    output = run_script("""
        import torch, warnings
        warnings.simplefilter("ignore")
        loss(x, 0 * x)

        class Losses(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return loss(x, 3 * x) + loss(torch.ones(9), torch.zeros(9)).item()

        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(Losses(), **options)
        print([batch.item() for batch in loader])
    """)
    assert output == "[5.0, 5.0]"


def test_a_call_during_shutdown():
    assert run_script("import atexit; atexit.register(lambda: print(loss(x, 0 * x)))") == "1.0"


def test_importing_loads_no_framework_and_no_compiler():
    output = run_script("""
        import sys
        print({"torch", "jax", "cupy", "llvmlite", "dask", "scipy"} & set(sys.modules))
    """)
    assert output == "set()"
