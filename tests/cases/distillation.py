import xploss
from tests.support.terms import exp, log, log_softmax, with_terms


def cooled(s, *rows):
    return [log_softmax([x / s.temperature for x in row]) for row in rows]


def divergence(log_q, log_p):
    return sum(exp(a) * (a - b) for a, b in zip(log_q, log_p, strict=True))


def distillation(s, student, teacher):
    log_p, log_q = cooled(s, student, teacher)
    return (divergence(log_p, log_q) if s.reverse else divergence(log_q, log_p)) * s.temperature**2


def jensen_shannon(s, student, teacher):
    log_p, log_q = cooled(s, student, teacher)
    log_m = [
        log(exp(a) * (1 - s.beta) + exp(b) * s.beta) for a, b in zip(log_p, log_q, strict=True)
    ]
    return divergence(log_q, log_m) * s.beta + divergence(log_p, log_m) * (1 - s.beta)


CASES = [
    with_terms(xploss.DistillationLoss(2.0), distillation),
    with_terms(xploss.DistillationLoss(reverse=True), distillation, "reverse"),
    with_terms(xploss.JensenShannonLoss(0.25, 1.5), jensen_shannon),
]
