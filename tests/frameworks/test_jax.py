"""The JAX adapter: every transform in any order, traced parameters, and pytrees."""

import functools
import inspect
import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import xploss
import xploss.jax
from tests.cases import typical_cases
from tests.support.backends import as_on_an_accelerator
from tests.support.user_losses import CauchyLoss, PlantedLoss, ProductLoss

PRED, TARGET = np.array([1.0, -2.0, 0.5], "float32"), np.array([0.5, 1.0, 0.0], "float32")


def scanned(f):
    return lambda x: jax.lax.scan(lambda total, row: (total + f(row), None), 0.0, x[None])[0]


def mapped(f):
    return lambda x: jax.vmap(f)(x[None]).sum()


GRADIENTS = {
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "jit(grad)": lambda f: jax.jit(jax.grad(f)),
    "grad(jit)": lambda f: jax.grad(jax.jit(f)),
    "grad(vmap)": lambda f: jax.grad(mapped(f)),
    "vmap(grad)": lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])[0],
    "grad(scan)": lambda f: jax.grad(scanned(f)),
    "jacfwd(jit(scan))": lambda f: jax.jacfwd(jax.jit(scanned(f))),
    "grad(remat)": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize("mode", GRADIENTS)
def test_the_closed_form_is_the_gradient(mode):
    loss = partial(xploss.jax.function(PlantedLoss()), target=TARGET, reduction="sum")
    assert_allclose(GRADIENTS[mode](loss)(jnp.asarray(PRED)), 7 * (PRED - TARGET))
    assert_allclose(jax.jacfwd(GRADIENTS[mode](loss))(jnp.asarray(PRED)), 7 * np.eye(3))


@pytest.mark.parametrize("mode", GRADIENTS)
def test_a_traced_parameter_gets_its_gradient(mode):
    def loss(m_plus):
        return xploss.jax.margin_loss([0.25], [1.0], m_plus=m_plus[0])

    assert_allclose(GRADIENTS[mode](loss)(jnp.array([0.75])), [1.0])


def test_higher_derivatives_of_the_logistic_loss_at_zero():
    loss = partial(xploss.jax.bce_with_logits_loss, target=1.0)
    for want in (-1 / 2, 1 / 4, 0, -1 / 8):
        loss = jax.grad(loss)
        assert loss(0.0) == pytest.approx(want)


@typical_cases
@pytest.mark.parametrize("reduction", ["none", "batchmean"])
def test_tangents_of_inputs_and_weights_match_finite_differences(case, reduction):
    inputs, count = case.sample("float64"), len(case.real_inputs)
    loss = xploss.jax.function(case.loss.replace(reduction=reduction))

    @jax.jit
    def value(weight, *reals):
        return loss(*reals, *inputs[count:], sample_weight=weight)

    with jax.enable_x64():
        check_grads(value, (np.array([0.5, 2.0, 1.0]), *inputs[:count]), order=1, eps=1e-6)


def test_an_input_without_a_closed_form_gets_autodiff():
    grad = jax.grad(ProductLoss(reduction="sum"), 1)(jnp.asarray(PRED), jnp.asarray(TARGET))
    assert_allclose(grad, 2 * np.maximum(PRED, 0) * TARGET)


def test_a_zero_weight_has_its_true_derivatives():
    def value(pred, weight):
        return xploss.jax.mse_loss(pred, np.zeros(3), sample_weight=weight, reduction="sum")

    pred, weight = jnp.array([1.0, 3.0, np.nan]), jnp.array([1.0, 0.0, 0.0])
    assert jax.grad(value, 0)(pred, weight).tolist() == [2, 0, 0]
    assert jax.grad(value, 1)(pred, weight).tolist() == [1, 9, 0]
    assert jax.grad(lambda w: jax.grad(value)(pred, w).sum())(weight).tolist() == [2, 6, 0]
    assert jax.jvp(lambda x: value(x, weight), [pred], [pred])[1] == 2


def test_a_loss_is_a_pytree_of_its_parameters():
    assert jax.tree.leaves(xploss.MarginLoss()) == [0.9, 0.1, 0.5]
    pred, where = jnp.array([1.0, np.nan]), np.array([True, False])
    grad = jax.grad(lambda loss: loss(pred, np.zeros(2), where=where))(CauchyLoss())
    assert grad.scale == -1  # which the constructor would refuse
    assert jnp.isnan(jax.jit(lambda loss: loss(pred[:1], np.zeros(1)))(grad))


def test_a_class_defined_later_is_a_pytree_too():
    class Later(CauchyLoss):
        pass

    assert jax.tree.map(lambda x: 2 * x, Later(1.5)) == Later(3.0)


def test_a_schedule_does_not_retrace():
    traces = []

    @jax.jit
    def step(loss):
        traces.append(loss)
        return loss(jnp.zeros(1), jnp.ones(1))

    assert [step(xploss.MarginLoss(m_plus)) for m_plus in (0.5, 1.0)] == [0.25, 1.0]
    assert len(traces) == 1


def test_a_batch_of_parameters():
    values = jax.vmap(lambda m: xploss.jax.margin_loss([0.0], [1], m_plus=m))(jnp.array([0.5, 1.0]))
    assert values.tolist() == [0.25, 1.0]


def test_half_precision_is_rounded_once():
    pred = jnp.full(4096, 2.0**-14, jnp.float16)
    loss = xploss.MarginLoss(m_minus=np.float64(0), lambda_=np.float64(1))
    value, grad = jax.value_and_grad(lambda x: loss(x, np.zeros(4096)) * 2.0**16)(pred)
    assert (value.dtype, grad.dtype) == (jnp.float32, jnp.float16)
    assert (grad == 2.0**-9).all()


def test_integers_beyond_int32_do_not_wrap():
    assert xploss.jax.mse_loss([0.0], np.array([2**32])) == 2.0**64
    with pytest.raises(ValueError, match="target"):
        xploss.jax.cross_entropy_loss([[0.0, 1.0]], np.array([2**32 + 1]))


def test_log1p_is_accurate_where_xlas_is_not():
    class Log1p(xploss.Residual):
        def formula(self, xp, r):
            return xp.log1p(r)

    x = np.linspace(-0.45, -0.3, 1001)
    with jax.enable_x64():
        got = Log1p(reduction="none")(jnp.asarray(x), 0 * x)
    assert_allclose(got, np.log1p(x), rtol=4 * np.finfo(float).eps)


def test_debug_nans_sees_nothing_in_a_clean_call():
    with jax.debug_nans():
        assert jax.grad(xploss.jax.mse_loss)(PRED, TARGET).shape == (3,)


def test_functions_have_signatures_and_pickle():
    wrapped = xploss.jax.function(CauchyLoss(2.0))
    assert str(inspect.signature(wrapped)) == (
        "(pred, target, *, reduction='mean', scale=2.0, sample_weight=None, where=None)"
    )
    assert wrapped.__doc__ == CauchyLoss.__doc__
    assert pickle.loads(pickle.dumps(wrapped))(PRED, TARGET) == wrapped(PRED, TARGET)
    assert inspect.signature(xploss.jax.margin_loss).parameters["m_plus"].default == 0.9
    assert pickle.loads(pickle.dumps(xploss.jax.mse_loss)) is xploss.jax.mse_loss


def test_a_softmax_of_logits_that_the_same_program_scales():
    """A fused multiply-add would leave the top logit short of the row's maximum."""
    logits = 8 * np.random.default_rng(0).normal(size=(200, 5)).astype("float32")
    loss, labels = xploss.CrossEntropyLoss(reduction="none"), logits.argmax(1)

    def scaled(x):
        return loss(x * np.float32(0.3), labels)

    with xploss.use_kernels(False):
        optimised = jax.jit(scaled, compiler_options={"xla_backend_optimization_level": 3})
        np.testing.assert_allclose(optimised(logits), scaled(logits), rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "setting", "want"),
    [
        ("float32", None, "HIGHEST"),
        ("float32", "tensorfloat32", "HIGH"),
        ("bfloat16", None, "DEFAULT"),
    ],
)
def test_products_ask_for_the_precision_of_their_factors(dtype, setting, want):
    """A TPU would otherwise round float32 factors to bfloat16."""
    x, labels = jnp.ones((6, 4), dtype), jnp.zeros(6, int)
    head = xploss.LinearHead(xploss.CrossEntropyLoss())

    def precisions(function):
        with jax.default_matmul_precision(setting):
            text = jax.jit(jax.value_and_grad(function, (0, 1))).lower(x, x).as_text()
        return set(re.findall(r"dot_general.*precision = \[(\w+)", text))

    assert precisions(lambda x, weight: head(x, weight, labels)) == {want}
    assert precisions(xploss.CLIPLoss()) == {"HIGH" if setting else "HIGHEST"}


@pytest.mark.second_tier
@pytest.mark.parametrize("classes", [3, 40])
def test_the_program_for_an_accelerator_takes_every_transform(classes):
    x, target = jax.random.uniform(jax.random.key(0), (2, 3, 5, classes))
    loss, weight = xploss.CrossEntropyLoss(label_smoothing=0.125), jnp.arange(5.0)

    def transformed(x, target):
        def f(x, target=target[0], weight=weight):
            return loss(x, target, sample_weight=weight)

        return [
            jax.vmap(jax.value_and_grad(f, (0, 1)))(x, target),
            jax.grad(f, 2)(x[0], target[0], weight),
            jax.jvp(f, [x[0]], [x[1]]),
            jax.hessian(jax.checkpoint(f))(x[0]),
            jax.grad(lambda x: loss.replace(reduction="none")(x, target).var())(x),
            loss.hvp(x, target, vector=x),
        ]

    want = jax.jit(transformed)(x, target)
    with as_on_an_accelerator():
        assert "one kernel of each pass" in loss.explain(x, target)
        got = jax.jit(transformed)(x, target)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-6), got, want)


def test_the_program_for_an_accelerator_keeps_the_digits_of_a_long_row_on_the_cpu():
    pred, target = np.full((1, 2**22 + 3), 0.25, "float32"), np.full((1, 2**22 + 3), 0.9, "float32")
    with as_on_an_accelerator():
        value = jax.jit(xploss.DiceLoss(smooth=0))(pred, target)
    assert value == pytest.approx(1 - 2 * 0.25 * 0.9 / (0.25 + 0.9), rel=1e-6)
