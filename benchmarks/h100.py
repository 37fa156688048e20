"""Compiles a JAX function for an H100, with no GPU, and counts the bytes that its kernels move.

Nothing runs, so this says nothing of values or of times. It needs the `h100` dependency group.
"""

import functools
import math
import re
from unittest import mock

import jax
from jax.experimental import topologies

_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 1 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.\-]+) = (.*?) ([a-z\-]+)\((.*?)\)(?:,|$)")
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_PARTLY_READ = ("gather", "dynamic-slice", "slice")


@functools.cache
def _sharding():
    jax.devices()  # which registers the plugin
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compiled_text(function, *arrays):
    """The optimised HLO of a function, for arrays with the shapes and dtypes of these."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding()) for x in arrays]
    with mock.patch("jax.default_backend", return_value="gpu"):
        lowered = jax.jit(function).lower(*types)
    return lowered.compile({"xla_gpu_autotune_level": 0}).as_text()


def bytes_moved(text):
    """What the kernels of a program read and write. A loop counts as one kernel."""
    computations = {
        name: [
            (*found.groups(), line)
            for line in body.splitlines()
            if (found := _INSTRUCTION.match(line))
        ]
        for name, body in re.findall(r"\n(ENTRY|%[\w.\-]+) [^\n]*\{\n(.*?)\n\}", text, re.S)
    }
    sizes, total = {}, 0
    for name, result, kind, operands, line in computations["ENTRY"]:
        sizes[name] = _size(result)
        if kind not in _FREE:
            reads = [sizes[x] for x in re.findall(r"%[\w.\-]+", operands)]
            body = computations.get("".join(re.findall(r"calls=(%[\w.\-]+)", line)), ())
            for index, size in _looked_up(body).items():
                reads[index] = min(reads[index], size)
            total += sizes[name] + sum(reads)
    return total


def _looked_up(body):
    """The bytes read of each argument of a fusion that it only looks up or slices."""

    def read(name):
        users = [x for x in body if name in re.findall(r"%[\w.\-]+", x[3])]
        if not users:
            return math.inf
        return sum(
            _size(result)
            if kind in _PARTLY_READ and operands.startswith(name)
            else read(user)
            if kind in ("bitcast", "convert", "reduce-precision")
            else math.inf
            for user, result, kind, operands, _ in users
        )

    return {int(index): read(name) for name, _, kind, index, _ in body if kind == "parameter"}


def _size(types):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in shape.split(",") if n)
        for bits, shape in arrays
    )
