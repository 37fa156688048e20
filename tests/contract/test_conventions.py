"""Each rule of docs/conventions.md, as one test over every case and every route."""

import itertools
import pickle
from operator import itemgetter

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import xploss
import xploss.jax
from tests.cases import CASES, FIRST_CASES, every_case, every_loss, needs
from tests.support.backends import BACKENDS, COMPILED_TORCH, ROUTES, CudaTorch, CuPy, over_backends
from tests.support.compare import assert_close
from tests.support.cpu import compiled_signatures
from tests.support.sweep import outputs_of, vector_for

WITH_AUTODIFF = [xp for xp in ROUTES if hasattr(xp, "gradients")]


def _tier(xp, case, **_):
    """NumPy's formulas meet every case. The other routes meet one of each kind."""
    if xp.name == "numpy-plain":
        return 1
    if not (case.typical or case.unusual):
        return 3
    return 1 if xp.name in ("numpy", "torch") else 2


def convention(routes=ROUTES, cases=every_case):
    return lambda test: pytest.mark.tier(of=_tier)(cases(over_backends(routes)(test)))


def expected(case, inputs, loss=None, **keywords):
    """The value and the gradients from the formulas, in float64."""
    inputs = [x.astype(float) if "float" in x.dtype.name else x for x in inputs]
    with xploss.use_kernels(False):
        return (loss or case.loss).value_and_grad(*inputs, wrt=case.real_inputs, **keywords)


def assert_like(case, got, want):
    """A matrix product or a scan is accurate only in proportion to its largest element."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        largest = np.abs(b)[np.isfinite(b)].max(initial=0)
        assert_close(a, b, terms=0 if case.can("bound") else largest)


def with_junk(x, where):
    """NaN, or a label that does not exist, in some samples."""
    x = x.copy()
    x[where] = np.nan if x.dtype.kind == "f" else 10**6
    return x


def test_every_public_loss_has_a_case():
    public = [x for x in map(vars(xploss).get, xploss.__all__) if isinstance(x, type)]
    losses = {cls for cls in public if issubclass(cls, xploss.Loss)}
    bases = {getattr(xploss, name) for name in xploss._loss.__all__} - {xploss.Sum}
    assert {type(case.loss) for case in CASES} == losses - bases


@convention(cases=pytest.mark.parametrize("case", [x for x in CASES if x.definition], ids=str))
def test_a_loss_without_a_bound_is_its_definition(xp, case, dtype):
    """tests/contract/test_accuracy.py has the others."""
    pairs = enumerate(case.sample("float64"))
    tensors = [torch.tensor(x, requires_grad=i in case.real_indices) for i, x in pairs]
    value = case.definition(case.loss, *tensors)
    real = [tensors[index] for index in case.real_indices]
    grads = torch.autograd.grad(value.sum(), real, materialize_grads=True)
    want = {"value": value.detach(), **dict(zip(case.real_inputs, grads, strict=True))}
    if case.can("hessian"):
        hessian = torch.autograd.functional.hessian(
            lambda x: case.definition(case.loss, x, *tensors[1:]).sum(), tensors[0]
        ).reshape(tensors[0].numel(), -1)
        vector = torch.tensor(vector_for(tensors[0].numpy(force=True)))
        want["hessian"] = hessian.diagonal().reshape(case.shape)
        want["hvp"] = (hessian @ vector.ravel()).reshape(case.shape)
    for name, got in outputs_of(xp, case, case.sample(dtype)):
        assert got.dtype == dtype
        assert_like(case, got, want[name].numpy())


@convention()
def test_nan_reaches_each_result_that_depends_on_it_and_no_other_unit(xp, case):
    clean = case.sample()
    (_, want), *_ = outputs_of(xp, case, clean)
    for index in case.real_indices:
        name, inputs = case.inputs[index].name, [x.copy() for x in clean]
        # CTC reads only the classes that its target has, and NLLLoss only the label's.
        inputs[index].flat[: 1 if case.can("any shape") else case.shape[-1]] = np.nan
        if isinstance(case.loss, xploss.NLLLoss):
            np.moveaxis(inputs[index], case.loss.axis, -1)[(0,) * (len(case.shape) - 1)] = np.nan
        (_, value), *derivatives = outputs_of(xp, case, inputs)
        assert np.isnan(value.flat[0]), name
        finite = {output: x.flat[0] for output, x in derivatives if not np.isnan(x.flat[0])}
        # Only a derivative that is the same whatever that input holds may stay finite.
        for shift in (0, 1, 2) if finite else ():
            inputs[index] = np.roll(clean[index], shift)
            others = dict(outputs_of(xp, case, inputs))
            assert finite == {output: others[output].flat[0] for output in finite}, name
        if value.size > 1 and case.can("independence") and name not in case.shared:
            assert value.flat[-1] == want.flat[-1]


@convention()
def test_masked_and_weightless_samples_add_nothing(xp, case):
    """Even if they hold NaN, or a label that does not exist."""
    inputs, names, count = case.sample(), case.real_inputs, case.shape[0]
    weight = np.linspace(0, 2, count, dtype="float32")
    where = np.arange(count) != 1 if case.can("independence") else np.arange(count) > 1
    want = expected(case, case.of_samples(lambda x: x[2:], inputs), sample_weight=weight[2:])
    inputs = case.of_samples(lambda x: with_junk(x, slice(2)), inputs)
    keywords = {"wrt": names, "sample_weight": weight, "where": where}
    value, grads = xp.run(case.loss, "value_and_grad", *inputs, **keywords)
    assert not any(
        x[:2].any() for name, x in zip(names, grads, strict=True) if name not in case.shared
    )
    assert_like(case, (value, case.of_samples(lambda x: x[2:], grads, names)), want)


@convention()
@pytest.mark.parametrize("reduction", ["mean", "batchmean"])
def test_masked_padding_changes_nothing(xp, case, reduction):
    """The last axis is not padded, for the parameters that run along it."""
    loss, rank, inputs = case.loss.replace(reduction=reduction), len(case.shape), case.sample()
    by_element = loss._masks_elements and case.can("any shape")
    axes = range(rank) if by_element else loss._spec.unit_axes(rank)
    grown = [a for a in axes if a != getattr(loss, "class_axis", None) and (a < rank - 1 or not a)]
    grown += [rank - 1] if by_element and not case.can("derive") else []  # the items of a list
    shape = tuple(n + (1 + axis) * (axis in grown) for axis, n in enumerate(case.shape))

    def padded(x, like, fill):
        result = np.full(like.shape, fill, x.dtype)
        result[tuple(map(slice, x.shape))] = x
        return result

    pairs = zip(inputs, case.sample(shape=shape), strict=True)
    larger = [padded(x, like, np.nan if x.dtype.kind == "f" else -7) for x, like in pairs]
    mask = padded(
        np.ones([case.shape[a] for a in axes], bool), np.empty([shape[a] for a in axes]), 0
    )
    weight = np.linspace(1, 2, shape[0], dtype="float32")
    value, grad = xp.run(loss, "value_and_grad", *larger, where=mask, sample_weight=weight)
    want, (wanted, *_) = expected(case, inputs, loss, sample_weight=weight[: case.shape[0]])
    assert_like(case, (value, grad), (want, padded(wanted, grad, 0)))


by_row = [x for x in CASES if isinstance(x.loss, xploss.Rowwise) and x.loss._masks_elements]


@pytest.mark.tier(of=lambda xp, **_: 1 if xp.name in ("numpy", "numpy-plain") else 2)
@pytest.mark.parametrize("case", [x for x in by_row if x in FIRST_CASES], ids=str)
@over_backends(ROUTES)
def test_a_mask_within_a_row_is_as_if_the_row_were_shorter(xp, case):
    loss, inputs = case.loss.replace(reduction="none"), case.sample()
    kept = np.arange(case.shape[-1]) % 3 != 1
    short = [x[..., kept] if x.shape == case.shape else x for x in inputs]
    holed = [with_junk(x, (..., ~kept)) if x.shape == case.shape else x for x in inputs]
    where = np.broadcast_to(kept, case.shape).copy()
    value, grad = xp.run(loss, "value_and_grad", *holed, where=where)
    want, (wanted, *_) = expected(case, short, loss)
    assert_like(case, (value, grad[..., kept]), (want, wanted))
    assert not grad[..., ~kept].any()


@convention()
def test_a_sample_with_nothing_left_is_left_out_of_the_mean(xp, case):
    """By a mask of its elements where the loss takes one, and by `ignore_index` too."""
    inputs, loss = case.sample(), case.loss
    want = expected(case, case.of_samples(lambda x: x[1:], inputs))[0]
    where = np.ones(case.shape if loss._masks_elements else case.unit_shape(), bool)
    where[0] = False
    junk = case.of_samples(lambda x: with_junk(x, 0), inputs)
    assert_like(case, xp.run(loss, "__call__", *junk, where=where), want)
    value, grad = xp.run(loss, "value_and_grad", *junk, where=where & False)
    assert (value, grad.any()) == (0, False)
    if case.labels and "ignore_index" in loss._replaceable_settings():
        labels = next(x for x in inputs if x.dtype.kind == "i")
        labels[0] = 100
        assert_like(case, xp.run(loss.replace(ignore_index=100), "__call__", *inputs), want)


@convention()
def test_the_mean_of_an_empty_batch_is_zero(xp, case):
    empty = case.of_samples(lambda x: x[:0], case.sample())
    value, grad = xp.run(case.loss, "value_and_grad", *empty)
    assert (value, value.dtype, grad.shape) == (0, "float32", empty[0].shape)
    values = xp.run(case.loss.replace(reduction="none"), "__call__", *empty)
    assert values.shape == case.unit_shape(empty[0].shape)


with_integers = [x for x in CASES if any(array.dtype.kind == "i" for array in x.sample())]


@convention(cases=pytest.mark.parametrize("case", with_integers, ids=str))
@pytest.mark.parametrize("kind", ["float32", "int8", "uint8", "uint32"])
def test_labels_may_be_floats_or_narrow_or_unsigned_integers(xp, case, kind):
    inputs = case.sample()
    others = [x.astype(kind) if x.dtype.kind == "i" else x for x in inputs]
    got = xp.run(case.loss, "value_and_grad", *others, wrt=case.real_inputs)
    assert_like(case, got, expected(case, inputs))


@convention(cases=pytest.mark.parametrize("case", with_integers, ids=str))
def test_a_label_that_is_not_whole_raises_or_gives_nan(xp, case):
    inputs = [(x + 0.5).astype("float32") if x.dtype.kind == "i" else x for x in case.sample()]
    if xp.raises_on_bad_values:
        with pytest.raises(ValueError, match=r"holds (the label )?\d+\.5"):
            xp.run(case.loss, "__call__", *inputs)
    else:
        assert np.isnan(xp.run(case.loss, "__call__", *inputs))


@convention()
@needs("limit")
def test_an_infinite_prediction_gives_the_limit(xp, case):
    """Where two huge predictions give the same result, or ever larger ones, that is the limit."""
    loss = case.loss.replace(reduction="none")
    for bound in filter(np.isinf, loss.inputs[0].domain.bounds):

        def at(x, dtype):
            inputs = case.sample(dtype)
            inputs[0].flat[0] = x
            return inputs

        got = xp.run(loss, "value_and_grad", *at(bound, "float32"))
        near, far = (expected(case, at(np.sign(bound) * x, "float64"), loss) for x in (1e60, 1e70))
        for x, a, b in zip(got, *([value, grads[0]] for value, grads in (near, far)), strict=True):
            settles = np.isclose(a, b, rtol=1e-9, atol=1e-30) & (abs(b) < 1e30)
            np.testing.assert_allclose(x[settles], b[settles], rtol=1e-4, atol=1e-5)
        grows = (abs(far[0]) > 1e50) & (abs(far[0]) >= abs(near[0]))
        np.testing.assert_array_equal(got[0][grows], far[0][grows] * np.inf)
        assert not np.isnan(got[0]).any()


def scaled(loss, *inputs, **keywords):
    return 2.0**24 * loss(*inputs, **keywords)


def in_half_precision(xp, case, half):
    """Inputs, and weights so small that a gradient underflows unless it is scaled first."""
    if not xp.has_half_precision:
        pytest.skip("the array API standard has no half precision")
    inputs = case.sample()
    for index in case.real_indices if case.shared else [0]:
        inputs[index] = inputs[index].astype(half)
    return inputs, {"sample_weight": np.full(case.shape[0], 2.0**-24, "float32")}


def assert_rounded_once(case, got, want):
    info = ml_dtypes.finfo(got.dtype)
    largest = np.abs(want).max() * (1e-6 if case.can("one rounding") else 4 * float(info.eps))
    bounds = {"rtol": float(info.eps) * 0.501, "atol": float(info.smallest_subnormal) + largest}
    np.testing.assert_allclose(got.astype(float), want, **bounds)


@convention()
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_rounded_once_after_a_coefficient(xp, case, half):
    (inputs, weights), loss = in_half_precision(xp, case, half), case.loss.replace(reduction="sum")
    value, grad = xp.run(2.0**24 * loss, "value_and_grad", *inputs, **weights)
    want, (wanted, *_) = expected(case, inputs, loss)
    assert (value.dtype, grad.dtype) == ("float32", half)
    assert_rounded_once(case, grad, wanted)
    np.testing.assert_allclose(
        value, want, rtol=1e-5 if case.can("one rounding") else 0.02, atol=1e-6
    )


@convention(WITH_AUTODIFF)
def test_a_loss_scale_reaches_a_float16_gradient_before_it_is_rounded(xp, case):
    (inputs, weights), loss = (
        in_half_precision(xp, case, "float16"),
        case.loss.replace(reduction="sum"),
    )
    (grad,) = xp.gradients(scaled, loss, *inputs, of=(0,), **weights)
    assert grad.dtype == "float16"
    assert_rounded_once(case, grad, expected(case, inputs, loss)[1][0])


@convention()
@needs("independence", "one weight")
@pytest.mark.parametrize("reduction", ["mean", "batchmean"])
def test_the_sums_and_weights_of_batches_give_the_exact_mean(xp, case, reduction):
    loss, inputs = case.loss.replace(reduction=reduction), case.sample()
    first, rest = (case.of_samples(itemgetter(x), inputs) for x in (slice(2), slice(2, None)))
    weight = np.array([5, 0.5] + [1] * (case.shape[0] - 2), "float32")
    parts = (
        xp.run(loss, "sum_and_weight", *first, sample_weight=weight[:2]),
        xp.run(loss, "sum_and_weight", *rest),
    )
    assert_like(
        case, np.divide(*np.add(*parts)), expected(case, inputs, loss, sample_weight=weight)[0]
    )


def quotient(loss, *inputs, **keywords):
    total, weight = loss.sum_and_weight(*inputs, **keywords)
    return total / weight


@convention(WITH_AUTODIFF)
@needs("one weight")
def test_the_sum_over_the_weight_has_the_gradient_of_the_mean(xp, case):
    inputs, weight = case.sample(), np.linspace(1, 2, case.shape[0], dtype="float32")
    got = xp.gradients(quotient, case.loss, *inputs, of=case.real_indices, sample_weight=weight)
    assert_like(case, got, expected(case, inputs, sample_weight=weight)[1])


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, *inputs):
        return self.loss(*inputs)


@every_loss
@pytest.mark.tier(of=lambda case, framework: 2 if case.unusual or case in FIRST_CASES else 3)
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_it_exports_with_a_symbolic_batch(case, framework):
    inputs, larger = case.sample(), case.sample(shape=(11, *case.shape[1:]), seed=1)
    varies = [item.name not in case.shared for item in case.inputs]
    if framework == "jax":
        (batch,) = jax.export.symbolic_shape("batch")
        shapes = [
            (batch, *x.shape[1:]) if v else x.shape for x, v in zip(inputs, varies, strict=True)
        ]
        arrays = list(map(jax.numpy.asarray, larger))
        types = [
            jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, arrays, strict=True)
        ]
        got = jax.export.export(jax.jit(jax.value_and_grad(case.loss)))(*types).call(*arrays)
    else:
        batch = torch.export.Dim("batch", max=2**20)
        shapes = (tuple({0: batch} if v else None for v in varies),)
        program = torch.export.export(
            Model(case.loss), tuple(map(torch.tensor, inputs)), None, dynamic_shapes=shapes
        )
        pred = torch.tensor(larger[0], requires_grad=True)
        value = program.module()(pred, *map(torch.tensor, larger[1:]))
        got = value.detach().numpy(), torch.autograd.grad(value, pred)[0].numpy()
    value, (grad, *_) = expected(case, larger)
    for x, want in zip(got, (value, grad), strict=True):
        assert_close(x, want, terms=np.abs(want).max())


EXTREMES = (-1e6, -700.0, -90.0, -41.0, 1e-30, 1 - 2.0**-20, 41.0, 90.0, 700.0, 1e6)


def with_two_extremes(case):
    """Batches in whose first sample two numbers are extreme, in each way that the domains allow."""
    inputs, continuous = (
        case.sample(),
        [i for i in case.real_indices if not case.inputs[i].domain.among],
    )
    places = [(0, 1), (0, 2), *((index, 0) for index in continuous)]
    for pair in itertools.combinations(places, 2):
        inside = ([x for x in EXTREMES if not case.inputs[i].domain.outside(x)] for i, _ in pair)
        for numbers in itertools.product(*inside):
            batch = [x.copy() for x in inputs]
            for (index, place), x in zip(pair, numbers, strict=True):
                batch[index].flat[place] = x
            yield batch


@every_case
@pytest.mark.second_tier
def test_extremes_in_two_arguments_at_once(case):
    """Against float64, with room for what a change in the inputs' last digits does.

    A formula that clamps a number does so at another size in float64, so this finds its effect.
    """
    loss, batches = case.loss.replace(reduction="none"), list(with_two_extremes(case))
    if case.can("independence") and not case.shared:
        batches = [[np.concatenate([x[:1] for x in xs]) for xs in zip(*batches, strict=True)]]
    rng = np.random.default_rng(0)

    def nudged(index, x):
        moves = index in case.real_indices and not case.inputs[index].domain.among
        return x * (1 - 2.0**-23 * rng.random(x.shape)) if moves else x

    def by_sample(value, grad):
        return np.hstack([value.reshape(len(grad), -1), grad.reshape(len(grad), -1)])

    for batch in batches[:: 1 + len(batches) // 20]:
        changed = ([*itertools.starmap(nudged, enumerate(batch))] for _ in range(4))
        results = (expected(case, inputs, loss) for inputs in (batch, *changed))
        want, *near = (by_sample(value, grads[0]) for value, grads in results)
        got, size = by_sample(*loss.value_and_grad(*batch)), abs(want).max(axis=1, keepdims=True)
        with np.errstate(invalid="ignore"):
            room = 64 * np.max([abs(x - want) for x in near], axis=0) + 1e-4 * (1 + abs(want))
            room += 1e-6 * size * bool(case.terms)
            wrong = (size < 1e30) & np.isfinite(room) & ~(abs(got - want) <= room)
        for sample in np.nonzero(wrong.any(axis=1))[0]:
            inputs = [x.tolist() for x in case.of_samples(itemgetter(sample), batch)]
            pytest.fail(f"{got[sample]} for {want[sample]} at {inputs}")


@every_case
@needs("kernel")
def test_it_runs_on_a_kernel(case):
    assert "fused CPU kernel" in case.loss.explain(*case.sample())


@every_case
def test_it_pickles_as_its_public_name_and_settings(case):
    stored = pickle.dumps(case.loss)
    assert pickle.loads(stored) == case.loss
    assert b"xploss." not in stored
    assert b"numpy" not in stored


@every_case
def test_no_setting_that_is_a_list_is_a_leaf_of_the_pytree(case):
    """Equinox trains every array leaf of a model."""
    leaves, structure = jax.tree.flatten(case.loss)
    assert all(x is None or type(x) is float for x in leaves)
    assert jax.tree.unflatten(structure, leaves) == case.loss
    assert jax.tree.structure(pickle.loads(pickle.dumps(case.loss))) == structure


@pytest.mark.every_route
@over_backends([*BACKENDS, COMPILED_TORCH])
def test_each_backend_runs_kernels_or_formulas_as_it_claims(xp):
    """Or the suite's small arrays would test one thing under two names."""
    loss, inputs = xploss.MSELoss(), [np.ones((3, 7), "float32")] * 2
    with compiled_signatures() as signatures:
        xp.run(loss, "grad", *inputs)
    assert bool(signatures) == (xp.runs_kernels and not isinstance(xp, CuPy | CudaTorch))


def test_a_nan_in_a_dense_target_spares_the_gradient_for_that_target(xp):
    pred, target = np.float32([[1, 2, 0]]), np.float32([[0.25, np.nan, 0.5]])
    got = xp.run(xploss.CrossEntropyLoss(), "grad", pred, target, wrt="target")
    np.testing.assert_allclose(got, np.log(np.exp(pred).sum()) - pred, rtol=1e-6)
