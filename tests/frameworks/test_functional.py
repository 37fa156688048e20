"""xploss.torch.functional, against torch.nn.functional and against the modules."""

import inspect

import pytest
import torch
from torch import nn

import xploss
import xploss.torch
from tests.cases import every_loss, needs
from tests.frameworks.test_adapters import settings_of
from tests.frameworks.test_drop_ins import USES, every_use, first_use, value_and_gradients
from tools.generate_adapters import FUNCTIONS, LOSSES, function_name
from xploss.torch import functional

pytestmark = pytest.mark.filterwarnings(
    "ignore:reduction. 'mean' divides the total loss", "ignore:size_average and reduce"
)

SHARED = [name for name in functional.__all__ if hasattr(nn.functional, name)]


@pytest.fixture(autouse=True)
def _without_compiling():
    torch.manual_seed(0)
    with xploss.use_kernels(False):
        yield


def both(use, **changes):
    """Our function and torch's, with the settings of a use of the class."""
    given = inspect.signature(getattr(xploss.torch, use.name)).bind(*use.args, **use.keywords)
    functions = (getattr(x, function_name(use.name)) for x in (functional, nn.functional))
    return [lambda *x, f=f: f(*x, **given.arguments, **changes) for f in functions]


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(*(value_and_gradients(f, inputs) for f in (ours, theirs)))


def test_every_loss_has_a_function_and_each_drop_in_has_torchs_name():
    assert {function_name(cls.__name__) for cls in LOSSES} < set(functional.__all__)
    assert {function_name(x.__name__) for x in LOSSES if hasattr(nn, x.__name__)} <= {*SHARED}


@pytest.mark.parametrize("name", SHARED)
def test_a_signature_begins_as_torchs_does(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(x, name)).parameters.values()
        ]
        for x in (functional, nn.functional)
    )
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


@every_use
def test_values_and_gradients_are_torchs(use):
    for shape in [shape for shape in use.shapes if 0 not in shape]:
        assert_same(*both(use), use.inputs(shape))
        assert_same(*both(use, reduction="none"), use.inputs(shape))


@pytest.mark.parametrize("size_average", [None, False, True])
@pytest.mark.parametrize("reduce", [None, False, True])
def test_the_deprecated_arguments(size_average, reduce):
    use = first_use("CrossEntropyLoss")
    assert_same(*both(use, size_average=size_average, reduce=reduce), use.inputs((6, 4)))


@pytest.mark.parametrize("name", ["MSELoss", "L1Loss", "HuberLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_weight_that_only_a_function_has(name, reduction):
    use, weight = first_use(name), torch.rand(6, 4, dtype=torch.float64)
    assert_same(*both(use, weight=weight, reduction=reduction), use.inputs((6, 4)))


@pytest.mark.skipif("linear_cross_entropy" not in SHARED, reason="new in torch 2.13")
@pytest.mark.parametrize("rest", [(), (2,)])
def test_linear_cross_entropy(rest):
    inputs = [
        torch.randn(shape, dtype=torch.float64) for shape in [(6, 3), (4, *rest, 3), (4, *rest)]
    ]
    labels, weight = torch.randint(4, (6, *rest)), torch.rand(4, dtype=torch.float64)
    ours, theirs = (
        lambda x, w, b, f=f: f.linear_cross_entropy(x, w, labels, linear_bias=b, weight=weight)
        for f in (functional, nn.functional)
    )
    assert_same(ours, theirs, inputs)


@pytest.mark.matrix(unless=lambda use: use.name in ("HuberLoss", "NLLLoss"))
@pytest.mark.parametrize("use", [x for x in USES if x.name in FUNCTIONS], ids=lambda use: use.name)
def test_it_compiles_whole(use):
    torch.compiler.reset()
    ours, theirs = both(use)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for shape in use.shapes[:2]:
        assert_same(compiled, theirs, use.inputs(shape))


def test_fx_records_one_node():
    traced = torch.fx.symbolic_trace(lambda x, y: functional.huber_loss(x, y, "sum", 0.5))
    assert traced(torch.tensor([3.0]), torch.zeros(1)) == 1.375


@every_loss
@needs("adapter")
def test_a_function_is_its_module(case):
    name, settings = type(case.loss).__name__, settings_of(case.loss)
    if "class_weight" in settings and hasattr(nn, name):
        settings["weight"] = settings.pop("class_weight")
    inputs, where = [*map(torch.from_numpy, case.sample())], torch.arange(case.shape[0]) != 1
    want = getattr(xploss.torch, name)(**settings)(*inputs, where=where)
    assert getattr(functional, function_name(name))(*inputs, **settings, where=where) == want


def test_a_setting_is_read_and_checked_at_each_call():
    logits, labels, weight = torch.randn(4, 2), torch.tensor([0, 1, 1, 0]), torch.ones(2)
    functional.cross_entropy(logits, labels, weight)
    weight[0] = -1
    with pytest.raises(ValueError, match="weight holds -1"):
        functional.cross_entropy(logits, labels, weight)
    with pytest.raises(ValueError, match="delta is 0"):
        functional.huber_loss(logits, logits, delta=0)
    with pytest.raises(TypeError, match="weight and sample_weight"):
        functional.mse_loss(logits, logits, weight=logits, sample_weight=logits)

    delta = torch.tensor(0.5, requires_grad=True)
    functional.huber_loss(torch.tensor([3.0]), torch.zeros(1), delta=delta).backward()
    assert delta.grad == 2.5
