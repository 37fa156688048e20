"""What users stored with a release opens in every later one.

`stored/` has files written by each release that changed the format. They are never rewritten.
"""

import pickle
from pathlib import Path

import pytest
import torch

import xploss
import xploss.jax
import xploss.torch

releases = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


@releases
def test_pickled_losses(folder):
    stored = pickle.loads((folder / "losses.pkl").read_bytes())
    assert stored["defaults"] == {name: getattr(xploss, name)() for name in stored["defaults"]}
    assert stored["loss"] == xploss.CrossEntropyLoss([1, 2], 0.25, axis=0, ignore_index=7)
    assert stored["jax"].loss == xploss.HuberLoss(0.5, reduction="sum")


@releases
def test_torch_checkpoints(folder):
    stored = torch.load(folder / "modules.pt", weights_only=False)
    assert stored["margin"].loss == xploss.MarginLoss(0.75, lambda_=[1, 2], reduction="batchmean")
    assert stored["wrapped"].loss == xploss.DiceLoss(0.5, axis=(1, 2))
    logits, labels = torch.tensor([[0.0, 1.0]]), torch.tensor([0])
    theirs = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]), label_smoothing=0.25)
    torch.testing.assert_close(stored["cross_entropy"](logits, labels), theirs(logits, labels))
