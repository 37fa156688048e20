"""Sharded classes, `across_ranks` and a fused head, on two and on three gloo processes."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import xploss
import xploss.torch
from tests.cases import CASES, FIRST_CASES
from tests.support import ranks
from xploss.torch import across_ranks, fuse_head

pytestmark = pytest.mark.second_tier

ENTROPY = xploss.CrossEntropyLoss(ignore_index=-100)
normal = partial(torch.randn, dtype=torch.float64)


def placed(mesh, x, *placements):
    x = distribute_tensor(x.detach(), mesh, placements or [Replicate()], src_data_rank=None)
    return x.requires_grad_(x.is_floating_point())


def whole(tree):
    if isinstance(tree, tuple | list):
        return [whole(x) for x in tree]
    return tree.full_tensor() if isinstance(tree, DTensor) else tree


def by_autograd(function, *inputs, **named):
    """The value, and the gradient for each real tensor."""
    leaves = [x.requires_grad_() for x in (*inputs, *named.values()) if x.is_floating_point()]
    value = function(*inputs, **named)
    return whole([value, torch.autograd.grad(value.sum(), leaves)])


def most_exchanged(function):
    """The size of the largest array that `function` sums over the ranks."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        function()
    return max(call.args[0].numel() for call in spy.call_args_list)


# Classes


def logits_of_sharded_classes(case, mesh):
    inputs = [torch.from_numpy(x) for x in case.sample("float64")]
    (axis,), count = case.row_axes(len(case.shape)), case.shape[0]
    keywords = {"sample_weight": torch.arange(count) + 1.0, "where": torch.arange(count) != 1}

    def results(pred):
        step = partial(case.loss, **keywords)
        value, grad = by_autograd(lambda x: step(x, *inputs[1:]), pred)
        with torch.no_grad():
            grads = case.loss.grad(pred, *inputs[1:], wrt=case.real_inputs, **keywords)
            rows = case.loss.replace(reduction="none")(pred, *inputs[1:], **keywords)
        return whole([value, grad, grads, rows])

    assert_close(results(placed(mesh, inputs[0], Shard(axis))), results(inputs[0].clone()))


def only_a_few_numbers_for_each_row_are_exchanged(mesh):
    hidden, weight, labels = normal(6, 4), normal(1000, 4), torch.randint(1000, (6,))
    loss, logits = ENTROPY.replace(label_smoothing=0.1), placed(mesh, hidden @ weight.T, Shard(1))
    factors = placed(mesh, hidden), placed(mesh, weight, Shard(0))
    for kernels in (True, False):
        with xploss.use_kernels(kernels):
            assert most_exchanged(lambda: loss(logits, labels).backward()) <= 6 * 5
            head = xploss.LinearHead(loss)
            assert most_exchanged(lambda h=head: h(*factors, labels).backward()) <= 6 * 5
    assert logits.grad.placements == (Shard(1),)
    assert_close(whole(logits.grad) / 2, loss.grad(hidden @ weight.T, labels))
    assert "each rank's classes" in loss.explain(logits, labels)


def autograd_goes_beyond_the_closed_forms(mesh):
    logits, labels, weight = normal(6, 7), torch.randint(7, (6,)), torch.rand(6).double()

    def results(pred):
        w = weight.clone().requires_grad_()
        (slope,) = torch.autograd.grad(
            ENTROPY(pred, labels, sample_weight=w), pred, create_graph=True
        )
        return whole(torch.autograd.grad(slope.square().sum(), (pred, w)))

    assert_close(results(placed(mesh, logits, Shard(1))), results(logits.requires_grad_()))


def rows_and_classes_may_both_be_sharded(mesh):
    grid = dist.device_mesh.init_device_mesh("cpu", (1, mesh.size()))
    logits, labels = normal(6, 7), torch.tensor([0, 6, -100, 3, 4, 1])
    got = ENTROPY.value_and_grad(placed(grid, logits, Shard(0), Shard(1)).detach(), labels)
    assert_close(whole(got), ENTROPY.value_and_grad(logits, labels))


def a_head_of_sharded_classes(classes, mesh):
    """With two classes, one of three ranks has none."""
    hidden, weight, bias = normal(2, 5, 4), normal(classes, 4), normal(classes)
    labels = torch.randint(classes, (2, 5)).index_fill(1, torch.tensor([1]), -100)
    top = normal(2, 5, classes).log_softmax(-1).topk(2)
    both = xploss.LinearHead(ENTROPY, teacher_loss=0.5 * xploss.DistillationLoss(softcap=3))
    weighted = ENTROPY.replace(class_weight=torch.rand(classes).double(), z_loss=0.1)
    calls = [
        (xploss.LinearHead(weighted, block_size=3), labels, {}),
        (
            xploss.LinearHead(ENTROPY + xploss.MultiMarginLoss(), reduction="none"),
            labels.abs() % 2,
            {},
        ),
        (xploss.LinearHead(xploss.SparsemaxLoss(ignore_index=-100)), labels, {}),
        (xploss.LinearHead(xploss.HuberLoss()), normal(2, 5, classes), {}),
        (xploss.LinearHead(ENTROPY), labels, {"sample_weight": torch.rand(2, 5).double()}),
        (both, labels, {"teacher": normal(2, 5, 3), "teacher_weight": normal(classes, 3)}),
        (both, labels, {"teacher": top.values, "teacher_indices": top.indices}),
    ]
    sharded = placed(mesh, hidden), placed(mesh, weight, Shard(0))
    for head, target, named in calls:
        got = by_autograd(head, *sharded, target, placed(mesh, bias, Shard(0)), **named)
        assert_close(got, by_autograd(head, hidden, weight, target, bias, **named))
    with torch.no_grad():
        wrt = "hidden", "weight"
        head = calls[0][0]
        for method in (partial(head.grad, wrt=wrt), head.statistics, head.sum_and_weight):
            assert_close(whole(method(*sharded, labels)), whole(method(hidden, weight, labels)))
    faces = hidden[0].detach(), weight, labels[0].abs() % 2
    got = by_autograd(xploss.ArcFaceLoss(), placed(mesh, faces[0]), sharded[1], faces[2])
    assert_close(got, by_autograd(xploss.ArcFaceLoss(), *faces))


def a_sharded_weight_beside_plain_tokens_raises(mesh):
    weight, labels = placed(mesh, normal(7, 4), Shard(0)), torch.zeros(3, dtype=int)
    with pytest.raises(TypeError, match=r"Under FSDP.*use xploss\.torch\.fuse_head"):
        xploss.LinearHead(ENTROPY)(normal(3, 4), weight, labels)
    assert xploss.LinearHead(ENTROPY)(placed(mesh, normal(3, 4)), weight, labels + 7).isnan()


# Rows


def own_rows(x):
    """Of seven rows, the first rank has two and the last has five. A third rank has none."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    return x[:2] if rank == 0 else x[2:] if rank == last else x[:0]


def all_ranks_are_one_batch(case, mesh):
    inputs = [torch.from_numpy(x) for x in case.sample("float64", (7, *case.shape[1:]))]
    keywords = {"sample_weight": torch.arange(7.0).double() + 1, "where": torch.arange(7) != 3}
    own = {name: own_rows(x) for name, x in keywords.items()}
    pred, *others = case.of_samples(own_rows, inputs)
    value, (grad,) = by_autograd(lambda x: across_ranks(case.loss)(x, *others, **own), pred)
    want, wanted = case.loss.value_and_grad(*inputs, **keywords)
    assert_close((value, grad / mesh.size()), (want, own_rows(wanted)))


def ddp_then_has_the_gradient_of_the_whole_batch(mesh):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(3, 3).double()
            self.criterion = xploss.torch.CLIPLoss(nn.Parameter(torch.tensor(0.5).double()))

        def forward(self, queries, keys, **named):
            return self.criterion(self.encoder(queries), self.encoder(keys), **named)

    alone, (queries, keys), mined = Model(), normal(2, 7, 3), normal(mesh.size(), 3)
    model, ids = copy.deepcopy(alone), torch.tensor([0, 1, 0, 2, 3, 1, 4, 0, 5, 6])
    model.criterion, rank = across_ranks(model.criterion), dist.get_rank()
    own_keys = torch.cat([own_rows(keys), mined[rank, None]])
    own_ids = torch.cat([own_rows(ids[:7]), ids[7 + rank, None]])
    model = DistributedDataParallel(model)
    got = model(own_rows(queries), own_keys, key_ids=own_ids)
    want = alone(queries, torch.cat([keys, mined]), key_ids=ids[: 7 + mesh.size()])
    (got + want).backward()
    assert_close(*([x, [p.grad for p in m.parameters()]] for x, m in [(got, model), (want, alone)]))


def an_empty_rank_need_not_ask_for_a_gradient(mesh):
    for loss in (xploss.CLIPLoss(), xploss.MSELoss()):
        (queries, keys), count = normal(2, 4, 3), 4 * (dist.get_rank() == 0)
        own = queries[:count].requires_grad_(count > 0)
        across_ranks(loss)(own, keys[:count]).backward()
        if count:
            assert_close(own.grad / mesh.size(), loss.grad(queries, keys))


def each_reduction(mesh):
    queries, keys = normal(2, 7, 3)
    for loss in (xploss.InfoNCELoss(), xploss.MSELoss()):
        for reduction, select in [
            ("none", own_rows),
            ("sum", torch.clone),
            ("batchmean", torch.clone),
        ]:
            each = loss.replace(reduction=reduction)
            got = across_ranks(each)(own_rows(queries), own_rows(keys))
            assert_close(got, select(each(queries, keys)))


def a_bad_input_on_one_rank_raises_on_all(mesh):
    is_bad, (x, y) = dist.get_rank() == 1, normal(2, 4, 3)
    calls = [
        (xploss.CrossEntropyLoss(), x, torch.tensor([0, 1, 2, 2 + is_bad])),
        (xploss.MSELoss(), x, y[is_bad:]),
        (xploss.CLIPLoss(), x, y[is_bad:]),
        (xploss.CLIPLoss(), x[:, is_bad:], y[:, is_bad:]),
        (xploss.RMSELoss(), x, None if is_bad else y),
    ]
    for loss, *inputs in calls:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=type(loss).__name__):
            across_ranks(loss)(*inputs)
    assert across_ranks(xploss.MSELoss())(x, x) == 0  # the ranks are still in step


# A fused head


class Network(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embedding, self.body = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 20, bias=not tied)
        self.head.weight = self.embedding.weight if tied else self.head.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, loss=None):
        logits = self.head(self.norm(self.body(self.embedding(ids))))
        return logits if loss is None else (loss(logits), logits)


def in_fsdp(model, units=("body",), **settings):
    for name in units:
        fully_shard(getattr(model, name), **settings)
    return fully_shard(model, **settings)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp that looks for unused parameters": partial(
        DistributedDataParallel, find_unused_parameters=True
    ),
    "fsdp": in_fsdp,
    "fsdp with a tied head": in_fsdp,
    "fsdp as one unit that is freed": partial(in_fsdp, units=(), reshard_after_forward=True),
    "fsdp with the head as a unit": partial(in_fsdp, units=("body", "head")),
    "fsdp with a frozen head as a unit": partial(in_fsdp, units=("body", "head")),
    "fsdp in bfloat16": partial(
        in_fsdp, units=("head",), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ),
}


def a_fused_head_has_the_stock_gradients(name, mesh):
    start, ids = Network("tied" in name), torch.randint(20, (mesh.size(), 2, 6))[dist.get_rank()]
    start.head.requires_grad_("frozen" not in name)

    def gradients(fuse, inside, reduction):
        def loss(logits):
            values = F.cross_entropy(
                logits.float().flatten(0, 1), ids.flatten(), reduction=reduction
            )
            return values.mean()

        model = copy.deepcopy(start)
        model = WRAPPERS[name](fuse_head(model) if fuse == "before" else model)
        model = fuse_head(model) if fuse == "after" else model
        for _ in range(2):
            (model(ids, loss)[0] if inside else loss(model(ids))).backward()
        return whole([p.grad for p in model.parameters() if p.requires_grad])

    close = {"atol": 0.02, "rtol": 0.02} if "bfloat16" in name else {}
    for fuse, inside, reduction in [("before", True, "mean"), ("after", False, "none")]:
        with mock.patch("xploss.torch._deferred.log") as log:
            got = gradients(fuse, inside, reduction)
        assert_close(got, gradients(None, inside, reduction), **close)
        # DDP needs the gradient for the outputs from which it looks for unused parameters.
        assert ("are made" not in str(log.mock_calls)) == (inside or "unused" not in name)
        assert log.mock_calls


def has_classes(case):
    return isinstance(case.loss, xploss.Rowwise) and (case in FIRST_CASES or case.typical)


def has_samples_first(case):
    return (case.typical or case.unusual) and case.can("one weight")


CHECKS = {
    **{
        f"classes of {x}": partial(logits_of_sharded_classes, x) for x in filter(has_classes, CASES)
    },
    **{f"a head of {n} classes": partial(a_head_of_sharded_classes, n) for n in (2, 7)},
    **{
        f"rows of {x}": partial(all_ranks_are_one_batch, x)
        for x in filter(has_samples_first, CASES)
    },
    **{
        f"rows of {x}": partial(all_ranks_are_one_batch, x)
        for x in FIRST_CASES
        if not x.can("independence")
    },
    **{name: partial(a_fused_head_has_the_stock_gradients, name) for name in WRAPPERS},
    **{
        check.__name__: check
        for check in (
            only_a_few_numbers_for_each_row_are_exchanged,
            autograd_goes_beyond_the_closed_forms,
            rows_and_classes_may_both_be_sharded,
            a_sharded_weight_beside_plain_tokens_raises,
            ddp_then_has_the_gradient_of_the_whole_batch,
            an_empty_rank_need_not_ask_for_a_gradient,
            each_reduction,
            a_bad_input_on_one_rank_raises_on_all,
        )
    },
}


@pytest.fixture(scope="module", params=[2, 3])
def reports(request, tmp_path_factory):
    return ranks.reports_of(
        "tests.frameworks.test_ranks", request.param, tmp_path_factory.mktemp("r")
    )


@pytest.mark.xdist_group("torch-distributed")
@pytest.mark.parametrize("check", CHECKS)
def test_on_several_ranks(reports, check):
    if "beyond_the_closed_forms" in check and torch.__version__ < "2.12":
        pytest.skip("its DTensor has no second derivatives")
    ranks.assert_passed(reports, check)


if __name__ == "__main__":
    ranks.main(CHECKS)
