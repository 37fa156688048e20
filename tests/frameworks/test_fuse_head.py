"""A fused layer gives what the plain layer gives, whatever is done with its logits."""

import copy
import io
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import xploss
import xploss.torch
from xploss.torch import fuse_head

CLASSES = 11
torch.manual_seed(0)
HIDDEN, LABELS = torch.randn(3, 6, 8), torch.randint(CLASSES, (3, 6))
LABELS[0, :2] = -100
KEPT, DENSE = LABELS >= 0, torch.randn(3, 6, CLASSES)


@pytest.fixture
def said(caplog):
    """A function that gives what has been logged."""
    caplog.set_level(logging.INFO, "xploss")
    return lambda: "\n".join(x.getMessage() for x in caplog.records if x.name == "xploss")


def layers(**settings):
    torch.manual_seed(0)
    stock = nn.Linear(8, CLASSES)
    return stock, fuse_head(copy.deepcopy(stock), **settings)


def step(layer, objective, wrap=lambda function: function, hidden=HIDDEN):
    hidden = hidden.clone().requires_grad_()
    value = wrap(lambda x: objective(layer(x)))(hidden)
    value.sum().backward()
    return value, hidden.grad, [x.grad for x in layer.parameters()]


def flat(logits, labels=LABELS, **settings):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.flatten(), **settings)


FOCAL = xploss.torch.FocalLoss(ignore_index=-100)
FUSED = {
    "flat": flat,
    "shifted and transposed": lambda x: F.cross_entropy(x[:, :-1].transpose(1, 2), LABELS[:, 1:]),
    "transposed and shifted": lambda x: F.cross_entropy(x.mT[..., :-1], LABELS[:, 1:]),
    "permuted": lambda x: nn.CrossEntropyLoss()(x.permute(1, 2, 0).contiguous(), LABELS.T),
    "masked": lambda x: F.cross_entropy(x[KEPT], LABELS[KEPT]),
    "indexed": lambda x: F.cross_entropy(x[torch.arange(3), -1, :], LABELS[:, -1]),
    "one token": lambda x: F.cross_entropy(x[1, 2], LABELS[1, 2]),
    "scaled": lambda x: flat(2 * x.float() / torch.tensor(3.0)),
    "with a bias": lambda x: flat(x + DENSE[0, :1]),
    "capped": lambda x: flat(torch.tanh(x / 2) * 2),
    "widened": lambda x: flat(x.to(torch.float64).flatten(0, 1)).float(),
    "weighted": lambda x: flat(x, weight=torch.arange(1.0, 12), label_smoothing=0.1),
    "per token": lambda x: flat(x, reduction="none"),
    "dense": lambda x: F.cross_entropy(x.transpose(1, 2), DENSE.softmax(-1).transpose(1, 2)),
    "twice": lambda x: flat(x) + flat(x / 2, reduction="sum"),
    "a module": lambda x: FOCAL(x.transpose(1, 2), LABELS),
    "a sum": lambda x: (xploss.DistillationLoss() + 2 * xploss.CosineLoss())(x, DENSE, where=KEPT),
    "a capped student": lambda x: xploss.DistillationLoss(2)(3 * x.tanh(), DENSE),
    "sum and weight": lambda x: torch.div(*xploss.NLLLoss().sum_and_weight(x, LABELS, where=KEPT)),
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def changed_in_place(x):
    view, scaled = x[:, 1:], x * 2
    x[..., 0] -= 5
    return flat(view, LABELS[:, 1:]) + flat(scaled)


def hooked(x):
    x.register_hook(lambda grad: 3 * grad)
    return flat(x)


def read_without_grad(x):
    with torch.no_grad():
        largest = x[:, -1].max()
    return flat(x) + largest


MADE = {
    "log_softmax": lambda x: F.nll_loss(x.log_softmax(-1).flatten(0, 1), LABELS.flatten()),
    "some classes": lambda x: F.cross_entropy(x[..., 1:].flatten(0, 1), LABELS.flatten() % 10),
    "classes in another order": lambda x: flat(x[..., torch.arange(CLASSES).flip(0)]),
    "softmax over the tokens": lambda x: F.cross_entropy(x, torch.ones(3, CLASSES, dtype=int)),
    "classes mixed with tokens": lambda x: F.cross_entropy(
        x.view(CLASSES, -1), LABELS.new_ones(11)
    ),
    "a negative factor": lambda x: flat(x.tanh() * -2),
    "a term for each token": lambda x: flat(x + DENSE[0]),
    "read within a checkpoint": lambda x: checkpoint(
        lambda y: y.logsumexp(-1), x, use_reentrant=False
    ),
    "two caps": lambda x: flat(x.tanh().tanh()),
    "a cap without a setting": lambda x: xploss.FocalLoss()(x.tanh(), LABELS, where=KEPT),
    "an elementwise loss": lambda x: xploss.MSELoss()(x, DENSE),
    "as a target": lambda x: xploss.DistillationLoss()(DENSE, x),
    "joined": lambda x: flat(torch.cat([x[:1], x[1:]])),
    "a Function": lambda x: flat(Doubled.apply(x[:, :] / 3)),
    "in place": changed_in_place,
    "in place after a Function": lambda x: (
        changed_in_place(Doubled.apply(x)) + flat(Doubled.apply(x).div_(3))
    ),
    "a hook": hooked,
    "read without grad": read_without_grad,
}


@pytest.mark.parametrize("name", [*FUSED, *MADE])
def test_it_is_the_plain_layer(name, said):
    stock, ours = (step(layer, (FUSED | MADE)[name]) for layer in layers())
    assert_close(ours, stock)
    assert ("are made, because" in said(), "are not made" in said()) == (
        name in MADE,
        name in FUSED,
    )


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES, bias=False)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        logits = self.head(self.block(self.embedding(tokens), mask))
        return logits, F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])


def test_a_model_of_ones_own(said):
    ours = copy.deepcopy(stock := GPT())
    fuse_head(ours.head)
    losses = [(model(LABELS % CLASSES)[1], model) for model in (ours, stock)]
    assert_close(*([x, torch.autograd.grad(x, [*model.parameters()])] for x, model in losses))
    assert (
        said() == "fuse_head: CrossEntropyLoss runs as a LinearHead, and the logits are not made."
    )


def test_a_trained_factor_gets_its_gradient(said):
    factors = [torch.tensor(0.7, requires_grad=True) for _ in range(2)]
    for layer, factor in zip(layers(), factors, strict=True):
        flat(layer(HIDDEN) / factor).backward()
    assert_close(factors[1].grad, factors[0].grad)
    assert "are made" not in said()


def test_a_student_and_a_teacher_are_both_fused(said):
    def distil(student, teacher):
        return step(student, lambda x: xploss.JensenShannonLoss()(x, 4 * teacher(-HIDDEN).tanh()))

    stock, ours = map(distil, layers(), layers())
    assert_close(ours, stock)
    assert "are made" not in said()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_from_before_have_no_gradient(mode, said):
    hidden, labels = HIDDEN.repeat(40, 1, 1), LABELS.repeat(40, 1)

    def run(layer):
        with mode():
            old = layer(-hidden)
        old = old.clone()
        assert not flat(old, labels).requires_grad
        return step(layer, lambda x: xploss.DistillationLoss()(x, old), hidden=hidden)

    assert_close(*map(run, layers()))
    assert "are made" not in said()


def test_a_hook_that_would_miss_the_gradient_raises():
    logits = layers()[1](HIDDEN)
    flat(logits)
    with pytest.raises(RuntimeError, match="retain_grad would miss its gradient"):
        logits.retain_grad()


def test_an_index_may_change_afterwards():
    (stock, ours), mask = layers(), KEPT.clone()
    chosen = ours(HIDDEN)[mask]
    mask.copy_(KEPT.flip(0))
    assert_close(chosen, stock(HIDDEN)[KEPT])


def test_native_code_never_gets_an_address():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(layers()[1](HIDDEN))


def test_second_derivatives():
    def curvature(layer):
        (slope,) = torch.autograd.grad(flat(layer(HIDDEN)), layer.weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.bias)

    assert_close(*map(curvature, layers()))


@pytest.mark.parametrize("objective", [flat, lambda x: flat(x.float().log_softmax(-1))])
def test_autocast_is_that_of_the_layers_call(objective):
    def later(layer):
        with torch.autocast("cpu"):
            logits = layer(HIDDEN)
        assert logits.dtype == torch.bfloat16
        value = objective(logits)
        return value, torch.autograd.grad(value, layer.weight)

    assert_close(*map(later, layers()), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("with_loss", [False, True])
def test_checkpointing(reentrant, with_loss):
    hidden, labels = HIDDEN.repeat(40, 1, 1), LABELS.repeat(40, 1)  # more than one block

    def run(layer):
        x = hidden.clone().requires_grad_()
        inner = (lambda x: flat(layer(x), labels)) if with_loss else layer
        found = checkpoint(inner, x, use_reentrant=reentrant)
        (value := found if with_loss else flat(found, labels)).backward()
        return value, x.grad, layer.weight.grad

    assert_close(*map(run, layers()))


@pytest.mark.parametrize("name", ["capped", "shifted and transposed", "a module", "log_softmax"])
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo reads at a graph break
def test_compiled(name, fullgraph, said):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)

    stock, ours = layers()
    assert_close(step(ours, (FUSED | MADE)[name], compiled), step(stock, (FUSED | MADE)[name]))
    assert ("are not made" in said()) == (name in FUSED and not fullgraph)
    assert ("must be one graph" in said()) == fullgraph


def test_transforms_and_exports_get_real_logits():
    stock, ours = layers()
    assert_close(*(torch.func.grad(lambda x, f=f: flat(f(x)))(HIDDEN) for f in (ours, stock)))
    for traced in torch.export.export(ours, (HIDDEN,)).module(), torch.fx.symbolic_trace(ours):
        assert_close(traced(HIDDEN), stock(HIDDEN))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_fused_beyond_one_block(mode, said):
    (stock, ours), hidden, labels = layers(), HIDDEN.repeat(40, 1, 1), LABELS.repeat(40, 1)
    with mode():
        assert type(ours(HIDDEN)) is torch.Tensor
        logits = ours(hidden)
        assert_close(flat(logits, labels), flat(stock(hidden), labels))
    assert "are made" not in said()
    assert_close(logits.numpy(), stock(hidden).numpy(force=True))


def step_through_data(layer):
    layer.weight.data[3] -= layer.weight.grad[3]


@pytest.mark.parametrize(
    "update", [lambda x: torch.optim.AdamW(x.parameters(), fused=True).step(), step_through_data]
)
def test_logits_that_are_first_read_after_a_step_raise(update):
    stock, ours = layers()
    late, early = ours(HIDDEN), ours(HIDDEN)
    early.detach()
    flat(late).backward()
    update(ours)
    assert_close(early, stock(HIDDEN))
    for read in (torch.Tensor.detach, flat):
        with pytest.raises(
            RuntimeError, match="after the layer's weights or its input had changed"
        ):
            read(late)


def test_logits_are_a_tensor_to_whoever_reads_them():
    stock, ours = layers()
    logits, want = ours(HIDDEN), stock(HIDDEN)
    assert (logits.shape, len(logits), logits.requires_grad) == (want.shape, 3, True)
    assert (repr(logits), logits.tolist()) == (repr(want), want.tolist())
    torch.save({"logits": ours(HIDDEN)}, file := io.BytesIO())
    file.seek(0)
    assert_close(torch.load(file)["logits"], want)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_layer_with_hooks_makes_its_logits(kind, said):
    stock, ours = layers()
    getattr(ours, "register_" + kind)(lambda *_: None)
    assert_close(step(ours, flat), step(stock, flat))
    assert "because the layer has hooks" in said()


class Quantised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.round(decimals=1))


class Named(nn.Linear):
    """It keeps the plain `forward`."""


def test_a_layer_with_another_forward_is_left_alone(said):
    assert type(fuse_head(Quantised(8, 3))) is Quantised
    assert "Quantised and no plain nn.Linear" in said()
    with pytest.raises(TypeError, match=r"Pass that nn\.Linear itself"):
        fuse_head(nn.Sequential(nn.Linear(8, 3)))


@pytest.mark.parametrize("kind", [nn.Linear, Named])
def test_copies_and_pickles_are_fused_and_independent(kind, said):
    stock = kind(8, CLASSES)
    ours = fuse_head(fuse_head(copy.deepcopy(stock)))
    stored = pickle.dumps(ours)
    assert b"xploss.torch._" not in stored
    copies = copy.deepcopy(ours), pickle.loads(stored)
    ours.weight.data.zero_()
    for layer in copies:
        assert (repr(layer), [*layer.state_dict()]) == (repr(stock), [*stock.state_dict()])
        assert isinstance(layer, kind)
        assert_close(flat(layer(HIDDEN)), flat(stock(HIDDEN)))
    assert said().count("are not made") == 2


def test_statistics_for_logging(said):
    stock, ours = layers(statistics=True)
    assert_close(step(ours, flat), step(stock, flat))
    logits = stock(HIDDEN).detach()[KEPT]
    want = {
        "accuracy": (logits.argmax(-1) == LABELS[KEPT]).float().mean(),
        "entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
        "tokens": KEPT.sum(),
    }
    assert_close(ours.statistics, want)
    assert "are made" not in said()
    ours(HIDDEN)
    assert ours.statistics == {}
