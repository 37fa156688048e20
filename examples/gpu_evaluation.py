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

Batch = tuple[np.ndarray, np.ndarray]


def load_batches(centres: np.ndarray, rng: np.random.Generator) -> Iterator[Batch]:
    """Stands for a data loader: noisy copies of each class's centre. The last batch is smaller."""
    for start in range(0, SAMPLES, BATCH_SIZE):
        labels = rng.integers(CLASSES, size=min(BATCH_SIZE, SAMPLES - start))
        yield centres[labels] + rng.standard_normal((len(labels), FEATURES), "float32"), labels


def sample_losses(weights: cupy.ndarray, batches: Iterable[Batch]) -> cupy.ndarray:
    """The cross-entropy of a linear model on each sample."""
    loss = xploss.CrossEntropyLoss(reduction="none")
    # The labels can stay NumPy arrays: the loss uploads them.
    return cupy.concatenate([loss(cupy.asarray(x) @ weights, labels) for x, labels in batches])


def main() -> None:
    rng = np.random.default_rng(0)
    centres = 0.5 * rng.standard_normal((CLASSES, FEATURES), "float32")
    losses = sample_losses(cupy.asarray(centres.T), load_batches(centres, rng))

    # Over samples, since a mean of the batches' means would give the last batch too much weight.
    mean = cupy.mean(losses, dtype="float64")
    hardest = cupy.argsort(-losses)[:5]
    print(f"mean loss over {losses.size} samples: {mean.get():.4f}")
    for index, value in zip(hardest.get(), losses[hardest].get(), strict=True):
        print(f"  sample {index:5}: {value:.2f}")


if __name__ == "__main__":
    main()
