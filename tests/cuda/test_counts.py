"""What sets a GPU's speed and can be counted without one: blocks, launches, instructions, bytes."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xploss
import xploss.torch
from tests.cases import CASES
from tests.cuda import emulator, sass
from tests.cuda.layouts import classes, normal, with_long_rows
from tests.cuda.posing import posing
from tests.cuda.test_kernels import assert_like_plain
from xploss._backends.torch.execution import _Torch
from xploss._kernels.cuda.executable import executable_on
from xploss._kernels.cuda.signature import CUTTING, Signature
from xploss._kernels.executable import compile_call
from xploss._kernels.sweeps import plan_sweeps
from xploss._plan import SCALAR, VALUE, ArrayInfo

H100_MULTIPROCESSORS = 132
H100_INSTRUCTIONS_PER_BYTE = H100_MULTIPROCESSORS * 128 * 1.98e9 / 3.35e12
"""How many a thread may issue, at the most, in the time that the memory takes for one byte."""


def described(loss, *inputs):
    """The operands of a call, whose inputs are given as a shape and a dtype."""
    arrays = [ArrayInfo.contiguous(shape, x, np.dtype(x).itemsize) for shape, x in inputs]
    settings = [
        x if x is None else ArrayInfo((), SCALAR) if type(x) is float else described_array(x)
        for x in loss._effective
    ]
    return dict(zip(loss._spec.operand_names, arrays + settings, strict=False))


def described_array(x):
    return ArrayInfo.contiguous(x.shape, x.dtype.name, x.itemsize)


def dense(*shape):
    return [(shape, "float32")] * 2


def labelled(*shape, axis):
    return [(shape, "float32"), (tuple(np.delete(shape, axis).tolist()), "int64")]


@pytest.mark.parametrize(
    ("loss", "inputs"),
    [
        (xploss.RMSELoss(), dense(500_000)),
        (xploss.DiceLoss(), dense(8, 1, 512, 512)),
        (xploss.GeneralizedDiceLoss(), dense(2, 96, 96, 96, 4)),
        (xploss.DiceCELoss(class_axis=1), labelled(2, 4, 64, 64, 64, axis=1)),
        (xploss.DiceCELoss(), labelled(2, 96, 96, 97, 4, axis=-1)),
        (xploss.CrossEntropyLoss(), labelled(4, 256_000, axis=-1)),
        (xploss.CrossEntropyLoss(), labelled(300, 2000, axis=-1)),
    ],
    ids=lambda x: type(x).__name__ if callable(x) else "×".join(map(str, x[0][0])),
)
def test_a_few_long_rows_occupy_every_multiprocessor(loss, inputs):
    given = {name: x for name, x in described(loss, *inputs).items() if x}
    plan = loss._spec.plan((VALUE, *loss._spec.first_gradient), given, "float32", False)
    reading = [x for x in plan_sweeps(plan, given, CUTTING) if "pred" in x.operands]
    assert reading
    assert min(Signature.of(x).grid(x)[0] for x in reading) >= H100_MULTIPROCESSORS


@pytest.mark.parametrize(
    ("loss", "inputs"),
    [
        (xploss.CrossEntropyLoss(ignore_index=3), classes(3, 33_001)[0]),
        (xploss.DiceCELoss(), classes(1, 180, 190, 3)[0]),
        (xploss.RMSELoss(), [normal(33_001), normal(33_001, seed=1)]),
    ],
    ids=["labels", "classes-last", "one-row"],
)
def test_rows_that_are_cut_to_occupy_a_gpu_give_the_same_results(xp, loss, inputs):
    assert_like_plain(xp, loss, inputs, {})


def kernels_of_a_step(criterion, pred, target):
    with posing(), emulator.recording() as record, mock.patch.object(emulator, "execute"):
        criterion(pred.requires_grad_(), target).backward()
    main = [x for x in record.launches if not x.name.endswith("_finish")]
    return [sass.instructions(x.source, x.name) for x in main]


@pytest.fixture
def _after_the_trial():
    with posing():
        xploss.MSELoss()(torch.ones(2), torch.ones(2))


@pytest.mark.second_tier
@pytest.mark.usefixtures("_after_the_trial")
@pytest.mark.parametrize(
    ("criterion", "target", "arrays"),
    [
        (xploss.torch.CrossEntropyLoss(), torch.zeros(2, dtype=torch.int64), 1),
        (xploss.torch.BCEWithLogitsLoss(), torch.zeros(2, 9000, dtype=torch.bfloat16), 2),
    ],
    ids=["cross-entropy", "logistic"],
)
def test_bfloat16_kernels_issue_fewer_instructions_than_the_memory_allows(
    criterion, target, arrays
):
    """The forward pass reads the arrays, and the backward pass also writes one."""
    kernels = kernels_of_a_step(criterion, torch.zeros(2, 9000, dtype=torch.bfloat16), target)
    for code, moved in zip(kernels, (arrays, arrays + 1), strict=True):
        loop = sass.main_loop(code)
        elements = 8 * sass.wide_loads(loop) / arrays
        assert len(loop) / elements < 2 * moved * H100_INSTRUCTIONS_PER_BYTE


@pytest.mark.second_tier
@pytest.mark.usefixtures("_after_the_trial")
def test_float32_rows_are_computed_without_float64():
    """Only a scalar argument is converted from it, and the blocks' shares are added up in it."""
    criterion = xploss.torch.CrossEntropyLoss()
    for code in kernels_of_a_step(criterion, torch.zeros(2, 100), torch.tensor([0, 1])):
        assert sass.in_float64(sass.loop_over_rows(code)) == []


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def test_a_bfloat16_head_adds_up_large_blocks_in_float32():
    """The tensors have no memory, so the loss in each block is counted as its three launches."""
    hidden, weight = (
        torch.empty(n, 4096, dtype=torch.bfloat16, device="meta") for n in (8192, 128256)
    )
    labels, launches = torch.empty(8192, dtype=torch.int64, device="meta"), []

    def evaluate(library, spec, request, operands):
        launches.extend([spec] * 3)
        return [
            torch.empty_like(operands[0]) if "grad" in x else hidden.new_empty(()) for x in request
        ]

    with (
        posing(),
        mock.patch("xploss._backends.torch.execution.holds_data", return_value=True),
        mock.patch("xploss._backends.torch.execution.is_traced", return_value=False),
        mock.patch.multiple(_Torch, evaluate=evaluate, nonzero=lambda *_: None),
        Operations() as seen,
    ):
        head = xploss.LinearHead(xploss.CrossEntropyLoss(ignore_index=-100))
        operands = head._operands((hidden, weight, labels), {}, None, None)
        xploss._backends.torch.execution.run_plain(
            head._spec,
            (VALUE, *head._gradients(("hidden", "weight"))),
            operands,
            differentiable=False,
        )
    assert len(launches) + len(seen.calls) < 100
    sums = [args for func, args, _ in seen.calls if func is torch.ops.aten.addmm.dtype_out]
    assert [(total.dtype, len(left)) for total, _, left, _ in sums] == [(torch.float32, 2048)] * 4


def test_a_compiled_step_copies_no_setting_to_the_device():
    """A copy from the host would wait, and could not be captured in a CUDA graph."""
    torch.compiler.reset()
    criterion, x = xploss.torch.HuberLoss(delta=0.5), torch.ones(70_000, device="meta")
    step = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    step(x, x)
    criterion.delta = 2.0
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile(record_shapes=True, acc_events=True) as profile,
    ):
        step(x, x)
    calls = [(event.name, event.input_dtypes) for event in profile.events()]
    assert ("aten::add", ["float", "float", "Scalar"]) in calls
    assert "aten::_to_copy" not in dict(calls)


def scratch_bytes(loss, inputs):
    device = executable_on(0, lambda source, names, gpu: [None] * len(names))
    given = described(loss, *((x.shape, x.dtype.name) for x in inputs))
    request = VALUE, *loss._spec.first_gradient
    found = compile_call(device, loss._spec, request, loss._spec.ordered(given), "float32")
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in found.scratch)


@pytest.mark.parametrize(
    "case", [x for x in CASES if x.typical and x.can("kernel", "derive", "bound")], ids=str
)
def test_scratch_is_a_few_shares_for_a_loss_with_one_kind_of_row(case):
    loss, inputs = with_long_rows(case, 20_000)
    has_pixels = len(loss.named_axes) > 1
    pixels = inputs[0].size // inputs[0].shape[loss.class_axis] if has_pixels else 0
    assert scratch_bytes(loss, inputs) <= 2**16 + 8 * 4 * pixels


def test_ctc_takes_the_scratch_that_the_gpu_page_states():
    frames, samples, count, length = 500, 64, 40, 100
    inputs = [np.zeros((frames, samples, count), "f"), np.ones((samples, length), int)]
    inputs += [np.full(samples, x) for x in (frames, length)]
    tables = 4 * samples * frames * (count + length)
    assert tables < scratch_bytes(xploss.CTCLoss(), inputs) < 5 * tables
