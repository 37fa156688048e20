"""`xploss.keras.loss`, against Keras's own losses. A process has one backend: by default JAX."""

import os
import subprocess
import sys

import numpy as np
import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

import xploss
import xploss.keras
from tests.cases import CASES, over
from tests.support.user_losses import CauchyLoss

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 8, 3)).astype("float32")
LABELS, WEIGHT = np.arange(8) % 3, RNG.uniform(size=8).astype("float32")
SPARSE = keras.losses.SparseCategoricalCrossentropy

# Keras's own conversions, on NumPy 2.
pytestmark = [
    pytest.mark.second_tier,
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]


def assert_same(got, want):
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (got, want)), rtol=1e-5)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
@pytest.mark.parametrize(
    ("loss", "theirs", "y_true", "y_pred"),
    [
        (xploss.MSELoss(), keras.losses.MeanSquaredError(), Y[:, 0], X[:, :1]),
        (xploss.MSELoss(), keras.losses.MeanSquaredError(), Y[:, :1], X[:, :1]),
        (xploss.CrossEntropyLoss(), SPARSE(True), LABELS, X),
        (xploss.CrossEntropyLoss(), SPARSE(True), LABELS[:, None].astype("float32"), X),
        (
            xploss.CrossEntropyLoss(),
            keras.losses.CategoricalCrossentropy(True),
            np.eye(3)[LABELS],
            X,
        ),
        (xploss.BCEWithLogitsLoss(), keras.losses.BinaryCrossentropy(True), LABELS % 2, X[:, :1]),
    ],
    ids=["vector", "column", "labels", "column of labels", "one-hot", "binary"],
)
def test_it_is_keras_own_loss(loss, theirs, y_true, y_pred, reduction):
    ours, theirs.reduction = xploss.keras.loss(loss, reduction=reduction), reduction
    for weight in (None, WEIGHT, WEIGHT[:, None]):
        assert_same(ours(y_true, y_pred, weight), theirs(y_true, y_pred, weight))


@pytest.mark.parametrize(
    ("loss", "y_true", "y_pred", "inputs"),
    [
        (xploss.QuantileLoss(0.9), Y[:, 0], X[:, :1], (X[:, 0], Y[:, 0])),
        (xploss.QuantileLoss([0.1, 0.5, 0.8]), Y[:, :1], X, (X, Y[:, 0])),
        (xploss.StudentTNLLLoss(), Y[:, :1], X, (X, Y[:, 0])),
        (xploss.CrossEntropyLoss([1, 2, 5]), LABELS, X, (X, LABELS)),
        (xploss.CoxLoss(), np.c_[Y[:, 0], LABELS % 2], X[:, :1], (X[:, 0], Y[:, 0], LABELS % 2)),
    ],
    ids=["quantile", "quantiles", "distribution", "denominator", "side data"],
)
def test_it_is_the_loss_of_the_prediction_and_the_target(loss, y_true, y_pred, inputs):
    assert_same(xploss.keras.loss(loss)(y_true, y_pred), loss(*inputs))


MANY = RNG.uniform(0.1, 0.9, (2, 8, 4, 3)).astype("float32")
P, Q = MANY / MANY.sum(-1, keepdims=True)
PADDED = np.array([[1, 2], [2, 1]] * 4)


@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum", None]
)
@pytest.mark.parametrize(
    ("loss", "theirs", "y_true", "y_pred", "ours"),
    [
        (xploss.MSELoss(), "MeanSquaredError", P, Q, Q),
        (xploss.L1Loss(), "MeanAbsoluteError", P[:, 0], Q[:, 0], Q[:, 0]),
        (xploss.HuberLoss(), "Huber", 9 * P, Q, Q),
        (xploss.LogCoshLoss(), "LogCosh", 9 * P, Q, Q),
        (xploss.HingeLoss(), "Hinge", np.sign(P - 0.3), Q, Q),
        (xploss.BCELoss(), "BinaryCrossentropy", P, Q, Q),
        (xploss.PoissonNLLLoss(), "Poisson", P, Q, np.log(Q)),
        (xploss.KLDivLoss(reduction="batchmean"), "KLDivergence", P, Q, np.log(Q)),
        (xploss.CrossEntropyLoss(), "CategoricalCrossentropy", P, Q, np.log(Q)),
        (xploss.CTCLoss(), "CTC", PADDED, Q, Q),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_each_reduction_of_several_axes(loss, theirs, y_true, y_pred, ours, reduction):
    adapter, theirs = xploss.keras.loss(loss, reduction=reduction), getattr(keras.losses, theirs)
    units = keras.ops.convert_to_numpy(theirs(reduction=None)(y_true, y_pred)).shape
    for weight in (None, RNG.uniform(size=units).astype("float32")):
        want = theirs(reduction=reduction)(y_true, y_pred, weight)
        assert_same(adapter(y_true, ours, weight), want)


def can_be_fed(case):
    """Whether the inputs after the first fit into one array, as `y_true` must."""
    others = [
        x for x, item in zip(case.sample()[1:], case.inputs[1:], strict=True) if not item.optional
    ]
    return len({x.shape for x in others}) == 1 and "classes" not in case.inputs[1].axes


@over([x for x in CASES if can_be_fed(x)], by_default=lambda case: case.typical or case.unusual)
def test_every_loss_that_keras_can_feed(case):
    (pred, *others), loss = case.sample(), case.loss.replace(reduction="mean")
    others = [x for x, item in zip(others, case.inputs[1:], strict=True) if not item.optional]
    y_true = np.stack(others, -1) if others[1:] else others[0]
    weight = RNG.uniform(size=len(pred)).astype("float32")
    adapter = xploss.keras.loss(loss, reduction="mean_with_sample_weight")
    if len(loss._spec.unit_axes(pred.ndim)) and loss._spec.unit_axes(pred.ndim)[0] == 0:
        assert_same(adapter(y_true, pred, weight), loss(pred, *others, sample_weight=weight))
        assert np.isfinite(
            keras.ops.convert_to_numpy(xploss.keras.loss(loss)(y_true, pred, weight))
        )
    assert_same(adapter(y_true, pred), loss(pred, *others))


IMAGES = RNG.uniform(size=(2, 8, 12, 12, 3)).astype("float32")


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
@pytest.mark.parametrize(
    ("first", "second", "y_true", "y_pred"),
    [
        (xploss.SSIMLoss(), xploss.L1Loss(), *IMAGES),
        (xploss.CrossEntropyLoss([1, 2, 5]), xploss.MSELoss(), P[:, 0], X),
        (xploss.KLDivLoss(reduction="batchmean"), xploss.MSELoss(), P[:, 0], X),
        (xploss.RMSELoss(), xploss.MSELoss(), Y, X),
        (xploss.L1Loss(), xploss.MSELoss(), Y, X),
    ],
    ids=["windows", "rows", "added up", "pooled", "alike"],
)
def test_a_sum_is_the_sum_of_its_terms(first, second, y_true, y_pred, reduction):
    whole = first + 0.5 * second
    for weight in (None, WEIGHT):
        a, b, both = (
            xploss.keras.loss(x, reduction=reduction)(y_true, y_pred, weight)
            for x in (first, second, whole)
        )
        assert_same(both, a + 0.5 * b)
    if not whole._pools_the_batch:
        a, b, both = (xploss.keras.metric(x)(y_true, y_pred) for x in (first, second, whole))
        assert_same(both, a + 0.5 * b)


def test_the_terms_of_each_sample_add_up_only_if_their_shapes_agree():
    rows, elements = xploss.CosineLoss(), xploss.L1Loss()
    a, b, both = (xploss.keras.loss(x, reduction=None) for x in (rows, elements, rows + elements))
    assert_same(both(Y, X), a(Y, X) + b(Y, X))
    with pytest.raises(ValueError, match="have the shapes"):
        xploss.keras.loss(xploss.SSIMLoss() + elements, reduction=None)(*IMAGES)


@pytest.mark.parametrize(
    ("loss", "y_true"),
    [(xploss.EnsembleCRPSLoss(axis=1), Y[:, :1]), (xploss.RMSELoss(), Y[..., None])],
)
def test_a_models_mask_removes_elements_from_a_row(loss, y_true):
    members = np.where(X > 1, np.float32(-999), X)[..., None]
    model = keras.Sequential([keras.layers.Masking(-999.0)])
    model.compile(loss=xploss.keras.loss(loss))
    assert_same(model.test_on_batch(members, y_true), loss(members, y_true, where=members != -999))


def test_optional_columns_and_names():
    with pytest.raises(ValueError, match=r"event \(and then optionally strata, entry\).*5\)\.$"):
        xploss.keras.loss(xploss.CoxLoss())(np.ones((8, 5)), X[:, :1])
    assert xploss.keras.metric(xploss.BoxIoU3DLoss()).name == "box_iou_3d_loss"
    assert xploss.keras.loss(xploss.BCEWithLogitsLoss()).name == "bce_with_logits_loss"


def test_labels_as_a_column_and_a_loss_that_cannot_be_fed():
    loss = xploss.SupConLoss()
    assert_same(xploss.keras.loss(loss)(LABELS[:, None], X), loss(X, LABELS))
    with pytest.raises(TypeError, match="needs a layer's weight"):
        xploss.keras.loss(xploss.ArcFaceLoss())


def test_ctc_takes_padded_labels_and_masked_frames():
    frames, labels = np.array([[1, 2, 3, 1, 2], [2, 1, 3, 0, 0]]), np.array([[1, 2, 1], [2, 0, -1]])
    model = keras.Sequential([keras.layers.Embedding(4, 3, mask_zero=True)])
    model.compile(loss=xploss.keras.loss(xploss.CTCLoss()))
    got = model.test_on_batch(frames, labels)
    scores = xploss.special.log_softmax(np, model.get_weights()[0][frames])
    assert_same(
        got, xploss.CTCLoss(batch_first=True, per_label=False)(scores, labels, [5, 3], [3, 1])
    )


def test_a_metric_is_the_exact_mean_and_is_saved(tmp_path):
    loss = xploss.CrossEntropyLoss([1, 2, 5]) + 0.5 * xploss.MultiMarginLoss()
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile("sgd", SPARSE(True), weighted_metrics=[xploss.keras.metric(loss)])
    model.save(path := tmp_path / "model.keras")
    want = loss(model.predict(X, verbose=0), LABELS, sample_weight=WEIGHT)
    for each in (model, model, keras.models.load_model(path)):
        assert_same(
            each.evaluate(X, LABELS, sample_weight=WEIGHT, batch_size=3, verbose=0)[1], want
        )
    with pytest.raises(ValueError, match="pools the whole batch"):
        xploss.keras.metric(xploss.RMSELoss())


def test_a_models_mask_removes_padding():
    tokens, labels = np.array([[1, 2, 0], [3, 0, 0]]), np.array([[0, 1, 2], [2, 0, 0]])
    model = keras.Sequential([keras.layers.Embedding(4, 3, mask_zero=True)])
    model.compile(loss=xploss.keras.loss(xploss.CrossEntropyLoss()))
    got = model.test_on_batch(tokens, labels, sample_weight=WEIGHT[:6].reshape(2, 3))
    logits, kept = model.get_weights()[0][tokens], tokens > 0
    assert_same(got, SPARSE(True)(labels[kept], logits[kept], WEIGHT[:6][kept.ravel()]))


def test_a_model_learns_the_quantile_and_saves_and_loads(tmp_path):
    loss = xploss.QuantileLoss(0.9) + 1e-6 * CauchyLoss(2.0)
    x, y = np.zeros((101, 1)), np.linspace(0, 1, 101)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), xploss.keras.loss(loss))
    model.fit(x, y, batch_size=101, epochs=12, verbose=0)
    assert model.get_weights()[1] == pytest.approx(0.9, abs=0.02)

    model.save(path := tmp_path / "model.keras")
    loaded = keras.models.load_model(path, custom_objects={"CauchyLoss": CauchyLoss})
    assert loaded.loss.loss == loss
    assert_same(loaded.train_on_batch(x, y), loss(model.get_weights()[1].repeat(101), y))


def test_a_file_can_name_nothing_but_a_loss():
    config = xploss.keras.loss(xploss.MSELoss()).get_config()
    with pytest.raises(TypeError, match="plot is not one of xploss's"):
        xploss.keras.KerasLoss.from_config(config | {"loss": {"loss_class": "plot"}})


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="this is that run")
def test_all_of_these_on_torch():
    command = [sys.executable, "-m", "pytest", "-q", "--tier", "2", __file__]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)
