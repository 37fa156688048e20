"""The porting rows of the losses that sort, against the installed peers."""

import jax
import numpy as np
import pytest

from tests.porting.ordered import PEER
from tests.porting.table import SETTINGS, run_ours, sample


@pytest.mark.filterwarnings("ignore:Ties in `time`", "ignore::DeprecationWarning")
@pytest.mark.parametrize("row", PEER.rows, ids=lambda row: row.loss)
def test_both_calls_give_the_same_number(row):
    names = sample() | SETTINGS
    with jax.enable_x64():
        want = np.asarray(eval(row.theirs, PEER.namespace() | names))
    np.testing.assert_allclose(run_ours(row.ours, names), want, rtol=1e-6)  # some work in float32
