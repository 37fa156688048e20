"""MkDocs hooks: the home page from the README, the gallery from the losses, and the formulas.

Formulas become MathML when the site is built, so that it needs no script from another host.
"""

import html
import inspect
import io
import re
import sys
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

import xploss

README = Path(__file__).parents[1] / "README.md"
FORMULA = re.compile(r'<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', re.DOTALL)
FUNCTION_NAME = re.compile(r"<mi>(log|exp|cosh|cos|tanh)</mi>")
"""The converter sets these with no space around them."""


def _curve(cls):
    picture = io.BytesIO()
    figure = xploss.plot(cls())
    figure.set_size_inches(9, 2.8)
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _entry(cls, has_curve):
    """A loss's docstring as Markdown."""
    text, *parts = re.split(r"^(\w+):\n", inspect.getdoc(cls), flags=re.MULTILINE)
    sections = {
        name: inspect.cleandoc("\n" + body)
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }
    settings = inspect.signature(cls).parameters.values()
    signature = inspect.Signature(
        [setting.replace(annotation=setting.empty) for setting in settings]
    )
    return "\n\n".join(
        [
            f"### {cls.__name__}",
            f"`xploss.{cls.__name__}{signature}({', '.join(item.name for item in cls.inputs)})`",
            re.sub(r"\$\$(.*?)\$\$", r"$$\n\1\n$$", text, flags=re.DOTALL),
            f"![The curves of {cls.__name__}](gallery/{cls.__name__}.png)" * has_curve,
            re.sub(r"^(\w+):", r"- `\1`:", sections.get("Args", ""), flags=re.MULTILINE),
            f"```pycon\n{sections['Examples']}\n```",
            sections["References"],
        ]
    )


def on_files(files, config):
    pages = {"index.md": README.read_text("utf-8").replace("](docs/", "](")}
    gallery = [(README.parent / "docs" / "gallery.md").read_text("utf-8")]
    families = [
        module
        for name, module in sys.modules.items()
        if re.match(r"xploss\.losses\.[a-z]\w*$", name)
    ]
    families.remove(xploss.losses.linear_head)  # which the API page has
    for family in families:
        gallery += [
            f"## {family.__name__.rpartition('.')[2].replace('_', ' ').capitalize()}",
            family.__doc__,
        ]
        for name in family.__all__:
            has_curve = name in xploss.losses.__all__
            gallery.append(_entry(getattr(xploss, name), has_curve))
            if has_curve:
                pages[f"gallery/{name}.png"] = _curve(getattr(xploss, name))
    files.remove(files.get_file_from_path("gallery.md"))
    for path, content in {**pages, "gallery.md": "\n\n".join(gallery)}.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_content(content, **_):
    def to_mathml(match):
        display = "block" if match[1] == "div" else "inline"
        mathml = convert(html.unescape(match[2]), display=display)
        return FUNCTION_NAME.sub(r'<mo lspace="0.17em" rspace="0.17em">\1</mo>', mathml)

    return FORMULA.sub(to_mathml, content)
