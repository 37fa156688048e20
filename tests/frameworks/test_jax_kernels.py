"""JAX on the CPU runs the kernels under every transform, and the formulas wherever it must."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import xploss
import xploss.jax
from tests.cases import every_shape
from tests.support.backends import kernels_at_every_size
from tests.support.compare import assert_close

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(4, 70, 100)).astype("f"), RNG.integers(100, size=(4, 70))
LOSS = xploss.CrossEntropyLoss(label_smoothing=0.125)


def kernels_in(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    assert "callback" not in text
    return text.count("custom_call @xploss_")


def scanned(f):
    return lambda x, y: jax.lax.scan(lambda total, xy: (total + f(*xy), None), 0.0, (x, y))[0]


def over_a_mesh(f, pred_spec):
    mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    shards = jax.shard_map(mesh=mesh, in_specs=(pred_spec, jax.P("data")), out_specs=jax.P())
    return shards(lambda x, y: jax.lax.psum(f(x, y), "data"))


def squared(f):
    return lambda x, y: (f(x, y) ** 2).sum()


TRANSFORMS = {
    "value": lambda f: f,
    "value_and_grad": lambda f: jax.value_and_grad(squared(f)),
    "jvp": lambda f: lambda x, y: jax.jvp(partial(f, target=y), [x], [x]),
    "vmap(grad)": lambda f: jax.vmap(jax.value_and_grad(squared(f))),
    "grad(vmap)": lambda f: jax.grad(squared(jax.vmap(f))),
    "vmap over axis 1": lambda f: jax.grad(squared(jax.vmap(f, 1))),
    "vmap of the labels": lambda f: lambda x, y: jax.vmap(jax.grad(squared(f)), (None, 0))(x[0], y),
    "every pair": lambda f: jax.grad(squared(jax.vmap(jax.vmap(f, (0, None)), (None, 0)))),
    "grad(scan)": lambda f: jax.grad(scanned(squared(f))),
    "grad(checkpoint)": lambda f: jax.grad(jax.checkpoint(squared(f))),
    "grad(shard_map)": lambda f: jax.grad(over_a_mesh(squared(f), jax.P("data"))),
    "a replicated prediction": lambda f: jax.grad(over_a_mesh(squared(f), jax.P())),
    "checkify": lambda f: lambda x, y: checkify.checkify(jax.grad(squared(f)))(x, y)[1],
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_runs_kernels_and_agrees_with_the_formulas(transform, reduction):
    def build():
        return TRANSFORMS[transform](xploss.jax.function(LOSS.replace(reduction=reduction)))

    assert kernels_in(build(), LOGITS, LABELS)
    with xploss.use_kernels(False):
        plain = build()
        assert not kernels_in(plain, LOGITS, LABELS)
        want = jax.jit(plain)(LOGITS, LABELS)
    assert_close(jax.jit(build())(LOGITS, LABELS), want, ulps=256)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_in_either_mode(outer, inner):
    def along(t):
        return LOSS(t * LOGITS[0], LABELS[0])

    want = np.vdot(LOGITS[0], LOSS.hvp(LOGITS[0], LABELS[0], vector=LOGITS[0]))
    np.testing.assert_allclose(jax.jit(outer(inner(along)))(1.0), want, rtol=1e-5)


@every_shape
def test_every_loss_with_a_replicated_prediction(case):
    inputs = case.sample()
    mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def total(pred, others):
        return jax.lax.psum(case.loss(pred, *others), "data")

    assert_close(jax.jit(jax.grad(total))(inputs[0], inputs[1:]), case.loss.grad(*inputs))


def test_value_and_gradient_are_one_call_and_the_gradient_is_not_copied():
    step = jax.jit(jax.value_and_grad(xploss.CrossEntropyLoss()))
    assert kernels_in(step, LOGITS, LABELS) == 1
    assert step.lower(LOGITS, LABELS).compile().memory_analysis().temp_size_in_bytes < 1000


def test_a_loss_scale_is_applied_before_rounding_to_half():
    pred = jnp.full(8192, 2.0**-14, jnp.float16)
    step = jax.grad(lambda x: xploss.MSELoss()(x, np.zeros(8192)) * 2.0**17)
    assert kernels_in(step, pred)
    assert (step(pred) == 2.0**-9).all()


def test_a_masked_unit_ignores_an_infinite_upstream_gradient():
    x = jnp.ones(8192)
    assert not jax.grad(lambda x: jnp.sqrt(xploss.MSELoss()(x, 0 * x, where=x < 0)))(x).any()


def test_subnormal_numbers_are_not_flushed():
    tiny = np.full(2**18, 1e-40, "float32")
    grad = jax.jit(xploss.HalfSumSquaredErrorLoss(reduction="sum").grad)(tiny, 0 * tiny)
    assert (np.asarray(grad) == tiny).all()


def test_a_bad_label_raises_eagerly_and_gives_nan_under_jit():
    for function in (LOSS, jax.grad(LOSS)):
        with pytest.raises(ValueError, match="the label 100"):
            function(jnp.asarray(LOGITS), np.full_like(LABELS, 100))
    assert np.isnan(jax.jit(LOSS)(LOGITS, LABELS + 100))


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        got = jax.value_and_grad(LOSS)(jnp.asarray(LOGITS), LABELS)
    assert_close(got, LOSS.value_and_grad(LOGITS, LABELS))


@pytest.mark.parametrize("batch", ["4", "b"])
def test_an_export_has_plain_operations_only(batch):
    shapes = [jax.export.symbolic_shape(f"{batch}, 70, 100")] * 2
    types = [jax.ShapeDtypeStruct(shapes[0], "float32"), jax.ShapeDtypeStruct(shapes[0][:2], "i4")]
    exported = jax.export.export(jax.jit(jax.value_and_grad(LOSS)))(*types)
    assert "custom_call @xploss" not in exported.mlir_module()
    assert_close(exported.call(LOGITS, LABELS.astype("i4")), LOSS.value_and_grad(LOGITS, LABELS))


@pytest.mark.parametrize(
    ("loss", "rows", "words"),
    [
        (LOSS, 70, "gradient too"),
        (LOSS.replace(reduction="none"), 70, "backward pass runs another"),
        (LOSS, 2, "so small a call"),
        (LOSS, 3, "gradient too"),
    ],
)
def test_explain_tells_what_is_compiled(loss, rows, words):
    inputs = jnp.asarray(LOGITS[0, :rows]), LABELS[0, :rows]
    assert words in loss.explain(*inputs)
    count = kernels_in(jax.value_and_grad(lambda *inputs: loss(*inputs).sum()), *inputs)
    assert count == {"gradient too": 1, "so small a call": 0}.get(words, 2)


FROM_THE_CACHE = """
import sys, jax, numpy as np, xploss
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for earlier in sys.argv[1:]:
    getattr(xploss, earlier)()(np.ones(3), np.ones(3))
step = jax.jit(jax.value_and_grad(xploss.CrossEntropyLoss()))
inputs = np.zeros((700, 100), "f"), np.zeros(700, "i4")
assert "@xploss_" in step.lower(*inputs).as_text()
print(f"{step(*inputs)[0].item():.4f}", "/jax/compilation_cache/cache_hits" in events)
"""


@pytest.mark.second_tier
def test_a_program_from_the_persistent_cache_runs_in_a_new_process(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for earlier, hit in [([], False), (["MSELoss"], True)]:
        command = [sys.executable, "-c", FROM_THE_CACHE, *earlier]
        output = subprocess.check_output(command, text=True, env=os.environ | settings)
        assert output.split() == ["4.6052", str(hit)]


@every_shape
@pytest.mark.parametrize("weighted", [False, True])
def test_both_parts_of_a_mean_can_be_differentiated(case, weighted):
    if getattr(case.loss, "pools_samples", False):
        pytest.skip("it has no such parts")
    pred, *others = map(jnp.asarray, case.sample())
    weights = {"sample_weight": jnp.arange(1.0, 1 + case.shape[0])} if weighted else {}

    def mean(pred):
        return jnp.divide(*case.loss.sum_and_weight(pred, *others, **weights))

    with kernels_at_every_size():
        assert_close(jax.grad(mean)(pred), case.loss.grad(pred, *others, **weights))
