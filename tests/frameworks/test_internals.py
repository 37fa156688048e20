"""A framework's private names stay in `_internals`. `tests/processes` takes each of them away."""

import ast
import re
from pathlib import Path

import pytest

import xploss

SOURCE = Path(xploss.__file__).parent
PRIVATE = re.compile(
    r"(torch|forward_ad|jax|keras|cupy)(\.\w+)*\.(_[^_]|src\b|interpreters|extend)"
)


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        yield from filter(PRIVATE.match, names)
    yield from re.findall(r'"(_dynamo_\w+)"', source)


@pytest.mark.parametrize(
    "source",
    ["torch._C.x()", "from torch.nn import _x", "import jax._src", "from keras.src import x"],
)
def test_a_private_name_is_recognised(source):
    assert list(private_names(source))


def test_no_other_module_has_one():
    paths = [path for path in SOURCE.rglob("*.py") if path.parent.name != "_internals"]
    assert [name for path in paths for name in private_names(path.read_text("utf-8"))] == []
