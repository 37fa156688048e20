"""Trains on scikit-learn's digits through NumPy, torch and JAX.

First a small capsule network with the margin loss, in torch and in JAX. Then a linear classifier by
gradient descent in NumPy, compiled torch and jitted JAX, whose loss curves should coincide. Each of
those runs the fused kernel, which is timed beside the framework's own loss. Without a C++ compiler,
torch runs eagerly.
"""

import argparse
import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import xploss
import xploss.jax
import xploss.torch

PIXELS, CLASSES = 64, 10
PRIMARY, PRIMARY_SIZE, CAPSULE_SIZE, ROUTING_STEPS = 16, 8, 8, 2
EPOCHS, BATCH, ADAM_RATE = 30, 64, 0.005
DESCENT_STEPS, DESCENT_RATE = 300, 2.0
COPIES, NOISE = 12, 0.1
TIMED_SHAPE = (2048, 1000)


def squash(xp, vectors):
    """Shrinks each vector to a length below 1."""
    squares = (vectors**2).sum(-1)[..., None]
    return vectors * xp.sqrt(squares + 1e-12) / (1 + squares)


def capsules(xp, weights, images):
    """One vector per class, by routing between two layers of capsules. `xp` is torch or jnp."""
    encoder, bias, transforms = weights
    primary = squash(xp, xp.tanh(images @ encoder + bias).reshape(-1, PRIMARY, PRIMARY_SIZE))
    votes = xp.einsum("npi,pcio->npco", primary, transforms)
    agreement = xp.zeros_like(votes[..., 0])
    for _ in range(ROUTING_STEPS):
        coupling = xp.exp(agreement) / xp.exp(agreement).sum(-1)[..., None]
        outputs = squash(xp, xp.einsum("npc,npco->nco", coupling, votes))
        agreement = agreement + xp.einsum("npco,nco->npc", votes, outputs)
    return outputs


def train_capsules_in_torch(weights, batches):
    weights = [torch.tensor(w, requires_grad=True) for w in weights]
    criterion = xploss.torch.CapsuleMarginLoss(reduction="batchmean")
    optimizer, curve = torch.optim.Adam(weights, ADAM_RATE), []
    for images, labels in batches:
        optimizer.zero_grad()
        value = criterion(capsules(torch, weights, torch.tensor(images)), labels)
        value.backward()
        optimizer.step()
        curve.append(value.item())
    return [w.detach().numpy() for w in weights], curve


def train_capsules_in_jax(weights, batches):
    def objective(weights, images, labels):
        vectors = capsules(jnp, weights, images)
        return xploss.jax.capsule_margin_loss(vectors, labels, reduction="batchmean")

    @jax.jit
    def step(weights, state, images, labels):
        value, grads = jax.value_and_grad(objective)(weights, images, labels)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, updates), state, value

    optimizer, curve = optax.adam(ADAM_RATE), []
    state = optimizer.init(weights)
    for images, labels in batches:
        weights, state, value = step(weights, state, images, labels)
        curve.append(float(value))
    return [np.asarray(w) for w in weights], curve


def step_in_numpy(ours):
    """A function of logits and labels that gives the cross-entropy and its gradient."""
    if ours:
        return xploss.CrossEntropyLoss().value_and_grad

    def step(logits, labels):
        log_p, rows = scipy.special.log_softmax(logits, axis=1), np.arange(len(labels))
        grad = np.exp(log_p)
        grad[rows, labels] -= 1
        return -log_p[rows, labels].mean(), grad / len(labels)

    return step


@functools.cache
def torch_can_compile():
    try:
        torch.compile(lambda x: x + 1)(torch.ones(2))
    except RuntimeError as error:
        print("torch.compile needs a C++ compiler and does not work here, so torch runs eagerly.")
        print("    It said:", str(error).strip().partition("\n")[0])
        return False
    return True


def step_in_torch(ours):
    criterion = (xploss.torch if ours else torch.nn).CrossEntropyLoss()
    if torch_can_compile():
        criterion = torch.compile(criterion, dynamic=False)

    def step(logits, labels):
        value = criterion(logits := logits.detach().requires_grad_(), labels)
        return value.detach(), torch.autograd.grad(value, logits)[0]

    return step


def step_in_jax(ours):
    def theirs(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    step = jax.jit(jax.value_and_grad(xploss.jax.cross_entropy_loss if ours else theirs))
    return lambda logits, labels: jax.block_until_ready(step(logits, labels))


def routes():
    in_torch = "compiled torch" if torch_can_compile() else "eager torch"
    return [
        ("NumPy", np.asarray, step_in_numpy, "SciPy's log_softmax"),
        (in_torch, torch.tensor, step_in_torch, "torch.nn"),
        ("jitted JAX", jnp.asarray, step_in_jax, "optax"),
    ]


def descend(step, weights, images, labels):
    curve = []
    for _ in range(DESCENT_STEPS):
        value, grad = step(images @ weights, labels)
        weights = weights - DESCENT_RATE * images.T @ grad
        curve.append(float(value))
    return np.asarray(weights), np.array(curve)


def milliseconds(step, *inputs):
    step(*inputs)  # compiles
    return 1e3 * np.median(timeit.repeat(lambda: step(*inputs), number=3, repeat=9)) / 3


def run_capsule_networks(rng, train, test, axes):
    def normal(scale, *shape):
        return rng.normal(0, scale, shape).astype("float32")

    width = PRIMARY * PRIMARY_SIZE
    start = [
        normal(0.1, PIXELS, width),
        normal(0.1, width),
        normal(0.3, PRIMARY, CLASSES, PRIMARY_SIZE, CAPSULE_SIZE),
    ]
    order = np.concatenate([rng.permutation(len(train[0])) for _ in range(EPOCHS)])
    batches = [
        (train[0][rows], train[1][rows])
        for rows in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    ]
    for name, fit in [("torch", train_capsules_in_torch), ("JAX", train_capsules_in_jax)]:
        weights, curve = fit(start, tqdm(batches, f"Capsule network in {name}", leave=False))
        lengths = np.linalg.norm(capsules(np, weights, test[0]), axis=-1)
        accuracy = np.mean(lengths.argmax(-1) == test[1])
        print(f"Capsule network in {name}: held-out accuracy {accuracy:.3f}")
        axes.plot(curve, label=name, linewidth=0.8, alpha=0.8)
    axes.set(title="Capsule network (Adam)", xlabel="step", ylabel="loss", yscale="log")
    axes.legend()


def run_descents(rng, train, test, axes):
    # Noisy copies of each image make a batch large enough for every route to choose the kernel.
    images, labels = np.tile(train[0], (COPIES, 1)), np.tile(train[1], COPIES)
    images += NOISE * rng.standard_normal(images.shape, "float32")
    start = np.zeros((PIXELS, CLASSES), "float32")
    styles = [{"linewidth": 6, "color": "0.8"}, {"linewidth": 2}, {"linestyle": (0, (4, 6))}]
    curves = []
    for (name, convert, make_step, _), style in zip(routes(), styles, strict=True):
        weights, curve = descend(make_step(ours=True), *map(convert, (start, images, labels)))
        accuracy = np.mean((test[0] @ weights).argmax(-1) == test[1])
        print(f"Linear classifier in {name}: held-out accuracy {accuracy:.3f}")
        print("   ", explain(name, convert(images @ weights), convert(labels)))
        axes.plot(curve, label=name, **style)
        curves.append(curve)
    print(f"Largest gap between the three curves: {np.ptp(curves, axis=0).max():.1e}")
    axes.set(title="Linear classifier (gradient descent)", xlabel="step", yscale="log")
    axes.legend()


def explain(route, logits, labels):
    function = xploss.CrossEntropyLoss().explain
    if route == "compiled torch":
        return torch.compile(lambda x, y: (x + 0, function(x, y)), backend="eager")(logits, labels)[
            1
        ]
    return function(logits, labels)


def time_routes(rng):
    rows, classes = TIMED_SHAPE
    inputs = rng.standard_normal(TIMED_SHAPE, "float32"), rng.integers(classes, size=rows)
    print(f"Cross-entropy and its gradient, on {rows} rows of {classes} classes:")
    for name, convert, make_step, peer in routes():
        ours, theirs = (milliseconds(make_step(x), *map(convert, inputs)) for x in (True, False))
        print(f"    {name}: {ours:.2f} ms, {theirs / ours:.1f} times the speed of {peer}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="loss_curves.png", help="where to save the curves")
    picture = parser.parse_args().picture

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    split = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    train, test = split[::2], split[1::2]

    rng, figure = np.random.default_rng(0), Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    run_capsule_networks(rng, train, test, left)
    run_descents(rng, train, test, right)
    time_routes(rng)
    figure.savefig(picture, dpi=110)
    print(f"Saved the curves to {picture}")


if __name__ == "__main__":
    main()
