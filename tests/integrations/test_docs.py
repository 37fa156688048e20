"""Runs the examples in the docstrings, the README and the docs."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import xploss
import xploss.jax
import xploss.torch
from tools import reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

DOCUMENTED = {
    f"{module.__name__}.{name}": inspect.cleandoc(getattr(module, name).__doc__ or "")
    for module in (xploss, xploss.torch, xploss.jax)
    for name in module.__all__
}


@pytest.mark.parametrize("name", [name for name, text in DOCUMENTED.items() if ">>>" in text])
def test_docstring_example(name):
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name], {"xploss": xploss}, name, None, 0)
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    assert doctest.DocTestRunner(optionflags=flags).run(test).failed == 0


@pytest.mark.parametrize("name", xploss.losses.__all__)
def test_loss_docstring_is_complete(name):
    text = DOCUMENTED[f"xploss.{name}"]
    assert all(part in text for part in ("$$", "Use it", ">>>", "References:"))
    own_fields = set(inspect.signature(getattr(xploss, name)).parameters) - {"reduction"}
    assert {field for field in own_fields if f"\n    {field}: " not in text} == set()


def test_the_reference_pages_follow_the_docstrings():
    for path, text in reference.pages().items():
        assert path.read_text("utf-8") == text, "Run `nox -s adapters`."


def test_the_gallery_has_every_setting_of_every_loss():
    entries = dict(
        re.findall(r"^### (\w+)\n\n(.*)", (ROOT / "docs/gallery.md").read_text("utf-8"), re.M)
    )
    for name in (name for name in xploss.__all__ if name.endswith("Loss") and name != "Loss"):
        assert all(x in entries[name] for x in inspect.signature(getattr(xploss, name)).parameters)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if PYTHON_BLOCK.search(page.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_page_examples(page, tmp_path, monkeypatch):
    """The Python blocks of a page are one program. A block that needs a GPU is marked `py`."""
    monkeypatch.chdir(tmp_path)
    program = "\n".join(PYTHON_BLOCK.findall(page.read_text("utf-8")))
    exec(compile(program, page.name, "exec"), {"__name__": __name__})
