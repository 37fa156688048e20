import xploss
from tests.support.terms import exp, log, log_softmax, tanh, with_terms


def capped(x, cap):
    return x if cap is None else tanh(x / cap) * cap


def cooled(s, *rows):
    pairs = zip(rows, (s.softcap, s.teacher_softcap), strict=True)
    return [log_softmax([capped(x, cap) / s.temperature for x in row]) for row, cap in pairs]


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
    with_terms(xploss.DistillationLoss(softcap=4, teacher_softcap=2), distillation, "capped"),
    with_terms(xploss.JensenShannonLoss(0.25, 1.5), jensen_shannon),
    with_terms(xploss.JensenShannonLoss(softcap=2, teacher_softcap=4), jensen_shannon, "capped"),
]
