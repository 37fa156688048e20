"""Launches one kernel from the library that is named, and checks its result."""

import sys
from importlib.metadata import version

import jax
import numpy as np

import xploss
import xploss.jax
from tools.gpu_check.device import CUPY, JAX_PLATFORM, TORCH

LOSS = xploss.MSELoss(reduction="sum")
PRED, TARGET = np.arange(1000, dtype="float32") % 7, np.ones(1000, "float32")


def by_kernel(xp):
    with xp.activate(float64=False):
        path = LOSS.explain(xp.asarray(PRED), xp.asarray(TARGET))
        assert "fused CUDA kernel" in path, path
        return xp.run(LOSS, "value_and_grad", PRED, TARGET), path


def by_jax():
    device = jax.devices(JAX_PLATFORM)[0]
    results = jax.jit(jax.value_and_grad(LOSS))(*jax.device_put((PRED, TARGET), device))
    return results, f"JAX {version('jax')} ran it on {device.device_kind}"


def main(library):
    (value, grad), path = (
        by_jax() if library == "jax" else by_kernel({"cupy": CUPY, "torch": TORCH}[library])
    )
    np.testing.assert_array_equal(value, ((PRED - TARGET) ** 2).sum())
    np.testing.assert_array_equal(grad, 2 * (PRED - TARGET))
    print(path)


if __name__ == "__main__":
    main(sys.argv[1])
