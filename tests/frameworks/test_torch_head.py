"""`LinearHead` under torch's autograd, compiler and transforms, and the modules around it."""

import inspect
import pickle

import pytest
import torch
from torch import func, nn
from torch.profiler import profile
from torch.testing import assert_close

import xploss
import xploss.torch
from tests.losses.test_linear_head import CLASSES, CROSS_ENTROPY, FEATURES, TeacherLoss, layer

reductions = pytest.mark.parametrize("reduction", ["mean", "none"])


def tensors(**options):
    inputs = map(torch.from_numpy, layer(**options))
    return [x.requires_grad_() if x.is_floating_point() else x.long() for x in inputs]


def both_ways(loss, block_size=4):
    def whole(hidden, weight, target, bias, **keywords):
        return loss(nn.functional.linear(hidden, weight, bias), target, **keywords)

    return xploss.LinearHead(loss, block_size=block_size), whole


def step(function, inputs, *others, **keywords):
    """The value, and the gradients for an upstream gradient that differs between tokens."""
    value = function(*inputs, **keywords)
    upstream = torch.linspace(-2, 3, value.numel(), dtype=value.dtype).reshape(value.shape)
    tracked = [x for x in (*inputs, *others) if x.requires_grad]
    return value, torch.autograd.grad(value, tracked, upstream)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


@reductions
@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_gradients_for_any_upstream(reduction, prepare):
    head, whole = both_ways(CROSS_ENTROPY.replace(reduction=reduction))
    assert_close(step(prepare(head), tensors()), step(whole, tensors()))


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.matrix(unless=lambda prepare: prepare is not compiled)
def test_gradients_for_settings_and_weights(prepare):
    share, smoothing = (nn.Parameter(torch.tensor(x, dtype=torch.float64)) for x in (0.5, 0.1))
    by_class = nn.Parameter(torch.linspace(1, 2, CLASSES, dtype=torch.float64))
    by_sample = nn.Parameter(torch.tensor([1.0, 0.0, 2.0], dtype=torch.float64))
    loss = CROSS_ENTROPY.replace(class_weight=by_class, label_smoothing=smoothing)
    head, whole = both_ways(loss + share * CROSS_ENTROPY, block_size=11)
    trained = share, smoothing, by_class, by_sample
    got, want = (
        step(f, tensors(), *trained, sample_weight=by_sample) for f in (prepare(head), whole)
    )
    assert_close(got, want)


@pytest.mark.matrix
def test_inductor_runs_one_graph_for_every_size():
    criterion = xploss.torch.LinearHead(xploss.torch.CrossEntropyLoss(), block_size=4)
    fast = compiled(criterion, backend="inductor", dynamic=True)
    step(fast, tensors())
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = tensors(lead=(4, 9))
        assert_close(step(fast, inputs), step(both_ways(CROSS_ENTROPY)[1], inputs))


@reductions
def test_transforms(reduction):
    hidden, weight, labels, bias = (x.detach() for x in tensors())

    def results(function):
        def total(weight, hidden=hidden, labels=labels):
            return function(hidden, weight, labels, bias).square().sum()

        return (
            func.grad(total)(weight),
            func.vmap(func.grad(total), (None, 0, 0))(weight, hidden, labels),
            func.jvp(func.grad_and_value(total), (weight,), (weight,)),
            func.grad(lambda w: func.grad(total)(w).square().sum())(weight),
            func.jacrev(function)(hidden, weight, labels, bias),
        )

    assert_close(*map(results, both_ways(CROSS_ENTROPY.replace(reduction=reduction), 11)))


@reductions
def test_backward_twice_and_of_backward(reduction):
    def results(function):
        hidden, weight, *_ = inputs = tensors()
        total = 3 * function(*inputs).sum()
        again = [torch.autograd.grad(total, weight, retain_graph=True) for _ in range(2)]
        (grad,) = torch.autograd.grad(total, hidden, create_graph=True)
        return again, torch.autograd.grad(grad.square().sum(), (hidden, weight))

    assert_close(*map(results, both_ways(CROSS_ENTROPY.replace(reduction=reduction))))


@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_statistics_have_gradients(prepare):
    capped = CROSS_ENTROPY.replace(softcap=3.0, z_loss=0.1)

    def ours(*inputs):
        found = xploss.LinearHead(capped, block_size=4).statistics(*inputs)
        return found.log_probability - 2 * found.entropy + found.predicted

    def plain(hidden, weight, labels, bias):
        softmax = torch.distributions.Categorical(
            logits=3 * ((hidden @ weight.T + bias) / 3).tanh()
        )
        found = softmax.log_prob(labels.clip(0)) - 2 * softmax.entropy() + softmax.mode
        return found.where(labels >= 0, -1)

    assert_close(step(prepare(ours), tensors()), step(plain, tensors()))


def test_a_teacher_can_learn_too():
    def ours(hidden, weight, taught, large):
        return xploss.LinearHead(TeacherLoss())(hidden, weight, taught, teacher_weight=large)

    def plain(hidden, weight, taught, large):
        return TeacherLoss()(hidden @ weight.T, taught @ large.T)

    inputs = tensors()[:2] + tensors(features=9, seed=1)[:2]
    assert_close(step(ours, inputs), step(plain, inputs))


def products_in(function, inputs):
    """How many rows' worth of matrix products a step takes."""
    with profile(record_shapes=True) as record:
        step(function, inputs)
    first = {"aten::mm": 0, "aten::addmm_": 1}
    pairs = [e.input_shapes[first[e.name] :][:2] for e in record.events() if e.name in first]
    return sum(m * k * n for (m, k), (_, n) in pairs) / (CLASSES * FEATURES)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_masked_tokens_and_a_frozen_weight_cost_no_product():
    hidden, weight, labels, _ = tensors()
    head, kept = xploss.LinearHead(CROSS_ENTROPY, block_size=4), (labels >= 0).sum()
    assert products_in(head, (hidden, weight, labels)) == 3 * kept
    assert products_in(head, (hidden, weight.detach(), labels)) == 2 * kept
    assert products_in(head.replace(reduction="none"), (hidden, weight, labels)) == 4 * kept


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_close_as_whole_logits(dtype, autocast):
    """Over hundreds of blocks, and with a loss scale that float16 gradients need."""
    exact = [x.detach().to(dtype).double() if x.requires_grad else x for x in tensors(lead=(900,))]

    def gradients(function, dtype):
        inputs = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in exact]
        with torch.autocast("cpu", dtype=half, enabled=autocast and dtype != torch.float64):
            value = function(*inputs)
        return torch.autograd.grad(value * 2**12, [x for x in inputs if x.requires_grad])

    half, (head, whole) = dtype, both_ways(CROSS_ENTROPY, block_size=3)
    dtype = torch.float32 if autocast else half
    results = gradients(head, dtype), gradients(whole, dtype), gradients(whole, torch.float64)
    for ours, theirs, want in zip(*results, strict=True):
        assert ours.dtype == dtype
        assert (ours - want).norm() < 1.25 * (theirs - want).norm()


def test_the_module_follows_its_settings_and_pickles():
    loss = CROSS_ENTROPY.replace(class_weight=torch.linspace(1, 2, CLASSES))
    module = pickle.loads(pickle.dumps(xploss.torch.module(xploss.LinearHead(loss)))).double()
    module.criterion.label_smoothing = 0.2
    assert list(module.state_dict()) == ["criterion.class_weight"]
    assert_close(step(module, tensors()), step(both_ways(module.criterion.loss)[1], tensors()))


def test_export():
    module, inputs = xploss.torch.module(xploss.LinearHead(CROSS_ENTROPY)), tensors()
    exported = torch.export.export(module, tuple(inputs)).module()
    assert_close(step(exported, inputs), step(module, inputs))


needs_the_namesake = pytest.mark.skipif(
    not hasattr(nn, "LinearCrossEntropyLoss"), reason="torch has it from 2.13"
)


@needs_the_namesake
def test_the_drop_in_has_the_signature_of_torch():
    def arguments(cls):
        return [(x.name, x.kind, x.default) for x in inspect.signature(cls).parameters.values()]

    assert arguments(xploss.torch.LinearCrossEntropyLoss) == arguments(nn.LinearCrossEntropyLoss)


@needs_the_namesake
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("batch", "settings"),
    [
        ((9,), {}),
        ((), {"bias": True}),
        ((9,), {"weight": torch.rand(6).double(), "label_smoothing": 0.1, "bias": True}),
        ((9,), {"reduction": "none"}),
        ((9,), {"out_features": (2, 3), "bias": True}),
    ],
)
def test_the_drop_in_gives_what_torch_does(batch, settings, dense):
    theirs = nn.LinearCrossEntropyLoss(4, 6, dtype=torch.float64, **settings)
    ours = xploss.torch.LinearCrossEntropyLoss(4, 6, dtype=torch.float64, **settings)
    ours.load_state_dict(theirs.state_dict())
    ours, further = pickle.loads(pickle.dumps(ours)), settings.get("out_features", ())
    target = torch.randint(6, (*batch, *further))
    target.view(-1)[1:2] = -100
    if dense:
        target = torch.rand(*batch, 6, *further).double().softmax(len(batch))
    inputs = torch.randn(*batch, 4).double().requires_grad_(), target
    assert isinstance(ours, nn.LinearCrossEntropyLoss)
    assert_close(*(step(module, inputs, *module.parameters()) for module in (ours, theirs)))


def test_the_drop_in_compiles():
    module = xploss.torch.LinearCrossEntropyLoss(FEATURES, CLASSES, weight=torch.rand(CLASSES))
    inputs, trained = tensors(dtype="float32")[::2], module.linear.weight
    assert_close(step(compiled(module), inputs, trained), step(module, inputs, trained))


def test_compiled_heads_of_two_classes_with_one_name_stay_apart():
    def compiled(factor):
        class Scaled(xploss.Pointwise):
            def formula(self, xp, pred, target):
                return factor * (pred - target) ** 2

        head = xploss.LinearHead(Scaled())
        return torch.compile(lambda *x: head(*x), backend="aot_eager", fullgraph=True)

    first, second = compiled(1.0), compiled(100.0)
    inputs = torch.ones(8, 1), torch.ones(5, 1), torch.zeros(8, 5)
    assert [f(*inputs).item() for f in (first, second, first)] == pytest.approx([1, 100, 1])


def test_an_assignment_to_a_head_reaches_its_criterion_or_raises():
    head = xploss.torch.LinearHead(xploss.CrossEntropyLoss())
    head.reduction = "none"
    assert head(torch.ones(2, 3), torch.ones(4, 3), torch.tensor([0, 1])).shape == (2,)
    with pytest.raises(AttributeError, match=r"Assign to criterion\.label_smoothing"):
        head.label_smoothing = 0.5


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_detached_statistics_cost_no_further_product(prepare):
    hidden, weight, labels, _ = tensors()
    head = xploss.LinearHead(xploss.CrossEntropyLoss(ignore_index=-100), block_size=4)

    def logged(*inputs):
        found = head.statistics(*inputs, detach=True)
        return 3 * found.value + found.entropy.sum()

    function = prepare(logged)
    got = torch.autograd.grad(function(hidden, weight, labels), (hidden, weight))
    assert_close(got, torch.autograd.grad(3 * head(hidden, weight, labels), (hidden, weight)))
    assert products_in(function, (hidden, weight, labels)) == 3 * (labels != -100).sum()


def test_the_module_of_a_head_with_a_teacher():
    hidden, weight, labels, _ = tensors()
    loss = xploss.LinearHead(
        xploss.CrossEntropyLoss(ignore_index=-100), teacher_loss=xploss.DistillationLoss()
    )
    module, named = xploss.torch.module(loss), {"teacher": -hidden, "teacher_weight": weight}
    module.reduction, module.teacher_criterion.temperature = "sum", 2.0
    want = loss.replace(reduction="sum", temperature=2.0)(hidden, weight, labels, **named)
    assert pickle.loads(pickle.dumps(module))(hidden, weight, labels, **named) == want
