"""The largest term of a textbook formula, and of its derivatives by the sum and product rules.

A definition that uses the functions here runs on mpmath's numbers, and also on `Term`s.
"""

import functools

import mpmath
from mpmath import mpf

from tests.support import textbook
from tests.support.case import Case


@functools.total_ordering
class Term:
    """A number, with the size of the largest term in it, and in each derivative of it.

    The key of `sizes` is the sorted tuple of the variables that a derivative is taken for.
    """

    def __init__(self, value, sizes=()):
        self.value = mpf(value)
        self.sizes = {(): abs(self.value), **dict(sizes)}

    def __add__(self, other):
        other = _term(other)
        return Term(self.value + other.value, _largest(*self.sizes.items(), *other.sizes.items()))

    def __mul__(self, other):
        other = _term(other)
        # Only one factor is written out at a time.
        terms = [*_products(whole(self), other), *_products(self, whole(other))]
        return Term(self.value * other.value, _largest(*terms))

    def __neg__(self):
        return Term(-self.value, self.sizes)

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * _term(other) ** -1

    def __rtruediv__(self, other):
        return self**-1 * other

    def __pow__(self, n):
        x = self.value
        return self * self if n == 2 else self.through(x**n, n * x ** (n - 1), n * x ** (n - 2))

    def __lt__(self, other):
        return self.value < _term(other).value

    def __eq__(self, other):
        return self.value == _term(other).value

    __radd__, __rmul__, __hash__ = __add__, __mul__, None

    def through(self, value, slope, curvature):
        """A function of it, given the function's value and two derivatives."""
        changes = Term(0, {key: x for key, x in self.sizes.items() if key})
        first = [(key, abs(slope) * x) for key, x in changes.sizes.items() if key]
        second = [(key, abs(curvature) * x) for key, x in _products(changes, changes) if key]
        return Term(value, _largest(*first, *second))


def _term(x):
    return x if isinstance(x, Term) else Term(x)


def _products(a, b):
    """Second derivatives are needed only for the first input."""
    for left, x in a.sizes.items():
        for right, y in b.sizes.items():
            key = tuple(sorted(left + right))
            if len(key) < 2 or (len(key) == 2 and key[1][0] == 0):
                yield key, x * y


def _largest(*terms):
    sizes = {}
    for key, size in terms:
        sizes[key] = max(size, sizes.get(key, 0))
    return sizes


def whole(x):
    """`x` as one term, whatever it was computed from."""
    return Term(x.value, {**x.sizes, (): abs(x.value)}) if isinstance(x, Term) else x


def _function(plain, derivatives):
    def function(x):
        if not isinstance(x, Term):
            return plain(mpf(x))
        return x.through(y := plain(x.value), *derivatives(x.value, y))

    return function


exp = _function(textbook.exp, lambda x, y: (y, y))
log = _function(textbook.log, lambda x, y: (1 / x, x**-2))
tanh = _function(mpmath.tanh, lambda x, y: (1, 2 * y))  # its slope is written 1 − y²
atan = _function(mpmath.atan, lambda x, y: (1 / (1 + x * x), 2 * x / (1 + x * x) ** 2))
lgamma = _function(textbook.lgamma, lambda x, y: (mpmath.psi(0, x), mpmath.psi(1, x)))
ndtr = _function(textbook.ndtr, lambda x, y: (mpmath.npdf(x), x * mpmath.npdf(x)))


def log_softmax(logits):
    top = _term(max(logits)).value  # or a huge logit would swallow the logarithm beside it
    normaliser = log(sum(exp(x - top) for x in logits))
    return [whole(x - top - normaliser) for x in logits]


def largest_terms(reference, *names):
    """The `terms` of a `Case` whose inputs have these names."""

    def terms(settings, *inputs):
        rows = [x if isinstance(x, list) else [x] for x in inputs]
        # In a long row, the first of some equal elements stands for them all.
        columns = list(zip(*(x for x in rows if len(x) == len(rows[0])), strict=True))
        first = [columns.index(x) if len(columns) > 64 else i for i, x in enumerate(columns)]
        seeded = [
            [Term(x, {((k, i),): 1} if first[i] == i else {}) for i, x in enumerate(row)]
            for k, row in enumerate(rows)
        ]
        given = [x if isinstance(y, list) else x[0] for x, y in zip(seeded, inputs, strict=True)]
        sizes = _term(reference(settings, *given)).sizes
        found = {
            name: [sizes.get(((k, i),), 0) for i in first[: len(rows[k])]]
            for k, name in enumerate(names)
        }
        hessian = [[sizes.get(((0, min(i, j)), (0, max(i, j))), 0) for j in first] for i in first]
        return {"value": [sizes[()]], "hessian": hessian, **found}

    return terms


def with_terms(loss, reference, *arguments, **keywords):
    """A `Case` whose results may be off by 8 eps of the largest term of their definition."""
    names = [x.name for x in loss.inputs if not (x.classes and keywords.get("labels"))]
    return Case(loss, reference, *arguments, terms=largest_terms(reference, *names), **keywords)
