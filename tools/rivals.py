"""Runs a row of the porting table on the inputs of a test case, one unit at a time.

A batch of one unit makes every reduction the identity, whatever the peer's conventions are.
"""

import dataclasses
import math
import warnings

import jax
import numpy as np
import torch

import xploss
from tests.cases import CASES
from tests.porting import PYTHON_PEERS
from tests.porting.table import BY_ROW, SETTINGS, Peer, Row, for_peer, run_ours
from tests.support.case import Case

# A case's negative label is 0 or −1, and a peer takes only one of them.
_NEGATIVE_LABEL = {"signs": -1, "pair_signs": -1, "bits": 0}


@dataclasses.dataclass(frozen=True)
class Rival:
    """A peer's call, and the case with the settings for which it computes our loss."""

    peer: Peer
    row: Row
    case: Case
    settings: dict

    def prepare(self, dtype):
        """A function from the case's inputs to the peer's outputs, under an oracle's names."""
        settings = {
            k: v.astype(dtype) if isinstance(v, np.ndarray) else v for k, v in self.settings.items()
        }
        scope = self.peer.namespace() | for_peer(self.peer, settings)
        names = self.row.inputs.split(", ")

        def call(source):
            return lambda *inputs: eval(source, scope | dict(zip(names, inputs, strict=True)))

        evaluate = {"torch": _with_torch, "jax": _with_jax, None: _with_closed_form}
        one_unit = evaluate[self.peer.autodiff](call, self.row)
        return lambda inputs: self._outputs(one_unit, names, inputs)

    def _outputs(self, one_unit, names, inputs):
        pred = inputs[0]
        batches = [self._units(name, x, pred.shape) for name, x in zip(names, inputs, strict=True)]
        with warnings.catch_warnings(action="ignore"):  # of overflows, which the errors will show
            values, grads = zip(*map(one_unit, *batches), strict=True)

        def collect(results):
            ours = np.array([np.asarray(x, float) for x in results]) / self.row.factor
            with np.errstate(over="ignore"):
                return ours.astype(pred.dtype)

        outputs = {}
        if values[0] is not None:
            outputs["value"] = collect(values).reshape(self.case.unit_shape())
        if grads[0] is not None:
            grad = outputs[self.case.real_inputs[0]] = np.empty_like(pred)
            rows = self._rows_last(grad)
            rows[...] = collect(grads).reshape(rows.shape)
        return outputs

    def _rows_last(self, x):
        axes = self.case.row_axes(x.ndim)
        return np.moveaxis(x, axes, range(-len(axes), 0))

    def _units(self, name, x, shape):
        """For each unit, this input as a batch of one."""
        count = math.prod(self.case.unit_shape())
        if name in _NEGATIVE_LABEL:
            x = np.where(x > 0, 1, _NEGATIVE_LABEL[name]).astype(x.dtype)
        if x.shape != shape or (self.peer.flat and name not in BY_ROW):
            return x.reshape(count, 1)
        return np.ascontiguousarray(self._rows_last(x).reshape(count, 1, -1))


def _with_torch(call, row):
    def one_unit(*inputs):
        pred, *others = map(torch.tensor, inputs)
        value = call(row.theirs)(pred.requires_grad_(), *others)
        return value.detach(), torch.autograd.grad(value, pred)[0]

    return one_unit


def _with_jax(call, row):
    return jax.jit(jax.value_and_grad(lambda *inputs: call(row.theirs)(*inputs).sum()))


def _with_closed_form(call, row):
    return lambda *inputs: (
        call(row.theirs)(*inputs) if row.same_function else None,
        call(row.gradient)(*inputs) if row.gradient else None,
    )


def rivals():
    """One for each row that passes its inputs to both libraries as they are."""
    for peer in PYTHON_PEERS:
        for row in peer.rows:
            direct = all(name.isidentifier() for name in row.inputs.split(", "))
            if direct and (row.same_function or row.gradient):
                yield _rival(peer, row)


def _rival(peer, row):
    """On a case of the suite if the peer can express its settings, or else on a copy of one."""
    labels, cls = "labels" in row.inputs, getattr(xploss, row.class_name)
    cases = [
        case for case in CASES if type(case.loss) is cls and case.can("bound") and _is_plain(case)
    ]
    copies = []
    for case in sorted(cases, key=lambda case: case.labels != labels):
        own = {name: getattr(case.loss, name, None) for name in SETTINGS}
        settings = SETTINGS | {name: value for name, value in own.items() if value is not None}
        layout = {
            name: getattr(case.loss, name)
            for name in ("reduction", "axis", "ignore_index")
            if name in case.loss._declared
        }
        loss = run_ours(f"xploss.{row.loss}", settings).replace(**layout)
        if (loss, labels) == (case.loss, case.labels):
            return Rival(peer, row, case, settings)
        copy = dataclasses.replace(case, loss=loss, labels=labels, variant=f"as-{peer.name}")
        copies.append(Rival(peer, row, copy, settings))
    return copies[0]


def _is_plain(case):
    """Whether a unit needs nothing but its own elements: no parameter varies between units."""
    return all(
        np.ndim(getattr(case.loss, name)) == 0 or declared.per_class
        for name, declared in case.loss._spec.parameters.items()
    )
