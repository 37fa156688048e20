"""The likelihood of an order, in which each element is drawn by a softmax from those still left."""

from typing import ClassVar, Literal

from xploss._graph.ordered import (
    count,
    places,
    previous,
    put,
    rank,
    recurrence,
    running_max,
    take,
)
from xploss._loss import Domain, Input, Pooled, option
from xploss.special import row_sum, times
from xploss.typing import Array, Namespace


def _below(xp: Namespace, x: Array, peak: Array) -> Array:
    """x − peak, where equal infinities count as equal."""
    return xp.where((x == peak) & xp.isinf(peak), 0.0, x - peak)


class _RiskSets:
    """A row in the order of `ranks`, where each element is drawn from itself and those before it.

    Elements with equal `time` share one set. `events` is the weight of each draw, or 0 for an
    element that is never drawn. Each set's terms are measured from its own largest score.
    """

    def __init__(
        self,
        xp: Namespace,
        ranks: Array,
        scores: Array,
        weight: Array,
        events: Array,
        time: Array | None = None,
        efron: bool = False,
    ) -> None:
        self._xp, self._ranks, self._tied, self._efron = xp, ranks, time is not None, efron
        x = put(xp, xp.where(weight > 0, scores, -xp.inf), ranks)
        self._events = self._draws = put(xp, events, ranks)
        if time is not None:
            time, place = put(xp, time, ranks), places(xp, x)
            self._starts = (time != previous(xp, time, 0)) | (place == 0)
            ends = previous(xp, self._starts, True, reverse=True)
            self._first = running_max(xp, xp.where(self._starts, place, 0))
            self._last = -running_max(xp, xp.where(ends, -place, 1 - 2**31), reverse=True)
        peak = self._at_last(running_max(xp, x))
        self._decay = xp.exp(_below(xp, previous(xp, peak, -xp.inf), peak))
        self._below_peak = _below(xp, x, peak)
        self._terms = put(xp, weight, ranks) * xp.exp(self._below_peak)
        self._is_event = self._events > 0
        if efron:  # by the l-th of d tied draws, l/d of each of them has left the set
            drawn = xp.astype(self._is_event, x.dtype)
            so_far = self._running_in_tie(drawn)
            size = xp.where(self._is_event, self._at_last(so_far), 1.0)
            self._gone = drawn * (so_far - 1) / size
            self._draws = drawn * self._at_last(self._running_in_tie(self._events)) / size
        total = self._over_set(self._terms)
        self._total = xp.where(self._is_event & (total > 0), total, 1.0)
        self._hazard = self._draws / self._total

    def loss(self) -> Array:
        xp = self._xp
        surprise = self._draws * xp.log(self._total) - times(xp, self._events, self._below_peak)
        return row_sum(xp, surprise)

    def gradient(self) -> Array:
        return self._unsorted(self._terms * self._over_draws(self._hazard) - self._events)

    def diagonal(self) -> Array:
        squares = self._over_draws(self._hazard / self._total, squared=True)
        return self._unsorted(
            self._terms * (self._over_draws(self._hazard) - self._terms * squares)
        )

    def product(self, vector: Array) -> Array:
        vector = put(self._xp, vector, self._ranks)
        change = self._hazard * self._over_set(self._terms * vector) / self._total
        pull = vector * self._over_draws(self._hazard) - self._over_draws(change)
        return self._unsorted(self._terms * pull)

    def _over_set(self, x: Array) -> Array:
        """For each draw, the sum of `x` over its set."""
        xp = self._xp
        total = self._at_last(recurrence(xp, self._decay, x))
        if not self._efron:
            return total
        of_tie = self._at_last(self._running_in_tie(xp.where(self._is_event, x, 0.0)))
        return total - self._gone * of_tie

    def _over_draws(self, x: Array, *, squared: bool = False) -> Array:
        """For each element, the sum of `x` over the draws, times its share in each one's set."""
        xp = self._xp
        decay = previous(xp, self._decay, 0.0, reverse=True)
        total = recurrence(xp, decay * decay if squared else decay, x, reverse=True)
        total = take(xp, total, self._first) if self._tied else total
        if not self._efron:
            return total
        gone = self._gone * (2 - self._gone) if squared else self._gone
        return total - xp.where(self._is_event, self._at_last(self._running_in_tie(gone * x)), 0.0)

    def _running_in_tie(self, x: Array) -> Array:
        return recurrence(self._xp, self._xp.astype(~self._starts, x.dtype), x)

    def _at_last(self, x: Array) -> Array:
        return take(self._xp, x, self._last) if self._tied else x

    def _unsorted(self, x: Array) -> Array:
        return take(self._xp, x, self._ranks)


class _OfRiskSets(Pooled):
    def _sets(self, xp: Namespace, *inputs: Array) -> _RiskSets:
        raise NotImplementedError

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        return self._sets(xp, *inputs).loss()

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        return self._sets(xp, *inputs).gradient()

    def second_derivative(self, xp: Namespace, *inputs: Array) -> Array:
        return self._sets(xp, *inputs).diagonal()

    def hessian_product(self, xp: Namespace, *inputs: Array) -> Array:
        return self._sets(xp, *inputs[:-1]).product(inputs[-1])


class CoxLoss(_OfRiskSets):
    r"""The negative log partial likelihood of Cox's proportional hazards model.

    Use it for the time until an event, when some subjects leave before theirs. `pred` is each
    subject's log hazard, and `event` is 1 if the event happened at `time`, or 0 if observation
    ended then. The mean is over the events. It takes N log N time.

    $$ \ell = \sum_{i:\ \text{event}} \Big(\log \sum_{j:\ t_j \ge t_i} e^{x_j} - x_i\Big) $$

    `sample_weight` and `where` weigh and remove subjects, in the inner sum too.

    Args:
        ties_method: How events at the same time share their sum. Efron's way is nearer to exact.
        axis: The axes along which subjects are compared, by default all. Any others are strata.

    Examples:
        >>> xploss.CoxLoss().value_and_grad([0.0, 0.0], [1.0, 2.0], [1, 0])
        (np.float64(0.6931471805599453), array([-0.5,  0.5]))

    References:
        Cox (1972), Regression models and life-tables.
        Efron (1977), The efficiency of Cox's likelihood function for censored data.
    """

    ties_method: Literal["efron", "breslow"] = option(default="efron", choices=("efron", "breslow"))

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("time", ordinal=True),
        Input("event", Domain.FLAG),
    )
    weights_inside: ClassVar[bool] = True
    pools_samples: ClassVar[bool] = True

    def denominator(self, xp: Namespace, time: Array, event: Array, weight: Array) -> Array:
        return row_sum(xp, weight * event)

    def _sets(self, xp: Namespace, *inputs: Array) -> _RiskSets:
        pred, time, event, weight = inputs
        efron = self.ties_method == "efron"
        return _RiskSets(xp, rank(xp, -time), pred, weight, weight * event, time, efron)


class ListMLELoss(_OfRiskSets):
    r"""The negative log-likelihood of a list's true order, if items are drawn by a softmax.

    Use it to learn a whole order. The target is each item's relevance, and items of equal
    relevance are ranked in their order in the list. Mask the padding of a short list with `where`.
    With the items in falling relevance:

    $$ \ell = \sum_i \Big(\log \sum_{j \ge i} e^{x_j} - x_i\Big) $$

    Args:
        axis: The axis along each list.

    Examples:
        >>> xploss.ListMLELoss().value_and_grad([[0.0, 0.0]], [[1, 3]])
        (np.float64(0.6931471805599453), array([[ 0.5, -0.5]]))

    References:
        Xia, Liu, Wang, Zhang and Li (2008), Listwise approach to learning to rank.
    """

    axis = -1
    compares_items: ClassVar[bool] = True

    def _sets(self, xp: Namespace, *inputs: Array) -> _RiskSets:
        pred, target, weight = inputs
        ranks = rank(xp, -target)
        return _RiskSets(
            xp, xp.astype(count(xp, pred) - 1 - ranks, ranks.dtype), pred, weight, weight
        )
