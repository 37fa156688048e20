"""What a user's loss can declare beyond its formula, as docs/declaring.md has it."""

import ast
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import xploss
import xploss.jax
import xploss.torch
from tests.support.compare import assert_close
from xploss import Input
from xploss.special import row_sum

RNG = np.random.default_rng(0)
PRED, TARGET = RNG.normal(size=(2, 5, 4)).astype("float32")
WEIGHT = np.array([1, 0, 2, 0.5, 3], "float32")


def by_torch(function, *arrays):
    """The value, each gradient, and the first input's Hessian, by torch's autodiff in float64."""
    tensors = tuple(torch.tensor(x, dtype=torch.float64) for x in arrays)
    grads = torch.func.grad(function, tuple(range(len(tensors))))(*tensors)
    hessian = torch.func.hessian(function)(*tensors).reshape(arrays[0].size, -1)
    return function(*tensors).numpy(), tuple(x.numpy() for x in grads), hessian.numpy()


class WAPELoss(xploss.Residual):
    def formula(self, xp, r):
        return xp.abs(r)

    def denominator(self, xp, target):
        return xp.abs(target)


class SummedWAPELoss(WAPELoss):
    sums_each_sample = True


@pytest.mark.parametrize("loss", [WAPELoss(), SummedWAPELoss()], ids=repr)
def test_a_loss_declares_its_denominator(xp, loss):
    mask = TARGET > -1
    weight = torch.tensor(WEIGHT[:, None] * mask)
    want = by_torch(
        lambda p, t: (weight * abs(p - t)).sum() / (weight * abs(t)).sum(), PRED, TARGET
    )
    target, keywords = np.where(mask, TARGET, np.nan), {"sample_weight": WEIGHT, "where": mask}
    got = xp.run(loss, "value_and_grad", PRED, target, wrt=("pred", "target"), **keywords)
    assert_close(got, want[:2])
    assert_close(np.divide(*xp.run(loss, "sum_and_weight", PRED, target, **keywords)), want[0])


def test_autodiff_and_dask_follow_a_declared_denominator(da):
    value, grads, _ = by_torch(lambda p, t: abs(p - t).sum() / abs(t).sum(), PRED, TARGET)
    assert_close(jax.grad(WAPELoss(), (0, 1))(PRED, TARGET), grads)
    tensors = [torch.tensor(x, requires_grad=True) for x in (PRED, TARGET)]
    assert_close(torch.autograd.grad(WAPELoss()(*tensors), tensors), grads)
    lazy = WAPELoss().value_and_grad(da.from_array(PRED, 2), TARGET, wrt="target")
    assert_close(da.compute(*lazy, scheduler="sync"), (value, grads[1]))


def test_a_denominator_may_be_constant_or_have_no_kernel():
    class Halved(xploss.MSELoss):
        def denominator(self, xp, target):
            return 2.0

    class OverMedian(xploss.CosineLoss):
        def denominator(self, xp, target):
            return xp.sort(xp.abs(target), axis=-1)[..., 1:2]

    assert_close(
        Halved()(PRED, TARGET, sample_weight=WEIGHT),
        xploss.MSELoss()(PRED, TARGET, sample_weight=WEIGHT) / 2,
    )
    total = xploss.CosineLoss(reduction="sum")(PRED, TARGET)
    assert_close(OverMedian()(PRED, TARGET), total / np.sort(abs(TARGET))[:, 1].sum())


def test_class_weights_enter_the_denominator_under_any_name():
    class Usual(xploss.Multiclass):
        class_weight: float = xploss.param(per_class=True)

        def formula(self, xp, pred, target):
            return target.expect(self.class_weight * pred)

    class Priced(xploss.Multiclass):
        prices: float = xploss.param(per_class=True)

        def formula(self, xp, pred, target):
            return target.expect(self.prices * pred)

        def denominator(self, xp, target):
            return target.expect(self.prices)

    for cls in (Usual, Priced):
        assert cls([1, 3])([[4.0, 0.0], [0.0, 8.0]], [0, 1]) == (4 + 24) / 4


def test_a_parameter_that_multiplies_stays_out_of_the_denominator():
    class Costed(xploss.L1Loss):
        cost: float = xploss.param(multiplies=True)

    assert Costed([3, 0])([2.0, np.nan], [0.0, 0.0]) == 3


class SameGroupLoss(xploss.Pointwise):
    """Pulls a similarity to 1 if two ids are equal, and to 0 otherwise."""

    inputs = (
        Input("pred"),
        Input("left", xploss.Domain(ge=0), integer=True),
        Input("right", integer=True),
    )

    def formula(self, xp, pred, left, right):
        return xp.where(left == right, pred - 1, pred) ** 2


def test_integer_inputs_keep_every_digit(xp):
    large = 2**30 if "jax" in xp.name else 2**62
    left, right = np.array([large, large, 7]), np.array([large, large + 1, 7])
    inputs, loss = (np.zeros(3, "float32"), left, right), SameGroupLoss(reduction="sum")
    value, grad = xp.run(loss, "value_and_grad", *inputs, where=np.array([1, 1, 0]))
    assert (value, grad.tolist()) == (1, [-2, 0, 0])


def test_integer_inputs_are_checked():
    loss = SameGroupLoss()
    assert "fused" in loss.explain([0.0], [1], [1])
    assert loss([0.0], [1], [1.0]) == loss([0.0], [1], [1])
    for inexact in (1.5, 2.0**24):
        with pytest.raises(ValueError, match=r"right holds 1.*must hold integers"):
            loss([0.0], [1], np.float32([inexact]))
    with pytest.raises(ValueError, match="left holds -1"):
        loss([0.0], [-1], [1])
    with pytest.raises(ValueError, match="left holds integers, which have no gradient"):
        loss.grad([0.0], [1], [1], wrt="left")


def test_a_mask_of_elements_leaves_a_pooled_input_integer(xp):
    class LeadingGroupLoss(xploss.Pooled):
        inputs = (Input("pred"), Input("group", integer=True))

        def formula(self, xp, pred, group, weight):
            return row_sum(xp, xp.where(group == 2**24 + 1, weight * pred, 0.0))

    pred, group = np.array([1, 2, 4], "float32"), 2**24 + np.array([0, 1, 1])
    assert xp.run(LeadingGroupLoss(), "__call__", pred, group, where=pred < 4) == 2


class NormalLoss(xploss.Rowwise):
    inputs = (Input("pred", components=("mean", "log_scale")), Input("target", per_row=True))

    def formula(self, xp, pred, target):
        return ((pred.mean - target) * xp.exp(-pred.log_scale)) ** 2 / 2 + pred.log_scale


class WrittenNormalLoss(NormalLoss):
    def derivative(self, xp, pred, target):
        mean, log_scale = pred
        z = (mean - target) * xp.exp(-log_scale)
        return z * xp.exp(-log_scale), 1 - z * z

    def hessian_product(self, xp, pred, target, vector):
        r, precision = pred.mean - target, xp.exp(-2 * pred.log_scale)
        pull = precision * (vector.mean - 2 * r * vector.log_scale)
        return pull, 2 * r * precision * (r * vector.log_scale - vector.mean)


class OverlapLoss(xploss.Rowwise):
    inputs = tuple(Input(name, components=("low", "high")) for name in ("pred", "target"))

    def formula(self, xp, pred, target):
        shared = xp.minimum(pred.high, target.high) - xp.maximum(pred.low, target.low)
        return -shared / (pred.high - pred.low)


def normal(pred, target):
    return (
        -torch.distributions.Normal(pred[:, 0], pred[:, 1].exp()).log_prob(target).mean()
        - np.log(2 * np.pi) / 2
    )


def overlap(pred, target):
    shared = pred[:, 1].minimum(target[:, 1]) - pred[:, 0].maximum(target[:, 0])
    return -(shared / pred.diff()[:, 0]).mean()


@pytest.mark.parametrize(
    ("loss", "reference", "target"),
    [
        (NormalLoss(), normal, TARGET[:, 0]),
        (WrittenNormalLoss(), normal, TARGET[:, 0]),
        (OverlapLoss(), overlap, TARGET[:, :2]),
    ],
    ids=["derived", "written", "both inputs"],
)
def test_named_components_have_all_derivatives(xp, loss, reference, target):
    pred, vector = PRED[:, :2], PRED[:, 2:]
    value, grads, hessian = by_torch(reference, pred, target)
    assert_close(
        xp.run(loss, "value_and_grad", pred, target, wrt=("pred", "target")), (value, grads)
    )
    assert_close(xp.run(loss, "grad_and_hessian", pred, target)[1].ravel(), hessian.diagonal())
    assert_close(xp.run(loss, "hvp", pred, target, vector=vector).ravel(), hessian @ vector.ravel())


def test_components_lie_along_any_axis_and_are_counted(da):
    pred, target, loss = PRED[:, :2], TARGET[:, 0], NormalLoss(axis=0)
    assert "fused" in loss.explain(pred.T, target)
    assert_close(loss.grad(pred.T, target).T, NormalLoss().grad(pred, target))
    assert_close(
        loss(da.from_array(pred.T, 1), target).compute(scheduler="sync"), loss(pred.T, target)
    )
    with pytest.raises(ValueError, match="must hold 2 numbers: mean, log_scale"):
        NormalLoss()(PRED, target)


class WorstOutputLoss(xploss.Rowwise):
    each: xploss.Pointwise = xploss.nested(default=xploss.HuberLoss())

    def formula(self, xp, pred, target):
        return xp.max(self.each.elementwise(xp, pred, target), axis=-1, keepdims=True)


def worst_output(pred, target, delta):
    size = (pred - target).abs()
    return torch.where(size < delta, size**2 / 2, delta * (size - delta / 2)).amax(-1).mean()


def test_a_nested_loss_has_derivatives_for_its_inputs_and_parameters(xp):
    loss = WorstOutputLoss().replace(delta=1.5)
    value, grads, hessian = by_torch(worst_output, PRED, TARGET, np.array(1.5))
    got = xp.run(loss, "value_and_grad", PRED, TARGET, wrt=("pred", "target", "each.delta"))
    assert_close(got, (value, grads))
    diagonal = xp.run(loss, "grad_and_hessian", PRED, TARGET)[1]
    assert_close(diagonal, hessian.diagonal().reshape(PRED.shape))


def test_a_nested_parameter_is_trained_like_any_other():
    want = by_torch(worst_output, PRED, TARGET, np.array(1.5))[1][2]
    delta = torch.tensor(1.5, requires_grad=True)
    WorstOutputLoss(xploss.HuberLoss(delta))(torch.tensor(PRED), TARGET).backward()
    loss = WorstOutputLoss(xploss.HuberLoss(1.5))
    slopes = jax.jit(jax.grad(lambda loss: loss(jax.numpy.asarray(PRED), TARGET)))(loss)
    assert_close((delta.grad, slopes.each.delta), (want, want))
    assert pickle.loads(pickle.dumps(loss)) == loss != WorstOutputLoss()


class EitherLoss(xploss.Pointwise):
    above: xploss.Pointwise = xploss.nested()
    below: xploss.Pointwise = xploss.nested()

    def formula(self, xp, pred, target):
        return xp.where(
            target > 0, *(x.elementwise(xp, pred, target) for x in (self.above, self.below))
        )


class ScaledLoss(xploss.Residual):
    factor: float = xploss.param(default=1.0, multiplies=True)

    def formula(self, xp, r):
        return r * r


def test_a_nested_factor_multiplies_only_its_own_loss(xp):
    loss = EitherLoss(ScaledLoss(3), ScaledLoss(5) + 2 * xploss.L1Loss(), reduction="none")
    inputs = np.float32([[2, -2], [1, -1]])
    value, grads = xp.run(loss, "value_and_grad", *inputs, wrt=("pred", "above.factor"))
    assert (value.tolist(), grads[0].tolist(), grads[1]) == ([3, 7], [6, -12], 1)


def test_a_nested_loss_keeps_its_written_derivative(xp):
    """Below its floor, the value of BCELoss is flat and its gradient is not."""
    loss, inputs = EitherLoss(xploss.BCELoss(), xploss.L1Loss()), np.float32([[0], [1]])
    assert_close(xp.run(loss, "grad", *inputs), xploss.BCELoss().grad(*inputs))


def test_a_nested_parameter_may_vary_along_the_row(xp):
    loss = WorstOutputLoss(xploss.HuberLoss([1, 10]), reduction="none")
    pred = np.float32([[0, 5], [5, 0]])
    value, grad = xp.run(loss, "value_and_grad", pred, 0 * pred, wrt="delta")
    assert (value.tolist(), grad.tolist()) == ([12.5, 4.5], [4, 0])


def test_a_formula_that_calls_a_loss_is_told_of_elementwise():
    class Calling(WorstOutputLoss):
        def formula(self, xp, pred, target):
            return self.each(pred, target) + 0 * row_sum(xp, pred)

    with pytest.raises(TypeError, match="Use its elementwise"):
        Calling()(PRED, TARGET)


def test_a_module_owns_the_tensors_of_a_nested_loss():
    def make(delta):
        return xploss.torch.module(WorstOutputLoss(xploss.HuberLoss(delta)))

    trained, fixed = make(torch.nn.Parameter(torch.tensor(0.5))), make(torch.ones(4))
    assert [name for name, _ in trained.named_parameters()] == ["each_delta"]
    fixed.load_state_dict({"each_delta": torch.full((4,), 0.5)}, assign=True)
    fixed.double().reduction = "mean"
    inputs = torch.tensor(PRED), torch.tensor(TARGET)
    for module in (fixed, pickle.loads(pickle.dumps(fixed.float()))):
        assert module(*inputs) == trained(*inputs)
    with pytest.raises(AttributeError, match="delta belongs to each"):
        trained.delta = 2
    older = torch.nn.Module().state_dict()  # as 0.2.0 wrote it, without the tensor
    assert not trained.load_state_dict(older).missing_keys
    fixed.each = xploss.HuberLoss(0.5)
    assert (fixed.state_dict(), fixed(*inputs)) == ({}, trained(*inputs))


class PairHinges(xploss.Multiclass):
    def formula(self, xp, pred, target):
        hinges = xp.maximum(1 + pred - target.expect(pred), 0.0)
        return row_sum(xp, xp.where(target.is_label, 0.0, hinges))


class RetrievalHingeLoss(xploss.AllPairs):
    def comparisons(self, xp, pairs):
        return [xploss.Comparison(PairHinges(), "queries", "keys")]


def retrieval_hinge(queries, keys):
    scores = torch.cosine_similarity(queries[:, None], keys[None], dim=-1) / 0.5
    return ((1 + scores - scores.diagonal()[:, None]).relu().sum(-1) - 1).mean()


def test_a_loss_over_all_pairs_needs_only_a_formula(xp):
    loss, kept = RetrievalHingeLoss(temperature=0.5, block_size=2), WEIGHT > 0
    value, grads = xp.run(loss, "value_and_grad", PRED, TARGET, wrt=("queries", "keys"), where=kept)
    want = by_torch(retrieval_hinge, PRED[kept], TARGET[kept])[:2]
    assert_close((value, [x[kept] for x in grads]), want, terms=1)


def pairs_of(comparisons, **fields):
    body = {**fields, "__annotations__": dict.fromkeys(fields, float), "comparisons": comparisons}
    return type("Own", (xploss.AllPairs,), body)(temperature=1.0)


def test_a_compared_loss_keeps_its_settings_unless_the_outer_loss_has_them(xp):
    smoothed = xploss.CrossEntropyLoss([1, 2, 3, 4, 5], label_smoothing=0.3)
    scores = torch.cosine_similarity(
        torch.tensor(PRED)[:, None], torch.tensor(TARGET)[None], dim=-1
    )

    def compare(*_):
        return [xploss.Comparison(smoothed, "queries", "keys")]

    for fields, amount in [({}, 0.3), ({"label_smoothing": xploss.param(default=0, neutral=0)}, 0)]:
        want = smoothed.replace(label_smoothing=amount)(scores.numpy(), np.arange(5))
        assert_close(xp.run(pairs_of(compare, **fields), "__call__", PRED, TARGET), want)


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        (lambda self: (PairHinges, "queries", "keys"), "takes a Multiclass loss object"),
        (lambda self: (PairHinges(), "query", "keys"), "names 'query'"),
        (lambda self: (PairHinges(), "queries", "keys", 1, {"margin": 1.0}), "names 'margin'"),
        (lambda self: (PairHinges(), "queries", "keys", 1 - self.temperature), "cannot read a"),
    ],
)
def test_a_wrong_comparison_is_named(compare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pairs_of(lambda self, *_: [xploss.Comparison(*compare(self))])(PRED, TARGET)


def test_a_range_has_one_bound_on_each_side():
    with pytest.raises(ValueError, match="only one of gt and ge"):
        xploss.param(gt=0, ge=1)


def test_a_formula_that_reads_is_label_has_a_fused_backward_pass():
    text = PairHinges().explain(torch.rand(4, 50, requires_grad=True), torch.arange(4))
    assert "computes the gradient too" in text


def test_built_in_losses_import_only_what_a_users_own_may():
    """Those that sort or scan are the exception, which docs/own-loss.md names."""
    allowed = {"xploss._loss": xploss.__all__, "xploss.special": xploss.special.__all__}
    for path in Path(xploss.losses.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and re.match(r"xploss\.(_|special)", node.module):
                assert {x.name for x in node.names} <= {*allowed.get(node.module, ())}, path.name
