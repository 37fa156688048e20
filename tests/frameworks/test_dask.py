"""Dask arrays, on the synchronous scheduler and on a cluster of worker processes."""

import math
import runpy

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import xploss
from tests.cases import CASES, every_shape, needs, over
from tests.support.compare import assert_close
from tests.support.user_losses import CauchyLoss, MedianGapLoss
from xploss._backends import dask as dask_backend

WORKER_MEMORY = 600 * 2**20
"""An idle worker takes up to 350 MB, since Dask imports CuPy."""

UNUSUAL = ("GaussianNLLLoss-shared", "GeneralizedDiceLoss")


@pytest.fixture(autouse=True)
def _nothing_computes_unasked():
    def refuse(*args, **kwargs):
        raise AssertionError("a lazy array was computed")

    with dask.config.set(scheduler=refuse):
        yield


def compute(results):
    (computed,) = dask.compute(results, scheduler="sync")
    return computed


def cut(x, axes=None):
    """Two uneven chunks along each of these axes, by default all."""
    split = range(x.ndim) if axes is None else axes
    chunks = [(1, n - 1) if n > 1 and axis in split else (n,) for axis, n in enumerate(x.shape)]
    return da.from_array(x, tuple(chunks))


def weights_and_mask(count):
    return {"sample_weight": np.linspace(0.5, 2, count), "where": np.arange(count) % 3 != 1}


@every_shape
@needs("dask")
def test_every_loss_matches_numpy(case):
    inputs, keywords = case.sample("float64"), weights_and_mask(case.shape[0])
    want = case.loss.value_and_grad(*inputs, wrt=case.real_inputs, **keywords)
    lazy = [cut(x, [0]) for x in inputs]
    got = case.loss.value_and_grad(*lazy, wrt=case.real_inputs, **keywords)
    assert_close(compute(got), want)


def test_ctc_is_lazy_unless_its_targets_lie_end_to_end():
    x, lengths = np.log(np.full((4, 2, 3), 1 / 3)), np.array([2, 1])
    loss, padded, frames = xploss.CTCLoss(), np.array([[1, 2], [2, 0]]), np.array([4, 3])
    want = loss(x, padded, frames, lengths)
    assert_close(compute(loss(*map(cut, (x, padded, frames, lengths)))), want)
    with dask.config.set(scheduler="sync"):
        got = loss(*map(cut, (x, np.array([1, 2, 2]), frames, lengths)))
    assert_close(compute(got), want)


@over(case for case in CASES if case.typical or str(case) in UNUSUAL)
@pytest.mark.second_tier
def test_chunks_may_cut_every_axis(case):
    loss, inputs = case.loss.replace(reduction="batchmean"), case.sample("float64")
    mask = np.arange(case.shape[0]) != 1

    def results(pred, *others, where):
        return (
            loss(pred, *others, where=where),
            loss.grad(pred, *others, wrt=case.real_inputs),
            loss.replace(reduction="none")(pred, *others, where=where),
            loss.hvp(pred, *others, vector=inputs[0], where=where),
            loss.sum_and_weight(pred, *others, where=where),
        )

    lazy = list(map(cut, inputs))
    got = results(*lazy, where=da.from_array(mask, 2))
    assert got[1][0].chunks == lazy[0].chunks
    assert_close(compute(got), results(*inputs, where=mask))


@pytest.mark.parametrize("chunks", [(2, 4), (1, 2)], ids=["short rows", "long rows"])
def test_a_batchmean_counts_a_sample_once_across_chunks(chunks):
    pred, mask = da.ones((3, 6), chunks=chunks), np.arange(6) < np.array([[5], [0], [1]])
    loss = xploss.MSELoss(reduction="batchmean")
    assert compute(loss(pred, 0 * pred, where=mask)) == 6 / 2
    assert compute(loss.sum_and_weight(pred, 0 * pred, where=mask, sample_weight=[2, 3, 4])) == (
        14,
        6,
    )


def test_a_total_weight_that_overflows_between_chunks_gives_nan():
    pred, weight = da.full(4, 0.1, dtype="float32", chunks=1), np.full(4, 1e38, "float32")
    with np.errstate(over="ignore"):
        assert np.isnan(compute(xploss.MSELoss()(pred, 0 * pred, sample_weight=weight)))


@pytest.mark.parametrize("loss", [xploss.CrossEntropyLoss(), xploss.RMSELoss()], ids=repr)
def test_chunks_run_kernels_unless_they_are_switched_off(loss, monkeypatch):
    plain_calls, run_stages = [], dask_backend.run_stages
    monkeypatch.setattr(
        dask_backend, "run_stages", lambda *args: plain_calls.append(1) or run_stages(*args)
    )
    x = np.random.default_rng(0).uniform(size=(6, 3))
    inputs = da.from_array(x, (2, 3)), x[::-1]
    fused = compute(loss.value_and_grad(*inputs))
    assert not plain_calls
    assert "each chunk runs a fused CPU kernel" in loss.explain(*inputs)
    with xploss.use_kernels(False):
        plain = loss.value_and_grad(*inputs)
        assert "switched off" in loss.explain(*inputs)
    assert_close(compute(plain), fused)
    assert plain_calls


def test_a_formula_without_a_kernel_gets_whole_rows():
    pred, target = np.random.default_rng(0).normal(size=(2, 4, 5))
    loss = MedianGapLoss()
    assert "rechunked" in loss.explain(cut(pred), target)
    assert_close(compute(loss(cut(pred), target)), loss(pred, target))


class CenteredLoss(xploss.Rowwise):
    def formula(self, xp, pred, target):
        r = pred - target
        return xp.mean((r - xp.mean(r, axis=-1, keepdims=True)) ** 2, axis=-1, keepdims=True)


@pytest.mark.parametrize("loss", [xploss.RMSELoss(), CenteredLoss()], ids=repr)
def test_a_long_row_is_never_one_chunk(loss, monkeypatch):
    sizes, run_chunk = [], dask_backend._run_chunk

    def record(step, numbers, names, frame, *chunks):
        sizes.append(frame.size)
        return run_chunk(step, numbers, names, frame, *chunks)

    monkeypatch.setattr(dask_backend, "_run_chunk", record)
    pred, target = np.random.default_rng(0).normal(size=(2, 100))
    lazy = da.from_array(pred, 30)
    assert "several passes" in loss.explain(lazy, target)
    assert_close(compute(loss(lazy, target)), loss(pred, target))
    assert max(sizes) == 30


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32", ">f8"])
def test_dtypes_are_those_of_numpy(dtype):
    pred, loss = np.arange(7).astype(dtype), xploss.HuberLoss()
    keywords = {"sample_weight": np.arange(7.0)}
    want = *loss.value_and_grad(pred, [1] * 7, **keywords), loss(pred, [1] * 7, **keywords)
    lazy = (
        *loss.value_and_grad(cut(pred), [1] * 7, **keywords),
        loss(cut(pred), [1] * 7, **keywords),
    )
    got = compute(lazy)
    assert [x.dtype for x in lazy] == [x.dtype for x in got] == [x.dtype for x in want]
    assert_close(got, want)


@pytest.mark.parametrize(
    ("shape", "chunks"), [((), ()), ((0, 3), ((0,), (1, 2))), ((5,), ((2, 0, 3),))], ids=str
)
def test_scalars_empty_arrays_and_empty_chunks(shape, chunks):
    pred = np.arange(1.0, 1 + math.prod(shape)).reshape(shape)
    got = xploss.MSELoss().value_and_grad(da.from_array(pred, chunks), 3 * pred)
    assert_close(compute(got), xploss.MSELoss().value_and_grad(pred, 3 * pred))


def test_a_mask_of_length_one_counts_for_every_chunk():
    pred, loss = np.arange(12.0).reshape(4, 3), xploss.L1Loss()
    for mask in (np.array([[True, False, True]]), np.zeros((4, 1), bool)):
        assert compute(loss(cut(pred), -pred, where=mask)) == loss(pred, -pred, where=mask)


def test_wrong_shapes_raise_at_once():
    with pytest.raises(ValueError, match=r"pred has shape \(4, 1\) but target has shape \(4,\)"):
        xploss.MSELoss()(da.ones((4, 1), chunks=2), da.ones(4, chunks=2))


@pytest.mark.parametrize("kernels", [True, False])
def test_a_bad_value_gives_nan(kernels):
    loss, logits = xploss.CrossEntropyLoss(reduction="none"), da.ones((3, 2), chunks=(2, 2))
    with xploss.use_kernels(kernels):
        value, grad = loss.value_and_grad(logits, cut(np.array([0, 1, 2])))
        negative = loss(logits, [0, 1, 1], sample_weight=cut(np.array([-1, 1, 1])))
    assert np.isnan(compute(value)).tolist() == [False, False, True]
    assert np.isnan(compute(grad)).all(axis=1).tolist() == [False, False, True]
    assert np.isnan(compute(negative)).tolist() == [True, False, False]


def test_a_parameter_may_be_lazy():
    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), np.array([0, 2, 2, 1])
    weights = np.array([1.0, 2.0, 5.0])
    want = xploss.CrossEntropyLoss(class_weight=weights).value_and_grad(logits, labels)
    loss = xploss.CrossEntropyLoss(class_weight=cut(weights))
    assert_close(compute(loss.value_and_grad(cut(logits), labels)), want)
    assert np.isnan(compute(xploss.HuberLoss(delta=-cut(weights).sum())(cut(logits), logits)))
    with dask.config.set(scheduler="sync"):
        assert_close(loss.value_and_grad(logits, labels), want)


def test_a_numpy_prediction_computes_the_lazy_arrays_beside_it():
    pred, target, weight = np.random.default_rng(0).uniform(size=(3, 5))
    with dask.config.set(scheduler="sync"):
        got = xploss.MSELoss()(pred, cut(target), sample_weight=cut(weight))
    assert type(got) is np.float64
    assert got == xploss.MSELoss()(pred, target, sample_weight=weight)


def test_dataframes_need_their_lengths():
    frame = dd.from_pandas(pd.DataFrame({"pred": [1.0, 2, 6], "y": [1, 0, 2]}), npartitions=2)
    loss = xploss.L1Loss()
    with pytest.raises(ValueError, match=r"pred has unknown chunk sizes.*lengths=True"):
        loss(frame.pred.values, frame.y.values)
    with pytest.raises(TypeError, match=r"target is a lazy Series.*lengths=True"):
        loss(da.ones(3), frame.y)
    with dask.config.set(scheduler="sync"):
        columns = [frame[name].to_dask_array(lengths=True) for name in frame]
        assert compute(loss(*columns)) == loss(frame.pred, frame.y) == 2


def test_masked_and_complex_chunks_are_refused_at_once():
    x = da.ones(4, chunks=2)
    with pytest.raises(TypeError, match=r"target is a numpy\.ma"):
        xploss.MSELoss()(x, da.ma.masked_invalid(x))
    with pytest.raises(TypeError, match="pred is complex"):
        xploss.MSELoss()(x * 1j, x)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY,
            host="127.0.0.1",
            dashboard_address=None,
            # Even without a dashboard the scheduler serves HTTP, by default on a fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("workers"),
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.xdist_group("dask-cluster")
@pytest.mark.second_tier
class TestCluster:
    @pytest.mark.parametrize(
        "loss",
        [xploss.CrossEntropyLoss(class_weight=[1, 2, 3]), xploss.RMSELoss(), CauchyLoss(scale=2)],
        ids=lambda loss: type(loss).__name__,
    )
    def test_uneven_chunks_masks_and_weights(self, client, loss):
        rng = np.random.default_rng(0)
        pred, target = rng.normal(size=(1000, 3)), rng.uniform(size=(1000, 3))
        weight, mask = rng.uniform(size=1000), np.arange(1000) > 100
        pred[~mask] = np.nan
        lazy = loss.value_and_grad(
            da.from_array(pred, ((7, 600, 393), 3)),
            da.from_array(target, (450, 2)),
            sample_weight=da.from_array(weight, 333),
            where=mask,
        )
        want = loss.value_and_grad(pred, target, sample_weight=weight, where=mask)
        assert_close(dask.compute(*lazy, scheduler=client), want)

    def test_a_loss_from_a_notebook(self, client, tmp_path):
        """Workers cannot import its class, which therefore travels by value."""
        (tmp_path / "cell.py").write_text(
            "import xploss\n"
            "class QuarticLoss(xploss.Residual):\n"
            "    scale: float = xploss.param(default=1.0, gt=0)\n"
            "    def formula(self, xp, r):\n"
            "        return self.scale * r**4\n"
        )
        cls = runpy.run_path(str(tmp_path / "cell.py"), run_name="__main__")["QuarticLoss"]
        loss = cls(scale=3)
        lazy = loss(da.full(6, 2.0, chunks=3), da.zeros(6, chunks=3))
        assert lazy.compute(scheduler=client) == 48
        assert loss == cls(scale=3)

    @pytest.mark.matrix
    def test_data_several_times_the_memory_limit(self, client):
        chunk, count = 2**20, 3 * 2**26
        residual = da.arange(count, chunks=chunk, dtype="float64") / count
        pred, target = 3 * residual, 2 * residual
        assert pred.nbytes + target.nbytes > 5 * WORKER_MEMORY
        workers = set(client.nthreads())

        # The mean of r² with weight r over [0, 1/2) tends to 1/8, within about 1 / count.
        lazy = xploss.MSELoss()(pred, target, sample_weight=residual, where=residual < 0.5)
        assert lazy.compute(scheduler=client) == pytest.approx(1 / 8, rel=4 / count)
        assert set(client.nthreads()) == workers
        traffic = client.run(lambda dask_worker: dict(dask_worker.data.cumulative_metrics))
        assert {kind for metrics in traffic.values() for kind, _ in metrics} == {"memory-read"}


def test_a_row_that_is_sorted_is_never_cut(da):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=60), rng.random(60), rng.integers(2, size=60)
    got = xploss.CoxLoss().value_and_grad(*(da.from_array(x, 16) for x in inputs))
    assert_close(da.compute(*got, scheduler="sync"), xploss.CoxLoss().value_and_grad(*inputs))
