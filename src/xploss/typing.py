"""Names for annotating formulas. The array API standard has no static types to check against."""

from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
"""An array of any supported library."""

Namespace: TypeAlias = Any
"""An array API namespace, by convention called `xp`."""

Param: TypeAlias = Any
"""A number or an array when given to a loss; always an array inside a formula."""

Reduction: TypeAlias = Literal["none", "sum", "mean", "batchmean"]
