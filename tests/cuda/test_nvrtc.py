"""What NVIDIA's own compiler makes of the kernels."""

import doctest
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import xploss
from tests.cases import CASES, over
from tests.cuda import emulator, nvrtc
from tests.cuda.layouts import (
    CE,
    LAYOUTS,
    MSE,
    ONE_OF_EACH_SHAPE,
    classes,
    pair,
    weighted,
    with_long_rows,
)
from tests.cuda.posing import posing
from tests.cuda.toolchain import without_prelude
from tests.support.user_losses import CauchyLoss, EveryOperation, MedianGapLoss
from xploss._kernels.cuda import emit
from xploss._kernels.cuda.signature import CUTTING, Signature
from xploss._kernels.sweeps import plan_sweeps
from xploss._plan.request import HESSIAN, HVP, VALUE, gradient_of
from xploss.cupy import _describe, kernel_source

every_arch = pytest.mark.parametrize(
    "arch", [pytest.param("sm_80", marks=pytest.mark.matrix), "sm_90"]
)


def sources_of_every_method(loss, inputs, real_inputs):
    spec = loss._spec
    operands = loss._operands(tuple(inputs), {}, None, None, vector=inputs[0])
    operands = spec.named(operands)
    given = {name: _describe(x, name) for name, x in operands.items()}
    requests = [(VALUE, *map(gradient_of, real_inputs)), (*spec.first_gradient, HESSIAN), (HVP,)]
    plans = [spec.plan(request, given, "float64", flag_faults=False) for request in requests]
    return [
        emit.source(dict.fromkeys(map(Signature.of, plan_sweeps(x, given, CUTTING)))) for x in plans
    ]


@every_arch
@over(
    [case for case in CASES if case.can("derive", "kernel", "bound")],
    by_default=lambda case: case.typical,
)
@pytest.mark.second_tier
def test_every_loss_compiles_without_spills(case, arch):
    """With a block per row, where a thread holds the most elements and has the fewest registers."""
    for source in sources_of_every_method(*with_long_rows(case, 2100), case.real_inputs):
        assert set(nvrtc.compile_for(arch, source).spilled_bytes) == {0}


@every_arch
@pytest.mark.matrix(unless=lambda layout, **_: layout.name in ONE_OF_EACH_SHAPE)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_compiles_without_spills_or_atomics(layout, arch):
    inputs, keywords = layout.make()
    compiled = nvrtc.compile_for(arch, kernel_source(layout.loss, *inputs, **keywords))
    assert set(compiled.spilled_bytes) == {0}
    assert not re.search(r"\b(atom|red)\.", compiled.ptx)


@every_arch
def test_the_halves_of_a_training_step_compile_without_spills(arch):
    logits = torch.zeros(2, 2100, dtype=torch.bfloat16, requires_grad=True)
    with posing(), emulator.recording() as record:
        weighted(2100, ignore_index=-1)(logits, torch.tensor([0, 1])).backward()
    for source in {launch.source for launch in record.launches}:
        assert set(nvrtc.compile_for(arch, source).spilled_bytes) == {0}


def test_every_operation_compiles(dtype):
    nvrtc.compile_for("sm_80", kernel_source(EveryOperation(), *pair(9, dtype=dtype)[0]))


@pytest.mark.parametrize("stored", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
@pytest.mark.matrix(unless=lambda stored, **_: stored is ml_dtypes.bfloat16)
@pytest.mark.parametrize(("loss", "make"), [(MSE, pair), (CE, classes)], ids=["elements", "rows"])
def test_contiguous_arrays_move_128_bits_at_a_time(loss, make, stored):
    ptx = nvrtc.compile_for("sm_90", kernel_source(loss, *make(2, 4096, dtype=stored)[0])).ptx
    for instruction in ("ld", "st"):
        widths = re.findall(rf"\b{instruction}\.global[.a-z]*\.v(\d)\.[a-z](\d+)", ptx)
        assert 128 in {int(count) * int(bits) for count, bits in widths}


def test_nothing_is_contracted_or_flushed():
    ptx = nvrtc.compile_for("sm_80", kernel_source(MSE, *pair(99)[0])).ptx
    assert "mul.rn.f32" in ptx  # without `.rn`, the assembler may still contract it
    assert not re.search(r"\bfma\.|\.ftz|\bmul\.f32", ptx)


def test_the_source_compiles_with_no_options_for_the_oldest_gpu():
    source = kernel_source(CauchyLoss(), *pair(99, dtype=ml_dtypes.bfloat16)[0])
    assert "#include" not in source
    nvrtc.compile_for("sm_75", source, options=())


def test_kernel_source_is_what_runs(cupy):
    (logits, labels), weight = classes(5, 70)[0], np.ones(5, "f")
    with emulator.recording() as record:
        CE.value_and_grad(cupy.asarray(logits), labels, sample_weight=weight)
    ran = [without_prelude(launch.source) for launch in record.launches]
    assert len(ran) == 2
    assert kernel_source(CE, logits, labels, sample_weight=weight) == emit.prelude() + "".join(ran)


def test_kernel_source_needs_no_cupy():
    program = "import sys, xploss.cupy; xploss.cupy.kernel_source(xploss.MSELoss(), [1.0], [2.0])"
    subprocess.run(
        [sys.executable, "-c", program + "; assert 'cupy' not in sys.modules"], check=True
    )


def test_kernel_source_says_why_there_is_none():
    with pytest.raises(ValueError, match=r"MSELoss has no kernel .* the input is empty"):
        kernel_source(MSE, np.zeros(0), np.zeros(0))
    with pytest.raises(ValueError, match=r"xp\.sort, which has no fused form"):
        kernel_source(MedianGapLoss(), *pair(2, 3)[0])
    with pytest.raises(TypeError, match="needs a loss"):
        kernel_source(xploss.MSELoss, [1.0], [2.0])


def test_kernel_source_example():
    assert doctest.testmod(xploss.cupy) == (0, 4)
