"""pandas, polars, pyarrow and xarray: labels never change a result in silence."""

import pickle

import dask.array as da
import dask.dataframe as dd
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr

import xploss
import xploss.jax
import xploss.torch
from tests.support.compare import assert_close

MSE = xploss.MSELoss()
Y = pd.Series([1.0, 2.0, 3.0], index=list("abc"))
COLUMNS = {"u": [1.0, 2.0], "v": [10.0, 20.0]}
GRID = xr.DataArray([[0.0, 1.0], [2.0, 3.0]], dims=("lon", "lat"))
TABLES = [pd.DataFrame, pl.DataFrame, pa.table]


@pytest.mark.parametrize(
    "index",
    [
        list("abc"),
        [2, 0, 1],
        ["a", "a", "b"],
        pd.date_range("2020", periods=3),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    ],
    ids=["text", "integers", "repeated", "dates", "levels"],
)
def test_the_same_index_in_another_order_is_refused(index):
    y = Y.set_axis(index)
    with pytest.raises(ValueError, match=r"pred and target .* index .* Reindex .* np\.asarray"):
        MSE(y.iloc[::-1], y)
    assert MSE(y, y.copy()) == MSE(y.set_axis([7, 8, 9]), y) == MSE(np.asarray(y), y) == 0


@pytest.mark.parametrize("ours", TABLES)
@pytest.mark.parametrize("theirs", TABLES)
def test_the_same_columns_in_another_order_are_refused(ours, theirs):
    with pytest.raises(ValueError, match="same column labels in another order"):
        MSE(ours(dict(reversed(COLUMNS.items()))), theirs(COLUMNS))
    assert MSE(ours({"dims": COLUMNS["u"], "columns": COLUMNS["v"]}), theirs(COLUMNS)) == 0


def test_an_index_that_is_the_others_columns_is_refused():
    table = pd.DataFrame(COLUMNS)
    for call in (lambda: MSE(table.T, table), lambda: MSE(table, table, sample_weight=table.sum())):
        with pytest.raises(ValueError, match="one as its index and the other as its columns"):
            call()
    square = table.set_axis(table.columns)
    assert MSE(square, square, sample_weight=square.sum()) == 0
    assert MSE(pd.DataFrame(table.to_numpy(), index=[5, 6]), table) == 0


@pytest.mark.parametrize("keyword", ["sample_weight", "where"])
def test_weights_and_masks_are_checked_beside_any_prediction(xp, keyword):
    pred = xp.asarray(np.zeros(3, "float32"))
    with pytest.raises(ValueError, match=f"target and {keyword} have the same index"):
        MSE(pred, Y, **{keyword: (Y > 1)[::-1]})
    assert xp.to_numpy(MSE(pred, Y, **{keyword: Y > 1})) == 6.5


@pytest.mark.parametrize(
    "call",
    [
        lambda *inputs, **named: MSE(da.zeros(3), *inputs, **named),
        lambda *inputs, **named: xploss.jax.mse_loss(Y, *inputs, **named),
        lambda *inputs, **named: xploss.torch.MSELoss()(torch.zeros(3), *inputs, **named),
        lambda *inputs, **named: torch.compile(MSE, backend="eager")(
            torch.zeros(3), *inputs, **named
        ),
        lambda *inputs, **named: MSE.sum_and_weight([0, 0, 0], *inputs, **named),
        lambda *inputs, **named: MSE.grad(np.zeros(3), *inputs, **named, out=np.zeros(3)),
        lambda y, **named: MSE(np.zeros(3), dd.from_pandas(y, npartitions=2), **named),
    ],
    ids=[
        "dask",
        "jax function",
        "torch module",
        "torch.compile",
        "sum_and_weight",
        "out",
        "dask series",
    ],
)
def test_every_route_checks_the_order(call):
    with pytest.raises(ValueError, match="in another order"):
        call(Y, sample_weight=Y[::-1])


def test_a_parameter_keeps_its_labels():
    table, delta = pd.DataFrame(COLUMNS), pd.Series({"v": 1.0, "u": 2.0})
    loss = xploss.HuberLoss(delta)
    restored = pickle.loads(pickle.dumps(loss))
    assert loss == restored != xploss.HuberLoss([1, 2])
    for kept in (loss, restored, loss.replace(reduction="sum")):
        with pytest.raises(ValueError, match="target and delta have the same column"):
            kept(np.zeros((2, 2)), table)
    want = xploss.HuberLoss([1, 2])(np.zeros((2, 2)), table[["v", "u"]])
    assert loss(np.zeros((2, 2)), table[["v", "u"]]) == want
    assert_close(jax.jit(lambda f, y: f(0 * y, y))(loss, table[["v", "u"]].to_numpy()), want)


@pytest.mark.parametrize("cls", [xploss.CrossEntropyLoss, xploss.torch.CrossEntropyLoss])
def test_class_weights_in_the_order_of_their_counts_are_refused(cls):
    weights = 1 / pd.Series([1, 1, 0]).value_counts()
    with pytest.raises(ValueError, match="weight has the classes for its index labels, but"):
        cls(weights)
    with pytest.raises(TypeError, match="weight is a dict"):
        cls(weights.to_dict())
    assert cls(weights.sort_index())(torch.zeros(1, 2), torch.tensor([1])) > 0


def test_scores_with_the_classes_in_another_order_are_refused():
    loss, scores = xploss.CrossEntropyLoss(), pd.DataFrame({1: [0.0], 0: [5.0]})
    with pytest.raises(ValueError, match="pred has the classes for its column labels, but"):
        loss(scores, [0])
    assert loss(scores.sort_index(axis=1), [0]) == loss([[5.0, 0.0]], [0])


def test_named_dimensions_are_matched_by_name():
    assert MSE(GRID.T, GRID) == 0
    by_lat = xr.DataArray([1.0, 0.0], dims="lat")
    for pred in (GRID, GRID.T):
        assert MSE(pred, 0 * GRID, sample_weight=by_lat) == MSE(pred, 0 * GRID, where=by_lat) == 2
        assert xploss.SumSquaredErrorLoss(reduction="sum")(pred, 0 * GRID, where=by_lat) == 4
        assert xploss.RMSELoss()(pred, 0 * GRID, sample_weight=by_lat) == np.sqrt(2)
        assert xploss.HuberLoss(9 * by_lat + 0.5, reduction="sum")(pred, 0 * GRID) == 2 + 1.75
        assert_close(MSE.hvp(pred, GRID, vector=GRID), pred.values / 2)


def test_named_dimensions_are_matched_beside_a_prediction_without_names(xp):
    weight = xr.DataArray([1.0, 0.0], dims="lat")
    value = MSE(xp.asarray(np.zeros((2, 2), "float32")), GRID, sample_weight=weight)
    assert xp.to_numpy(value) == 2


def test_a_named_input_may_lack_the_dimensions_that_it_is_broadcast_along():
    var = xr.DataArray([1.0, 4.0], dims="lat")
    want = xploss.GaussianNLLLoss()(GRID.values, 0 * GRID.values, [[1.0, 4.0]])
    for pred in (GRID, GRID.T):
        assert_close(xploss.GaussianNLLLoss()(pred, 0 * GRID, var), want)


def test_named_labels_must_lack_the_class_dimension():
    labels, logits = xr.DataArray([0, 1], dims="lat"), GRID**2
    want = xploss.CrossEntropyLoss()(logits.values.T, labels.values)
    assert_close(xploss.CrossEntropyLoss(axis=0)(logits, labels), want)
    with pytest.raises(ValueError, match=r"target has the dimensions \('lat',\).* axis"):
        xploss.CrossEntropyLoss()(logits, labels)


def test_other_names_and_reordered_coordinates_are_refused():
    with pytest.raises(ValueError, match="matched by name, so rename them"):
        MSE(GRID, GRID.rename(lat="y"))
    placed = GRID.assign_coords(lat=[10, 20])
    with pytest.raises(ValueError, match="differ in their coordinate 'lat'"):
        MSE(placed.T, placed.sortby("lat", ascending=False))


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([1, None], dtype="Int64"),
        pd.Series([1, None]),
        pd.Series([1, None], dtype="category"),
        pd.Series([True, None], dtype="boolean"),
        pl.Series([1, None]),
        pa.array([1, None]),
        [1, None],
    ],
    ids=["nullable", "float", "category", "boolean", "polars", "pyarrow", "list"],
)
def test_a_missing_label_can_be_masked(labels):
    loss = xploss.CrossEntropyLoss()
    assert_close(loss(np.zeros((2, 2)), labels, where=[True, False]), np.log(2))
    assert np.isnan(loss(np.zeros((2, 2)), labels))


@pytest.mark.parametrize("column", [pl.Series, pa.array, lambda x: pd.array(x, "boolean")])
def test_a_mask_with_a_null_is_refused_by_name(column):
    with pytest.raises(ValueError, match="MSELoss: where holds nan"):
        MSE([1.0, 2.0], [0.0, 0.0], where=column([True, None]))


def test_a_sum_of_losses_pairs_as_its_terms_do():
    both = MSE + xploss.HuberLoss(pd.Series({"v": 1.0, "u": 2.0}))
    table = pd.DataFrame(COLUMNS)
    with pytest.raises(ValueError, match="same column labels in another order"):
        both(table, table)
    assert (MSE + xploss.L1Loss())(GRID.T, GRID) == 0


def test_only_the_parameters_may_have_named_dimensions():
    plus, minus = (xr.DataArray([x, x], dims="class") for x in (0.9, 0.1))
    pred, target = np.full((3, 2), 0.5), pd.DataFrame(np.eye(3)[:, :2])
    assert xploss.MarginLoss(plus, minus)(pred, target) == xploss.MarginLoss()(pred, target)


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=4),
        [3, 4, 5, 6],
        pd.MultiIndex.from_product([[*"ab"], [*"xy"]]),
    ],
    ids=["dates", "integers", "levels"],
)
def test_a_shared_label_at_another_position_is_refused(index):
    y = pd.Series(np.arange(4.0), index)
    with pytest.raises(ValueError, match="share some index labels, but at different positions"):
        MSE(y.iloc[1:], y.iloc[:-1])
    assert MSE(y.iloc[:2], y.iloc[2:]) == 4
    assert MSE(y.iloc[1:], y.iloc[:-1].reset_index(drop=True)) == 1


@pytest.mark.parametrize("table", TABLES)
def test_shifted_columns_are_refused_and_components_go_by_name(table):
    with pytest.raises(ValueError, match="share some column labels"):
        MSE(table({"t": COLUMNS["u"], "u": COLUMNS["v"]}), table(COLUMNS))
    loss, y, plain = xploss.NormalNLLLoss(), [0.0, 1.0], np.transpose([*COLUMNS.values()])
    named = table({"log_scale": COLUMNS["v"], "location": COLUMNS["u"]})
    assert loss(named, y) == loss(plain, y)
    assert_close(loss.grad(named, y), loss.grad(plain, y)[:, ::-1])
    assert_close(
        loss.hvp(named, y, vector=plain[:, ::-1]), loss.hvp(plain, y, vector=plain)[:, ::-1]
    )
    with pytest.raises(ValueError, match="its components are"):
        loss(table({"log_scale": COLUMNS["v"], "mean": COLUMNS["u"]}), y)


def forecasts(lazy):
    """Members, and observations that lack both the members' dimension and the lead time's."""
    coords = {"member": [0, 1, 2], "lead": [6, 12], "lat": np.linspace(-0.7, 0.9, 4)}
    members = xr.DataArray(np.random.default_rng(0).normal(size=(3, 2, 4)), coords)
    observed = members[0, 0].drop_vars(["member", "lead"]) + 1
    return [x.chunk(lat=2) if lazy else x for x in (members, observed)]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda axis: xploss.EnsembleCRPSLoss(axis=axis, reduction="none"),
        lambda axis: 2 * xploss.EnsembleCRPSLoss(axis=axis, reduction="none"),
    ],
    ids=["alone", "scaled"],
)
def test_results_keep_their_coordinates_and_stay_lazy(make, lazy):
    (members, observed), loss, plain = forecasts(lazy), make("member"), make(0)
    inputs = members.values, np.tile(observed.values, (2, 1))
    value, grads = loss.value_and_grad(members, observed, wrt=("pred", "target"))
    want, wanted = plain.value_and_grad(*inputs, wrt=("pred", "target"))
    assert [x.chunks is not None for x in (value, *grads)] == [lazy] * 3
    xr.testing.assert_allclose(value, members[0].drop_vars("member").copy(data=want))
    xr.testing.assert_allclose(grads[0], members.copy(data=wanted[0]))
    xr.testing.assert_allclose(grads[1], observed.copy(data=wanted[1].sum(0)))
    assert ("lazy Dask graph" in loss.explain(members, observed)) == lazy


def test_a_gradient_has_its_inputs_order_of_dimensions():
    xr.testing.assert_allclose(MSE.grad(GRID, 3 * GRID.T, wrt="target"), GRID.T)


def test_a_lazy_target_or_weight_makes_the_call_lazy():
    members, observed = forecasts(lazy=False)
    loss = xploss.RMSELoss(axis=("member", "lat"), reduction="none")
    found = loss(members, observed.chunk(lat=2), sample_weight=np.cos(members.lat))
    want = np.sqrt(
        ((members - observed) ** 2).weighted(np.cos(members.lat)).mean(["member", "lat"])
    )
    assert found.chunks
    xr.testing.assert_allclose(found, want)
    assert MSE(da.zeros((2, 2)), GRID.chunk()).compute() == 3.5


def test_coordinates_must_agree_to_float32():
    _, observed = forecasts(lazy=False)
    assert MSE(observed, observed.assign_coords(lat=observed.lat.astype("float32"))) == 0
    times = xr.DataArray([0.0, 1, 2], {"time": 1e9 + np.arange(3.0)})
    curved = GRID.assign_coords(height=GRID)
    for a, b in [
        (observed, observed.assign_coords(lat=observed.lat + 1e-3)),
        (times, times.assign_coords(time=times.time + 1)),
        (curved, curved.assign_coords(height=GRID + 1)),
    ]:
        with pytest.raises(ValueError, match="differ in their coordinate"):
            MSE(a, b)


@pytest.mark.parametrize("pred", [GRID, GRID.values], ids=["other names", "no names"])
def test_a_name_that_no_dimension_has_is_refused(pred):
    with pytest.raises(ValueError, match="the axis 'member' is a name, but pred has no dimension"):
        xploss.CosineLoss(axis="member")(pred, pred)


def test_levels_run_along_the_dimension_that_the_target_lacks():
    pred = xr.DataArray(np.repeat([[-1.0], [0], [1]], 3, axis=1), dims=("level", "lead"))
    for each in (pred, pred.T):
        assert_close(xploss.QuantileLoss([0.1, 0.5, 0.9])(each, pred[1]).values, 0.2 / 3)


def test_a_dataset_is_refused():
    with pytest.raises(TypeError, match="not a Dataset"):
        MSE(GRID.to_dataset(name="grid"), GRID)
