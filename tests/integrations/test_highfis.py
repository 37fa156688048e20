"""highFIS trains to the same result with our criteria as with its own."""

import pickle

import highfis
import numpy as np
import pytest
from highfis.optim import DGTrainer, FSRETrainer
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.preprocessing import minmax_scale

import xploss.torch

pytestmark = pytest.mark.second_tier

FEATURES, LABELS = load_iris(return_X_y=True)
FEATURES = minmax_scale(FEATURES)


def dg_tsk(kind, criterion):
    trainer = DGTrainer(dg_epochs=15, finetune_epochs=30, use_lse=False, loss=criterion)
    return getattr(highfis, "DGTSK" + kind)(n_mfs=3, trainer=trainer, random_state=0)


def fsre_adatsk(kind, criterion):
    trainer = FSRETrainer(fs_epochs=15, re_epochs=15, finetune_epochs=30, loss=criterion)
    return getattr(highfis, "FSREADATSK" + kind)(trainer=trainer, random_state=0)


def outputs(estimator):
    fitted = pickle.loads(pickle.dumps(clone(estimator).fit(FEATURES, LABELS)))
    return getattr(fitted, "predict_proba", fitted.predict)(FEATURES)


@pytest.mark.parametrize(
    ("kind", "build", "name", "other"),
    [
        ("Classifier", dg_tsk, "HalfSumSquaredErrorLoss", "SumSquaredErrorLoss"),
        ("Classifier", fsre_adatsk, "SumSquaredErrorLoss", "HalfSumSquaredErrorLoss"),
        ("Regressor", fsre_adatsk, "SumSquaredErrorLoss", "HalfSumSquaredErrorLoss"),
    ],
)
def test_same_model_as_with_its_own_criterion(kind, build, name, other):
    want = outputs(build(kind, getattr(highfis.losses, name)()))
    np.testing.assert_allclose(outputs(build(kind, getattr(xploss.torch, name)())), want, atol=1e-5)
    # The comparison can tell the two scales apart.
    assert np.abs(outputs(build(kind, getattr(xploss.torch, other)())) - want).max() > 1e-3
