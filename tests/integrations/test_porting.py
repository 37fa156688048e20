"""The porting table, against the installed peers."""

import inspect
import re

import jax
import numpy as np
import pytest

import xploss
from tests.porting import PEERS, PYTHON_PEERS, keras, optax, sklearn, torch
from tests.porting.table import SETTINGS, for_peer, run_ours, sample
from tests.support.oracle import BOUND
from tools import accuracy_table, porting_table

pytestmark = pytest.mark.second_tier


def rows_of(peers):
    params = [
        pytest.param(peer, row, id=f"{peer.name}-{row.class_name}", marks=one_worker(peer))
        for peer in peers
        for row in peer.rows
    ]
    return pytest.mark.parametrize(("peer", "row"), params)


def one_worker(peer):
    """So that only one of them imports the peer."""
    return pytest.mark.xdist_group(peer.name)


@pytest.fixture(autouse=True)
def _without_compiling():
    with xploss.use_kernels(False):
        yield


@rows_of(peer for peer in PEERS if peer.namespace)
@pytest.mark.filterwarnings("ignore:Ties in `time` detected")  # torchsurv says which rule it takes
def test_both_calls_give_the_same_number(peer, row):
    names = sample(flat=peer.flat) | SETTINGS
    with jax.enable_x64(wide := "float64" in peer.dtypes):
        want = np.asarray(eval(row.theirs, peer.namespace() | for_peer(peer, names)))
    got = np.asarray(run_ours(row.ours, names))
    assert got.shape == want.shape
    wide = wide and "neg_partial_log_likelihood" not in row.theirs  # which returns float32
    np.testing.assert_allclose(got, want, rtol=1e-10 if wide else 1e-5, atol=1e-14)


@rows_of(peer for peer in PEERS if not peer.namespace)
def test_our_side_of_the_other_rows_runs(peer, row):
    value = run_ours(row.ours, sample(flat=peer.flat) | SETTINGS)
    assert value.shape == ()
    assert np.isfinite(value)


LOSSES_OF = {
    torch.PEER: lambda names: {n for n in dir(names["nn"]) if n.endswith("Loss")},
    optax.PEER: lambda names: {n for n, f in names.items() if callable(f) and n[0] != "_"},
    keras.PEER: lambda names: {n for n, f in names.items() if inspect.isclass(f)} - {"Loss"},
    sklearn.PEER: lambda names: {
        name
        for name, found in names.items()
        if re.fullmatch(r"(?!_|Cy|Base)\w+(_loss|_error|_deviance|Loss|Error|LossIdentity)", name)
        and callable(found)
    },
}


@pytest.mark.parametrize(
    "peer", [pytest.param(peer, id=peer.name, marks=one_worker(peer)) for peer in PYTHON_PEERS]
)
def test_each_loss_of_a_peer_has_a_row_or_is_said_to_be_lacking(peer):
    mentioned = set(re.findall(r"\w+", " ".join(f"{row.theirs} {row.note}" for row in peer.rows)))
    assert LOSSES_OF[peer](peer.namespace()) - mentioned == set(peer.lacking)


@pytest.mark.xdist_group(optax.PEER.name)
def test_the_accuracy_table_tells_a_right_result_from_a_wrong_one():
    (job,) = accuracy_table.jobs(["LogCoshLoss"])
    job = job._replace(rivals=[rival for rival in job.rivals if rival.peer is optax.PEER])
    worst, _ = accuracy_table.measure(job, "float32", batches=1)
    assert worst["xploss", "value"][0] <= BOUND < worst["optax", "value"][0]


def test_the_page_is_current():
    current = porting_table.PAGE.read_text("utf-8") == porting_table.page()
    assert current, "run `python -m tools.porting_table`"
