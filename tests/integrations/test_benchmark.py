"""The benchmark times the right thing. No test here reads a time."""

import numpy as np
import pytest

import xploss
from benchmarks import cases, jobs, peers, report, runners
from benchmarks.formulas import FORMULAS

pytestmark = pytest.mark.second_tier


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("name", [*jobs.LOSSES, jobs.DENSE])
def test_every_loss_has_a_peer_that_agrees_with_it(name):
    """A new loss fails here until benchmarks/formulas.py has it."""
    job = jobs.draw(name, 1000, cases.PLAIN, seed=0)
    with xploss.use_kernels(False):
        value, grads = runners.on_numpy(job)()
    got = runners.in_eager_torch(job, ours=False)[1]()
    np.testing.assert_allclose(got[0], value, rtol=1e-3, atol=1e-5)
    if name != "CTCLoss":  # torch's gradient is for the logits
        want = grads[0] if isinstance(grads, tuple) else grads
        assert np.linalg.norm(got[1].numpy() - want) <= 1e-2 * np.linalg.norm(want)
    assert name in (*FORMULAS, *peers.OPTAX, jobs.DENSE)


def test_a_peer_that_does_another_job_is_caught(monkeypatch):
    monkeypatch.setitem(FORMULAS, "CauchyLoss", lambda xp, p, t: xp.log1p((p - t) ** 2))
    with pytest.raises(AssertionError, match="CauchyLoss"):
        cases.Race(cases.Case(cases.SIZES, "CauchyLoss", 1000), 0, [cases.COMPILED, cases.JAX])


def test_the_page_has_the_figures_of_the_data_file():
    assert report.by_route(report.load(report.DATA)) in report.PAGE.read_text("utf-8")
