"""DistributedDataParallel and DTensor, on two gloo processes.

Each process runs this module as its program. Each check is then reported as one test.
"""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import xploss
import xploss.torch
from tests.cases import CASES
from tests.support import ranks

pytestmark = pytest.mark.second_tier

RANKS, BATCH = 2, 7
# The ranks differ in their number of samples, in their masks and in their weights.
WEIGHT, MASK = torch.arange(1.0, BATCH + 1, dtype=torch.float64), torch.arange(BATCH) > 1


def shard(mesh, x, axis=0):
    return distribute_tensor(x, mesh, [Shard(axis)], src_data_rank=None)


def whole(results):
    return [x.full_tensor() for x in results]


def mine(x):
    return x.chunk(RANKS)[dist.get_rank()]


def features_and_labels():
    torch.manual_seed(0)
    return torch.randn(BATCH, 3, dtype=torch.float64), torch.randint(3, (BATCH,))


def matches_one_process(case, mesh):
    inputs = [torch.from_numpy(x) for x in case.sample("float64", (BATCH, *case.shape[1:]))]
    for reduction in ("mean", "none"):
        loss = case.loss.replace(reduction=reduction)

        def results(pred, *others, loss=loss, **keywords):
            leaf = pred.clone().requires_grad_()
            value = loss(leaf, *others, **keywords)
            return (
                value,
                *torch.autograd.grad(value.sum(), leaf),
                *loss.grad(pred, *others, wrt=case.real_inputs, **keywords),
                loss.hvp(pred, *others, vector=pred, **keywords),
                *loss.sum_and_weight(pred, *others, **keywords),
            )

        sharded = [shard(mesh, x) for x in inputs]
        got = results(*sharded, sample_weight=shard(mesh, WEIGHT), where=MASK.numpy())
        assert got[1].placements == (Shard(0),)
        assert_close(whole(got), results(*inputs, sample_weight=WEIGHT, where=MASK))


def only_sums_cross_between_ranks(mesh):
    logits, labels = (shard(mesh, x) for x in features_and_labels())
    criterion = xploss.torch.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    with CommDebugMode() as communication:
        value = criterion(logits.requires_grad_(), labels)
        value.backward()
    counts = {op.__name__: count for op, count in communication.get_comm_counts().items()}
    assert counts == {"all_reduce": 2}
    assert (value.placements, logits.grad.placements) == ((Replicate(),), (Shard(0),))
    assert "each rank's shard" in criterion.loss.explain(logits, labels)


def compiles_as_one_graph(mesh):
    inputs, loss = features_and_labels(), xploss.CrossEntropyLoss(label_smoothing=0.1)
    logits, labels, mask = (shard(mesh, x) for x in (*inputs, MASK))
    compiled = torch.compile(
        lambda x: loss(x, labels, where=mask), backend="aot_eager", fullgraph=True
    )
    value = compiled(logits.requires_grad_())
    value.backward()
    assert_close(whole([value, logits.grad]), loss.value_and_grad(*inputs, where=MASK))


def weights_and_parameters_get_gradients(mesh):
    pred, _ = features_and_labels()

    def gradients(pred):
        delta = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        weight = WEIGHT.clone().requires_grad_()
        value = xploss.HuberLoss(delta)(pred, np.ones((BATCH, 3)), sample_weight=weight)
        return torch.autograd.grad(value, (delta, weight))

    assert_close(gradients(shard(mesh, pred)), gradients(pred))


def any_placement_gives_the_same_result(mesh):
    logits, labels = features_and_labels()
    placed = [
        shard(mesh, logits),
        shard(mesh, logits, axis=1),
        DTensor.from_local(logits, mesh, [Replicate()]),
        DTensor.from_local(logits / RANKS, mesh, [Partial()]),
    ]
    losses = [
        xploss.CrossEntropyLoss(),
        xploss.MarginLoss(reduction="sum"),
        xploss.MSELoss(reduction="batchmean"),
        3 * xploss.CrossEntropyLoss(),
    ]
    for loss, target in zip(losses, [labels, labels, -logits, labels], strict=True):
        for pred in placed:
            got = loss.value_and_grad(pred, shard(mesh, target))
            assert_close(whole(got), loss.value_and_grad(logits, target))


def a_batchmean_counts_each_sample_once(mesh):
    pred, _ = features_and_labels()
    loss = xploss.MSELoss(reduction="batchmean")
    mask = torch.arange(3) < torch.arange(BATCH)[:, None] % 4
    for axis in (0, 1):
        for weight in (WEIGHT, pred.abs()):
            lazy = {"where": shard(mesh, mask, axis=axis), "sample_weight": weight}
            for method in (loss.value_and_grad, loss.sum_and_weight):
                got = method(shard(mesh, pred, axis=axis), 0 * pred, **lazy)
                assert_close(whole(got), method(pred, 0 * pred, where=mask, sample_weight=weight))


def a_rank_may_have_nothing(mesh):
    logits, labels = features_and_labels()
    loss = xploss.CrossEntropyLoss()
    for count, mask in [(1, None), (4, torch.arange(4) < 2), (4, torch.zeros(4, dtype=bool))]:
        inputs = logits[:count], labels[:count]
        got = loss.value_and_grad(*(shard(mesh, x) for x in inputs), where=mask)
        assert_close(whole(got), loss.value_and_grad(*inputs, where=mask))


def shapes_are_checked_whole(mesh):
    logits, labels = features_and_labels()
    with pytest.raises(ValueError, match=rf"pred has shape \({BATCH}, 3\) but target has shape"):
        xploss.CrossEntropyLoss()(shard(mesh, logits), mine(labels))


class Trained(torch.nn.Module):
    """A model that holds its criterion, which has a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        self.criterion = xploss.torch.HuberLoss(delta=torch.nn.Parameter(torch.tensor(0.5)))

    def forward(self, x):
        return self.criterion(self.linear(x), x)


def ddp_averages_a_module_over_equal_batches(mesh):
    features = features_and_labels()[0][:6].float()
    alone = Trained()
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    alone(features).backward()
    model(mine(features)).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


CHECKS = {
    **{
        str(case): partial(matches_one_process, case)
        for case in CASES
        if case.typical or str(case) in ("GeneralizedDiceLoss", "GaussianNLLLoss-shared")
    },
    **{
        check.__name__: check
        for check in (
            only_sums_cross_between_ranks,
            compiles_as_one_graph,
            weights_and_parameters_get_gradients,
            any_placement_gives_the_same_result,
            a_batchmean_counts_each_sample_once,
            a_rank_may_have_nothing,
            shapes_are_checked_whole,
            ddp_averages_a_module_over_equal_batches,
        )
    },
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return ranks.reports_of(
        "tests.frameworks.test_distributed", RANKS, tmp_path_factory.mktemp("r")
    )


@pytest.mark.xdist_group("torch-distributed")
@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(reports, check):
    ranks.assert_passed(reports, check)


if __name__ == "__main__":
    ranks.main(CHECKS)
