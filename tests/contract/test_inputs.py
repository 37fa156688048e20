"""Input as users have it gives the result of clean input, or an error that names the cause."""

import copy
import dataclasses
import pickle
import re

import numpy as np
import pandas as pd
import pytest

import xploss
from tests.support.compare import assert_close
from tests.support.user_losses import PenaltyLoss

PRED = np.array([[0.5, -1.0, 2.0], [1.0, 0.25, 3.0]], "float32")
DENSE = np.array([[0, 1, 0], [0, 0, 1]], "float32")
LABELS = np.array([1, 2])
CROSS_ENTROPY = xploss.CrossEntropyLoss()


def unaligned(x):
    buffer = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    buffer[...] = x
    return buffer


def field_of_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


FORMS = {
    "list": np.ndarray.tolist,
    "numpy": lambda x: x,
    "pandas": lambda x: pd.DataFrame(x) if x.ndim == 2 else pd.Series(x),
    "nullable": lambda x: (pd.DataFrame(x) if x.ndim == 2 else pd.Series(x)).convert_dtypes(),
    "objects": lambda x: x.astype(object),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "records": field_of_records,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", [DENSE, LABELS], ids=["dense", "labels"])
def test_host_data_beside_any_prediction(xp, form, target):
    keywords = {"sample_weight": np.array([2.0, 3.0]), "where": np.array([True, False])}
    want = CROSS_ENTROPY.value_and_grad(PRED, target, **keywords)
    keywords = {name: FORMS[form](x) for name, x in keywords.items()}
    value, grad = CROSS_ENTROPY.value_and_grad(xp.asarray(PRED), FORMS[form](target), **keywords)
    assert_close((xp.to_numpy(value), xp.to_numpy(grad)), want)


@pytest.mark.parametrize("form", FORMS)
def test_host_data_as_the_prediction(form):
    pred = PRED.astype(float)
    got = CROSS_ENTROPY.value_and_grad(FORMS[form](pred), LABELS)
    assert_close(got, CROSS_ENTROPY.value_and_grad(pred, LABELS))


@pytest.mark.parametrize("kind", ["int8", "uint8", "int16", "int32", "uint32", "bool", "float32"])
def test_labels_and_targets_of_any_type(xp, kind):
    labels, loss = np.array([1, 0]), CROSS_ENTROPY.replace(ignore_index=-100)
    assert_close(xp.run(loss, "__call__", PRED, labels.astype(kind)), loss(PRED, labels))
    assert_close(xp.run(loss, "__call__", PRED, DENSE.astype(kind)), loss(PRED, DENSE))


def test_labels_in_half_precision_are_refused():
    with pytest.raises(ValueError, match="but is float16"):
        CROSS_ENTROPY(PRED, LABELS.astype("float16"))


@pytest.mark.parametrize(
    "loss", [CROSS_ENTROPY.replace(class_weight=[1, 2, 3]), xploss.MarginLoss()]
)
def test_a_missing_label_is_a_nan_target(xp, loss):
    labels = np.array([1, np.nan], "float32")
    value, grad = xp.run(loss, "value_and_grad", PRED, labels, where=~np.isnan(labels))
    assert_close((value, grad[:1]), loss.value_and_grad(PRED[:1], LABELS[:1]))
    assert not grad[1].any()
    values, grad = xp.run(loss.replace(reduction="none"), "value_and_grad", PRED, labels)
    assert [np.isnan(x).all() for x in (*values, *grad)] == [False, True] * 2


LOSSES = [getattr(xploss, name) for name in xploss.losses.__all__]


@pytest.mark.parametrize("cls", [cls for cls in LOSSES if issubclass(cls, xploss.Multiclass)])
def test_no_loss_is_silently_constant_for_one_class(cls):
    target = np.array([[1.0], [0.0]])
    if cls.binary_form is None:
        assert cls()(0.5 * target + 0.25, target) != cls()(0.25 * target + 0.25, target)
        return
    with pytest.raises(ValueError, match=f"use {cls.binary_form}"):
        cls()(target, target)
    assert getattr(xploss, cls.binary_form)().grad(0.5 - target, target).all()
    assert cls()([0.5], [1.0]) == 0


def test_a_small_label_type_does_not_wrap_to_the_ignored_label(xp):
    logits, loss = np.zeros((1, 300), "float32"), CROSS_ENTROPY.replace(ignore_index=-100)
    assert_close(xp.run(loss, "__call__", logits, np.array([156], "uint8")), np.log(300))


def test_an_integer_prediction_works_in_the_default_float(xp):
    value, grad = xp.run(
        xploss.MSELoss(), "value_and_grad", np.array([3], "uint8"), np.array([5], "uint8")
    )
    assert (value, grad.tolist()) == (4, [-4])
    assert (
        value.dtype == grad.dtype == ("float32" if re.search("torch|jax", xp.name) else "float64")
    )


def test_wider_operands_go_straight_to_the_working_dtype(xp):
    loss = xploss.MarginLoss(m_plus=np.float64(0.9), lambda_=np.ones(3))
    results = xp.run(loss, "value_and_grad", PRED, DENSE.astype(float), sample_weight=np.ones(2))
    assert [x.dtype for x in results] == ["float32", "float32"]


def test_scalars_and_unbatched_rows(xp):
    one, three = np.array(1, "float32"), np.array(3, "float32")
    assert xp.run(xploss.MSELoss(), "value_and_grad", three, one) == (4, 4)
    for reduction in ("none", "batchmean"):
        loss = CROSS_ENTROPY.replace(reduction=reduction)
        got = xp.run(loss, "value_and_grad", PRED[0], np.array(1))
        value, grad = CROSS_ENTROPY.value_and_grad(PRED[:1], LABELS[:1])
        assert_close(got, (value, grad[0]))


def test_a_loss_of_one_input(xp):
    got = xp.run(PenaltyLoss(), "value_and_grad", PRED, sample_weight=np.array([1, 3], "float32"))
    assert_close(got, xploss.MSELoss().value_and_grad(PRED, 0 * PRED, sample_weight=[1, 3]))


def test_python_numbers_and_extended_precision():
    assert xploss.MSELoss().value_and_grad(3.0, 1) == (4, 4)
    assert xploss.MSELoss()(np.ones(2, np.longdouble), [0, 0]).dtype == np.longdouble


BAD_VALUES = [
    (CROSS_ENTROPY, np.array([1, 3]), {}, r"target holds the label 3, but 3 classes .* \[0, 3\)"),
    (CROSS_ENTROPY, np.array([1, -100]), {}, "the label -100"),
    (CROSS_ENTROPY, np.array([1, 0.5], "float32"), {}, "the label 0.5, .* whole-number labels"),
    (xploss.MarginLoss(), np.array([1, -1]), {}, "MarginLoss: target holds the label -1"),
    (xploss.BCEWithLogitsLoss(), DENSE * 2, {}, r"target holds 2, but .* in \[0, 1\]"),
    (xploss.BCEWithLogitsLoss(), DENSE - 1, {}, "target holds -1"),
    (xploss.MSELoss(), DENSE, {"sample_weight": np.array([2.0, -1])}, "sample_weight holds -1"),
    (xploss.MSELoss(), DENSE, {"where": np.array([0, 2])}, r"where holds 2, .* \{0, 1\}"),
]


@pytest.mark.parametrize(("loss", "target", "keywords", "message"), BAD_VALUES)
def test_a_value_outside_its_domain_raises_or_gives_nan(xp, loss, target, keywords, message):
    if xp.raises_on_bad_values:
        with pytest.raises(ValueError, match=message):
            xp.run(loss, "value_and_grad", PRED, target, **keywords)
    else:
        value, grad = xp.run(loss, "value_and_grad", PRED, target, **keywords)
        assert np.isnan(value)
        assert np.isnan(grad[1]).any()


@pytest.mark.parametrize("kind", ["float32", "float16"])
def test_a_probability_may_overshoot_by_rounding(xp, kind):
    if kind == "float16" and not xp.has_half_precision:
        pytest.skip("the array API standard has no half precision")
    target = np.nextafter(np.ones(1, kind), 2)
    assert np.isfinite(xp.run(xploss.BCEWithLogitsLoss(), "__call__", PRED[0, :1], target))


def test_a_nan_weight_gives_nan(xp):
    weight = np.array([1, np.nan], "float32")
    assert np.isnan(xp.run(xploss.MSELoss(), "__call__", PRED, DENSE, sample_weight=weight))


MSE = xploss.MSELoss()
BAD_CALLS = [
    (
        lambda p: MSE(p[:, :1], [1, 2]),
        r"\(2, 1\) but target has shape \(2,\).*target\[:, None\] or pred\[:, 0\]",
    ),
    (lambda p: MSE(p, [1, 2, 3]), r"\(2, 3\) but target has shape \(3,\)"),
    (lambda p: MSE(p, 0.0), r"target has shape \(\)"),
    (lambda p: MSE(p, p, sample_weight=[1, 2, 3]), "leading axes"),
    (lambda p: MSE(p, [[1, 2, 3], [4]]), "not a rectangular array"),
    (lambda p: MSE.grad(p, p, wrt="weight"), "wrt is 'weight'"),
    (lambda p: MSE.hvp(p, p, vector=[1, 2]), r"vector has shape \(2,\)"),
    (lambda p: CROSS_ENTROPY.replace(axis=1)(p[None, ...], [[1, 2]]), "set axis=-1"),
    (lambda p: CROSS_ENTROPY(p[None, ...], [[1, 1, 0]]), "set axis=1"),
    (lambda p: CROSS_ENTROPY(p[:, :1], DENSE[:, :1]), "one class on axis -1.* BCEWithLogitsLoss"),
    (lambda p: CROSS_ENTROPY(p, [[1], [2]]), r"use target\[:, 0\]"),
    (lambda p: CROSS_ENTROPY(p, LABELS, where=DENSE > 0), r"units of shape \(2,\)"),
    (lambda p: CROSS_ENTROPY.grad(p, LABELS, wrt="target"), "labels, which have no gradient"),
    (lambda p: CROSS_ENTROPY.replace(axis=2)(p, LABELS), "no axis 2"),
    (lambda p: CROSS_ENTROPY.replace(class_weight=[1, 2])(p, LABELS), "one number per class"),
    (lambda p: CROSS_ENTROPY.replace(ignore_index=0)(p, DENSE), "needs integer labels"),
    (lambda p: CROSS_ENTROPY(p[:, :0], LABELS), "rows are empty"),
    (lambda p: xploss.MarginLoss(lambda_=[1, 2])(p, DENSE), "does not broadcast"),
    (lambda p: xploss.SumSquaredErrorLoss()(p, p, sample_weight=DENSE), "units of shape"),
]

BAD_TYPES = [
    (lambda p: MSE(p, DENSE * 1j), "target is complex"),
    (lambda p: MSE(p, np.ma.array(DENSE)), "target is a numpy.ma masked array"),
    (lambda p: MSE(p, [["a"] * 3] * 2), "target must hold numbers"),
    (lambda p: MSE(p, None), "target is None"),
    (lambda p: MSE(p, p, wrt="target"), "only grad and value_and_grad take wrt"),
    (lambda p: MSE.grad_and_hessian(p, p, wrt="target"), "are for the first input, pred"),
    (lambda p: MSE(p, p, [1, 1]), "Pass sample_weight and where by name"),
    (lambda p: MSE(p, p, weights=[1, 1]), r"\['weights'\] by name"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(ValueError, *bad) for bad in BAD_CALLS] + [(TypeError, *bad) for bad in BAD_TYPES],
)
def test_an_ambiguous_call_names_its_cause(xp, error, call, message):
    with pytest.raises(error, match=message):
        call(xp.asarray(PRED))


def test_a_complex_prediction_is_refused(xp):
    with pytest.raises(TypeError, match="pred is complex"):
        MSE(xp.asarray(PRED * 1j), DENSE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"label_smoothing": 1.5},
            r"CrossEntropyLoss: label_smoothing is 1.5, but must be in \[0, 1\]",
        ),
        ({"label_smoothing": np.nan}, "label_smoothing is nan"),
        ({"label_smoothing": "a lot"}, "label_smoothing must hold numbers"),
        ({"label_smoothing": None}, "label_smoothing must hold numbers"),
        ({"class_weight": [1, -2]}, "class_weight is -2"),
        ({"class_weight": [1, np.inf]}, "class_weight is inf"),
        ({"class_weight": 2}, "one number per class"),
        ({"class_weight": {0: 1, 1: 2}}, "class_weight is a dict, but must be a list or an array"),
        ({"reduction": "average"}, "must be one of 'none', 'sum', 'mean', 'batchmean'"),
        ({"axis": 1.0}, "axis is 1.0, but must be an integer"),
    ],
)
def test_a_bad_setting_raises_at_construction(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xploss.CrossEntropyLoss(**settings)


def test_a_loss_is_an_immutable_value():
    weights = np.array([1.0, 2.0])
    loss = xploss.CrossEntropyLoss(weights)
    weights[0] = 5
    assert loss == xploss.CrossEntropyLoss([1, 2]) == copy.deepcopy(loss) != loss.replace(axis=0)
    assert len({loss, copy.copy(loss), loss.replace(label_smoothing=0.5)}) == 2
    assert eval(repr(loss), vars(xploss)) == loss
    with pytest.raises(dataclasses.FrozenInstanceError):
        loss.label_smoothing = 0.5
    with pytest.raises(ValueError, match="read-only"):
        loss.class_weight[0] = 5


def test_a_missing_value_in_a_mixed_data_frame_can_be_masked():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([2, None], "Int64")})
    assert MSE(np.zeros((2, 2)), frame, where=frame.notna()) == 3
