"""The one struct that a kernel takes: its declaration, and the words that fill it."""

from collections.abc import Iterator

from xploss._graph.nodes import Level, NotFusableError
from xploss._kernels.cuda.expressions import STORED_TYPES, identifier
from xploss._kernels.cuda.signature import Access, Signature, row_of, trimmed
from xploss._kernels.geometry import Sweep
from xploss._plan.stage import ITEM_SIZES, POSITION, SCALAR, Shape

# Every member is made of 8-byte words, so the struct has no padding. What changes from call to
# call comes first: the arrays, and then the memory for the blocks' shares of the totals.


def declaration(signature: Signature) -> list[str]:
    """The members of the struct."""
    members = [f"{_type(signature, a)} {identifier(a.name)}_data;" for a in signature.arrays]
    members += [
        "double* shares;",
        "Index blocks, unit_count, row_count, last_row_count, length;",
        f"Point<{signature.unit_rank}> unit_sizes;",
        f"Point<{signature.row_rank}> row_sizes;",
    ]
    ranks = {"unit": signature.unit_rank, "row": signature.row_rank}
    return members + [
        f"Point<{ranks[loops]}> {identifier(access.name)}_{loops}_strides;"
        for access, loops in _strided(signature)
    ]


def changing_format(signature: Signature) -> str:
    """The `struct` format of the words that change from call to call."""
    return "".join("d" if a.storage == SCALAR else "Q" for a in signature.arrays) + "Q"


def fixed_words(signature: Signature, sweep: Sweep, blocks: int) -> Shape:
    """The words after those."""
    units, row = trimmed(sweep.units), row_of(sweep)
    words: Shape = (blocks, units.count, row.count, sweep.last_row_size, sweep.length)
    words += units.sizes + row.sizes
    for access, loops in _strided(signature):
        size = ITEM_SIZES[access.storage]
        strides = (units if loops == "unit" else row).strides[access.name]
        if any(stride % size for stride in strides):
            raise NotFusableError(f"the strides of {access.name} are not whole elements")
        words += tuple(stride // size for stride in strides)
    return words


def _type(signature: Signature, access: Access) -> str:
    if access.storage in (SCALAR, POSITION):
        return "double" if access.storage == SCALAR else "Position"
    written = access.name in signature.schedule.results
    return f"{'' if written else 'const '}{STORED_TYPES[access.storage]}*"


def _strided(signature: Signature) -> Iterator[tuple[Access, str]]:
    """Each array with each kind of loop that it moves along."""
    for access in signature.arrays:
        if access.storage != SCALAR and access.level in (Level.UNIT, Level.ELEMENT):
            yield access, "unit"
            if access.level == Level.ELEMENT:
                yield access, "row"
