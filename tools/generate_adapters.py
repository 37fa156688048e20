"""Writes the torch classes and functions and the JAX functions from the loss classes.

They are source and not made at import, so that an IDE and mypy see real signatures and docstrings.
Run `nox -s adapters` after adding a loss or changing its fields or docstring.
"""

import ast
import inspect
import subprocess
import sys
import textwrap
import typing
from inspect import Parameter
from pathlib import Path
from types import ModuleType

import xploss
from xploss._loss import fields
from xploss._loss.tools import snake_case
from xploss._plan.declarations import Parameter as Declared

PACKAGE = Path(__file__).parents[1] / "src" / "xploss"
NAMES = sorted(xploss.losses.__all__)
LOSSES = [getattr(xploss, name) for name in NAMES]

# The classes that `torch.nn` has too. For each: its constructor's arguments, less the deprecated
# ones and with a default where that is not the loss's, and its inputs where it has other names.
# tests/frameworks/test_drop_ins.py holds this against torch itself.
DROP_INS = {
    "BCELoss": ("weight, reduction", ""),
    "BCEWithLogitsLoss": ("weight, reduction, pos_weight", ""),
    "CTCLoss": ("blank, reduction, zero_infinity", ""),
    "CosineEmbeddingLoss": ("margin, reduction", "input1, input2, target"),
    "CrossEntropyLoss": ("weight, ignore_index=-100, reduction, label_smoothing", ""),
    "GaussianNLLLoss": ("*, full, eps, reduction", ""),
    "HingeEmbeddingLoss": ("margin, reduction", ""),
    "HuberLoss": ("reduction, delta", ""),
    "KLDivLoss": ("reduction='mean', log_target", ""),
    "L1Loss": ("reduction", ""),
    "MSELoss": ("reduction", ""),
    "MarginRankingLoss": ("margin, reduction", "input1, input2, target"),
    "MultiLabelSoftMarginLoss": ("weight, reduction", ""),
    "MultiMarginLoss": ("p, margin, weight, reduction", ""),
    "NLLLoss": ("weight, ignore_index=-100, reduction", ""),
    "PoissonNLLLoss": ("log_input, full, eps, reduction", "log_input, target"),
    "SmoothL1Loss": ("reduction, beta", ""),
    "SoftMarginLoss": ("reduction", ""),
    "TripletMarginLoss": ("margin, p, eps, swap, reduction", ""),
}
# Their functions in `torch.nn.functional`: the name, and the arguments after the inputs. Any other
# function has its class's name in snake case, and its module's arguments.
OLD = "size_average, reduce, reduction"
FUNCTIONS = {
    "BCELoss": ("binary_cross_entropy", f"weight, {OLD}"),
    "BCEWithLogitsLoss": ("binary_cross_entropy_with_logits", f"weight, {OLD}, pos_weight"),
    "CosineEmbeddingLoss": ("cosine_embedding_loss", f"margin, {OLD}"),
    "CrossEntropyLoss": (
        "cross_entropy",
        "weight, size_average, ignore_index, reduce, reduction, label_smoothing",
    ),
    "GaussianNLLLoss": ("gaussian_nll_loss", "full, eps, reduction"),
    "HingeEmbeddingLoss": ("hinge_embedding_loss", f"margin, {OLD}"),
    "HuberLoss": ("huber_loss", "reduction, delta, weight"),
    "KLDivLoss": ("kl_div", f"{OLD}, log_target"),
    "L1Loss": ("l1_loss", f"{OLD}, weight"),
    "MSELoss": ("mse_loss", f"{OLD}, weight"),
    "MarginRankingLoss": ("margin_ranking_loss", f"margin, {OLD}"),
    "MultiLabelSoftMarginLoss": ("multilabel_soft_margin_loss", f"weight, {OLD}"),
    "MultiMarginLoss": ("multi_margin_loss", f"p, margin, weight, {OLD}"),
    "NLLLoss": ("nll_loss", "weight, size_average, ignore_index, reduce, reduction"),
    "PoissonNLLLoss": ("poisson_nll_loss", "log_input, full, size_average, eps, reduce, reduction"),
    "SmoothL1Loss": ("smooth_l1_loss", f"{OLD}, beta"),
    "SoftMarginLoss": ("soft_margin_loss", OLD),
    "TripletMarginLoss": ("triplet_margin_loss", f"margin, p, eps, swap, {OLD}"),
}
# highFIS decides on one-hot targets by whether its criterion is an nn.MSELoss.
TORCH_BASES = {"SumSquaredErrorLoss": "MSELoss", "HalfSumSquaredErrorLoss": "MSELoss"}
TORCH_BUFFERS = ("weight", "pos_weight")

HEADER = '"""Written by tools/generate_adapters.py from the loss classes. Do not edit."""\n\n'
WEIGHTS = "sample_weight: Array | None = None, where: Array | None = None"


def load_conventions():
    """Loaded by path, because importing `xploss.torch` would need the file that this writes."""
    module = ModuleType(__name__)
    exec((PACKAGE / "torch" / "_conventions.py").read_text(encoding="utf-8"), vars(module))
    return module


def annotation(cls, field):
    declared = fields.declarations(cls)[field]
    if isinstance(declared, Declared):
        return "Param | None" if declared.optional else "Param"
    if field == "reduction":
        return "Reduction"
    hint = cls.__dataclass_fields__[field].type
    options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    names = (x.__name__ if isinstance(x, type) else str(x).replace("typing.", "") for x in options)
    return " | ".join(names)


def declaration(name, hint, default):
    module = "losses." * isinstance(default, xploss.Loss)
    return f"{name}: {hint}" + ("" if default is Parameter.empty else f" = {module}{default!r}")


def description(cls):
    """The docstring up to its examples, which are written for NumPy."""
    return inspect.getdoc(cls).partition("\nExamples:")[0].rstrip()


def docstring(text):
    return textwrap.indent(f'r"""{text}\n"""', "    ")


def class_axis_option(cls):
    """The option that torch's convention sets to 1.

    `MultiLabelSoftMarginLoss` has none, because torch's own keeps its labels on the last axis.
    """
    for name in {"class_axis", "channel_axis"} & fields.declarations(cls).keys():
        return name
    return "axis" if issubclass(cls, xploss.Multiclass) else None


def torch_settings(cls, peer):
    """Each argument of the module's constructor, with its field in the loss."""
    own = dict(inspect.signature(cls).parameters)
    settings, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for argument in peer[0].split(", ") if peer else ():
        if argument == "*":
            kind = Parameter.KEYWORD_ONLY
            continue
        name, _, default = argument.partition("=")
        field = "class_weight" if name == "weight" and name not in own else name
        ours = own.pop(field)
        default = ast.literal_eval(default) if default else ours.default
        settings.append((Parameter(name, kind, default=default), field))
    for field, ours in own.items():
        if field == class_axis_option(cls):
            ours = ours.replace(default=1)
        settings.append((ours.replace(kind=Parameter.KEYWORD_ONLY) if peer else ours, field))
    return settings


def torch_class(public, conventions):
    name = public.__name__
    cls = getattr(conventions, name, public)
    peer = DROP_INS.get(name)
    base = name if peer else TORCH_BASES.get(name)
    settings = torch_settings(cls, peer)
    buffers = {p.name: field for p, field in settings if peer and p.name in TORCH_BUFFERS}

    arguments = [declaration(p.name, annotation(cls, field), p.default) for p, field in settings]
    positional = sum(p.kind != Parameter.KEYWORD_ONLY for p, _ in settings)
    if positional < len(arguments):
        arguments.insert(positional, "*")
    inputs = ["input" if item.name == "pred" else item.name for item in cls.inputs]
    if peer and peer[1]:
        inputs = peer[1].split(", ")

    text = description(public)
    notes = [f"A drop-in for `torch.nn.{name}`, with its arguments and defaults."] if peer else []
    reduction = next(p.default for p, field in settings if field == "reduction")
    if reduction != cls.reduction:
        notes.append(f'This class therefore has the default reduction `"{reduction}"` instead.')
    if buffers.get("weight") == "class_weight":
        text = text.replace("class_weight", "weight")
    if cls is not public:
        notes.append(cls.__doc__)
    if axis := class_axis_option(cls):
        notes.append(
            "The channels are on axis 1."
            if axis == "channel_axis"
            else "The classes are on axis 1, or on axis 0 of an input without a batch."
        )
    if notes:
        head, marker, rest = text.partition("\nArgs:")
        text = head.rstrip() + "\n\n" + "\n".join(notes) + ("\n" + marker + rest if marker else "")

    lines = [
        f"class {name}(_Module{f', nn.{base}' if base else ''}):",
        docstring(text),
        "",
        f"    _loss_class = {'losses' if cls is public else '_conventions'}.{name}",
        f"    _torch_buffers = MappingProxyType({buffers})" if buffers else "",
        f"    _class_axis_option = {axis!r}" if axis else "",
    ]
    lines = [*lines[:3], *filter(None, lines[3:]), ""]
    # torch declares these itself, with narrower types.
    narrower = ("ignore_index", "full") if peer else ()
    declared = [(p, field) for p, field in settings if field not in narrower]
    lines += [f"    {p.name}: {annotation(cls, field)}" for p, field in declared]
    others = "".join(f"{item}, " for item in declared_inputs(cls, inputs)[1:])
    given = f"({', '.join(inputs)}{',' * (len(inputs) == 1)})"
    lines += [
        f"    def __init__(self, {', '.join(arguments)}) -> None:",
        f"        super().__init__({', '.join(f'{p.name}={p.name}' for p, _ in settings)})",
        f"    def forward(self, {inputs[0]}: Tensor, {others}*, {WEIGHTS}) -> Tensor:",
        '        """The value of the loss."""',
        f"        return self._loss_value({given}, sample_weight, where)",
    ]
    return "\n".join(lines)


def declared_inputs(cls, names):
    pairs = zip(names, cls.inputs, strict=True)
    return [f"{name}: Array{' | None = None' * item.optional}" for name, item in pairs]


def torch_source():
    conventions = load_conventions()
    return "\n".join(
        [
            HEADER + "from types import MappingProxyType",
            "from typing import Literal",
            "from torch import Tensor, nn",
            "from xploss import losses",
            "from xploss.torch import _conventions",
            "from xploss.torch._module import _Module",
            "from xploss._loss.loss import Loss",
            "from xploss.typing import Array, Param, Reduction",
            f"__all__ = {[cls.__name__ for cls in LOSSES]}",
            *(torch_class(cls, conventions) for cls in LOSSES),
        ]
    )


def function_name(name):
    return FUNCTIONS[name][0] if name in FUNCTIONS else snake_case(name)


def torch_function(public, conventions):
    name = public.__name__
    cls, peer = getattr(conventions, name, public), DROP_INS.get(name)
    settings = {p.name: (p, field) for p, field in torch_settings(cls, peer)}
    declared = {
        key: declaration(key, annotation(cls, field), p.default)
        for key, (p, field) in settings.items()
    }
    values = {field: key for key, (_, field) in settings.items()}
    positional = [key for key, (p, _) in settings.items() if peer and p.kind != p.KEYWORD_ONLY]
    positional = FUNCTIONS[name][1].split(", ") if name in FUNCTIONS else positional
    inputs = ["input" if item.name == "pred" else item.name for item in cls.inputs]
    if peer and peer[1] and not settings.keys() & set(peer[1].split(", ")):
        inputs = peer[1].split(", ")

    weight = "sample_weight"
    if "reduce" in positional:
        declared |= {key: f"{key}: bool | None = None" for key in ("size_average", "reduce")}
        values["reduction"] = "reduction_of(size_average, reduce, reduction)"
    if "weight" in positional and "weight" not in declared:
        declared["weight"] = "weight: Param | None = None"
        if name == "HuberLoss":  # whose weight alone stays out of the mean's denominator
            values["weight"] = "weight"
        else:
            weight = "both_weights(weight, sample_weight)"

    arguments = [f"{inputs[0]}: Tensor", *declared_inputs(cls, inputs)[1:]]
    arguments += [*map(declared.pop, positional), "*", *declared.values(), WEIGHTS]
    keywords = ", ".join(f"{field}={value}" for field, value in values.items())
    text = f"{description(public).splitlines()[0]}\n\nSee `xploss.torch.{name}`."
    if peer:
        text += f"\nA drop-in for `torch.nn.functional.{function_name(name)}`."
    given = ", ".join(inputs) + "," * (len(inputs) == 1)
    return "\n".join(
        [
            f"def {function_name(name)}({', '.join(arguments)}) -> Tensor:",
            docstring(text),
            f"    return evaluate({name!r}, ({given}), {weight}, where, {keywords})",
        ]
    )


def functional_source():
    conventions = load_conventions()
    names = [function_name(cls.__name__) for cls in LOSSES]
    return "\n".join(
        [
            HEADER.replace('"""', '"""Every loss as a function of tensors.\n\n', 1),
            "from typing import Literal",
            "from torch import Tensor",
            "from xploss import losses",
            "from xploss.torch._function import both_weights, evaluate, reduction_of",
            "from xploss.torch._head import linear_cross_entropy",
            "from xploss._former_names import resolve_former_names",
            "from xploss._loss.loss import Loss",
            "from xploss.typing import Array, Param, Reduction",
            f"__all__ = {[*names, 'linear_cross_entropy']}",
            *(torch_function(cls, conventions) for cls in LOSSES),
            "resolve_former_names(globals())",
        ]
    )


def jax_function(cls):
    settings = inspect.signature(cls).parameters.values()
    inputs = [item.name for item in cls.inputs]
    arguments = [*declared_inputs(cls, inputs), "*"]
    arguments += [declaration(p.name, annotation(cls, p.name), p.default) for p in settings]
    keywords = ", ".join(f"{p.name}={p.name}" for p in settings)
    weights = "sample_weight=sample_weight, where=where"
    return "\n".join(
        [
            f"def {snake_case(cls.__name__)}({', '.join(arguments)}, {WEIGHTS}) -> jax.Array:",
            docstring(description(cls)),
            f"    loss = losses.{cls.__name__}({keywords})",
            f"    return evaluate(loss, {', '.join(inputs)}, {weights})",
        ]
    )


def jax_source():
    return "\n".join(
        [
            HEADER + "from typing import Literal",
            "import jax",
            "from xploss import losses",
            "from xploss.jax._function import evaluate",
            "from xploss._loss.loss import Loss",
            "from xploss.typing import Array, Param, Reduction",
            f"__all__ = {[snake_case(cls.__name__) for cls in LOSSES]}",
            *map(jax_function, LOSSES),
        ]
    )


def tidy(source, path):
    """Sorts the imports, drops the unused ones, and formats."""
    for command in (["check", "--fix-only", "--select=I,F401,RUF022"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", f"--stdin-filename={path}"]
        source = subprocess.check_output(ruff, input=source, encoding="utf-8")
    return source


def generated_files():
    """The text that each generated file should have."""
    sources = {"torch": torch_source(), "jax": jax_source()}
    paths = {PACKAGE / package / "_generated.py": source for package, source in sources.items()}
    paths[PACKAGE / "torch" / "functional.py"] = functional_source()
    return {path: tidy(source, path) for path, source in paths.items()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
