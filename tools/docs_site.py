"""MkDocs hooks: the home page from the README, the gallery's curves, and the formulas.

Formulas become MathML when the site is built, so that it needs no script from another host.
"""

import html
import io
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

import xploss
from xploss._loss.tools import has_plain_inputs

README = Path(__file__).parents[1] / "README.md"
FORMULA = re.compile(r'<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', re.DOTALL)
FUNCTION_NAME = re.compile(r"<mi>(log|exp|cosh|cos|tanh)</mi>")
"""The converter sets these with no space around them."""

LOSSES = {name: getattr(xploss, name)() for name in xploss.losses.__all__}
PLOTTED = [name for name, loss in LOSSES.items() if has_plain_inputs(loss)]


def _curve(cls):
    picture = io.BytesIO()
    figure = xploss.plot(cls())
    figure.set_size_inches(9, 2.8)
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def on_files(files, config):
    pages = {"index.md": README.read_text("utf-8").replace("](docs/", "](")}
    pages |= {f"gallery/{name}.png": _curve(getattr(xploss, name)) for name in PLOTTED}
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown, page, **_):
    def with_curve(entry):
        name = entry[1]
        curve = f"![The curves of {name}](gallery/{name}.png)\n\n"
        return entry[0] + curve * (name in PLOTTED)

    if page.file.src_uri != "gallery.md":
        return markdown
    return re.sub(r"^### (\w+)\n.*?(?=^```pycon)", with_curve, markdown, flags=re.M | re.S)


def on_page_content(content, **_):
    def to_mathml(match):
        display = "block" if match[1] == "div" else "inline"
        mathml = convert(html.unescape(match[2]), display=display)
        return FUNCTION_NAME.sub(r'<mo lspace="0.17em" rspace="0.17em">\1</mo>', mathml)

    return FORMULA.sub(to_mathml, content)
