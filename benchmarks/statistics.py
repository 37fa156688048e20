"""Times the losses of statistics on 1M targets: `python -m benchmarks.statistics [names]`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scoringrules
import torch
from coral_pytorch.losses import corn_loss
from jax.scipy import stats
from kornia.losses import cauchy_loss

import xploss
from benchmarks.runners import by_jax, by_numpy, by_torch
from benchmarks.timing import Ratio, race

TARGETS = 2**20


def of_parameters(density):
    return lambda p, t: -density(t, p[:, 0], *jnp.exp(p[:, 1:]).T).mean()


def negative_binomial(p, t):
    return -stats.nbinom.logpmf(t, jnp.exp(p[:, 1]), jax.nn.sigmoid(p[:, 1] - p[:, 0])).mean()


def aft(x, lower, upper):
    exact, ends = lower == upper, upper < np.inf
    a, b = jnp.log(lower) - x, jnp.log(jnp.where(ends & ~exact, upper, 2 * lower)) - x
    between = stats.norm.sf(a) - jnp.where(ends, stats.norm.sf(b), 0)
    return -jnp.where(exact, stats.norm.logpdf(a) - jnp.log(lower), jnp.log(between)).mean()


def jobs():
    """For each loss, its inputs, and its peers with what runs them."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, TARGETS)).astype("float32")
    two, three, four = (rng.normal(0, 0.5, (TARGETS, n)).astype("float32") for n in (2, 3, 4))
    counts, time = rng.poisson(3, TARGETS).astype("float32"), np.exp(y)
    upper = time * rng.choice(np.float32([1, 2, np.inf]), TARGETS)

    def in_jax(function, name="JAX"):
        return {name: lambda inputs: by_jax(function, inputs)}

    def in_torch(function, name):
        return {name: lambda inputs: by_torch(function, inputs)}

    def crps(t, mean, scale):
        return -scoringrules.crps_normal(t, mean, scale, backend="jax")

    def tukey(p, t, c=4.685):
        return (c * c / 6 * (1 - jax.nn.relu(1 - ((p - t) / c) ** 2) ** 3)).mean()

    return {
        "ExpectileLoss": (
            [x, y],
            in_jax(lambda p, t: (jnp.where(p < t, 0.8, 0.2) * (p - t) ** 2).mean()),
        ),
        "CauchyLoss": (
            [x, y],
            in_torch(lambda p, t: cauchy_loss(p, t, "mean"), "kornia")
            | in_jax(lambda p, t: jnp.log1p((p - t) ** 2 / 2).mean()),
        ),
        "TukeyLoss": ([x, y], in_jax(tukey)),
        "OrdinalLoss": (
            [four, rng.integers(5, size=TARGETS)],
            in_torch(lambda p, t: corn_loss(p, t, 5), "coral-pytorch"),
        ),
        "NormalNLLLoss": ([two, y], in_jax(of_parameters(stats.norm.logpdf))),
        "LaplaceNLLLoss": ([two, y], in_jax(of_parameters(stats.laplace.logpdf))),
        "NormalCRPSLoss": ([two, y], in_jax(of_parameters(crps), "scoringrules on JAX")),
        "StudentTNLLLoss": (
            [three, y],
            in_jax(of_parameters(lambda t, mean, scale, df: stats.t.logpdf(t, df, mean, scale))),
        ),
        "NegativeBinomialNLLLoss": ([two, counts], in_jax(negative_binomial)),
        "AFTLoss": ([x / 2, time, upper], in_jax(aft)),
    }


def main():
    print(f"Value and gradient in float32, on {torch.get_num_threads()} threads")
    for name, (inputs, peers) in jobs().items():
        if name not in (sys.argv[1:] or [name]):
            continue
        ours = by_numpy(getattr(xploss, name)(*[0.8] * (name == "ExpectileLoss")), inputs)
        runners = {peer: make(inputs) for peer, make in peers.items()}
        for run in runners.values():  # a time means nothing unless both do the same job
            np.testing.assert_allclose(float(run()[0]), ours()[0], 1e-3, err_msg=name)
        timings = race({"ours": ours, **runners}, 5)
        for peer in peers:
            ratio = Ratio.of(timings[peer], timings["ours"])
            print(name, timings["ours"], peer, timings[peer], ratio, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
