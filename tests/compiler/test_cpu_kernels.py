"""The CPU kernels: every loop shape and layout, other CPUs, and what they compile for."""

import ctypes
import mmap
import sys
import tracemalloc
from unittest import mock

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

import xploss
from tests.cases import over, typical_cases
from tests.cases.capsule import CASES as CAPSULE_CASES
from tests.cases.cross_entropy import CASES as CROSS_ENTROPY_CASES
from tests.support.compare import assert_close
from tests.support.cpu import X86_TARGETS, compiled_signatures, compiling_for
from tests.support.sweep import vector_for
from xploss._kernels.cpu import jit
from xploss._kernels.cpu.emit import emit
from xploss._kernels.cpu.guessing import find_guess
from xploss._kernels.cpu.ir import module_text
from xploss._kernels.cpu.tiles import block_width

RNG = np.random.default_rng(0)


def assert_kernel_equals_formula(loss, *inputs, **keywords):
    def results():
        hvp = loss.hvp(*inputs, vector=vector_for(inputs[0]), **keywords)
        return loss.value_and_grad(*inputs, **keywords), hvp

    assert "fused" in loss.explain(*inputs, **keywords)
    with xploss.use_kernels(False):
        want = results()
    assert_close(results(), want)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "gaps": lambda x: np.pad(x, 1)[(slice(1, -1),) * x.ndim],
    "stepped": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[..., :1], x.shape),
}


@typical_cases
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_with_masks_and_weights(case, layout):
    shape = (
        21,
        *(n * 9 if axis == len(case.shape) - 1 else n for axis, n in enumerate(case.shape) if axis),
    )
    pred, *others = case.sample(shape=shape)
    units = case.unit_shape(shape)
    keywords = {"where": LAYOUTS[layout](RNG.random(units) < 0.7), "sample_weight": RNG.random(21)}
    assert_kernel_equals_formula(case.loss, LAYOUTS[layout](pred), *others, **keywords)


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 7, 15, 16, 17, 64, 65, 100, 1000, 4096, 4097])
@pytest.mark.parametrize("rows", [1, 33, 700])
@pytest.mark.matrix(unless=lambda dtype, rows, classes: dtype == "float32")
def test_every_length_of_row(dtype, rows, classes):
    logits, labels = (
        RNG.normal(size=(rows, classes)).astype(dtype),
        RNG.integers(classes, size=rows),
    )
    loss = xploss.CrossEntropyLoss(RNG.random(classes), 0.1, reduction="none")
    assert_kernel_equals_formula(loss, logits, labels)
    assert_kernel_equals_formula(loss.replace(axis=0), logits.T.copy(), labels)


@pytest.mark.parametrize("length", [3, 40, 100, 700, 4096, 5000])
def test_a_row_does_not_depend_on_the_rows_beside_it(length):
    pred, target = RNG.normal(size=(2, 37, length)).astype("float32")
    pred[5, 1], pred[20] = np.inf, 1e-30  # for which the whole group takes the rare branches
    labels = RNG.integers(length, size=37)
    for loss, other in [(xploss.CosineLoss, target), (xploss.CrossEntropyLoss, labels)]:
        together = loss(reduction="none").value_and_grad(pred, other)
        for row in (0, 5, 6, 20, 36):
            alone = loss(reduction="none").value_and_grad(pred[[row]], other[[row]])
            for got, want in zip(together, alone, strict=True):
                np.testing.assert_array_equal(got[[row]], want)
        assert_kernel_equals_formula(loss(reduction="none"), pred[21:], other[21:])


@pytest.mark.parametrize(("length", "axis"), [(9, 1), (300, 1), (9, 0)])
@pytest.mark.parametrize(
    "loss",
    [xploss.CosineLoss, xploss.RMSELoss, xploss.TripletMarginLoss],
    ids=lambda cls: cls.__name__,
)
@pytest.mark.matrix(unless=lambda loss, dtype, **_: loss is xploss.CosineLoss or dtype == "float32")
@pytest.mark.second_tier
def test_guessing_the_scale_of_a_norm_changes_no_bit(loss, length, axis, dtype):
    # Neighbouring rows have like sizes, so that whole groups lie on each side of each limit.
    reach = np.finfo(dtype).maxexp - 4
    sizes = 2.0 ** np.linspace(-reach, reach, 3001)[:, None]
    loss = loss(reduction="none", axis=axis)
    inputs = (RNG.normal(size=(len(loss.inputs), 3001, length)) * sizes).astype(dtype)
    inputs[0, 1500], inputs[0, 1600, 2], inputs[0, 1700, 3] = 0, np.inf, np.nan
    inputs = inputs if axis else inputs.swapaxes(1, 2).copy()
    with compiled_signatures() as signatures:
        got = loss.value_and_grad(*inputs)
    assert find_guess(signatures[-1].schedule)
    with mock.patch("xploss._kernels.cpu.rows.find_guess", return_value=None), compiling_for(None):
        want = loss.value_and_grad(*inputs)
    for x, y in zip(got, want, strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("shape", [(2, 2**19 + 77), (1, 3, 2**18 + 5), (2, 300, 2000)])
def test_rows_long_enough_to_be_cut_into_parts(shape):
    pred, target = RNG.random((2, *shape[:-1], shape[-1] + 1), "float32")[..., 1:]
    assert_kernel_equals_formula(xploss.DiceLoss(reduction="none"), pred, target, where=pred < 0.9)
    with compiled_signatures() as signatures:
        xploss.DiceLoss().grad(pred, target)
    assert len(signatures) > 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("offset", [0, 1, 4, 256, 257])
def test_a_result_too_large_for_the_caches_at_any_alignment(dtype, offset):
    """A result just after an operand in its page is never streamed, hence the far offsets."""
    pred = (np.arange(2**23 + 37) % 251).astype(dtype)
    out = np.full(pred.size + 264, np.nan, dtype)
    xploss.MSELoss(reduction="sum").grad(pred, np.ones_like(pred), out=out[offset:][: pred.size])
    np.testing.assert_array_equal(out[offset:][: pred.size], 2 * (pred - 1))
    assert np.isnan(out).sum() == 264


@pytest.mark.parametrize("pixels", [2**19 + 6, 524309], ids=["even", "prime"])
def test_long_rows_with_the_classes_last(pixels):
    pred, target = RNG.random((2, 2, pixels, 3), "float32")
    loss = xploss.GeneralizedDiceLoss(reduction="none")
    first = (np.ascontiguousarray(x.swapaxes(1, 2)) for x in (pred, target))
    want, slope = loss.replace(class_axis=1).value_and_grad(*first)
    with compiled_signatures() as signatures:
        value, grad = loss.value_and_grad(pred, target)
    np.testing.assert_allclose(value, want, rtol=1e-6)
    np.testing.assert_allclose(grad, slope.swapaxes(1, 2), atol=1e-6 * abs(slope).max())
    reads = [x for each in signatures for x in each.arrays if x.name in ("pred", "target")]
    assert reads
    assert all("strided" not in (x.across, x.along) for x in reads)


@pytest.mark.parametrize("shape", [(5, 10), (5, 100), (5, 21, 30)])
def test_a_new_batch_size_or_parameter_compiles_nothing(shape):
    def step(batch, smoothing):
        logits = np.zeros((batch, *shape[1:]), "float32")
        labels = np.zeros((batch, *shape[2:]), int)
        loss = xploss.CrossEntropyLoss(label_smoothing=smoothing, axis=1)
        loss.value_and_grad(logits, labels, sample_weight=np.ones(batch))
        xploss.MSELoss().value_and_grad(logits, logits, where=np.ones(batch, bool))

    step(shape[0], 0.05)
    before = jit.compile_kernel.cache_info().misses
    for batch, smoothing in [(1, 0.1), (2, 0.2), (16, 0.3), (3000, 1.0)]:
        step(batch, smoothing)
    assert jit.compile_kernel.cache_info().misses == before


def between_guard_pages(array, *, at_end):
    """A copy of an array that touches memory whose first access ends the process."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    copy = (inside[-array.nbytes :] if at_end else inside[: array.nbytes]).view(array.dtype)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(
    ("shape", "axis"), [((19, 3), 1), ((19, 21), 1), ((19, 70), 1), ((3, 19), 0)]
)
def test_no_tail_and_no_label_leaves_the_arrays(shape, axis, at_end):
    loss = xploss.CrossEntropyLoss(np.ones(shape[axis]), axis=axis)
    logits, out = (between_guard_pages(np.ones(shape, "float32"), at_end=at_end) for _ in range(2))
    labels = between_guard_pages(np.zeros(19, int), at_end=at_end)
    assert loss.value_and_grad(logits, labels, out=out)[0] == pytest.approx(np.log(shape[axis]))
    for label in (-1, shape[axis], 2**32, -(2**63)):
        labels[[0, -1]] = label
        with pytest.raises(ValueError, match=f"the label {label}"):
            loss.value_and_grad(logits, labels, out=out)


@over([CROSS_ENTROPY_CASES[0], CROSS_ENTROPY_CASES[1], CAPSULE_CASES[0]])
@pytest.mark.parametrize("target", X86_TARGETS)
@pytest.mark.second_tier
def test_older_x86_cpus(case, dtype, target):
    with compiling_for(target):
        for shape in [(19, 2, 5), (3, 2, 70)]:
            assert_kernel_equals_formula(
                case.loss, *case.sample(dtype, shape), where=[1] * shape[0]
            )


@typical_cases
def test_kernels_compile_for_aarch64(case):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    with compiled_signatures() as signatures:
        for dtype, length in [("float16", 5), ("float64", 70)]:
            case.loss.value_and_grad(*case.sample(dtype, (*case.shape[:-1], length)))
    assert signatures
    for signature in signatures:
        kernel = emit(signature, target.vector_bytes, has_float16=target.has_float16)
        module = llvm.parse_assembly(module_text([kernel]))
        assert "fmul\tv" in target.machine().emit_assembly(module)


@pytest.mark.parametrize("classes", range(4, 18))
def test_rows_are_copied_in_blocks_that_need_no_mask(classes):
    """On NEON, a masked load or store is a branch for each lane."""
    with compiled_signatures() as signatures:
        xploss.CrossEntropyLoss()(np.zeros((100, classes), "float32"), np.zeros(100, int))
    assert all(block_width(signatures[-1], height) <= classes for height in (4, 8, 16))


class Identity(xploss.Pointwise):
    def formula(self, xp, pred, target):
        return pred

    def derivative(self, xp, pred, target):
        return target


@pytest.fixture(params=[None, "x86-64"])
def with_and_without_half_instructions(request):
    with compiling_for(request.param):
        yield


@pytest.mark.usefixtures("with_and_without_half_instructions")
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_read_and_rounded_exactly(half):
    loss, every = Identity(reduction="none"), np.arange(2**16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        np.testing.assert_array_equal(loss(every, np.zeros(2**16)), wide)
        ties = wide[:-1] / 2 + wide[1:] / 2
        hard = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        hard = np.append(hard, np.float32([65519.99, 65520, 1e30]))
        want = hard.astype(half).astype("float32")
    np.testing.assert_array_equal(
        loss.grad(np.zeros(len(hard), half), hard).astype("float32"), want
    )


@typical_cases
def test_memory_is_the_gradient_and_little_else(case):
    inputs = case.sample(shape=(2**17, *case.shape[1:]))
    keywords = {"where": np.ones(2**17, bool), "sample_weight": np.ones(2**17)}
    for method, limit in [(case.loss, 2**16), (case.loss.value_and_grad, 1.05 * inputs[0].nbytes)]:
        method(*inputs, **keywords)
        tracemalloc.start()
        method(*inputs, **keywords)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < limit


def test_the_switch_can_be_set_for_a_block_or_for_good():
    def is_fused():
        return "fused" in xploss.MSELoss().explain([1.0], [0.0])

    with xploss.use_kernels(False):
        assert not is_fused()
        xploss.use_kernels(True)
        assert is_fused()
        xploss.use_kernels(False)
    assert is_fused()
