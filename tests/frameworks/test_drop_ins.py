"""Each class that shares a name with `torch.nn`, against the real one."""

import dataclasses
import inspect
import math
from collections.abc import Callable

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import xploss
import xploss.torch

# torch warns that this is not the divergence, and then computes it.
pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides the total loss")

NAMES = [name for name in xploss.losses.__all__ if hasattr(nn, name) and name != "CTCLoss"]
"""tests/losses/test_ctc.py has that one, whose inputs are unlike the others'."""
DEPRECATED = ("size_average", "reduce")
CLASSES = 4
WEIGHT = torch.tensor([0.5, 2.0, 1.25, 3.0], dtype=torch.float64)

ANY_SHAPE = ((6, 4), (), (4,), (3, 2, 4), (0, 4))
LAST_AXIS = ((6, 4), (4,), (3, 2, 4), (0, 4))
AXIS_1 = ((6, 4), (4,), (3, 4, 2, 5), (0, 4), (2, 4, 0))
MATRIX = ((6, 4), (4,), (0, 4))


def real(shape):
    return 1.5 * torch.randn(shape, dtype=torch.float64)


def positive(shape):
    return real(shape).exp()


def probability(shape):
    return real(shape).sigmoid()


def signs(shape):
    return real(shape).sign()


def integer_signs(shape):
    return signs(shape).long()


def row_signs(shape):
    return signs(shape[:-1])


def labels(shape):
    return torch.randint(CLASSES, shape[:1] + shape[2:] if len(shape) > 1 else ())


def some_ignored(index):
    def draw(shape):
        drawn = labels(shape)
        drawn.view(-1)[1::3] = index
        return drawn

    return draw


@dataclasses.dataclass
class Use:
    """One way to construct a class, and how to draw each of its inputs for a shape."""

    name: str
    draws: tuple[Callable, ...]
    args: tuple = ()
    keywords: dict = dataclasses.field(default_factory=dict)
    shapes: tuple = ANY_SHAPE

    def pair(self, **changes):
        """Our module and torch's."""
        classes = getattr(xploss.torch, self.name), getattr(nn, self.name)
        return [cls(*self.args, **self.keywords, **changes) for cls in classes]

    def inputs(self, shape):
        return [draw(shape) for draw in self.draws]


def use(name, draws, *args, shapes=ANY_SHAPE, **keywords):
    return Use(name, draws, args, keywords, shapes)


USES = [
    use("MSELoss", (real, real)),
    use("L1Loss", (real, real)),
    use("HuberLoss", (real, real)),
    use("HuberLoss", (real, real), delta=0.4),
    use("SmoothL1Loss", (real, real), beta=0.4),
    use("SmoothL1Loss", (real, real), beta=0),
    use("PoissonNLLLoss", (real, positive)),
    use("PoissonNLLLoss", (positive, positive), False, True, eps=0.01),
    use("GaussianNLLLoss", (real, real, positive)),
    use("GaussianNLLLoss", (real, real, positive), full=True, eps=0.8),
    use("GaussianNLLLoss", (real, real, lambda shape: 0.7)),
    use("GaussianNLLLoss", (real, real, lambda shape: positive(shape[:-1])), shapes=LAST_AXIS),
    use("GaussianNLLLoss", (real, real, lambda _: positive((3, 1, 4))), shapes=((3, 2, 4),)),
    use("KLDivLoss", (real, probability)),
    use("KLDivLoss", (real, real), log_target=True),
    use("BCELoss", (probability, probability)),
    use("BCELoss", (probability, probability), WEIGHT, shapes=LAST_AXIS),
    use("BCELoss", (probability, probability), WEIGHT[:, None], shapes=((4, 3), (2, 4, 4))),
    use("BCEWithLogitsLoss", (real, probability)),
    use(
        "BCEWithLogitsLoss",
        (real, probability),
        WEIGHT,
        pos_weight=WEIGHT.flip(0),
        shapes=LAST_AXIS,
    ),
    use("BCEWithLogitsLoss", (real, probability), pos_weight=WEIGHT[1]),
    use(
        "BCEWithLogitsLoss",
        (real, probability),
        WEIGHT.outer(WEIGHT),
        pos_weight=WEIGHT[:, None, None],
        shapes=((2, 4, 4, 4),),
    ),
    use("SoftMarginLoss", (real, integer_signs)),  # torch has no gradient for this target
    use("MultiLabelSoftMarginLoss", (real, probability), shapes=LAST_AXIS),
    use("MultiLabelSoftMarginLoss", (real, probability), WEIGHT, shapes=LAST_AXIS),
    use("CrossEntropyLoss", (real, some_ignored(-100)), shapes=AXIS_1),
    use("CrossEntropyLoss", (real, probability), shapes=AXIS_1),
    use("CrossEntropyLoss", (real, probability), WEIGHT, label_smoothing=0.2, shapes=AXIS_1),
    use(
        "CrossEntropyLoss",
        (real, some_ignored(255)),
        WEIGHT,
        ignore_index=255,
        label_smoothing=0.2,
        shapes=AXIS_1,
    ),
    use("CrossEntropyLoss", (real, lambda shape: labels(shape).byte()), shapes=MATRIX),
    use("NLLLoss", (real, some_ignored(-100)), shapes=AXIS_1),
    use("NLLLoss", (real, some_ignored(9)), WEIGHT, ignore_index=9, shapes=AXIS_1),
    use("NLLLoss", (real, labels), ignore_index=0, shapes=((12, 4),)),
    use("MultiMarginLoss", (real, labels), shapes=MATRIX),
    use("MultiMarginLoss", (real, labels), 2, 0.7, WEIGHT, shapes=MATRIX),
    use("MultiMarginLoss", (real, lambda _: torch.tensor([2])), shapes=((4,),)),
    use("MarginRankingLoss", (real, real, signs)),
    use("MarginRankingLoss", (real, real, signs), 0.6),
    use("MarginRankingLoss", (real, real, lambda shape: real(shape).round().sign()), 0.6),
    use("HingeEmbeddingLoss", (real, signs)),
    use("HingeEmbeddingLoss", (real, integer_signs), 0.6),
    use("CosineEmbeddingLoss", (real, real, row_signs), shapes=MATRIX),
    use("CosineEmbeddingLoss", (real, real, row_signs), -0.3, shapes=MATRIX),
    use("TripletMarginLoss", (real, real, real), shapes=LAST_AXIS),
    use("TripletMarginLoss", (real, real, real), 2.5, 3, 0.01, True, shapes=LAST_AXIS),
    use("TripletMarginLoss", (real, real, real), p=1, shapes=LAST_AXIS),
    use("TripletMarginLoss", (real, real, real), p=math.inf, shapes=LAST_AXIS),
]

every_name = pytest.mark.parametrize("name", NAMES)
every_use = pytest.mark.parametrize("use", USES, ids=lambda use: use.name)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def first_use(name):
    return next(use for use in USES if use.name == name)


def value_and_gradients(module, inputs):
    """The gradient is for every real-valued input, and the upstream gradient is not uniform."""
    inputs = [
        x.clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in inputs
    ]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    value = module(*inputs)
    upstream = torch.linspace(0.5, 2, value.numel(), dtype=value.dtype).reshape(value.shape)
    return value, *torch.autograd.grad(value, leaves, upstream, materialize_grads=True)


def assert_same(modules, inputs):
    got, want = (list(value_and_gradients(module, inputs)) for module in modules)
    if not inputs[0].numel():
        # torch's empty mean is NaN, and its empty MultiMarginLoss is whatever the memory held.
        want[0] = torch.zeros_like(want[0])
    # torch has a hidden 1e-12 in a few formulas.
    assert_close(got, want, rtol=1e-9, atol=1e-10)


@every_use
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_values_and_gradients_in_every_shape(use, reduction):
    with xploss.use_kernels(False):
        for shape in use.shapes:
            assert_same(use.pair(reduction=reduction), use.inputs(shape))


@every_use
def test_the_default_reduction_on_a_kernel(use):
    assert_same(use.pair(), use.inputs(use.shapes[0]))


@pytest.mark.parametrize("shape", [(6, 4), (), (4,), (3, 2, 4)])
def test_batchmean(shape):
    use = first_use("KLDivLoss")
    assert_same(use.pair(reduction="batchmean"), use.inputs(shape))


@pytest.mark.parametrize(
    ("name", "classes"), [("CrossEntropyLoss", 4), ("NLLLoss", 4), ("NLLLoss", 1)]
)
def test_an_unbatched_label_may_have_shape_1(name, classes):
    """The value only, since torch's backward refuses it."""
    inputs = real((classes,)), torch.tensor([classes - 1])
    assert_close(*(module(*inputs) for module in first_use(name).pair(reduction="none")))


@every_name
def test_it_subclasses_torchs_class(name):
    assert issubclass(getattr(xploss.torch, name), getattr(nn, name))


@every_name
def test_arguments_have_torchs_order_and_defaults(name):
    def described(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name not in DEPRECATED]

    ours, theirs = described(getattr(xploss.torch, name)), described(getattr(nn, name))
    assert ours[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


@every_name
def test_inputs_by_keyword(name):
    use = first_use(name)
    ours, theirs = use.pair()
    named = dict(zip(inspect.signature(theirs.forward).parameters, use.inputs((6, 4)), strict=True))
    with xploss.use_kernels(False):
        assert_close(ours(**named), theirs(**named))


@every_use
def test_attributes_and_state_dict(use):
    ours, theirs = use.pair()
    for setting in set(inspect.signature(type(theirs)).parameters) - set(DEPRECATED):
        got, want = getattr(ours, setting), getattr(theirs, setting)
        assert torch.equal(got, want) if torch.is_tensor(want) else got == want
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.float().state_dict(), theirs.float().state_dict())


@pytest.mark.parametrize(
    "use", [use for use in USES if use.args and use.args[-1] is WEIGHT], ids=lambda use: use.name
)
def test_a_checkpoint_from_torch_takes_effect(use):
    ours, theirs = use.pair()
    ours.weight, theirs.weight = WEIGHT.clone(), WEIGHT.flip(0)
    ours.load_state_dict(theirs.state_dict())
    with xploss.use_kernels(False):
        assert_same((ours, theirs), use.inputs(use.shapes[0]))


def test_a_subclass_written_for_torch():
    def subclass(library):
        class Tempered(library.CrossEntropyLoss):
            def __init__(self, temperature):
                super().__init__(weight=WEIGHT, reduction="sum")
                self.temperature = temperature

            def forward(self, input, target):
                return super().forward(input / self.temperature, target)

        return Tempered(3.0)

    assert_same(map(subclass, (xploss.torch, nn)), [real((6, 4)), labels((6, 4))])


def test_the_floors_of_bce():
    pred = torch.tensor([0.0, 0.0, 1.0, 1.0, 1e-20], dtype=torch.float64, requires_grad=True)
    target = torch.tensor([0.0, 1.0, 0.0, 1.0, 1.0], dtype=torch.float64)
    values = [module(pred, target) for module in first_use("BCELoss").pair(reduction="none")]
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value.sum(), pred) for value in values))


# The departures, each beside what torch does.


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("MSELoss", [(3, 1), (3,)]),
        ("KLDivLoss", [(3, 2), (2,)]),
        ("CosineEmbeddingLoss", [(3, 2), (3, 2), (1,)]),
        ("TripletMarginLoss", [(1, 2), (3, 2), (3, 2)]),
    ],
)
def test_mismatched_shapes_raise(name, shapes):
    ours, theirs = first_use(name).pair()
    inputs = [torch.ones(shape) for shape in shapes]
    assert theirs(*inputs).isfinite()
    with pytest.raises(ValueError, match=f"{name}: .* has shape"):
        ours(*inputs)


def test_a_multi_label_weight_has_one_number_per_class():
    assert nn.MultiLabelSoftMarginLoss(torch.ones(3, 2))(torch.ones(3, 2), torch.ones(3, 2)) > 0
    with pytest.raises(ValueError, match="one number per class"):
        xploss.torch.MultiLabelSoftMarginLoss(torch.ones(3, 2))


@pytest.mark.parametrize(
    ("name", "target"),
    [("BCEWithLogitsLoss", 2.0), ("PoissonNLLLoss", -1.0), ("SoftMarginLoss", 0.5)],
)
def test_a_target_outside_the_domain_raises(name, target):
    ours, theirs = first_use(name).pair()
    inputs = torch.ones(1), torch.tensor([target])
    assert theirs(*inputs).isfinite()
    with pytest.raises(ValueError, match=f"{name}: target holds {target:g}"):
        ours(*inputs)


@pytest.mark.parametrize("name", ["SoftMarginLoss", "HingeEmbeddingLoss", "CosineEmbeddingLoss"])
def test_label_0_is_the_negative_class(name):
    use = first_use(name)
    ours, theirs = use.pair()
    *scores, target = use.inputs((12, 4))
    assert_close(ours(*scores, target.clamp(min=0)), theirs(*scores, target))
    assert theirs(*scores, target.clamp(min=0)) != theirs(*scores, target)


def test_one_class_with_a_dense_target_points_to_the_binary_loss():
    inputs = torch.tensor([[-5.0], [5.0]]), torch.tensor([[1.0], [0.0]])
    assert nn.CrossEntropyLoss()(*inputs) == 0
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        xploss.torch.CrossEntropyLoss()(*inputs)
    with pytest.raises(ValueError, match="BinaryFocalLoss"):
        xploss.torch.FocalLoss()(*inputs)


def test_a_mean_over_ignored_rows_is_0():
    ours, theirs = first_use("CrossEntropyLoss").pair()
    inputs = real((2, 4)), torch.full((2,), -100)
    assert theirs(*inputs).isnan()
    assert ours(*inputs) == 0


def test_half_precision_gives_a_float32_value():
    ours, theirs = first_use("MSELoss").pair()
    inputs = torch.tensor([300.0]).half(), torch.zeros(1).half()
    assert theirs(*inputs).isinf()
    assert_close(ours(*inputs), torch.tensor(90000.0))


def test_a_kink_has_the_subgradient_of_least_norm():
    inputs = torch.ones(1), torch.tensor([-1])
    ours, theirs = (value_and_gradients(m, inputs) for m in first_use("HingeEmbeddingLoss").pair())
    assert ours[1] == 0
    assert theirs[1] == (-0.5 if torch.__version__ < "2.14" else 0)


def test_a_confident_prediction_keeps_its_digits():
    ours, theirs = first_use("CrossEntropyLoss").pair()
    inputs = torch.tensor([[20.0, 0.0]]), torch.tensor([0])
    assert theirs(*inputs) == 0
    assert ours(*inputs).item() == pytest.approx(math.exp(-20), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("MSELoss", (None, None, "sum")),
        ("CrossEntropyLoss", (None, None, 255)),
        ("PoissonNLLLoss", (True, False, None, 1e-6)),
        ("BCEWithLogitsLoss", (None, None, None)),
    ],
)
def test_the_places_of_the_deprecated_arguments_are_not_misread(name, args):
    getattr(nn, name)(*args)
    with pytest.raises((TypeError, ValueError), match=name):
        getattr(xploss.torch, name)(*args)
