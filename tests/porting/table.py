"""What the table is made of. Its calls are source text, so that what is printed is what runs."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np
import scipy.special

import xploss

ROWS, CLASSES = 8, 4


@dataclasses.dataclass(frozen=True)
class Row:
    """A peer's call, which equals `factor * xploss.loss(inputs) then`."""

    theirs: str
    loss: str
    inputs: str
    _: dataclasses.KW_ONLY
    factor: float = 1
    then: str = ""
    note: str = ""
    same_function: bool = True
    """Whether the two are one function of a single unit, over the whole of our loss's domain."""
    gradient: str = ""
    """The peer's call for each unit's gradient, if it has a closed form."""

    @property
    def ours(self):
        factor = f"{self.factor:g} * " if self.factor != 1 else ""
        return f"{factor}xploss.{self.loss}({self.inputs}){self.then}"

    @property
    def class_name(self):
        return self.loss.partition("(")[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Peer:
    name: str
    intro: str
    rows: list[Row]
    lacking: tuple[str, ...]
    namespace: Callable[[], dict] | None = None
    """Imports the peer, and returns the names that its calls use. None if it is not Python."""
    asarray: Callable = np.asarray
    flat: bool = False
    """Whether its elementwise losses take vectors only."""
    dtypes: tuple[str, ...] = ("float32", "float64")
    autodiff: Literal["torch", "jax"] | None = None


ELEMENTWISE = {
    "x": "a real prediction, score or logit",
    "y": "a real target",
    "u": "a second real prediction",
    "v": "a third real prediction",
    "p": "a predicted probability",
    "t": "a target probability",
    "mu": "a positive prediction",
    "k": "a positive target",
    "signs": "a label of −1 or 1",
    "bits": "a label of 0 or 1",
}
BY_ROW = {
    "logits": "a row of logits or scores for each sample",
    "probs": "a predicted distribution for each sample",
    "dist": "a target distribution for each sample",
    "labels": "an integer class for each sample",
    "onehot": "`labels` as one-hot rows",
    "pair_signs": "−1 or 1 for each pair of rows",
}
SEQUENCES = {
    "frames": "log-probabilities of shape `(T, N, C)`",
    "text": "a padded row of labels for each sample",
    "frame_counts": "how many frames each sample has",
    "text_lengths": "how many labels each sample has",
    "frame_padding": "1 for each frame beyond those, in shape `(N, T)`",
    "text_padding": "1 for each place of `text` beyond those",
    "images": "logits of shape `(N, C, H, W)`",
    "masks": "an integer class for each pixel of those",
    "grades": "the relevance of each item of a list",
}

SETTINGS = {
    "alpha": 0.3,
    "beta": 0.6,
    "class_weight": np.array([0.5, 2.0, 1.25, 3.0]),
    "delta": 0.7,
    "eps": 0.01,
    "epsilon": 0.4,
    "gamma": 1.5,
    "label_smoothing": 0.2,
    "lambda_": 0.35,
    "m_minus": 0.2,
    "m_plus": 0.8,
    "margin": 0.4,
    "period": 2.5,
    "pos_weight": np.array([2.0, 0.5, 3.0, 1.5]),
    "power": 1.3,
    "q": 0.7,
    "quantile": 0.2,
    "smooth": 0.5,
}
"""A value for each setting that a row names. None is a default, which would hide a mix-up."""


def sample(*, flat=False):
    """An array for each name, with `ROWS` samples."""
    rng, shape = np.random.default_rng(0), (ROWS, CLASSES)
    x, y, u, v, logits = rng.normal(scale=1.5, size=(5, *shape))
    p, t = rng.uniform(0.05, 0.95, (2, *shape))
    mu, k = rng.lognormal(size=(2, *shape))
    probs, dist = rng.dirichlet(np.full(CLASSES, 2), (2, ROWS))
    signs, labels = rng.choice([-1.0, 1.0], shape), rng.permutation(ROWS) % CLASSES
    elementwise = [x, y, u, v, p, t, mu, k, signs, (signs + 1) / 2]
    by_row = [logits, probs, dist, labels, np.eye(CLASSES)[labels], signs[:, 0]]
    frames, images = rng.normal(size=(6, *shape)), rng.normal(size=(*shape, 3, 5))
    counts = [rng.integers(5, 7, ROWS), rng.integers(1, 4, ROWS)]
    paddings = [
        1.0 * (np.arange(size) >= n[:, None]) for size, n in zip((6, 3), counts, strict=True)
    ]
    text, masks = rng.integers(1, CLASSES, (ROWS, 3)), rng.integers(CLASSES, size=(ROWS, 3, 5))
    sequences = [
        scipy.special.log_softmax(frames, -1),
        text,
        *counts,
        *paddings,
        images,
        masks,
        k // 1,
    ]
    return {
        **dict(zip(SEQUENCES, sequences, strict=True)),
        **{
            name: a.ravel() if flat else a for name, a in zip(ELEMENTWISE, elementwise, strict=True)
        },
        **dict(zip(BY_ROW, by_row, strict=True)),
    }


def run_ours(source, names):
    return eval(source, {"xploss": xploss, "np": np, "scipy": scipy, **names})


def for_peer(peer, names):
    """The names, with each array in the peer's library."""
    return {k: peer.asarray(v) if isinstance(v, np.ndarray) else v for k, v in names.items()}
