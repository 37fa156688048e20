"""The likelihood of an order, in which each element is drawn by a softmax from those still left."""

import math
from typing import ClassVar, Literal

from xploss._graph.ordered import (
    add_at,
    count,
    halvings,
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


def _ends(xp: Namespace, starts: Array) -> Array:
    """For each element, the place of the last one before the next that `starts` a run."""
    ends = previous(xp, starts, True, reverse=True)
    return -running_max(xp, xp.where(ends, -places(xp, starts), 1 - 2**31), reverse=True)


def _rank_within(xp: Namespace, x: Array, groups: Array | None) -> Array:
    """The ranks by group, and within each group by `x`."""
    ranks = rank(xp, x)
    return ranks if groups is None else take(xp, rank(xp, put(xp, groups, ranks)), ranks)


class _RiskSets:
    """A row in the order of `ranks`, where each element is drawn from itself and those before it.

    Elements with equal `time` share one set. `events` is the weight of each draw, or 0 for an
    element that is never drawn. Each set's terms are measured from its own largest score.

    A set has only elements of its own stratum, and only those whose `entry` is before its time.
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
        strata: Array | None = None,
        entry: Array | None = None,
    ) -> None:
        self._xp, self._ranks, self._tied, self._efron = xp, ranks, time is not None, efron
        if entry is not None:  # an element that never enters cannot have an event
            events = xp.where((entry >= time) & (events > 0), xp.nan, events)
            weight = xp.where(entry < time, weight, 0.0)
        x = put(xp, xp.where(weight > 0, scores, -xp.inf), ranks)
        self._events = self._draws = put(xp, events, ranks)
        opens = places(xp, x) == 0
        if strata is not None:
            strata = put(xp, strata, ranks)
            opens = opens | (strata != previous(xp, strata, 0))
        if time is not None:
            time = put(xp, time, ranks)
            self._starts = (time != previous(xp, time, 0)) | opens
            self._first = running_max(xp, xp.where(self._starts, places(xp, x), 0))
            self._last = _ends(xp, self._starts)
        if strata is None:
            peak = running_max(xp, x)
        else:  # the strata rise, so the highest rank so far is always in the current one
            by_score = _rank_within(xp, x, strata)
            peak = take(xp, put(xp, x, by_score), running_max(xp, by_score))
        peak = self._at_last(peak)
        self._decay = xp.exp(_below(xp, previous(xp, peak, -xp.inf), peak))
        self._decay = self._decay if strata is None else xp.where(opens, 0.0, self._decay)
        self._exit: Array = None
        if entry is not None:
            self._find_exits(put(xp, entry, ranks), time, _ends(xp, opens), peak)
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
        if entry is not None:  # those who have left are subtracted, which may leave no digits
            gross = self._at_last(recurrence(xp, self._decay, self._terms))
            is_lost = self._is_event & (total < 64 * float(xp.finfo(x.dtype).eps) * gross)
            self._total = xp.where(is_lost, xp.nan, self._total)
        self._hazard = self._draws / self._total

    def _find_exits(self, entry: Array, time: Array, end: Array, peak: Array) -> None:
        """For each element, the first set that it is too late for, and its term's factor there."""
        xp, last = self._xp, places(self._xp, time)
        for step in halvings(xp, time):  # a binary search for the last set that has it
            trial = last + xp.where(end - last < step, end - last, step)
            last = xp.where(take(xp, time, trial) > entry, trial, last)
        self._exit = xp.where(last < end, last + 1, last)
        self._at_exit = xp.where(
            last < end, xp.exp(_below(xp, peak, take(xp, peak, self._exit))), 0.0
        )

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
        net = x if self._exit is None else x - add_at(xp, x * self._at_exit, self._exit, x)
        total = self._at_last(recurrence(xp, self._decay, net))
        if not self._efron:
            return total
        of_tie = self._at_last(self._running_in_tie(xp.where(self._is_event, x, 0.0)))
        return total - self._gone * of_tie

    def _over_draws(self, x: Array, *, squared: bool = False) -> Array:
        """For each element, the sum of `x` over the draws, times its share in each one's set."""
        xp = self._xp
        decay = previous(xp, self._decay, 0.0, reverse=True)
        total = recurrence(xp, decay * decay if squared else decay, x, reverse=True)
        if self._exit is not None:
            missed = take(xp, total, self._exit) * self._at_exit ** (1 + squared)
        total = take(xp, total, self._first) if self._tied else total
        total = total if self._exit is None else total - missed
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

    `sample_weight` and `where` weigh and remove subjects, in the inner sum too. Two inputs are
    optional. With `strata`, which are integer ids, a subject is compared only with those of its own
    stratum. With `entry`, it is at risk only after that time. Those who have not yet entered are
    subtracted from each sum, so use float64 if their hazards dwarf the others'. The result is NaN
    if that leaves no digits, or if an event is not after its entry.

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
        Input("strata", integer=True, optional=True, padding=0),
        Input("entry", ordinal=True, optional=True, padding=-math.inf),
    )
    weights_inside: ClassVar[bool] = True
    pools_samples: ClassVar[bool] = True
    compares_items: ClassVar[bool] = True

    def denominator(self, xp: Namespace, time: Array, event: Array, *others: Array) -> Array:
        return row_sum(xp, others[-1] * event)

    def _sets(self, xp: Namespace, *inputs: Array) -> _RiskSets:
        pred, time, event, strata, entry, weight = inputs
        ranks, efron = _rank_within(xp, -time, strata), self.ties_method == "efron"
        return _RiskSets(xp, ranks, pred, weight, weight * event, time, efron, strata, entry)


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
