"""Evaluates a classifier on a GPU, over a data set that arrives in batches.

Each sample's loss stays on the GPU, so the host waits only once, to read the results. It needs CuPy
and an NVIDIA GPU:

    python examples/gpu_evaluation.py
"""

from collections.abc import Iterable, Iterator

import cupy
import numpy as np

import xploss

SAMPLES, FEATURES, CLASSES, BATCH_SIZE = 10_000, 64, 100, 4096
UNLABELLED = -1

Batch = tuple[np.ndarray, np.ndarray]


def load_batches(centres: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
    """Stands for a data loader: noisy copies of each class's centre. The last batch is smaller."""
    for start in range(0, SAMPLES, BATCH_SIZE):
        labels = rng.integers(CLASSES, size=min(BATCH_SIZE, SAMPLES - start))
        x = centres[labels] + rng.standard_normal((len(labels), FEATURES), "float32")
        yield x, np.where(rng.random(len(labels)) < 0.1, UNLABELLED, labels)


def evaluate(weights: cupy.ndarray, batches: Iterable[Batch]) -> tuple[cupy.ndarray, cupy.ndarray]:
    """The cross-entropy of a linear model on each sample, and its mean over the labelled ones."""
    loss = xploss.CrossEntropyLoss(ignore_index=UNLABELLED, reduction="none")
    losses, shares = [], []
    for x, labels in batches:
        logits = cupy.asarray(x) @ weights
        losses.append(loss(logits, labels))  # the labels can stay NumPy arrays
        shares.append(loss.sum_and_weight(logits, labels))
    # A mean of the batches' means would be wrong, since they differ in size and in labels.
    total, weight = map(sum, zip(*shares, strict=True))
    return cupy.concatenate(losses), total / weight


def main() -> None:
    rng = np.random.default_rng(0)
    centres = 0.5 * rng.standard_normal((CLASSES, FEATURES), "float32")
    losses, mean = evaluate(cupy.asarray(centres.T), load_batches(centres, rng))

    hardest = cupy.argsort(-losses)[:5]
    print(f"mean loss over {losses.size} samples: {mean.get():.4f}")
    for index, value in zip(hardest.get(), losses[hardest].get(), strict=True):
        print(f"  sample {index:5}: {value:.2f}")


if __name__ == "__main__":
    main()
