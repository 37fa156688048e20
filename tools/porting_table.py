"""Writes docs/porting.md from the rows in tests/porting, each of which is also a test.

Run it from the repository's root, as `python -m tools.porting_table`.
"""

import textwrap
from pathlib import Path

from tests.porting import PEERS
from tests.porting.table import BY_ROW, ELEMENTWISE, SEQUENCES
from tools.pages import paragraph, table

PAGE = Path(__file__).parents[1] / "docs" / "porting.md"

INTRO = textwrap.dedent("""\
    <!-- Written by `python -m tools.porting_table` from tests/porting. Do not edit. -->

    # Porting from other libraries

    For each loss of another library, the xploss call that gives the same number.
    `tests/integrations/test_porting.py` runs both sides of every row. The rows of a
    section that is marked **not run** come from reading that library's source.

    xploss takes the prediction first, and returns the mean by default. Keras and scikit-learn pass
    the target first, so give them a loss only through [its adapter](keras-and-scikit-learn.md).

    The arrays below have shape `(N, C)`, or `(N,)` if they hold one value per sample.
    Any other name is a setting of your choice.""")


def section(peer):
    run = peer.namespace is not None
    rows = [(f"`{row.theirs}`", f"`{row.ours}`", row.note) for row in peer.rows]
    return [
        f"## {peer.name}" + ("" if run else " (not run)"),
        paragraph(peer.intro),
        table((peer.name, "xploss", "Note"), rows),
        paragraph("xploss lacks " + ", ".join(f"`{name}`" for name in peer.lacking) + "."),
    ]


def page():
    names = [(f"`{name}`", meaning) for name, meaning in (ELEMENTWISE | BY_ROW | SEQUENCES).items()]
    parts = [INTRO, table(("Array", "Holds"), names)]
    return "\n\n".join(parts + [part for peer in PEERS for part in section(peer)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
