"""JAX arrays that are sharded over four host devices.

The number of devices is fixed when JAX starts, so the checks run in a process of their own, with
this module as its program. Each is then reported as one test.
"""

import json
import os
import re
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import xploss
from tests.cases import CASES
from tests.losses.test_linear_head import assert_alike
from tests.support.compare import assert_close

pytestmark = pytest.mark.second_tier

DEVICES, BATCH = 4, 8
BY_BATCH = PartitionSpec("batch")
MOVES_DATA = re.compile("all-gather|all-to-all|collective-permute")
WEIGHT, MASK = np.arange(BATCH, dtype="float32"), np.arange(BATCH) % 3 != 1


def shard(mesh, arrays, spec=BY_BATCH):
    return jax.device_put(arrays, NamedSharding(mesh, spec))


def logits_and_labels():
    rng = np.random.default_rng(0)
    return rng.normal(size=(BATCH, 4)).astype("float32"), rng.integers(4, size=BATCH, dtype="int32")


def stays_sharded(case, mesh):
    loss, inputs = case.loss, case.sample(shape=(BATCH, *case.shape[1:]))

    def step(inputs, weight, mask):
        def total(pred):
            return loss(pred, *inputs[1:], sample_weight=weight, where=mask).sum()

        return *jax.value_and_grad(total)(inputs[0]), loss.hvp(*inputs, vector=inputs[0])

    arguments = shard(mesh, (inputs, WEIGHT, MASK))
    compiled = jax.jit(step).lower(*arguments).compile()
    value, grad, hvp = compiled(*arguments)
    assert not MOVES_DATA.search(compiled.as_text())
    for x in (grad, hvp):
        assert x.sharding.is_equivalent_to(arguments[0][0].sharding, x.ndim)
    want_value, want_grad = loss.value_and_grad(*inputs, sample_weight=WEIGHT, where=MASK)
    want = want_value.sum(), want_grad, loss.hvp(*inputs, vector=inputs[0])
    assert_close((value, grad, hvp), want)


def a_gather_would_be_seen(mesh):
    gather = jax.jit(lambda x: 2 * x, out_shardings=NamedSharding(mesh, PartitionSpec()))
    assert MOVES_DATA.search(gather.lower(shard(mesh, WEIGHT)).compile().as_text())


def eager_calls_take_numpy_targets(mesh):
    logits, labels = logits_and_labels()
    loss, sharded = xploss.CrossEntropyLoss(class_weight=[1, 2, 3, 4]), shard(mesh, logits)
    value, grad = loss.value_and_grad(sharded, labels, where=MASK)
    assert grad.sharding.is_equivalent_to(sharded.sharding, 2)
    assert_close((value, grad), loss.value_and_grad(logits, labels, where=MASK))
    assert_close(loss.sum_and_weight(sharded, labels), loss.sum_and_weight(logits, labels))


def per_unit_values_and_constant_derivatives_stay_sharded(mesh):
    logits, _ = logits_and_labels()
    loss, sharded = xploss.MSELoss(reduction="none"), shard(mesh, logits)
    assert_close(jax.vjp(lambda x: loss(x, -logits), sharded)[1](sharded)[0], 4 * logits * logits)
    if mesh.axis_types == (AxisType.Explicit,):
        for x in (loss(sharded, -logits), *loss.grad_and_hessian(sharded, -logits)):
            assert x.sharding.is_equivalent_to(sharded.sharding, 2)


def weights_and_parameters_get_gradients(mesh):
    logits, _ = logits_and_labels()

    def value(delta, weight, pred):
        return xploss.HuberLoss(delta)(pred, -logits, sample_weight=weight)

    grad = jax.jit(jax.grad(value, (0, 1)))
    assert_close(grad(1.5, *shard(mesh, (WEIGHT, logits))), grad(1.5, WEIGHT, logits))


def a_bad_label_is_named(mesh):
    logits, labels = logits_and_labels()
    labels[5] = 9
    with pytest.raises(ValueError, match="target holds the label 9"):
        xploss.CrossEntropyLoss()(*shard(mesh, (logits, labels)))


def rows_may_be_sharded(mesh):
    logits, labels = logits_and_labels()
    sharded = shard(mesh, logits, PartitionSpec(None, "batch"))
    for loss, target in [(xploss.CrossEntropyLoss(), labels), (xploss.RMSELoss(), -logits)]:
        value, grad = jax.jit(jax.value_and_grad(loss))(sharded, target)
        assert_close((value, grad), loss.value_and_grad(logits, target))


def exact_mean_under_shard_map(mesh):
    logits, labels = logits_and_labels()
    loss = xploss.CrossEntropyLoss(class_weight=[1, 2, 3, 4])

    @jax.shard_map(mesh=mesh, in_specs=BY_BATCH, out_specs=PartitionSpec())
    def mean(logits, labels, mask):
        total, weight = jax.lax.psum(loss.sum_and_weight(logits, labels, where=mask), "batch")
        return total / weight

    got = jax.jit(jax.value_and_grad(mean))(*shard(mesh, (logits, labels, MASK)))
    assert_close(got, loss.value_and_grad(logits, labels, where=MASK))


def sequences_stay_on_their_shards(mesh):
    rng, loss = np.random.default_rng(0), xploss.CTCLoss(batch_first=True, reduction="sum")
    inputs = rng.normal(size=(BATCH, 5, 3)).astype("float32"), rng.integers(1, 3, (BATCH, 2))
    inputs += np.full(BATCH, 5), rng.integers(3, size=BATCH)

    @jax.shard_map(mesh=mesh, in_specs=BY_BATCH, out_specs=PartitionSpec())
    def total(*inputs):
        return jax.lax.psum(loss(*inputs), "batch")

    for function in (loss, total):
        compiled = jax.jit(jax.value_and_grad(function)).lower(*shard(mesh, inputs)).compile()
        assert not MOVES_DATA.search(compiled.as_text())
        assert_close(compiled(*shard(mesh, inputs)), loss.value_and_grad(*inputs))


def negatives_come_from_all_shards(mesh):
    """The recipe of docs/pairs.md."""
    images, texts = np.random.default_rng(0).normal(size=(2, 2 * BATCH, 3)).astype("float32")
    find = xploss.InfoNCELoss(block_size=2)

    def own_first(x):
        rows = jax.lax.all_gather(x, "batch", tiled=True)
        return jax.numpy.roll(rows, -jax.lax.axis_index("batch") * len(x), axis=0)

    @jax.shard_map(mesh=mesh, in_specs=BY_BATCH, out_specs=PartitionSpec())
    def clip(images, texts):
        both = find(images, own_first(texts)) + find(texts, own_first(images))
        return jax.lax.pmean(both / 2, "batch")

    got = jax.jit(jax.value_and_grad(clip, (0, 1)))(*shard(mesh, (images, texts)))
    assert_alike(got, xploss.CLIPLoss().value_and_grad(images, texts, wrt=("queries", "keys")))


def a_head_takes_sharded_tokens(mesh):
    (hidden, labels), weight = logits_and_labels(), np.eye(5, 4, dtype="float32")
    head = xploss.LinearHead(xploss.CrossEntropyLoss(ignore_index=0), block_size=4)

    @jax.shard_map(mesh=mesh, in_specs=(BY_BATCH, jax.P(), BY_BATCH), out_specs=jax.P())
    def mean(*inputs):
        total, count = jax.lax.psum(head.sum_and_weight(*inputs), "batch")
        return total / count

    want = head.value_and_grad(hidden, weight, labels, wrt=("hidden", "weight"))
    inputs = shard(mesh, hidden), weight, shard(mesh, labels)
    for function in (mean, head):
        step = jax.jit(jax.value_and_grad(function, (0, 1))).lower(*inputs).compile()
        assert not MOVES_DATA.search(step.as_text())
        assert_alike(step(*inputs), want)
    assert_alike(head.value_and_grad(*inputs, wrt=("hidden", "weight")), want)


def the_gradient_for_a_heads_weight_is_summed_once(mesh):
    rng, head = np.random.default_rng(0), xploss.LinearHead(xploss.CrossEntropyLoss(), block_size=4)
    hidden, weight = (rng.normal(size=shape).astype("float32") for shape in [(64, 3), (11, 3)])
    labels = rng.integers(11, size=64, dtype="int32")
    inputs = shard(mesh, hidden), weight, shard(mesh, labels)
    step = jax.jit(jax.value_and_grad(head, (0, 1))).lower(*inputs).compile()
    text, entry = step.as_text(), step.as_text().partition("ENTRY")[2]
    assert " while(" in entry
    assert 0 < text.count(" all-reduce(") == entry.count(" all-reduce(")  # none is within the loop
    assert not MOVES_DATA.search(text)
    assert_alike(
        step(*inputs), head.value_and_grad(hidden, weight, labels, wrt=("hidden", "weight"))
    )


CHECKS = {
    **{
        str(case): partial(stays_sharded, case)
        for case in CASES
        if case.typical or str(case) in ("GeneralizedDiceLoss", "SparsemaxLoss-labels")
    },
    **{
        check.__name__: check
        for check in (
            a_gather_would_be_seen,
            eager_calls_take_numpy_targets,
            per_unit_values_and_constant_derivatives_stay_sharded,
            weights_and_parameters_get_gradients,
            a_bad_label_is_named,
            rows_may_be_sharded,
            exact_mean_under_shard_map,
            sequences_stay_on_their_shards,
            negatives_come_from_all_shards,
            a_head_takes_sharded_tokens,
            the_gradient_for_a_heads_weight_is_summed_once,
        )
    },
}


@pytest.fixture(scope="module")
def failures():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)}
    command = [sys.executable, "-m", "tests.frameworks.test_sharding"]
    root = Path(__file__).parents[2]
    output = subprocess.check_output(command, cwd=root, env=environment, timeout=600)
    return json.loads(output)


@pytest.mark.xdist_group("jax-sharding")
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("check", CHECKS)
def test_sharded(failures, check, axis_type):
    if failure := failures[axis_type][check]:
        pytest.fail(failure, pytrace=False)


def failure_of(check, axis_type):
    mesh = jax.make_mesh((DEVICES,), ("batch",), axis_types=(AxisType[axis_type],))
    try:
        with jax.set_mesh(mesh):
            check(mesh)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    report = {
        axis_type: {name: failure_of(check, axis_type) for name, check in CHECKS.items()}
        for axis_type in ("Auto", "Explicit")
    }
    print(json.dumps(report))
