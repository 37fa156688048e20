"""Uses an installed xploss that has no extras. Run by `nox -s install`."""

import importlib.resources
import importlib.util

import xploss
import xploss.cupy

assert "site-packages" in xploss.__file__
assert not any(importlib.util.find_spec(name) for name in ("torch", "jax", "cupy", "scipy"))
assert (importlib.resources.files("xploss") / "py.typed").is_file()

loss, inputs = xploss.MSELoss(), ([1.0, 3.0], [0.0, 1.0])
assert loss(*inputs) == 2.5
assert "fused" in loss.explain(*inputs)
assert "__global__" in xploss.cupy.kernel_source(loss, *inputs)
print(f"xploss {xploss.__version__} works from {xploss.__file__}")
