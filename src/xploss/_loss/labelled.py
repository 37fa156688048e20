"""Runs a call whose prediction has labels, and gives its results theirs."""

import sys
from typing import Any

import numpy as np

from xploss._backends.host import as_numpy
from xploss._backends.labelled import (
    component_order,
    has_dims,
    is_labelled,
    is_lazy,
    paired,
    source_of,
)
from xploss._plan import HESSIAN, HVP, TOTAL_WEIGHT, VALUE, VECTOR, Operands, Request, Spec
from xploss._plan.layout import spanned_axes
from xploss._plan.request import operand_of
from xploss.typing import Array


def run_labelled(loss: Any, request: Request, operands: Operands, out: Any) -> tuple[Array, ...]:
    """The outputs. For an xarray prediction they are `DataArray`s, unless they go into `out`."""
    given, first = loss._spec.named(operands), loss._spec.input_names[0]
    loss, arrays = without_labels(loss, operands)
    results = []
    for output, x in zip(request, loss._run(request, arrays, out), strict=True):
        name = first if output in (HESSIAN, HVP) else operand_of(output)
        if output not in (VALUE, TOTAL_WEIGHT) and (owner := source_of(given[name])) is not None:
            x = _like_its_input(loss._spec, name, x, owner, given[first], out is not None)
        elif output in (VALUE, TOTAL_WEIGHT) and has_dims(given[first]):
            x = _like_the_units(loss._spec, x, given)
        results.append(x)
    return tuple(results)


def without_labels(loss: Any, operands: Operands) -> tuple[Any, Operands]:
    """The same call, with numbers for the loss's axes and with plain arrays for its operands."""
    pred, count, lazy = operands[0], len(loss._spec.input_names), [*map(is_lazy, operands)]
    spec = _numbered(loss._spec, pred.dims) if has_dims(pred) else loss._spec
    if spec is not loss._spec:
        loss = spec.bind(operands[count : count + len(spec.parameters)])
    given = spec.named(operands)
    if has_dims(pred) and spec.has_plan:
        given |= _broadcast(spec, given)
    if VECTOR in given and (order := component_order(spec, spec.inputs[0], pred)):
        # A vector belongs to the prediction's elements as they were given.
        vector = given[VECTOR].transpose(*pred.dims) if has_dims(given[VECTOR]) else given[VECTOR]
        given[VECTOR] = np.take(as_numpy(vector, f"{spec.name}: vector"), order[1], order[0])
    arrays = [
        as_numpy(x, f"{spec.name}: {name}") if is_labelled(type(x)) else x
        for name, x in zip(spec.operand_names, paired(spec, spec.ordered(given)), strict=True)
    ]
    has_plan = all(term.has_plan for _, term, _ in spec.terms(""))
    if has_plan and has_dims(pred) and any(lazy):
        arrays[0] = sys.modules["dask.array"].asarray(arrays[0])
    else:
        arrays[0] = as_numpy(arrays[0], f"{spec.name}: {spec.input_names[0]}")
    return loss, tuple(arrays)


def _numbered(spec: Spec, dims: tuple[Any, ...]) -> Spec:
    """The spec with the number of each dimension that an axis names."""

    def numbered(name: str, x: Any) -> Any:
        if isinstance(x, Spec):
            return _numbered(x, dims)
        if type(x) is tuple:
            return tuple([numbered(name, item) for item in x])
        is_axis = name in ("axis", *spec.cls.named_axes)
        return dims.index(x) if is_axis and isinstance(x, str) and x in dims else x

    options = {name: numbered(name, x) for name, x in spec.options.items()}
    return spec if options == spec.options else Spec.of(spec.cls, tuple(options.values()))


def _broadcast(spec: Spec, given: dict[str, Any]) -> dict[str, Any]:
    """The inputs that lack some of their dimensions, as observations lack the lead time."""
    pred, found = given[spec.input_names[0]], {}
    for item in (item for item in spec.inputs[1:] if item.name in given):
        # Class labels lack a dimension too, and mean something else by that.
        if has_dims(x := given[item.name]) and not (item.classes or item.broadcasts or item.axes):
            dims = [pred.dims[axis] for axis in spanned_axes(spec.template, item.span, pred.ndim)]
            if {*x.dims} < {*dims} and hasattr(x, "expand_dims"):
                found[item.name] = x.expand_dims(
                    {d: pred.sizes[d] for d in dims if d not in x.dims}
                )
        if isinstance(levels := item.broadcasts, str) and source_of(given[levels]) is None:
            # Levels, such as quantiles, run along the one dimension that the target lacks.
            lacking = [d for d in pred.dims if has_dims(x) and d not in x.dims]
            lacking = [levels] if levels in pred.dims else lacking
            if np.ndim(given[levels]) == 1 == len(lacking):
                found[levels] = sys.modules["xarray"].DataArray(given[levels], dims=lacking)
    return found


def _like_the_units(spec: Spec, x: Array, given: dict[str, Any]) -> Array:
    """A value, with the coordinates of the dimensions that remain."""
    pred = given[spec.input_names[0]]
    axes = spec.unit_axes(pred.ndim) if x.ndim else ()
    if x.shape != tuple(pred.shape[axis] for axis in axes):
        return x  # a head's statistics, which it takes apart itself
    dims, coords = [pred.dims[axis] for axis in axes], dict[Any, Any]()
    for operand in filter(has_dims, given.values()):
        for name, coord in getattr(operand, "coords", {}).items():
            if {*coord.dims} <= {*dims} and (coord.ndim or operand is pred):
                coords.setdefault(name, coord)
    coords = {name: coord.variable for name, coord in coords.items()}
    return sys.modules["xarray"].DataArray(x, coords, dims, name=spec.name)


def _like_its_input(spec: Spec, name: str, x: Array, owner: Any, pred: Any, is_out: bool) -> Array:
    """A derivative, arranged as its input was before that was paired with the prediction."""
    item = next((item for item in spec.inputs if item.name == name), None)
    order = item and component_order(spec, item, owner)
    if has_dims(owner) and has_dims(pred) and not is_out:
        dims = [d for d in pred.dims if d in owner.dims] if spec.has_plan else owner.dims
        if x.size != owner.size:  # it was broadcast
            spanned = [
                pred.dims[a] for a in spanned_axes(spec.template, spec.spans[name], pred.ndim)
            ]
            x = x.sum(tuple(axis for axis, d in enumerate(spanned) if d not in dims))
        x = x.reshape([owner.sizes[d] for d in dims]).transpose([dims.index(d) for d in owner.dims])
        x = np.take(x, np.argsort(order[1]), order[0]) if order else x
        return sys.modules["xarray"].DataArray(x, getattr(owner, "coords", None), owner.dims)
    if order:
        x[...] = np.take(x, np.argsort(order[1]), order[0])
    return x
