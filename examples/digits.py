"""Trains on scikit-learn's digits through NumPy, torch and JAX.

First a small capsule network with the margin loss, in torch and in JAX. Then one model for each
founding loss by plain gradient descent in all three, whose loss curves should coincide.
"""

import argparse
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
DESCENT_STEPS = 300

# Each loss with its step size. They differ by the losses' scales: 1, 1/2 and 1/10 per output.
FOUNDING_LOSSES = [
    (
        xploss.SumSquaredErrorLoss(),
        xploss.torch.SumSquaredErrorLoss(),
        xploss.jax.sum_squared_error_loss,
        0.5,
    ),
    (
        xploss.HalfSumSquaredErrorLoss(),
        xploss.torch.HalfSumSquaredErrorLoss(),
        xploss.jax.half_sum_squared_error_loss,
        1.0,
    ),
    (xploss.MarginLoss(), xploss.torch.MarginLoss(), xploss.jax.margin_loss, 5.0),
]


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


def descend_in_numpy(loss, weights, rate, images, target):
    for _ in range(DESCENT_STEPS):
        pred = 1 / (1 + np.exp(-images @ weights))
        yield loss(pred, target)
        weights = weights - rate * images.T @ (loss.grad(pred, target) * pred * (1 - pred))


def descend_in_torch(criterion, weights, rate, images, target):
    weights, images = torch.tensor(weights, requires_grad=True), torch.tensor(images)
    optimizer = torch.optim.SGD([weights], rate)
    for _ in range(DESCENT_STEPS):
        optimizer.zero_grad()
        value = criterion(torch.sigmoid(images @ weights), target)
        value.backward()
        optimizer.step()
        yield value.item()


def descend_in_jax(function, weights, rate, images, target):
    step = jax.jit(jax.value_and_grad(lambda w: function(jax.nn.sigmoid(images @ w), target)))
    for _ in range(DESCENT_STEPS):
        value, grad = step(weights)
        weights = weights - rate * grad
        yield float(value)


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


def run_descents(rng, train, panels):
    images, target = train[0], np.eye(CLASSES, dtype="float32")[train[1]]
    start = rng.normal(0, 0.05, (PIXELS, CLASSES)).astype("float32")
    descents = {"NumPy": descend_in_numpy, "torch": descend_in_torch, "JAX": descend_in_jax}
    for (*forms, rate), axes in zip(FOUNDING_LOSSES, panels, strict=True):
        title, curves = type(forms[0]).__name__, []
        styles = [{"linewidth": 6, "color": "0.8"}, {"linewidth": 2}, {"linestyle": (0, (4, 6))}]
        for (name, descend), form, style in zip(descents.items(), forms, styles, strict=True):
            steps = descend(form, start, rate, images, target)
            curves.append(
                np.array(list(tqdm(steps, f"{title} in {name}", DESCENT_STEPS, leave=False)))
            )
            axes.plot(curves[-1], label=name, **style)
        gap = max(np.abs(a - b).max() for a, b in combinations(curves, 2))
        print(
            f"{title}: {curves[0][0]:.4f} -> {curves[0][-1]:.4f}, "
            f"largest gap between the three curves {gap:.1e}"
        )
        axes.set(title=title, xlabel="step", yscale="log")
        axes.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="loss_curves.png", help="where to save the curves")
    picture = parser.parse_args().picture

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    split = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    train, test = split[::2], split[1::2]

    rng, figure = np.random.default_rng(0), Figure(figsize=(15, 3.6), layout="constrained")
    capsule_axes, *panels = figure.subplots(1, 4)
    run_capsule_networks(rng, train, test, capsule_axes)
    run_descents(rng, train, panels)

    lengths = rng.random((len(train[1]), CLASSES), "float32")
    for name, convert in [("NumPy", np.asarray), ("torch", torch.tensor), ("JAX", jnp.asarray)]:
        print(f"On {name}, {xploss.MarginLoss().explain(convert(lengths), train[1])}")
    figure.savefig(picture, dpi=110)
    print(f"Saved the curves to {picture}")


if __name__ == "__main__":
    main()
