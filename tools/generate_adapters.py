"""Writes the torch classes and the JAX functions from the loss classes.

They are source and not made at import, so that an IDE and mypy see real signatures and docstrings.
Run `nox -s adapters` after adding a loss or changing its fields or docstring.
"""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from inspect import Parameter
from pathlib import Path
from types import ModuleType

import xploss
from xploss._loss import fields
from xploss._plan.declarations import Parameter as Declared
from xploss.losses import pairs

PACKAGE = Path(__file__).parents[1] / "src" / "xploss"
LOSSES = [getattr(xploss, name) for name in sorted(xploss.losses.__all__ + pairs.__all__)]

# The classes that `torch.nn` has too. For each: its constructor's arguments, less the deprecated
# ones and with a default where that is not the loss's, and its inputs where it has other names.
# tests/test_drop_ins.py holds this against torch itself.
DROP_INS = {
    "BCELoss": ("weight, reduction", ""),
    "BCEWithLogitsLoss": ("weight, reduction, pos_weight", ""),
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


def snake_case(name):
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def annotation(cls, field):
    declared = fields.declarations(cls)[field]
    if isinstance(declared, Declared):
        return "Param | None" if declared.optional else "Param"
    if field == "reduction":
        return "Reduction"
    hint = cls.__dataclass_fields__[field].type
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")


def declaration(name, hint, default):
    return f"{name}: {hint}" + ("" if default is Parameter.empty else f" = {default!r}")


def description(cls):
    """The docstring up to its examples, which are written for NumPy."""
    return inspect.getdoc(cls).partition("\nExamples:")[0].rstrip()


def docstring(text):
    return textwrap.indent(f'r"""{text}\n"""', "    ")


def class_axis_option(cls):
    """The option that torch's convention sets to 1.

    `MultiLabelSoftMarginLoss` has none, because torch's own keeps its labels on the last axis.
    """
    if "class_axis" in fields.declarations(cls):
        return "class_axis"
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
        notes.append("The classes are on axis 1, or on axis 0 of an input without a batch.")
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
    # torch declares `ignore_index` itself, as an integer that cannot be None.
    declared = [(p, field) for p, field in settings if not (peer and field == "ignore_index")]
    lines += [f"    {p.name}: {annotation(cls, field)}" for p, field in declared]
    others = "".join(f"{item}: Array, " for item in inputs[1:])
    given = ", ".join(inputs) + "," * (len(inputs) == 1)
    lines += [
        f"    def __init__(self, {', '.join(arguments)}) -> None:",
        f"        super().__init__({', '.join(f'{p.name}={p.name}' for p, _ in settings)})",
        f"    def forward(self, {inputs[0]}: Tensor, {others}*, {WEIGHTS}) -> Tensor:",
        '        """The value of the loss."""',
        f"        return self._loss_value(({given}), sample_weight, where)",
    ]
    return "\n".join(lines)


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
            "from xploss.typing import Array, Param, Reduction",
            f"__all__ = {[cls.__name__ for cls in LOSSES]}",
            *(torch_class(cls, conventions) for cls in LOSSES),
        ]
    )


def jax_function(cls):
    settings = inspect.signature(cls).parameters.values()
    inputs = [item.name for item in cls.inputs]
    arguments = [f"{name}: Array" for name in inputs] + ["*"]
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
    return {path: tidy(source, path) for path, source in paths.items()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
