"""The ranking losses at ties, with padding and at infinity."""

import numpy as np
import pytest
from numpy import inf

import xploss
from tests.support.compare import assert_close


def test_margin_ranking_trains_from_equal_scores(xp):
    loss, scores = xploss.MarginRankingLoss(reduction="sum"), np.zeros(3, "float32")
    inputs = scores, scores, np.array([1, -1, 0])
    value, grads = xp.run(loss, "value_and_grad", *inputs, wrt=("pred", "other"))
    assert (value, [grad.tolist() for grad in grads]) == (0, [[-1, 1, 1], [1, -1, -1]])


def test_margin_ranking_at_infinite_scores(xp):
    loss = xploss.MarginRankingLoss(reduction="none")
    inputs = np.float32([inf, inf]), np.float32([0, 0]), np.float32([1, -1])
    value, grads = xp.run(loss, "value_and_grad", *inputs, wrt=("pred", "target"))
    assert [x.tolist() for x in (value, *grads)] == [[0, inf], [0, 1], [0, -inf]]


def test_padding_changes_nothing(xp):
    loss = xploss.ListwiseSoftmaxLoss(reduction="sum")
    scores = np.float32([[2, -1, -inf], [-inf, -inf, -inf]])
    relevance = np.float32([[1, 3, 0], [0, 0, 0]])

    def outputs(*inputs):
        return xp.run(loss, "__call__", *inputs), *xp.run(loss, "grad_and_hessian", *inputs)

    value, *derivatives = outputs(scores[:1, :2], relevance[:1, :2])
    assert_close(outputs(scores, relevance), [value, *(np.pad(x, (0, 1)) for x in derivatives)])


def test_listwise_at_ties_and_infinite_scores(xp):
    scores = np.float32([[5, 5], [inf, 0], [inf, 0]])
    relevance = np.float32([[3, 1], [2, 0], [0, 2]])
    got = xp.run(xploss.ListwiseSoftmaxLoss(reduction="none"), "value_and_grad", scores, relevance)
    assert_close(got, (np.array([4 * np.log(2), 0, inf]), np.array([[-1, 1], [0, 0], [2, -2]])))


def test_large_relevance_outlives_the_softmax(xp):
    inputs = np.float32([100, 0]), np.float32([2.0**40, 0])
    want = 2.0**40 * np.exp(-100)
    got = xp.run(xploss.ListwiseSoftmaxLoss(), "value_and_grad", *inputs)
    assert_close(got, (want, np.array([-want, want])))


def test_listwise_charges_any_relevance_of_padding_infinitely(xp):
    inputs = np.float32([[0, -inf]]), np.float32([[1, 0]])
    assert xp.run(xploss.ListwiseSoftmaxLoss(), "grad", *inputs, wrt="target").tolist() == [
        [0, inf]
    ]


def test_large_relevances_do_not_overflow_the_gain(xp):
    """NDCG is the same if each gain is multiplied by one number, here very nearly 2¹⁰⁰."""
    loss, scores = xploss.PairwiseLogisticLoss("ndcg"), np.array([[0.5, -1, 2, 0, 1]], "float32")
    grades = np.array([[27, 27, 27, 26, 0]], "float32")
    got = xp.run(loss, "value_and_grad", scores, np.where(grades > 0, grades + 100, grades))
    for x, y in zip(got, loss.value_and_grad(scores, grades), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4)


@pytest.mark.parametrize("name", ["ListMLELoss", "ListwiseSoftmaxLoss", "PairwiseLogisticLoss"])
def test_lists_of_one_item_are_refused(xp, name):
    x = np.ones((4, 10, 1), "float32")
    with pytest.raises(ValueError, match=r"each list has one item.*\(lists, items, 1\)"):
        xp.run(getattr(xploss, name)(), "__call__", x, x)
    assert xp.run(getattr(xploss, name)(), "__call__", x[0, :1], x[0, :1]) == 0
