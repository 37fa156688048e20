"""mpmath functions for the cases' definitions.

The oracle evaluates a definition hundreds of times with one number changed, so these remember.
"""

import functools

import mpmath


def _remembering(function):
    cached = functools.lru_cache(maxsize=4096)(lambda x, bits: function(x))
    return lambda x: cached(x, mpmath.mp.prec)


exp, log, sqrt = map(_remembering, (mpmath.exp, mpmath.log, mpmath.sqrt))
lgamma, ndtr = map(_remembering, (mpmath.loggamma, mpmath.ncdf))


def log_softmax(logits):
    normaliser = log(sum(exp(x) for x in logits))
    return [x - normaliser for x in logits]


def length(vector):
    return sqrt(sum(x**2 for x in vector))
