"""Further losses of the probabilities of classes."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from xploss._loss import ClassTarget, Domain, Input, Multiclass, param
from xploss.losses._links import class_probabilities
from xploss.special import Softmax, row_sum, sum_of_others, times
from xploss.typing import Array, Namespace, Param

__all__ = [
    "CategoricalCrossEntropyLoss",
    "FocalLoss",
    "GeneralizedCrossEntropyLoss",
    "NLLLoss",
    "PolyLoss",
]


class _Terms:
    """The terms of a sum over the classes, each weighted by the target.

    A label without smoothing leaves one term in its row, and the others are never computed.

    Attributes:
        is_label: True at the one class that has a term. None if every class has one.
        weights: The weight of each term.
    """

    def __init__(
        self,
        xp: Namespace,
        target: ClassTarget,
        *,
        class_weight: Array | None = None,
        smoothing: Array | None = None,
        scale: Array | None = None,
    ) -> None:
        self._xp = xp
        self._target = target
        self.is_label = target.is_label if smoothing is None else None
        self.weights = target.dense if self.is_label is None else target.total()
        self._factors = [] if class_weight is None else [self.of(class_weight)]
        self._factors += [] if scale is None else [scale]
        if smoothing is not None:
            self.weights = (1 - smoothing) * self.weights + smoothing / self.weights.shape[-1]
        self.weights = math.prod(self._factors, start=self.weights)
        self._factors += [] if smoothing is None else [1 - smoothing]

    def of(self, x: Array) -> Array:
        """`x` at the classes that have a term."""
        return x if self.is_label is None else self._target.expect(x)

    def by_class(self, x: Array) -> Array:
        """The inverse of `of`, with 0 for the classes that have no term."""
        return x if self.is_label is None else self._xp.where(self.is_label, x, 0.0)

    def sum(self, penalty: Array) -> Array:
        """Σ weights · penalty."""
        return row_sum(self._xp, times(self._xp, self.weights, penalty))

    def target_slope(self, penalty: Array) -> Array:
        """The derivative of `sum` for a dense target."""
        for factor in self._factors:
            penalty = times(self._xp, factor, penalty)
        return penalty


class NLLLoss(Multiclass):
    r"""The negative log-likelihood of the target, given the log-probability of each class.

    Use it when the model ends in a log-softmax. On logits, `CrossEntropyLoss` does both steps. A
    dense target t takes the expectation over the labels.

    $$ \ell = -\sum_c w_c\, t_c\, x_c $$

    Args:
        class_weight: The weight w of each class.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.NLLLoss(reduction="none")([[-0.25, -1.5], [-2.0, -0.125]], [0, 0])
        array([0.25, 2.  ])

    References:
        Bishop (2006), Pattern recognition and machine learning, Section 4.3.4.
    """

    class_weight: Param | None = param(default=None, ge=0, per_class=True)

    unboostable: ClassVar[str] = "it needs log-probabilities. Use CrossEntropyLoss"

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        terms = self._terms(xp, target)
        return terms.sum(-terms.of(pred))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        terms = self._terms(xp, target)
        return terms.by_class(-terms.weights)

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        return self._terms(xp, target).target_slope(-pred)

    def _terms(self, xp: Namespace, target: ClassTarget) -> _Terms:
        return _Terms(xp, target, class_weight=self.class_weight)


class CategoricalCrossEntropyLoss(Multiclass):
    r"""The cross-entropy between a target distribution and predicted probabilities.

    Use it when only probabilities are at hand. `CrossEntropyLoss` on the logits is more accurate.

    $$ \ell = -\sum_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right) \log p_c $$

    It is exact down to the smallest normal number. That number is added to a lower p, which keeps
    the value and the gradient finite at p = 0. Unlike Keras, it does not divide a row by its sum.

    Args:
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.CategoricalCrossEntropyLoss().value_and_grad([[0.5, 0.25, 0.25]], [0])
        (np.float64(0.6931471805599453), array([[-2.,  0.,  0.]]))

    References:
        Bishop (2006), Pattern recognition and machine learning, Section 4.3.4.
    """

    label_smoothing: Param | None = param(default=None, ge=0, le=1, neutral=0.0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", Domain.PROBABILITY),
        Input("target", Domain.PROBABILITY, classes=True),
    )

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        terms = self._terms(xp, target)
        return row_sum(xp, terms.weights * -xp.log(self._floored(xp, terms.of(pred))))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        terms = self._terms(xp, target)
        return terms.by_class(-terms.weights / self._floored(xp, terms.of(pred)))

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        return self._terms(xp, target).target_slope(-xp.log(self._floored(xp, pred)))

    def _terms(self, xp: Namespace, target: ClassTarget) -> _Terms:
        return _Terms(xp, target, smoothing=self.label_smoothing)

    def _floored(self, xp: Namespace, p: Array) -> Array:
        tiny = float(xp.finfo(p.dtype).smallest_normal)
        return xp.where(p < tiny, p + tiny, p)


class _Probability(NamedTuple):
    """A probability in three forms, none of which can be had accurately from another."""

    value: Array
    complement: Array
    log: Array


class _SoftmaxPenalty(Multiclass):
    """Σ t · φ(p) for p = softmax(x), with the chain rule from log p to the logits.

    A subclass gives φ and its derivative with respect to log p. The gradient of a class's
    log p is e − p, where e is one-hot at that class.
    """

    binary_form: ClassVar[str | None] = "BCEWithLogitsLoss"

    def _penalty(self, xp: Namespace, p: _Probability) -> Array:
        """φ."""
        raise NotImplementedError

    def _pull(self, xp: Namespace, p: _Probability) -> Array:
        """−φ′, which is 1 for the cross-entropy."""
        raise NotImplementedError

    def _terms(self, xp: Namespace, target: ClassTarget) -> _Terms:
        return _Terms(xp, target)

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        _, terms, p = self._parts(xp, pred, target)
        return terms.sum(self._penalty(xp, p))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        softmax, terms, p = self._parts(xp, pred, target)
        # Σ pull · (p − e) over the terms, arranged so that nothing cancels where p is near 1.
        pull = terms.weights * self._pull(xp, p)
        if terms.is_label is None:
            return sum_of_others(xp, pull, softmax.top) * p.value - pull * p.complement
        return pull * xp.where(terms.is_label, -p.complement, softmax.probability)

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        _, terms, p = self._parts(xp, pred, target)
        return terms.target_slope(self._penalty(xp, p))

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of each class, which is not the softmax."""
        return Softmax(xp, self._best_for(xp, raw)).probability

    def _best_for(self, xp: Namespace, raw: Array) -> Array:
        """The logits of the terms' weights for which `raw` is best: weight · pull ∝ p."""
        softmax = Softmax(xp, raw)
        p = _Probability(softmax.probability, softmax.complement, softmax.log_probability)
        return p.log - xp.log(
            xp.clip(self._pull(xp, p), min=float(xp.finfo(raw.dtype).smallest_normal))
        )

    def _parts(
        self, xp: Namespace, pred: Array, target: ClassTarget
    ) -> tuple[Softmax, _Terms, _Probability]:
        softmax, terms = Softmax(xp, pred), self._terms(xp, target)
        forms = softmax.probability, softmax.complement, softmax.log_probability
        return softmax, terms, _Probability(*map(terms.of, forms))


class FocalLoss(_SoftmaxPenalty):
    r"""The softmax cross-entropy, turned down on the samples that are already classified well.

    Use it on logits when easy samples far outnumber hard ones. With p = softmax(x):

    $$ \ell = -\alpha \sum_c w_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right)
       (1 - p_c)^\gamma \log p_c $$

    Args:
        alpha: One number that scales the loss.
        gamma: How strongly easy samples are turned down. 0 gives α times the cross-entropy.
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        class_weight: The weight w of each class.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.FocalLoss(alpha=1.0, reduction="none")([[0.0, 0.0], [0.0, 2.0]], [0, 0])
        array([0.1732868 , 1.65007818])

    References:
        Lin, Goyal, Girshick, He and Dollár (2017), Focal loss for dense object detection.
    """

    alpha: Param = param(default=0.25, ge=0)
    gamma: Param = param(default=2.0, ge=0)
    label_smoothing: Param | None = param(default=None, ge=0, le=1, neutral=0.0)
    class_weight: Param | None = param(default=None, ge=0, per_class=True)

    binary_form: ClassVar[str | None] = "BinaryFocalLoss"

    def __post_init__(self) -> None:
        super().__post_init__()
        # Keras reads a vector as one number per class. Here it would run along the samples.
        if shape := tuple(np.shape(self.alpha)):
            raise ValueError(
                f"{type(self).__name__}: alpha has shape {shape}, but must be one number. "
                "Give a weight for each class as class_weight."
            )

    def _terms(self, xp: Namespace, target: ClassTarget) -> _Terms:
        return _Terms(
            xp,
            target,
            class_weight=self.class_weight,
            smoothing=self.label_smoothing,
            scale=self.alpha,
        )

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of each class, with the focus, class weights and smoothing undone."""
        logits = self._best_for(xp, raw)
        return class_probabilities(xp, logits, self.class_weight, self.label_smoothing)

    def _penalty(self, xp: Namespace, p: _Probability) -> Array:
        # The focus is 1 at p = 0, and its own derivative must not meet an infinite logarithm.
        return -xp.where(p.value == 0, 1.0, self._focus(xp, p)) * p.log

    def _pull(self, xp: Namespace, p: _Probability) -> Array:
        return self._focus(xp, p) * (1 + self.gamma * p.value * self._ratio(xp, p))

    def _is_certain(self, xp: Namespace, p: _Probability) -> Array:
        return p.complement < float(xp.finfo(p.value.dtype).smallest_normal)

    def _focus(self, xp: Namespace, p: _Probability) -> Array:
        """(1 − p)^γ, or 0 where 1 − p underflows."""
        certain, small = self._is_certain(xp, p), p.value < 0.25
        # A large γ would magnify the rounding of a complement near 1.
        log_complement = xp.where(
            small,
            xp.log1p(xp.where(small, -p.value, 0.0)),
            xp.log(xp.where(certain, 1.0, p.complement)),
        )
        return xp.where(certain, 0.0, xp.exp(self.gamma * log_complement))

    def _ratio(self, xp: Namespace, p: _Probability) -> Array:
        """−log p / (1 − p), which tends to 1 with p. It is 0 at p = 0, where p multiplies it."""
        near = p.complement < 1e-8
        quotient = xp.where(p.value == 0, 0.0, -p.log) / xp.where(near, 1.0, p.complement)
        return xp.where(near, 1 + p.complement / 2, quotient)


class GeneralizedCrossEntropyLoss(_SoftmaxPenalty):
    r"""A bounded loss between the cross-entropy, as q tends to 0, and 1 − p, at q = 1.

    Use it on logits when some labels are wrong: a sample that the model finds implausible pulls
    weakly. A dense target t takes the expectation over the labels. With p = softmax(x):

    $$ \ell = \sum_c t_c\, \frac{1 - p_c^{\,q}}{q} $$

    Args:
        q: The exponent. The larger it is, the less a wrong label matters.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.GeneralizedCrossEntropyLoss(reduction="none")([[0.0, 0.0], [0.0, 99.0]], [0, 0])
        array([0.58578644, 2.        ])

    References:
        Zhang and Sabuncu (2018), Generalized cross entropy loss for training deep neural networks
        with noisy labels.
    """

    q: Param = param(default=0.5, gt=0, le=1)

    def _penalty(self, xp: Namespace, p: _Probability) -> Array:
        exponent = self._exponent(xp, p)
        # The first term of the series, where q · log p might underflow.
        return xp.where(exponent > -1e-20, -p.log, -xp.expm1(exponent) / self.q)

    def _pull(self, xp: Namespace, p: _Probability) -> Array:
        return xp.exp(self._exponent(xp, p))

    def _best_for(self, xp: Namespace, raw: Array) -> Array:
        # At q = 1 the best scores are infinite whatever the odds, and only their order tells.
        return xp.where(self.q == 1, 1.0, 1 - self.q) * raw

    def _exponent(self, xp: Namespace, p: _Probability) -> Array:
        """q · log p, whose derivative for q stays finite for a class that is ruled out."""
        ruled_out = p.log == -math.inf
        return xp.where(ruled_out, -math.inf, self.q * xp.where(ruled_out, 0.0, p.log))


class PolyLoss(_SoftmaxPenalty):
    r"""The softmax cross-entropy, with the first term of its series in 1 − p reweighted.

    Use it on logits in place of the cross-entropy, and tune `epsilon`: a positive one asks for more
    confident predictions, and a negative one for less. With p = softmax(x):

    $$ \ell = \sum_c t_c \left(-\log p_c + \varepsilon\, (1 - p_c)\right) $$

    Args:
        epsilon: What is added to the first coefficient, which is 1. At −1 that term is gone.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.PolyLoss().value_and_grad([[2.0, 2.0]], [0])
        (np.float64(1.6931471805599454), array([[-1.,  1.]]))

    References:
        Leng et al. (2022), PolyLoss: a polynomial expansion perspective of classification loss
        functions.
    """

    epsilon: Param = param(default=2.0, ge=-1)

    def _penalty(self, xp: Namespace, p: _Probability) -> Array:
        return self.epsilon * p.complement - p.log

    def _pull(self, xp: Namespace, p: _Probability) -> Array:
        return 1 + self.epsilon * p.value

    # In both, p multiplies last. Terms that each held it could be subnormal, which JAX flushes.

    def second_derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        softmax = Softmax(xp, pred)
        p, q = softmax.probability, softmax.complement
        total, lead = self._lead(xp, softmax, target)
        return p * (total * q - (q - p) * lead)

    def hessian_product(
        self, xp: Namespace, pred: Array, target: ClassTarget, vector: Array
    ) -> Array:
        softmax = Softmax(xp, pred)
        p, (total, lead) = softmax.probability, self._lead(xp, softmax, target)
        centered = softmax.centered(vector)
        return p * ((total - lead) * centered + row_sum(xp, p * lead * centered))

    def _lead(self, xp: Namespace, softmax: Softmax, target: ClassTarget) -> tuple[Array, Array]:
        """Σ t, and ε (t − Σ t p)."""
        return row_sum(xp, target.dense), self.epsilon * softmax.centered(target.dense)
