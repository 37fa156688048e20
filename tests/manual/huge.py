"""Checks 64-bit indexing on more than 2³¹ float16 elements. Run by `nox -s huge`."""

import numpy as np

import xploss

COLUMNS = 1024
ROWS = 2**21 + 3


def main():
    pred = np.zeros((ROWS, COLUMNS), "float16")
    pred[-1, -1] = 8
    assert pred.size > 2**31

    target = np.broadcast_to(np.float16(0), pred.shape)
    value, grad = xploss.MSELoss(reduction="sum").value_and_grad(pred, target)
    assert (value, grad[-1, -1], np.count_nonzero(grad.view("uint16"))) == (64, 16, 1)

    loss, labels = xploss.CrossEntropyLoss(reduction="none"), np.full(ROWS, COLUMNS - 1)
    values, _ = loss.value_and_grad(pred, labels, out=grad)
    want = loss.value_and_grad(pred[-2:], labels[-2:])
    assert (values[-2:] == want[0]).all()
    assert (grad[-2:] == want[1]).all()

    # As one row, whose label is beyond the range of 32 bits.
    value = xploss.CrossEntropyLoss()(pred.reshape(-1), pred.size - 1)
    np.testing.assert_allclose(value, np.log(pred.size - 1 + np.exp(8)) - 8, rtol=1e-6)
    print(f"Right on {pred.size:,} elements.")


if __name__ == "__main__":
    main()
