"""`plot` draws the right curves, for every loss."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import xploss
from tests.cases import every_case, needs
from tests.support.user_losses import CauchyLoss, MedianGapLoss
from xploss.plotting import plot


def curves(figure):
    """Each curve's label, x, value and derivative."""
    return [
        (value.get_label(), *value.get_data(), slope.get_ydata())
        for left, right in zip(figure.axes[::2], figure.axes[1::2], strict=True)
        for value, slope in zip(left.lines, right.lines, strict=True)
    ]


@every_case
@needs("any shape")
def test_every_loss_has_a_curve_and_the_derivative_of_that_curve(case):
    with xploss.use_kernels(False):
        drawn = curves(plot(case.loss))
    assert drawn
    for label, x, value, slope in drawn:
        assert label.startswith(type(case.loss._summed_losses[0]).__name__)
        assert np.isfinite([value, slope]).all()
        assert np.ptp(value) > 0
        # Away from the few points beside a kink, a secant's slope lies between those at its ends.
        secant, ends = np.diff(value) / np.diff(x), np.sort([slope[:-1], slope[1:]], axis=0)
        assert np.sum(abs(secant - secant.clip(*ends)) > 1e-3 * abs(slope).max()) <= 2


def test_values_are_those_of_the_textbook():
    (_, r, cauchy, slope), (_, x, entropy, _) = curves(
        plot(CauchyLoss(scale=2), xploss.CrossEntropyLoss())
    )
    np.testing.assert_allclose(cauchy, np.log1p(r**2 / 4))
    np.testing.assert_allclose(slope, 2 * r / (4 + r**2))
    np.testing.assert_allclose(entropy, np.log1p(np.exp(-x)))


def test_losses_share_panels_only_if_they_share_an_axis():
    figure = plot(xploss.MSELoss(), xploss.HingeLoss(), xploss.HuberLoss(10.0))
    assert [(axes.get_xlabel(), len(axes.lines)) for axes in figure.axes[::2]] == [
        ("pred − target", 2),
        ("pred × label", 1),
    ]
    assert figure.axes[0].lines[0].get_xdata().max() > 10


def test_a_vector_parameter_gives_a_curve_for_each_element():
    drawn = curves(plot(xploss.QuantileLoss(torch.tensor([0.25, 0.9])), limits=(-1, 2)))
    assert [(label, x[0], x[-1]) for label, x, _, _ in drawn] == [
        ("QuantileLoss(quantile=0.25)", -1, 2),
        ("QuantileLoss(quantile=0.9)", -1, 2),
    ]


def test_a_loss_without_a_derivative_shows_its_value():
    ((_, _, value, slope),) = curves(plot(MedianGapLoss()))
    assert np.isfinite(value).all()
    assert np.isnan(slope).all()


def test_the_figure_saves_without_a_display():
    file = io.BytesIO()
    plot(xploss.BCELoss()).savefig(file, format="png", dpi=30)
    assert file.getvalue().startswith(b"\x89PNG")


@pytest.mark.parametrize("losses", [(), (xploss.MSELoss,), ([xploss.MSELoss()],)])
def test_anything_but_losses_is_refused(losses):
    with pytest.raises(TypeError, match="plot needs a loss"):
        plot(*losses)


def test_only_the_call_needs_matplotlib_and_it_names_the_extra():
    program = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "import xploss.plotting, xploss.testing\n"
        "xploss.plotting.plot(xploss.MSELoss())"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "extra 'plot'" in error
