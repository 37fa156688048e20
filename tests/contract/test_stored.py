"""What users stored with a release opens in every later one.

`stored/` has files written by each release that stored anything new. They are never rewritten.
"""

import pickle
import pickletools
import re

import numpy as np
import pytest
import torch

import xploss
import xploss.jax
import xploss.torch
from tests.support import samples
from tests.support.samples import STORED

FIRST, SECOND, THIRD = (STORED / f"0.{minor}.0" for minor in (1, 2, 3))
SINCE_SECOND = pytest.mark.parametrize("folder", [SECOND, THIRD], ids=lambda path: path.name)


def opened(path):
    return (
        torch.load(path, weights_only=False)
        if path.suffix == ".pt"
        else pickle.loads(path.read_bytes())
    )


def test_the_first_pickled_losses():
    stored = opened(FIRST / "losses.pkl")
    assert stored["defaults"] == {name: getattr(xploss, name)() for name in stored["defaults"]}
    assert stored["loss"] == xploss.CrossEntropyLoss([1, 2], 0.25, axis=0, ignore_index=7)
    assert stored["jax"].loss == xploss.HuberLoss(0.5, reduction="sum")


def test_the_first_torch_checkpoints():
    stored = opened(FIRST / "modules.pt")
    assert stored["margin"].loss == xploss.MarginLoss(0.75, lambda_=[1, 2], reduction="batchmean")
    assert stored["wrapped"].loss == xploss.DiceLoss(0.5, axis=(1, 2))
    logits, labels = torch.tensor([[0.0, 1.0]]), torch.tensor([0])
    theirs = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]), label_smoothing=0.25)
    torch.testing.assert_close(stored["cross_entropy"](logits, labels), theirs(logits, labels))


@SINCE_SECOND
def test_losses_of_every_kind(folder):
    stored, made = opened(folder / "losses.pkl"), samples.losses()
    assert len(stored["defaults"]) == {SECOND: 91, THIRD: 95}[folder]
    made["defaults"] = {name: made["defaults"][name] for name in stored["defaults"]}
    if folder == SECOND:  # that was its default axis then
        made["defaults"]["LovaszSoftmaxLoss"] = xploss.LovaszSoftmaxLoss(class_axis=1)
    assert stored == {name: made[name] for name in stored}


def test_what_has_since_been_renamed():
    """Written by 0.2.0, in which Lovász's `class_weight` was `weight`."""
    stored, loss = opened(SECOND / "renamed.pt"), xploss.LovaszSoftmaxLoss([1, 2], class_axis=1)
    logits, labels = torch.eye(2)[None], torch.tensor([[0, 0]])
    assert stored["loss"] == stored["jax"].loss == stored["listed"].loss == loss
    fresh = xploss.torch.LovaszSoftmaxLoss(torch.ones(2))
    fresh.load_state_dict(stored["state_dict"])
    for module in (fresh, stored["module"], stored["wrapped"]):
        assert [*module.state_dict()] == ["class_weight"]
        assert module(logits, labels) == loss(logits, labels)
    names = ["box_iou_loss", "siglip_loss", "student_t_nll_loss"]
    assert stored["functions"] == [
        vars(x)[name] for x in (xploss.jax, xploss.torch.functional) for name in names
    ]


@SINCE_SECOND
def test_functions_and_scorers(folder):
    stored, made = opened(folder / "adapters.pkl"), samples.adapters()
    assert [x.loss for x in stored["jax"]] == [x.loss for x in made["jax"]]
    assert stored["functions"] == made["functions"]
    assert stored["scorer"].loss == made["scorer"].loss
    assert stored["scorer"].get_metadata_routing().score.requests["sample_weight"] == "weights"


@SINCE_SECOND
def test_modules_of_every_kind(folder):
    stored, made = opened(folder / "modules.pt"), samples.modules()
    for name, module in stored.items():
        assert (type(module), repr(module)) == (type(made[name]), repr(made[name]))
    for name in ("sum", "head", "segmentation", "ctc", "dice"):
        assert stored[name].loss == made[name].loss
    x, labels, linear = torch.eye(3), torch.arange(3), stored["linear"]
    want = torch.nn.functional.cross_entropy(linear.linear(x), labels, label_smoothing=0.25)
    torch.testing.assert_close(linear(x, labels), want)
    assert [*stored["trained"].parameters()] == [0.25]
    torch.testing.assert_close(stored["trained"](x, x + 1), xploss.CLIPLoss(0.25)(x, x + 1))


def test_a_fused_layer_and_a_loss_across_ranks():
    stored, x, labels = opened(THIRD / "modules.pt"), torch.eye(3), torch.arange(3)
    layer, cross_entropy = stored["fused"], torch.nn.functional.cross_entropy
    want = cross_entropy(layer.weight.T + layer.bias, labels)
    torch.testing.assert_close(cross_entropy(layer(x), labels), want)
    assert layer.statistics["tokens"] == 3
    assert stored["ranks"](x, x + 1) == xploss.InfoNCELoss(0.5)(x, x + 1)
    assert stored["ssim"].loss == xploss.SSIMLoss(2.0, channel_axis=1)


@pytest.mark.parametrize("folder", [FIRST, SECOND, THIRD], ids=lambda path: path.name)
def test_objectives_keep_their_side_data(folder):
    stored, raw, loss = (
        opened(folder / "objectives.pkl"),
        np.array([0.5, 1.0]),
        xploss.AFTLoss("logistic"),
    )
    want = loss(raw, [1.0, 2.0], [1.0, np.inf])
    for objective, metric, label in stored.values():
        assert objective.loss == loss
        found = metric(label, raw)
        assert (found[1] if isinstance(found, tuple) else found) == pytest.approx(want)
        assert objective.label([3.0], [4.0])[0] not in label


# The other libraries warn of any pickle from another of their own versions.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:(?s).*loading a serialized model:UserWarning")
@SINCE_SECOND
def test_fitted_estimators_predict_as_they_did(folder):
    for model, predicted, raw in opened(folder / "estimators.pkl").values():
        np.testing.assert_allclose(model.predict(samples.X, raw_score=True), raw, rtol=1e-6)
        assert model.predict(samples.X).ravel().tolist() == pytest.approx(
            predicted.ravel().tolist()
        )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:(?s).*loading a serialized model:UserWarning")
@pytest.mark.parametrize(
    "name", ["XGBRegressor-AFTLoss", "XGBRegressor-NormalNLLLoss", "XGBClassifier-FocalLoss"]
)
def test_xgboosts_own_files_predict_as_they_did(name):
    pickled, predicted, _ = opened(THIRD / "estimators.pkl")[name]
    model = type(pickled)()
    model.load_model(THIRD / f"{name}.ubj")
    assert model.loss == pickled.loss
    assert model.predict(samples.X).ravel().tolist() == pytest.approx(predicted.ravel().tolist())


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in Keras
@SINCE_SECOND
def test_a_keras_model_has_its_loss(folder):
    import keras

    import xploss.keras

    model = keras.models.load_model(folder / "model.keras")
    assert model.loss.loss == samples.losses()["sum"]
    if folder != SECOND:
        scores = model.evaluate(samples.X, np.arange(40) % 3, verbose=0)
        want = xploss.FocalLoss(gamma=1.5)(model.predict(samples.X, verbose=0), np.arange(40) % 3)
        assert scores[1] == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("kind", ["losses", "adapters", "modules", "objectives", "estimators"])
def test_a_new_pickle_names_nothing_private(kind):
    stream = pickletools.genops(pickle.dumps(getattr(samples, kind)(), protocol=3))
    names = {name for op, name, _ in stream if op.name == "GLOBAL" and name.startswith("xploss")}
    assert names
    assert not [name for name in names if re.search(r"[. ]_", name)]
