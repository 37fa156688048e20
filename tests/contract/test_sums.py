"""A sum of losses against its terms, called one by one."""

import copy
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import xploss
import xploss.cupy
import xploss.jax
import xploss.torch
from tests.support.user_losses import CauchyLoss
from xploss import CrossEntropyLoss, HuberLoss, L1Loss, MSELoss, MultiMarginLoss, Sum

RNG = np.random.default_rng(0)
PRED, VECTOR = RNG.normal(size=(2, 6, 4))
TARGET, LABELS = RNG.random((6, 4)), np.array([0, 1, 2, 3, 1, 1])
WEIGHTS = {"sample_weight": RNG.random(6), "where": np.arange(6) != 2}

ELEMENTWISE = MSELoss() + 0.5 * HuberLoss(0.7) - 0.1 * xploss.BCEWithLogitsLoss()
ROWS = CrossEntropyLoss(class_weight=[1, 2, 3, 4]) + 0.5 * MultiMarginLoss(ignore_index=3)
MIXED = 2 * L1Loss() + xploss.CosineLoss(reduction="sum") + CauchyLoss(0.5)
every_sum = pytest.mark.parametrize(
    ("loss", "target"),
    [(ELEMENTWISE, TARGET), (ROWS, LABELS), (MIXED, TARGET)],
    ids=["elementwise", "rows", "mixed"],
)


class FormulaOnlyLoss(xploss.Residual):
    scale: float = xploss.param(default=2.0)

    def formula(self, xp, r):
        return -xp.expm1(-r * r / self.scale)


class UntraceableLoss(xploss.Residual):
    def formula(self, xp, r):
        return np.sinc(np.asarray(r))


def by_terms(loss, method, *inputs, **keywords):
    results = [getattr(term, method)(*inputs, **keywords) for term in loss.terms]
    return jax.tree.map(lambda *xs: sum(map(np.multiply, loss.coefficients, xs)), *results)


def assert_close(got, want, rtol=1e-10):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=rtol, atol=rtol), got, want)


@every_sum
@pytest.mark.parametrize("method", ["__call__", "grad_and_hessian", "hvp"])
def test_every_method_with_weights_and_masks(loss, target, method):
    keywords = WEIGHTS | ({"vector": VECTOR} if method == "hvp" else {})
    with xploss.use_kernels(loss is ELEMENTWISE):
        got = getattr(loss, method)(PRED, target=target, **keywords)
    with xploss.use_kernels(False):
        assert_close(got, by_terms(loss, method, PRED, target, **keywords))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize(
    "loss",
    [
        ELEMENTWISE,
        FormulaOnlyLoss() + 3 * FormulaOnlyLoss(0.5),
        xploss.SumSquaredErrorLoss() + xploss.HalfSumSquaredErrorLoss(),
        xploss.QuantileLoss([0.1, 0.2, 0.3, 0.4]) + xploss.PoissonNLLLoss(),
    ],
)
def test_terms_that_share_a_pass(loss, reduction):
    loss, keywords = loss.replace(reduction=reduction), {"wrt": ("pred", "target"), **WEIGHTS}
    with xploss.use_kernels(False):
        assert "\n" not in loss.explain(PRED, TARGET)
        got = loss.value_and_grad(PRED, TARGET, **keywords)
        assert_close(got, by_terms(loss, "value_and_grad", PRED, TARGET, **keywords))


def test_explain_names_each_pass():
    first, second = MIXED.explain(PRED, TARGET).splitlines()
    assert first.startswith("L1Loss + CauchyLoss runs as")
    assert "kernel" in first
    assert second.startswith("CosineLoss runs as")
    assert "__global__" in xploss.cupy.kernel_source(ELEMENTWISE, PRED, TARGET)


def test_a_shared_pass_checks_what_each_term_checks():
    with pytest.raises(ValueError, match=r"Sum: target holds 2, but .* \[0, 1\]"):
        ELEMENTWISE([0.0], [2.0])
    with pytest.raises(ValueError, match="target holds"):
        (xploss.GammaLoss() + xploss.BCEWithLogitsLoss())([0.0], [0.0])
    assert np.isnan(ELEMENTWISE([np.nan, 0.0], [0.0, 0.0]))
    assert np.isfinite(ELEMENTWISE([np.nan, 0.0], [2.0, 0.0], where=[False, True]))
    quantiles = xploss.QuantileLoss([0.1, 0.2, 0.3, 0.4])
    assert_close((quantiles + quantiles)(PRED, TARGET[:, 0]), 2 * quantiles(PRED, TARGET[:, 0]))
    with pytest.raises(ValueError, match="must match"):
        (quantiles + MSELoss())(PRED, TARGET[:, 0])


def test_an_untraceable_term_leaves_the_others_their_kernel():
    loss = MSELoss() + UntraceableLoss() + L1Loss()
    assert_close(loss(PRED, TARGET), by_terms(loss, "__call__", PRED, TARGET))
    assert loss.explain(PRED, TARGET).startswith("MSELoss + L1Loss runs as")


@pytest.mark.parametrize("loss", [ELEMENTWISE, MIXED, 2 * MSELoss()])
def test_out(loss):
    out = np.empty_like(PRED)
    assert loss.grad(PRED, TARGET, out=out) is out
    assert_close(out, by_terms(loss, "grad", PRED, TARGET))
    with pytest.raises(ValueError, match="Sum: out has shape"):
        loss.grad(PRED, TARGET, out=out[:2])


def test_sum_and_weight_accumulates_or_refuses():
    loss = CrossEntropyLoss() + 0.5 * MultiMarginLoss()
    batches = [loss.sum_and_weight(PRED[rows], LABELS[rows]) for rows in (slice(2), slice(2, 6))]
    assert_close(np.divide(*np.sum(batches, axis=0)), loss(PRED, LABELS))
    for loss, target in ((ROWS, LABELS), (MSELoss() + xploss.CosineLoss(), TARGET)):
        with pytest.raises(ValueError, match="different denominators"):
            loss.sum_and_weight(PRED, target)


def test_algebra_equality_and_repr():
    a, b = MSELoss(), HuberLoss(2.0)
    loss = a + 0.5 * b
    same = [sum([a, b / 2]), a - -b * 0.5, (2 * a + b) * np.float32(0.5), Sum([a, b], [1, 0.5])]
    assert all(other == loss and hash(other) == hash(loss) for other in same)
    assert loss not in (a + b, a + 0.5 * HuberLoss(), a)
    assert isinstance(loss, xploss.Loss)
    for each in (loss, 1 * a, -a, ROWS):
        assert eval(repr(each), vars(xploss)) == each


def test_replace():
    loss = MSELoss() + 0.5 * HuberLoss(2.0)
    assert loss.replace(delta=3.0) == MSELoss() + 0.5 * HuberLoss(3.0)
    assert loss.replace(coefficients=[1, 1]) == MSELoss() + HuberLoss(2.0)
    assert (loss.reduction, MIXED.reduction) == ("mean", None)
    assert MIXED.replace(reduction="sum").reduction == "sum"
    with pytest.raises(TypeError, match="Sum has no setting 'gamma'"):
        loss.replace(gamma=1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: MSELoss() + xploss.TripletMarginLoss(), ValueError, "on its own inputs"),
        (lambda: MSELoss() + L1Loss(reduction="none"), ValueError, "every term or on none"),
        (lambda: np.ones(2) * MSELoss(), ValueError, "must be one number"),
        (lambda: np.nan * MSELoss(), ValueError, r"coefficients\[0\] is nan"),
        (lambda: MSELoss() + 1, TypeError, "unsupported operand"),
        (lambda: MSELoss() * L1Loss(), TypeError, "unsupported operand"),
        (lambda: Sum([], []), ValueError, "at least one term"),
        (lambda: torch.ones((), requires_grad=True) * MIXED, ValueError, "miss its updates"),
        (lambda: MIXED.replace(reduction="none")(PRED[:4], TARGET[:4]), ValueError, r"\(4,\)"),
    ],
)
def test_errors_name_the_fault(make, error, message):
    with pytest.raises(error, match=message):
        make()


@every_sum
def test_a_pickle_holds_only_public_parts(loss, target):
    for each in (loss, xploss.torch.module(loss), xploss.jax.function(loss)):
        stored = pickle.dumps(each)
        assert getattr(loaded := pickle.loads(stored), "loss", loaded) == loss
    words = {x for _, x, _ in pickletools.genops(pickle.dumps(loss)) if isinstance(x, str)}
    assert not any(word.startswith(("_", "xploss.")) for word in words)
    assert copy.deepcopy(loss) == loss


@every_sum
def test_dask(loss, target, da):
    results = loss.value_and_grad(da.from_array(PRED, (4, 4)), da.from_array(target, 4))
    results = pickle.loads(pickle.dumps(results))
    assert_close(da.compute(*results), by_terms(loss, "value_and_grad", PRED, target))


def test_the_tools_take_a_sum():
    class WrongLoss(xploss.MSELoss):
        def derivative(self, xp, r):
            return r

    with pytest.raises(AssertionError, match="WrongLoss"):
        xploss.testing.check_loss(WrongLoss() + L1Loss())
    (line,) = xploss.plot(MSELoss() + 0.5 * L1Loss()).axes[0].lines
    x, y = line.get_data()
    assert_close(y, x * x + 0.5 * abs(x))
    assert line.get_label() == "MSELoss + 0.5 × L1Loss"


# torch


def with_gradient(function, target):
    pred = torch.tensor(PRED, requires_grad=True)
    value = function(pred, torch.tensor(target))
    return value.detach().numpy(), torch.autograd.grad(value, pred)[0].numpy()


@every_sum
@pytest.mark.parametrize("way", ["eager", "fx", "compiled"])
def test_torch_module(loss, target, way):
    criterion = xploss.torch.module(loss)
    if way == "compiled":
        criterion = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    elif way == "fx":

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.criterion = criterion

            def forward(self, pred, target):
                return self.criterion(pred, target)

        criterion = torch.fx.symbolic_trace(Model())
    assert_close(with_gradient(criterion, target), by_terms(loss, "value_and_grad", PRED, target))


def test_a_sum_can_be_made_or_called_in_compiled_code():
    def step(pred, target):
        return (MSELoss() + 0.5 * HuberLoss(delta=0.7))(pred, target) + MIXED(pred, target)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_close(with_gradient(compiled, TARGET), with_gradient(step, TARGET))


def test_a_module_trains_and_stores_its_coefficients_and_parameters():
    def make():
        a, b, delta = (torch.nn.Parameter(torch.tensor(x).double()) for x in (2.0, 3.0, 0.5))
        return xploss.torch.module(MSELoss() + a * HuberLoss(delta) + b * xploss.CosineLoss())

    criterion = make()
    criterion(torch.tensor(PRED), torch.tensor(TARGET)).backward()
    assert_close(
        {name: x.grad.item() for name, x in criterion.named_parameters()},
        {
            "coefficient_1": HuberLoss(0.5)(PRED, TARGET),
            "coefficient_2": xploss.CosineLoss()(PRED, TARGET),
            "terms.1.delta": 2 * np.mean(np.maximum(abs(PRED - TARGET) - 0.5, 0)),
        },
    )
    torch.optim.SGD(criterion.parameters(), 0.1).step()
    inputs, fresh = (torch.tensor(PRED), torch.tensor(TARGET)), make()
    assert fresh(*inputs) != criterion(*inputs)
    fresh.load_state_dict(criterion.state_dict())
    assert fresh(*inputs) == criterion(*inputs)


def test_a_modules_settings_can_be_assigned():
    criterion = xploss.torch.module(MSELoss() + HuberLoss())
    criterion.reduction, criterion.coefficient_1, criterion.terms[1].delta = "sum", 3, 0.5
    want = (MSELoss() + 3 * HuberLoss(0.5)).replace(reduction="sum")
    assert criterion.loss == want
    assert_close(criterion(torch.tensor(PRED), target=TARGET).item(), want(PRED, TARGET))
    with pytest.raises(ValueError, match=r"coefficients\[0\] is nan"):
        criterion.coefficient_0 = np.nan
    with pytest.raises(AttributeError, match=r"terms\[1\].delta"):
        criterion.delta = 2.0


# JAX


def test_jax_function():
    function = xploss.jax.function(MIXED)
    got = function(PRED, TARGET, reduction="sum", scale=2.0)
    assert isinstance(got, jax.Array)
    assert_close(got, MIXED.replace(reduction="sum", scale=2.0)(PRED, TARGET), 1e-5)


def test_a_sum_is_a_pytree_that_jax_differentiates():
    loss = MSELoss() + 2 * HuberLoss(0.5) + 3 * xploss.CosineLoss()
    pred, target = jnp.asarray(PRED), jnp.asarray(TARGET)
    grads, grad = jax.jit(jax.grad(lambda loss, x: loss(x, target), (0, 1)))(loss, pred)
    assert_close(grad, loss.grad(PRED, TARGET), 1e-5)
    assert_close(grads.coefficients, tuple(term(PRED, TARGET) for term in loss.terms), 1e-5)
    assert_close(grads.terms[1].delta, 2 * np.mean(np.maximum(abs(PRED - TARGET) - 0.5, 0)), 1e-5)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(loss)]
    assert ".terms[1].delta" in paths
    scaled = jax.vmap(lambda c: (MSELoss() + c * L1Loss())(pred, target))(jnp.arange(2.0))
    assert_close(scaled[1] - scaled[0], L1Loss()(PRED, TARGET), 1e-5)


@pytest.mark.parametrize(
    "loss", [2 * HuberLoss(0.5) + MSELoss(), 2 * HuberLoss(0.5) + xploss.CosineLoss()]
)
def test_the_gradient_for_a_setting_of_a_term(loss):
    want = 2 * HuberLoss(0.5).grad(PRED, TARGET, wrt="delta"), loss.terms[1](PRED, TARGET)
    for name in ("delta", "terms[0].delta"):
        assert_close(loss.grad(PRED, TARGET, wrt=(name, "coefficients[1]")), want)
    for twice in (("delta", "terms[0].delta"), ("pred", "pred")):
        with pytest.raises(ValueError, match="names one thing twice"):
            loss.grad(PRED, TARGET, wrt=twice)


def test_a_module_of_two_heads():
    losses = [xploss.LinearHead(x) for x in (CrossEntropyLoss(), MultiMarginLoss())]
    criterion = xploss.torch.module(losses[0] + 0.5 * losses[1])
    criterion.reduction = "sum"
    hidden, weight = torch.tensor(PRED, requires_grad=True), torch.tensor(TARGET[:4])
    value = criterion(hidden, weight, LABELS)
    plain = (CrossEntropyLoss() + 0.5 * MultiMarginLoss()).replace(reduction="sum")
    want, grad = plain.value_and_grad(PRED @ TARGET[:4].T, LABELS)
    (got,) = torch.autograd.grad(value, hidden)
    assert_close((value.item(), got.numpy()), (want, grad @ TARGET[:4]))


def test_a_list_stays_a_constant_after_torch_has_compiled_the_loss():
    loss = CrossEntropyLoss(class_weight=[1, 2, 3, 4])
    structure = jax.tree.structure(loss)
    torch.compile(loss, backend="eager", fullgraph=True)(torch.tensor(PRED), torch.tensor(LABELS))
    assert jax.tree.structure(loss) == structure


def test_rows_share_a_denominator_whether_or_not_they_take_a_mask_of_elements():
    loss, x = xploss.CosineLoss() + xploss.DistillationLoss(), np.eye(3)
    total, weight = loss.sum_and_weight(x, 1 - x, where=[True, True, False])
    assert (total, weight) == (pytest.approx(2 * loss(x, 1 - x)), 2)
