"""Connectionist temporal classification: a sum over alignments, by a scan in each direction."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from xploss._backends.ragged import with_padded_targets
from xploss._graph.ordered import Rows, add_at, count, places, previous, scan, take
from xploss._loss import Input
from xploss._loss.fields import integer, option
from xploss._loss.shapes import Framed
from xploss.special import row_sum
from xploss.typing import Array, Namespace


class _Lattice:
    """The alignments of a target with the frames, in logarithms.

    Place k has two states: the blank before label k, and that label. The targets have a spare last
    place, for the blank after the last label. Each frame's states are measured from their largest,
    so they keep their digits in a long sequence.

    Attributes:
        log_likelihood: That of all the alignments together.
        possible: Whether there is any.
    """

    def __init__(self, xp: Namespace, blank: int, *inputs: Array) -> None:
        log_probs, targets, self._duration, self._length, self._frames = inputs
        self._xp, self._log_probs, self._place = xp, log_probs, places(xp, targets)
        # It stands for log 0. Two −∞ would have no difference, nor any derivative.
        self._never = float(xp.finfo(log_probs.dtype).min) / 8
        self._real = self._place < self._length
        self._blank = xp.full_like(self._length, blank)
        self._classes = count(xp, log_probs, per=self._frames)
        known = (targets >= 0) & (targets < self._classes)  # a masked sample's are not checked
        self._labels = xp.where(self._real & known, targets, self._blank)
        self._repeats = self._labels == previous(xp, self._labels, -1)

        start = [self._only(self._place == 0), self._only(self._place < 0)]
        (blanks, labels), (peaks, *self._forward) = self._scan(self._advance, start, [log_probs])
        ends = xp.logaddexp(blanks, previous(xp, labels, self._never))
        at_end = row_sum(xp, xp.where(self._place == self._length, ends, 0.0))
        self.log_likelihood = row_sum(xp, peaks) + at_end
        self.possible = ~(self.log_likelihood < self._never / 2)

    def occupancy(self) -> Array:
        """For each frame and class, the probability that the alignment has that class there."""
        start = [self._only(self._place == self._length - back) for back in (0, 1)]
        _, (shares, index) = self._scan(
            self._retreat, start, [self._log_probs, *self._forward], reverse=True
        )
        return add_at(self._xp, shares, index, self._log_probs)

    def _advance(self, t: Array, states: Rows, frame: Array) -> tuple[Rows, Rows]:
        xp, (blanks, labels) = self._xp, states
        of_blank, of_label = self._emissions(frame)
        to_blank = xp.logaddexp(blanks, previous(xp, labels, self._never))
        to_label = xp.logaddexp(labels, xp.where(self._repeats, blanks, to_blank))
        peak, *states = self._settle(t, states, to_blank + of_blank, to_label + of_label)
        return states, [peak, to_blank, to_label]

    def _retreat(
        self, t: Array, states: Rows, frame: Array, to_blank: Array, to_label: Array
    ) -> tuple[Rows, Rows]:
        xp = self._xp
        blanks, labels = (
            self._bounded(x + y) for x, y in zip(states, self._emissions(frame), strict=True)
        )
        from_blank = xp.logaddexp(blanks, labels)
        onward = previous(
            xp, xp.where(self._repeats, blanks, from_blank), self._never, reverse=True
        )
        _, *states = self._settle(t, states, from_blank, xp.logaddexp(labels, onward))

        through = to_blank + blanks, to_label + labels
        in_blank, in_label = (xp.exp(x - self._peak(*through)) for x in through)
        of_blanks = row_sum(xp, in_blank)
        share = xp.where(
            self._place == self._length, of_blanks, xp.where(self._real, in_label, 0.0)
        )
        share = xp.where(t < self._duration, share / (of_blanks + row_sum(xp, in_label)), 0.0)
        return states, [share, t * self._classes + self._labels]

    def _emissions(self, frame: Array) -> Rows:
        """The frame's log-probability for the blank, and for each label."""
        of_blank, of_label = (take(self._xp, frame, x) for x in (self._blank, self._labels))
        return of_blank, self._xp.where(self._real, of_label, self._never)

    def _settle(self, t: Array, old: Rows, *new: Array) -> Rows:
        """The largest of the new states, and each less that. A frame of padding changes nothing."""
        xp, within, peak = self._xp, t < self._duration, self._peak(*map(self._bounded, new))
        states = (
            xp.where(within, self._bounded(x - peak), y) for x, y in zip(new, old, strict=True)
        )
        return [xp.where(within, peak, 0.0), *states]

    def _scan(self, step: Any, start: Rows, cut: Rows, reverse: bool = False) -> tuple[Rows, Rows]:
        like, over = self._labels, self._frames
        return scan(self._xp, step, start, like=like, over=over, cut=cut, reverse=reverse)

    def _only(self, state: Array) -> Array:
        return self._xp.where(
            state, self._xp.zeros_like(state, dtype=self._log_probs.dtype), self._never
        )

    def _bounded(self, x: Array) -> Array:
        return self._xp.where(x < self._never, self._never, x)

    def _peak(self, blanks: Array, labels: Array) -> Array:
        return self._xp.max(self._xp.maximum(blanks, labels), axis=-1, keepdims=True)


class CTCLoss(Framed):
    r"""The negative log-likelihood of a label sequence, over all its alignments with the frames.

    Use it for speech or handwriting, where nobody marked when each label occurs. An alignment has
    one class for each frame, and spells the target once repeats are merged and blanks removed.

    $$ \ell = -\log \sum_{\pi \,\to\, \text{target}} \exp \sum_t \text{log\_probs}_{t,\pi_t} $$

    `log_probs` has shape (frames, samples, classes), or (frames, classes) for one sample. `targets`
    has a padded row for each sample, or all their labels end to end. What lies beyond a sample's
    `input_lengths` and `target_lengths` is ignored. The gradient is the true one for `log_probs`,
    whether or not they come from a log-softmax. A target that cannot fit its frames has an infinite
    loss and a gradient of 0.

    Args:
        blank: The class of the blank.
        zero_infinity: Whether a target that cannot fit costs 0 instead.
        batch_first: Whether `log_probs` has shape (samples, frames, classes) instead.
        per_label: Whether each loss is divided by the length of its target. By default it is only
            under `reduction="mean"`, as in torch.

    Examples:
        >>> import numpy as np
        >>> even = np.log(np.full((2, 1, 2), 0.5))  # of four alignments, three spell [1]
        >>> round(float(np.exp(-xploss.CTCLoss()(even, [[1]], [2], [1]))), 6)
        0.75

    References:
        Graves, Fernández, Gomez and Schmidhuber (2006), Connectionist temporal classification.
    """

    blank: int = option(default=0, convert=integer)
    zero_infinity: bool = option(default=False, choices=(False, True))
    batch_first: bool = option(default=False, choices=(False, True), kw_only=True)
    per_label: bool | None = option(default=None, choices=(None, False, True), kw_only=True)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("log_probs"),
        Input("targets", integer=True, axes=("...", "labels")),
        Input("input_lengths", integer=True, per_row=True),
        Input("target_lengths", integer=True, per_row=True),
    )

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        lattice = _Lattice(xp, self.blank, *inputs)
        loss = (0 - lattice.log_likelihood) / self._divisor(xp, *inputs)
        return xp.where(lattice.possible, loss, 0.0 if self.zero_infinity else math.inf)

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        lattice = _Lattice(xp, self.blank, *inputs)
        slope = 0 - lattice.occupancy() * (1 / self._divisor(xp, *inputs))
        return xp.where(lattice.possible, slope, 0.0)

    def _divisor(self, xp: Namespace, log_probs: Array, *others: Array) -> Array:
        lengths = xp.astype(others[2], log_probs.dtype)
        return xp.where(lengths > 0, lengths, 1.0) if self._options_of_sum()["per_label"] else 1.0

    def _options_of_sum(self) -> dict[str, Any]:
        per_label = self.reduction == "mean" if self.per_label is None else self.per_label
        return {"reduction": "sum", "per_label": per_label}

    def _row_axes(self, ndim: int) -> tuple[int, ...]:
        return (int(self.batch_first and ndim == 3), ndim - 1)

    def _all_inputs(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        """With a row of targets for each sample, which ends in one spare place."""
        return with_padded_targets(self._spec.name, *super()._all_inputs(inputs, named))

    def _shape_error(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        shape = shapes["log_probs"]
        order = "samples, frames" if self.batch_first else "frames, samples"
        if len(shape) not in (2, 3):
            return (
                f"log_probs has shape {shape}, but must be ({order}, classes) or (frames, classes)."
            )
        if not 0 <= self.blank < shape[-1]:
            return f"blank is {self.blank}, but log_probs has {shape[-1]} classes."
        samples = (shape[1 - self.batch_first],) if len(shape) == 3 else ()
        for name in ("input_lengths", "target_lengths", "targets"):
            if (found := shapes[name][:-1] if name == "targets" else shapes[name]) != samples:
                return (
                    f"log_probs has shape {shape}, read as ({order}, classes), but {name} is for "
                    f"samples of shape {found}. It must be for {samples}; see also batch_first."
                )
        return None

    def _faults(self, xp: Namespace, *inputs: Array) -> list[tuple[str, Array, str]]:
        log_probs, targets, duration, length, frames = inputs
        steps, width = count(xp, frames), count(xp, targets) - 1
        classes, real = count(xp, log_probs, per=frames), places(xp, targets) < length
        too_long, unknown = (length < 0) | (length > width), (targets < 0) | (targets >= classes)
        is_blank = targets == self.blank
        return [
            ("input_lengths", (duration < 0) | (duration > steps), f"there are {steps} frames"),
            ("target_lengths", too_long, f"a target has 0 to {width} labels"),
            ("targets", real & unknown, f"there are {classes} classes"),
            ("targets", real & is_blank, "that is the blank, which no target may hold"),
        ]
