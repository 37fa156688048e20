"""The generated torch classes and JAX functions."""

import inspect
import os
import pickle
import re
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import torch

import xploss
import xploss.jax
import xploss.torch
from tests.cases import CASES, every_case, every_loss, needs
from tests.support import user_losses
from tests.support.compare import assert_close
from tests.support.user_losses import PenaltyLoss
from tools import generate_adapters
from xploss._loss.tools import snake_case

every_name = pytest.mark.parametrize("name", xploss.losses.__all__)


@pytest.fixture(autouse=True)
def _without_compiling():
    with xploss.use_kernels(False):
        yield


def settings_of(loss):
    return {name: getattr(loss, name) for name in inspect.signature(type(loss)).parameters}


def weights_for(case):
    count = case.shape[0]
    return {"sample_weight": np.linspace(0.5, 2, count), "where": np.arange(count) != 1}


def test_the_generated_files_are_current():
    files = generate_adapters.generated_files()
    stale = [str(path) for path, text in files.items() if path.read_text("utf-8") != text]
    assert not stale, "run `nox -s adapters`"


@every_case
@needs("adapter")
def test_the_torch_module_is_the_loss(case):
    # A sum, since the drop-ins have torch's denominators.
    loss, inputs, weights = case.loss.replace(reduction="sum"), case.sample(), weights_for(case)
    cls, settings = getattr(xploss.torch, type(loss).__name__), settings_of(loss)
    if "class_weight" in settings and hasattr(torch.nn, cls.__name__):
        settings["weight"] = settings.pop("class_weight")
    if isinstance(loss, xploss.MarginRankingLoss):  # the module takes 0 for a tie, as torch does
        inputs[2] = np.where(inputs[2] == 0, -1, inputs[2])
    inputs = list(map(torch.from_numpy, inputs))
    assert_close(cls(**settings)(*inputs, **weights), loss(*inputs, **weights))


@every_loss
@needs("adapter")
@pytest.mark.second_tier
def test_the_jax_function_is_the_loss(case):
    inputs, weights = case.sample(), weights_for(case)
    function = getattr(xploss.jax, snake_case(type(case.loss).__name__))
    got = function(*inputs, **settings_of(case.loss), **weights)
    assert isinstance(got, jax.Array)
    assert_close(got, case.loss(*inputs, **weights))


@every_name
def test_defaults_are_those_of_the_loss(name):
    loss = getattr(xploss, name)()
    keywords = inspect.signature(getattr(xploss.jax, snake_case(name))).parameters
    assert {field: keywords[field].default for field in settings_of(loss)} == settings_of(loss)
    if not hasattr(torch.nn, name):
        axis = {"axis": 1} if isinstance(loss, xploss.Multiclass) else {}
        axis |= {name: 1 for name in ("class_axis", "channel_axis") if hasattr(loss, name)}
        assert getattr(xploss.torch, name)().loss == loss.replace(**axis)


@pytest.mark.parametrize(
    "name", sorted({type(c.loss).__name__ for c in CASES if isinstance(c.loss, xploss.Multiclass)})
)
def test_torch_has_the_classes_on_axis_1_or_0(name):
    rng = np.random.default_rng(0)
    pred, labels = torch.tensor(rng.random((2, 3, 3))), torch.tensor(rng.integers(3, size=(2, 3)))
    module = getattr(xploss.torch, name)(reduction="none")
    want = getattr(xploss, name)(reduction="none")(pred.mT, labels)
    assert_close(module(pred, labels).numpy(), want.numpy())
    assert_close(module(pred[0, :, 0], labels[0, 0]).numpy(), want[0, 0].numpy())


def test_torch_has_the_classes_of_generalized_dice_on_axis_1_or_0():
    pred, target = torch.tensor(np.random.default_rng(0).random((2, 2, 3, 5)))
    module, loss = xploss.torch.GeneralizedDiceLoss(), xploss.GeneralizedDiceLoss()
    assert_close(module(pred, target).numpy(), loss(pred.mT, target.mT).numpy())
    assert_close(module(pred[0, 0], target[0, 0]).numpy(), loss(pred[0, 0], target[0, 0]).numpy())


@every_name
def test_adapters_pickle_under_their_public_names(name):
    module = getattr(xploss.torch, name)(reduction="sum")
    function = getattr(xploss.jax, snake_case(name))
    restored = pickle.loads(pickle.dumps(module))
    assert (type(restored), restored.loss) == (type(module), module.loss)
    assert pickle.loads(pickle.dumps(function)) is function
    paths = re.findall(rb"xploss[\w.]*", pickle.dumps((module, function), protocol=0))
    holds_a_loss = [b"xploss"] * (name == "Segmentation")
    assert set(paths) == {b"xploss.torch", b"xploss.jax", *holds_a_loss}


@every_name
def test_adapters_carry_the_docstring(name):
    summary = inspect.getdoc(getattr(xploss, name)).splitlines()[0]
    for adapter in getattr(xploss.torch, name), getattr(xploss.jax, snake_case(name)):
        assert inspect.getdoc(adapter).startswith(summary)


def test_a_loss_of_one_input_has_adapters():
    pred = torch.tensor([3.0], requires_grad=True)
    xploss.torch.module(PenaltyLoss())(pred).backward()
    assert pred.grad == jax.grad(xploss.jax.function(PenaltyLoss()))(3.0).item() == 6

    scope = dict(vars(xploss.torch._generated), losses=user_losses)
    exec(generate_adapters.torch_class(PenaltyLoss, conventions=None), scope)
    assert scope["PenaltyLoss"]()(pred) == 9


def test_the_generator_needs_no_torch():
    code = (
        "import sys, tools.generate_adapters as g; g.torch_source(); exit('torch' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code], cwd=generate_adapters.PACKAGE.parents[1], check=True
    )


def test_mypy_sees_the_real_signatures(tmp_path):
    program = textwrap.dedent("""\
        import xploss.jax
        import xploss.torch

        criterion: xploss.torch.HuberLoss = xploss.torch.HuberLoss("sum", delta=0.5)
        criterion.forward(input=[0], target=[1], where=[True])
        xploss.jax.huber_loss([0], [1], delta=0.5, reduction="sum")
        xploss.torch.HuberLoss(beta=0.5)  # call-arg
        xploss.torch.HuberLoss(reduction="average")  # arg-type
        xploss.torch.FocalLoss(axis=0.5)  # arg-type
        xploss.torch.GaussianNLLLoss().forward([0], [1])  # call-arg
        criterion.reduction = "average"  # assignment
        xploss.jax.huber_loss([0], [1], beta=0.5)  # call-arg
        xploss.jax.kl_div_loss([0], [1], log_target="yes")  # arg-type
        xploss.jax.no_such_loss  # attr-defined
    """)
    # Reading the frameworks themselves would take a minute, and the signatures are not theirs.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\nno_site_packages = True\n")
    environment = os.environ | {"MYPYPATH": str(generate_adapters.PACKAGE.parent)}
    command = [sys.executable, "-m", "mypy", "--config-file=mypy.ini", "-c", program]
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    got = re.findall(r"^<string>:(\d+): error: .*\[([\w-]+)\]$", report.stdout, re.MULTILINE)
    lines = enumerate(program.splitlines(), 1)
    want = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert got == want, report.stdout + report.stderr


@pytest.mark.parametrize("name", ["box_iou_loss", "student_t_nll_loss", "siglip_loss"])
def test_functions_have_the_names_that_people_would_type(name):
    assert name in xploss.jax.__all__
    assert name in xploss.torch.functional.__all__
