"""Writes docs/gallery.md and docs/api.md from the docstrings: `python -m tools.reference`."""

import inspect
import os
import pkgutil
import re
import sys
from pathlib import Path

import xploss
from tools.pages import paragraph, table

DOCS = Path(__file__).parents[1] / "docs"
HEADER = "<!-- Written by `python -m tools.reference` from the docstrings. Do not edit. -->"

METHODS = {
    "xploss.Loss": "__call__ grad value_and_grad grad_and_hessian hvp sum_and_weight explain "
    "replace domains denominator",
    "xploss.LinearHead": "statistics",
    "xploss.Pointwise": "elementwise",
    "xploss.Pairs": "masked padded losses",
    "xploss.ClassTarget": "expect total",
    "xploss.special.Direction": "along across",
    "xploss.special.Softmax": "at centered of_others",
    "xploss.special.primitive": "rule",
}
API = {
    "Every loss": "Loss Sum LinearHead TokenStatistics use_kernels",
    "Large models in torch": "torch.fuse_head torch.across_ranks torch.AcrossRanks",
    "Adapters": "torch.module torch.LinearHead torch.LinearCrossEntropyLoss jax.function "
    "keras.loss keras.metric sklearn.scorer cupy.kernel_source",
    "Boosting": "boosting.LGBMRegressor boosting.LGBMClassifier boosting.XGBRegressor "
    "boosting.XGBClassifier boosting.lightgbm boosting.xgboost",
    "Writing a loss": "Residual Agreement Pointwise Rowwise Multiclass Pooled ClassTarget "
    "Components AllPairs Pairs Comparison Windowed Moments param option nested Input Domain "
    "testing.check_loss plot",
    "Stable functions for formulas": " ".join(f"special.{x}" for x in xploss.special.__all__),
}


def _arguments(function):
    """Without annotations, or a method's `self`."""
    given = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in given if x.name != "self"]
    return re.sub(r"<[\w.]+ object at \w+>", "…", str(inspect.Signature(bare)))


def _markdown(docstring):
    """The blocks of a docstring with sections such as `Args:`."""
    text, *parts = re.split(r"^([A-Z]\w+):\n", docstring, flags=re.MULTILINE)
    blocks = [
        re.sub(r"\$\$(.*?)\$\$", lambda x: f"$$\n{' '.join(x[1].split())}\n$$", text, flags=re.S)
    ]
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        body = inspect.cleandoc("\n" + body)
        if name == "Examples":
            blocks.append(f"```pycon\n{body}\n```")
        else:
            items = re.sub(r"^(\**\w+):", r"- `\1`:", body, flags=re.MULTILINE)
            label = "" if name == "Args" else f"{name}:\n\n" if items != body else f"{name}: "
            blocks.append(label + items)
    return [block.strip() for block in blocks]


def _entry(heading, call, documented):
    return [heading, f"`{call}`", *_markdown(inspect.getdoc(documented))]


def _families():
    """Each module of losses, and the names of those in it."""
    for found in pkgutil.iter_modules(xploss.losses.__path__):
        module = sys.modules[f"xploss.losses.{found.name}"]
        if hasattr(module, "__all__"):
            yield found.name.replace("_", " ").capitalize(), module


def gallery():
    index = [
        [title, ", ".join(f"[{name}](#{name.lower()})" for name in module.__all__)]
        for title, module in _families()
    ]
    blocks = [
        "# Every loss",
        paragraph(
            "Each entry shows how to call a loss: its settings, and then its inputs. `reduction` "
            "and the other shared arguments are in [Conventions](conventions.md). The site that "
            "`nox -s docs` builds also plots each curve."
        ),
        table(["Family", "Losses"], index),
    ]
    for title, module in _families():
        blocks += [f"## {title}", module.__doc__]
        for name in module.__all__:
            cls = getattr(xploss, name)
            call = f"xploss.{name}{_arguments(cls)}({', '.join(x.name for x in cls.inputs)})"
            blocks += _entry(f"### {name}", call, cls)
    return blocks


def api():
    blocks = ["# API", "The losses themselves have [a page of their own](gallery.md)."]
    for title, names in API.items():
        blocks.append(f"## {title}")
        for name in (f"xploss.{name}" for name in names.split()):
            found = pkgutil.resolve_name(name)
            blocks += _entry(f"### {name}", name + _arguments(found), found)
            for method in METHODS.get(name, "").split():
                function = getattr(found, method)
                call = f"{found.__name__}.{method}"
                blocks += _entry(f"#### {call}", call + _arguments(function), function)
    return blocks


def pages():
    """The text that each page should have."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return {
        DOCS / f"{page.__name__}.md": "\n\n".join([HEADER, *page()]) + "\n"
        for page in (gallery, api)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
