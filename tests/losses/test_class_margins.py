"""ArcFace and CosFace, against pytorch-metric-learning."""

import math

import numpy as np
import pytest
import torch
from pytorch_metric_learning import losses as peers
from torch.testing import assert_close

import xploss
import xploss.torch


@pytest.mark.parametrize(
    ("name", "margin", "theirs"),
    [
        ("ArcFaceLoss", 0.5, math.degrees(0.5)),
        ("ArcFaceLoss", 2, math.degrees(2)),
        ("CosFaceLoss", 0.35, 0.35),
    ],
)
def test_it_is_pytorch_metric_learnings(name, margin, theirs):
    torch.manual_seed(0)
    peer, labels = getattr(peers, name)(50, 3, margin=theirs).double(), torch.randint(50, (200,))
    embeddings = torch.randn(200, 3, dtype=torch.float64, requires_grad=True)
    values = (
        getattr(xploss.torch, name)(margin)(embeddings, peer.W.T, labels),
        peer(embeddings, labels),
    )
    assert_close(*([x, torch.autograd.grad(x, (embeddings, peer.W))] for x in values))


def test_an_embedding_on_its_classs_axis_has_a_finite_gradient():
    weight, wrt = np.eye(3, dtype="float32"), ("embeddings", "weight", "margin", "scale")
    _, grads = xploss.ArcFaceLoss(scale=2).value_and_grad(
        [weight[0], -weight[1]], weight, [0, 1], wrt=wrt
    )
    assert all(np.isfinite(x).all() for x in grads)


def test_there_may_be_fewer_classes_than_samples_but_no_unknown_label():
    embeddings, weight = np.ones((5, 2)), np.eye(2)
    assert np.isfinite(
        xploss.CosFaceLoss()(embeddings, weight, [0, 1, 1, 0, 9], where=[1, 1, 1, 1, 0])
    )
    with pytest.raises(ValueError, match=r"CosFaceLoss: .* holds the label 9, but 2 classes"):
        xploss.CosFaceLoss()(embeddings, weight, [0, 1, 1, 0, 9])
