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

FIRST, SECOND = STORED / "0.1.0", STORED / "0.2.0"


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


def test_losses_of_every_kind():
    stored, made = opened(SECOND / "losses.pkl"), samples.losses()
    assert len(stored["defaults"]) == 91
    made["defaults"] = {name: made["defaults"][name] for name in stored["defaults"]}
    # That was its default axis then.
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


def test_functions_and_scorers():
    stored, made = opened(SECOND / "adapters.pkl"), samples.adapters()
    assert [x.loss for x in stored["jax"]] == [x.loss for x in made["jax"]]
    assert stored["functions"] == made["functions"]
    assert stored["scorer"].loss == made["scorer"].loss
    assert stored["scorer"].get_metadata_routing().score.requests["sample_weight"] == "weights"


def test_modules_of_every_kind():
    stored, made = opened(SECOND / "modules.pt"), samples.modules()
    for name, module in stored.items():
        assert (type(module), repr(module)) == (type(made[name]), repr(made[name]))
    for name in ("sum", "head", "segmentation", "ctc", "dice"):
        assert stored[name].loss == made[name].loss
    x, labels, linear = torch.eye(3), torch.arange(3), stored["linear"]
    want = torch.nn.functional.cross_entropy(linear.linear(x), labels, label_smoothing=0.25)
    torch.testing.assert_close(linear(x, labels), want)
    assert [*stored["trained"].parameters()] == [0.25]
    torch.testing.assert_close(stored["trained"](x, x + 1), xploss.CLIPLoss(0.25)(x, x + 1))


@pytest.mark.parametrize("folder", [FIRST, SECOND], ids=lambda path: path.name)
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
def test_fitted_estimators_predict_as_they_did():
    for model, predicted, raw in opened(SECOND / "estimators.pkl").values():
        np.testing.assert_allclose(model.predict(samples.X, raw_score=True), raw, rtol=1e-6)
        assert model.predict(samples.X).tolist() == pytest.approx(predicted.tolist())


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in Keras
def test_a_keras_model_has_its_loss():
    import keras

    import xploss.keras  # noqa: F401

    assert keras.models.load_model(SECOND / "model.keras").loss.loss == samples.losses()["sum"]


@pytest.mark.parametrize("kind", ["losses", "adapters", "modules", "objectives", "estimators"])
def test_a_new_pickle_names_nothing_private(kind):
    stream = pickletools.genops(pickle.dumps(getattr(samples, kind)(), protocol=3))
    names = {name for op, name, _ in stream if op.name == "GLOBAL" and name.startswith("xploss")}
    assert names
    assert not [name for name in names if re.search(r"[. ]_", name)]
