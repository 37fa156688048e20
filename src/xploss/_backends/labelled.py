"""Containers that label their axes: those of pandas, polars, pyarrow and xarray.

They are recognised by their attributes, so that none of those libraries is imported.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xploss._backends.host import as_numpy, in_same_order
from xploss._plan import FRAMES, Input, Operands, Shape, Spec, described
from xploss._plan.declarations import Domain
from xploss._plan.layout import Layout, label_axes, spanned_axes

_Axis = tuple[str, Any]
"""An axis's labels: the library's word for them, and then a pandas index, a list or None."""

_sources: dict[int, Any] = {}
"""The container that each parameter's plain array was made from, by the `id` of that array."""


def is_labelled(kind: type) -> bool:
    return hasattr(kind, "__array__") and (
        hasattr(kind, "dims") or hasattr(kind, "iloc") or hasattr(kind, "columns")
    )


def has_dims(x: Any) -> bool:
    """Whether it is one of xarray's. An instance would offer its columns as attributes too."""
    return hasattr(type(x), "dims")


def is_lazy(x: Any) -> bool:
    """Whether it is one of xarray's, on a Dask array."""
    return has_dims(x) and hasattr(_data(x), "dask")


def _data(x: Any) -> Any:
    if hasattr(type(x), "data_vars"):
        raise TypeError("A loss takes a DataArray, and not a Dataset. Give one of its variables.")
    return x.data


def source_of(x: Any) -> Any:
    """The labelled container that `x` is or stands for, or None."""
    return x if is_labelled(type(x)) else _sources.get(id(x))


def keep_labels(numbers: np.ndarray, value: Any, label: str, *, per_class: bool) -> None:
    """Records that `numbers`, a loss's copy of a parameter, stands for a labelled `value`."""
    if (source := source_of(value)) is None:
        return
    if per_class:
        _check_classes(label, *axes_of(source)[0])
    _sources[id(numbers)] = copy.deepcopy(source)
    weakref.finalize(numbers, _sources.pop, id(numbers))


def axes_of(x: Any) -> list[_Axis]:
    """The labels of each axis of a labelled container."""
    kind = type(x)
    if has_dims(x):
        return [(f"{dim!r} coordinate", getattr(x, "indexes", {}).get(dim)) for dim in x.dims]
    if hasattr(kind, "equals") and hasattr(kind, "iloc"):
        return list(zip(("index", "column"), x.axes, strict=False))
    columns = x.column_names if hasattr(kind, "column_names") else x.columns
    return [("index", None), ("column", list(columns))]


def converted(
    spec: Spec,
    operands: Operands,
    convert: Callable[[Any, str], Any],
    narrows: Callable[[Any], bool] | None = None,
) -> Operands:
    """The `paired` operands, with `convert(x, label)` in place of each but a Python float.

    `narrows(x)` says whether that leaves only 32 bits, which must make no ties in ordinal inputs.
    """
    operands = paired(spec, operands)
    if narrows is not None:
        pairs = zip(spec.inputs, operands, strict=False)
        given = {a.name: x for a, x in pairs if a.ordinal and a.domain is Domain.REAL}
        given = {name: x for name, x in given.items() if x is not None}
        if given and all(map(narrows, given.values())):
            arrays = in_same_order([as_numpy(x, f"{spec.name}: {k}") for k, x in given.items()])
            operands = spec.replacing(operands, dict(zip(given, arrays, strict=True)))
    return tuple(
        x if x is None or type(x) is float else convert(x, f"{spec.name}: {name}")
        for name, x in zip(spec.operand_names, operands, strict=True)
    )


def paired(spec: Spec, operands: Operands) -> Operands:
    """The operands, arranged so that elements at the same position belong together.

    It raises if their labels show that they do not. A backend then converts the operands.
    """
    if not any(map(is_labelled, map(type, operands))):
        return operands
    # Only once a Dask dataframe has been computed is its index known.
    given = {
        name: x.compute() if is_labelled(type(x)) and hasattr(type(x), "npartitions") else x
        for name, x in spec.named(operands).items()
    }
    for item in spec.inputs:
        if (found := component_order(spec, item, given.get(item.name))) is not None:
            given[item.name] = _reordered(given[item.name], *found)
    sources = {name: found for name, x in given.items() if (found := source_of(x)) is not None}
    first, takes_labels = spec.input_names[0], any(item.classes for item in spec.inputs)
    for (a, ours), (b, theirs) in itertools.combinations(sources.items(), 2):
        if has_dims(ours) and has_dims(theirs):
            _check_coordinates(f"{spec.name}: {a} and {b}", ours, theirs)
    given |= {name: x.data for name, x in given.items() if is_lazy(x)}
    if not spec.has_plan:
        _check_samples(spec, sources)
        sources = {}
    if len(sources) < 2 and not (first in sources and takes_labels):
        return tuple(map(given.get, spec.operand_names))
    arrays = {
        name: as_numpy(x, f"{spec.name}: {name}")
        if is_labelled(type(x)) or not (type(x) is float or hasattr(x, "shape"))
        else x
        for name, x in given.items()
    }
    dims = {name: tuple(x.dims) for name, x in sources.items() if has_dims(x)}
    placed = _place_by_name(spec, dims, arrays) if len(dims) > 1 else {}

    layout = Layout(spec.template, {name: described(x) for name, x in arrays.items()})
    axes = layout.axes | (placed if FRAMES in spec.template._extra_arguments else {})
    for name, own in placed.items():
        if not set(own) <= set(axes[name]):
            raise ValueError(
                f"{spec.name}: {name} has the dimensions {dims[name]}, but must run along the axes "
                f"{axes[name]} of {first}. Check the loss's axis."
            )
    along = {
        name: dict(zip(placed.get(name, axes[name]), axes_of(x), strict=True))
        for name, x in sources.items()
    }
    if layout.labels and first in sources:
        _check_classes(f"{spec.name}: {first}", *along[first][layout.class_axis])
    for pair in itertools.combinations(along, 2):
        if not dims.keys() >= {*pair}:
            _check_order(f"{spec.name}: {' and '.join(pair)}", *map(along.__getitem__, pair))
    return tuple(map(arrays.get, spec.operand_names))


def component_order(spec: Spec, item: Input, x: Any) -> tuple[int, list[int]] | None:
    """If an input's labels name its components in another order: their axis, and each's place."""
    if not item.components or not is_labelled(type(x)):
        return None
    axes, rank = axes_of(x), len(x.shape)
    axis = next((i for i, (_, a) in enumerate(axes) if _names_any(a, item.components)), None)
    if axis is None or (labels := [*axes[axis][1]]) == [*item.components]:
        return None
    if sorted(map(str, labels)) == sorted(item.components):
        return axis % rank, [labels.index(name) for name in item.components]
    if any(a != b and a in item.components for a, b in zip(labels, item.components, strict=False)):
        raise ValueError(
            f"{spec.name}: {item.name} has the labels {labels}, but its components are "
            f"{list(item.components)}. Name them all so, or convert it with np.asarray."
        )
    return None


def _names_any(labels: Any, names: Sequence[str]) -> bool:
    return labels is not None and len(labels) == len(names) and not {*names}.isdisjoint(labels)


def _reordered(x: Any, axis: int, places: list[int]) -> Any:
    if has_dims(x):
        return x.isel({x.dims[axis]: places})
    if hasattr(type(x), "iloc"):
        return x.take(places, axis=axis)
    return x.select([axes_of(x)[axis][1][place] for place in places])


def _check_coordinates(names: str, ours: Any, theirs: Any) -> None:
    """Raises unless the coordinates that both have are equal, floats to float32's rounding."""
    shared = getattr(ours, "coords", {}).keys() & getattr(theirs, "coords", {}).keys()
    for name in sorted(shared, key=str):
        a, b = ours.coords[name].variable, theirs.coords[name].variable
        if not a.ndim or {*a.dims} != {*b.dims} or is_lazy(a) or is_lazy(b):
            continue
        b = b.transpose(*a.dims)
        if a.shape == b.shape and "f" in (kinds := a.dtype.kind + b.dtype.kind):
            if {*kinds} <= {*"fiu"} and _are_close(a.values, b.values):
                continue
        elif a.equals(b):
            continue
        raise ValueError(
            f"{names} differ in their coordinate {name!r}. Align them, as with xarray.align, "
            "sortby or interp_like, or pass .values to pair them by position."
        )


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Within the rounding of the largest to float32, but never as far as half a step."""
    sizes = np.abs(np.nan_to_num(a.astype(float)))
    steps = np.abs(np.diff(a.astype(float))) if a.ndim == 1 else np.empty(0)
    limit = min(2.0**-22 * sizes.max(initial=0), steps[steps > 0].min(initial=np.inf) / 2)
    return np.allclose(a, b, rtol=0, atol=0.999 * limit, equal_nan=True)


def check_rows(owner: str, arrays: Mapping[str, Any]) -> None:
    """Raises if containers that are paired row by row have the same rows in different orders."""
    indexed = {k: {0: axes_of(x)[0]} for k, x in arrays.items() if is_labelled(type(x))}
    for pair in itertools.combinations(indexed, 2):
        _check_order(f"{owner}: {' and '.join(pair)}", *map(indexed.__getitem__, pair))


def _check_samples(spec: Spec, sources: Mapping[str, Any]) -> None:
    """Raises if the operands of a loss of a matrix product have their samples in different orders.

    Those operands share only their first axis.
    """
    of_classes = [item.name for item in spec.inputs if item.axes[:1] == ("classes",)]
    of_samples = [name for name in sources if name not in (*of_classes, *spec.parameters)]
    for pair in itertools.combinations(of_samples, 2):
        names, (a, b) = f"{spec.name}: {' and '.join(pair)}", map(sources.__getitem__, pair)
        ours, theirs = (getattr(type(x), "dims", None) and x.dims for x in (a, b))
        if ours and theirs and any(ours.index(x) != theirs.index(x) for x in {*ours} & {*theirs}):
            raise ValueError(f"{names} have the dimensions {ours} and {theirs}. Transpose one.")
        if not (ours and theirs and ours[0] == theirs[0]):
            _check_order(names, *(dict(enumerate(axes_of(x)[:1])) for x in (a, b)))


def _usual_axes(spec: Spec, name: str, rank: int) -> Shape:
    """The axes of the prediction along which an operand runs, if it does not have them all."""
    declared = next((item for item in spec.inputs if item.name == name and item.classes), None)
    if declared:
        return label_axes(spec.template, declared, rank)[0]
    return spanned_axes(spec.template, spec.spans[name], rank)


def _place_by_name(
    spec: Spec, dims: Mapping[str, tuple[Any, ...]], arrays: dict[str, Any]
) -> dict[str, Shape]:
    """Transposes and pads `arrays`. Returns the axis of the prediction for each dimension."""
    loss, first = spec.template, spec.input_names[0]
    rank = len(arrays[first].shape) if hasattr(arrays[first], "shape") else 0
    # If the prediction has no named dimensions, the operand with the most of them sets the order.
    others = [name for name in dims if name not in spec.parameters]
    if not others:  # parameters alone say nothing of the prediction's dimensions
        return {}
    lead = first if first in dims else max(others, key=lambda name: len(dims[name]))
    spanned = tuple(range(rank)) if len(dims[lead]) == rank else _usual_axes(spec, lead, rank)
    axis_of = dict(zip(dims[lead], spanned, strict=False))

    placed = {}
    for name, own in dims.items():
        if not set(own) <= axis_of.keys():
            raise ValueError(
                f"{spec.name}: {lead} has the dimensions {dims[lead]} but {name} has {own}. They "
                "are matched by name, so rename them, or pass .values to pair them by position."
            )
        placed[name] = axes = tuple(axis_of[dim] for dim in own)
        spanned = _usual_axes(spec, name, rank)
        if name in spec.input_names:  # its gradient is to have no more axes than it needs
            broadcasts = loss.inputs[spec.input_names.index(name)].broadcasts
            spanned = tuple(axis for axis in spanned if broadcasts and axis < max(axes, default=0))
        elif not set(axes) <= set(spanned):
            spanned = tuple(range(rank))
        lacking = [index for index, axis in enumerate(spanned) if axis not in axes]
        arrays[name] = np.expand_dims(arrays[name].transpose(np.argsort(axes).tolist()), lacking)
    return placed


def _check_classes(owner: str, kind: str, labels: Any) -> None:
    """Raises if an axis of classes is labelled 0, 1, 2 and so on, but in another order.

    Class labels are positions along that axis, so they assume the sorted order.
    """
    if labels is not None and _is_reordered(labels, list(range(len(labels)))):
        raise ValueError(
            f"{owner} has the classes for its {kind} labels, but in another order, and would be "
            "read by position. Sort it by them, or convert it with np.asarray to read it as it is."
        )


def _check_order(names: str, ours: Mapping[int, _Axis], theirs: Mapping[int, _Axis]) -> None:
    """Raises if two operands have the same labels in another order, or on different axes.

    `ours` and `theirs` each hold one operand's labels, by the axis of the prediction that they run
    along.
    """
    for axis in ours.keys() & theirs.keys():
        (kind, a), (_, b) = ours[axis], theirs[axis]
        if _is_reordered(a, b):
            raise ValueError(
                f"{names} have the same {kind} labels in another order, and would be paired by "
                "position. Reindex one like the other to pair them by label, or convert one with "
                "np.asarray to pair them as they are."
            )
        if _are_shifted(a, b):
            raise ValueError(
                f"{names} share some {kind} labels, but at different positions, and would be "
                "paired by position. Align them to pair them by label, or convert one with "
                "np.asarray to pair them as they are."
            )
        # Integers may be mere positions, which any two axes of one length share.
        crossed = [(b, ours[i][1]) for i in ours.keys() - {axis}]
        crossed += [(a, theirs[i][1]) for i in theirs.keys() - {axis}]
        if any(
            _are_same(x, y) and not isinstance(x[0], int | np.integer) and not _are_same(a, b)
            for x, y in crossed
        ):
            raise ValueError(
                f"{names} have the same labels, but one as its index and the other as its columns. "
                "Transpose or reshape one, or convert it with np.asarray to pair them as they are."
            )


def _are_shifted(a: Any, b: Any) -> bool:
    """Whether a label that both have stands at different positions.

    A default index, of 0, 1, 2 and so on, may be mere positions beside other labels.
    """
    if a is None or b is None or len(a) != len(b) or _are_equal(a, b):
        return False
    if isinstance(a, list) or isinstance(b, list):
        ours, theirs = {*a}, {*b}
        return any(x != y and (x in theirs or y in ours) for x, y in zip(a, b, strict=True))
    if any(x.dtype.kind in "iu" and np.array_equal(x, np.arange(len(x))) for x in (a, b)):
        return False
    if a.nlevels != b.nlevels:
        return False
    shared = a.isin(b) | b.isin(a)
    return bool(shared.any()) and not a[shared].equals(b[shared])


def _is_reordered(a: Any, b: Any) -> bool:
    return _are_same(a, b) and not _are_equal(a, b)


def _are_equal(a: Any, b: Any) -> bool:
    return list(a) == list(b) if isinstance(a, list) or isinstance(b, list) else a.equals(b)


def _are_same(a: Any, b: Any) -> bool:
    """Whether two axes have the same labels, in any order."""
    if a is None or b is None or not 0 < len(a) == len(b):
        return False
    if isinstance(a, list) or isinstance(b, list):
        return set(a) == set(b)
    # Testing the first and last label rules out most unrelated indexes at once.
    return a.equals(b) or (a[0] in b and a[-1] in b and a.symmetric_difference(b, sort=False).empty)
