"""Times losses that have only a formula beside their twins with hand-written derivatives.

python -m benchmarks.derived
"""

import functools

import numpy as np

import xploss
from benchmarks.timing import Ratio, race
from xploss.special import Direction, row_sum

SHAPE, ROUNDS = (4096, 1000), 7
NAMES = "CrossEntropy BCEWithLogits Huber Cosine TripletMargin LogCosh Focal Dice"


def cosine(self, xp, pred, target):
    return 1 - row_sum(xp, Direction(xp, pred).unit * Direction(xp, target).unit)


def without_derivatives(loss):
    """The built-in cosine's formula has a second branch for small angles, and this has not."""
    formula = cosine if isinstance(loss, xploss.CosineLoss) else type(loss).formula
    return type("FormulaOnly", (type(loss),), {"formula": formula})()


def inputs_for(loss):
    """A row for each form of the target."""
    numbers = [np.random.default_rng(seed).random(SHAPE, "float32") for seed in range(3)]
    yield "", numbers[: len(loss.inputs)]
    if isinstance(loss, xploss.Multiclass):
        yield ", labels", [numbers[0], np.arange(SHAPE[0]) % SHAPE[1]]


def main():
    print("| `value_and_grad` | Hand-written | Derived | Derived over hand-written |")
    print("|---|---|---|---|")
    for name in NAMES.split():
        loss = getattr(xploss, f"{name}Loss")()
        for form, inputs in inputs_for(loss):
            twins = {"written": loss, "derived": without_derivatives(loss)}
            calls = {key: functools.partial(x.value_and_grad, *inputs) for key, x in twins.items()}
            for call in calls.values():
                call()  # compiles
            written, derived = race(calls, ROUNDS).values()
            print(f"| {name}{form} | {written} | {derived} | {Ratio.of(derived, written)} |")


if __name__ == "__main__":
    main()
