"""Compares every loss's kernels with its formulas, on whatever platform this runs on.

python -m tools.platforms.compare [--torch]
"""

import argparse
import platform
import sys
import traceback
import warnings
from unittest import mock

import numpy as np

import xploss
from tests.cases import FIRST_CASES
from tests.support.user_losses import EveryOperation
from xploss._kernels.cpu.executable import CpuExecutable

TOLERANCES = {"float16": 2e-3, "float32": 1e-4, "float64": 1e-12}
"""Relative to a result's largest element. The two sides round in another order."""
WITHOUT_SECOND_DERIVATIVES = {type(case.loss) for case in FIRST_CASES if not case.can("hessian")}


def derivatives(loss, inputs):
    """The value, the gradient, and whichever second derivatives the loss has."""
    results = list(loss.value_and_grad(*inputs))
    vector = np.cos(np.arange(inputs[0].size, dtype=inputs[0].dtype)).reshape(inputs[0].shape)
    if type(loss) not in WITHOUT_SECOND_DERIVATIVES:
        results += [*loss.grad_and_hessian(*inputs), loss.hvp(*inputs, vector=vector)]
    return results


def value_and_gradient(loss, inputs):
    return loss.value_and_grad(*inputs)


def value(loss, inputs):
    return [loss(*inputs)]


def by_autograd(loss, inputs):
    import torch

    pred, *others = map(torch.tensor, inputs)
    (result := loss(pred.requires_grad_(), *others)).sum().backward()
    return result.detach().numpy(), pred.grad.numpy()


def other_loops():
    """Each kind of loop over rows, with enough of them for several threads."""
    rng = np.random.default_rng(0)
    for classes in (3, 5, 7, 10, 64, 301):
        logits = rng.normal(size=(100_000 // classes, classes))
        labels = rng.integers(classes, size=len(logits))
        for dtype in TOLERANCES:
            yield xploss.CrossEntropyLoss(reduction="sum"), [logits.astype(dtype), labels]
    yield xploss.CrossEntropyLoss(axis=0), [logits.T.copy(), labels]
    yield xploss.RMSELoss(), list(rng.normal(size=(2, 2**19 + 5)))
    yield xploss.ListMLELoss(), list(rng.normal(size=(2, 40, 1000)))


def checks(with_torch):
    for dtype in ("float32", "float64"):
        for case in FIRST_CASES:
            yield derivatives, case.loss, case.sample(dtype)
            if with_torch and dtype == "float32":
                yield by_autograd, case.loss, case.sample()
        # This finds a function of the C library that has another name here.
        grid = np.meshgrid(np.array([0.125, 0.6875], dtype), np.arange(30, dtype=dtype))
        yield value, EveryOperation(reduction="none"), grid
    for loss, inputs in other_loops():
        yield value_and_gradient, loss, inputs
        if with_torch:
            yield by_autograd, loss, inputs


def compare(method, loss, inputs):
    with mock.patch.object(
        CpuExecutable, "run", autospec=True, side_effect=CpuExecutable.run
    ) as run:
        got = method(loss, inputs)
    assert run.called, loss.explain(*inputs)
    with xploss.use_kernels(False):
        want = method(loss, inputs)
    for x, y in zip(got, want, strict=True):
        bound = TOLERANCES[inputs[0].dtype.name] * np.abs(y[np.isfinite(y)]).max()
        np.testing.assert_allclose(x, y, rtol=0, atol=bound, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true", help="also train through torch")
    jobs, failed = list(checks(parser.parse_args().torch)), 0
    warnings.simplefilter("error", RuntimeWarning)  # as a kernel that gives way raises
    for method, loss, inputs in jobs:
        try:
            compare(method, loss, inputs)
        except Exception:
            failed += 1
            print(f"FAILED: {method.__name__} of {loss}, {inputs[0].dtype}", flush=True)
            traceback.print_exc(limit=-2)
    where = f"{sys.platform} {platform.machine()}, Python {platform.python_version()}"
    print(f"{where}: {len(jobs) - failed} comparisons agree, and {failed} do not")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
