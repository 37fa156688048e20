"""Brings sequences of unequal length, in the forms that torch's CTC takes, to one padded form.

torch.compile traces this, so it uses only what torch itself shares with the array API standard.
"""

from typing import Any

from xploss._backends import as_integers, backend_of, namespace_of
from xploss._backends.host import as_numpy
from xploss.typing import Array


def with_padded_targets(owner: str, scores: Array, *others: Any) -> tuple[Array, ...]:
    """The scores, the padded targets, the input lengths and the target lengths.

    The targets have a row for each sample, which ends in one spare element.
    """
    scores = scores if hasattr(scores, "shape") else as_numpy(scores, f"{owner}: log_probs")
    targets, durations, lengths = (
        _as_array(x, scores, f"{owner}: {name}")
        for x, name in zip(others, ("targets", "input_lengths", "target_lengths"), strict=True)
    )
    if not targets.ndim:
        raise ValueError(f"{owner}: targets is one number, but must be a sequence of labels.")
    if scores.ndim == 2:  # one sample, whose other arrays may still have a batch axis
        targets = targets[0, ...] if targets.shape[:-1] == (1,) else targets
        durations, lengths = (x[0] if x.shape == (1,) else x for x in (durations, lengths))

    joined = (scores.ndim, targets.ndim, lengths.ndim) == (3, 1, 1)
    if joined and hasattr(scores, "dask"):  # the shape of the rows depends on the lengths
        targets, lengths = as_numpy(targets, owner), as_numpy(lengths, owner)

    xp = namespace_of(targets)
    # The spare column of zeros is an empty sum of the targets, so that it is sharded as they are.
    spare = xp.sum(targets[..., :0], axis=-1, dtype=targets.dtype, keepdims=True)
    targets = xp.concat([targets, spare], axis=-1)
    if joined:
        targets, lengths = _split(owner, targets, lengths, max(scores.shape[:2]))
    if hasattr(scores, "is_cuda"):  # torch takes them from the CPU too
        return scores, *(x.to(scores.device) for x in (targets, durations, lengths))
    return scores, targets, durations, lengths


def _split(owner: str, joined: Array, lengths: Array, most_frames: int) -> tuple[Array, Array]:
    """Rows from targets that lie end to end, and their lengths."""
    xp, total = namespace_of(joined), joined.shape[0] - 1
    where = {"device": joined.device} if hasattr(joined, "is_cuda") else {}
    known = backend_of(lengths).to_numpy(lengths, owner)
    if known is not None and known.sum() != total:
        raise ValueError(
            f"{owner}: targets has {total} labels end to end, but target_lengths add up to "
            f"{known.sum():.0f}."
        )
    # While tracing, the lengths are unknown. A target that is longer than the frames is then cut to
    # one label more than them, so that it still cannot fit.
    width = min(total, most_frames + 1) if known is None else int(known.max(initial=0))
    steps = xp.arange(width + 1, **where)
    lengths = xp.asarray(lengths, **where)
    sizes = as_integers(lengths)  # a sum of narrow integers would wrap around
    ends = xp.cumsum(sizes, 0) if hasattr(xp, "cumsum") else xp.cumulative_sum(sizes)
    index = xp.clip((ends - sizes)[:, None] + steps, 0, total)
    rows = xp.reshape(xp.take(joined, xp.reshape(index, (-1,))), index.shape)
    # Lengths that a trace could not check become invalid if they do not add up, and so give NaN.
    valid = (xp.sum(sizes) == total) & (sizes == lengths)
    return rows, xp.where(valid, xp.clip(sizes, None, width), -1)


def _as_array(x: Any, scores: Array, label: str) -> Array:
    if hasattr(x, "is_cuda"):  # first, since torch.compile must not look through `sys.modules`
        return x
    if hasattr(scores, "is_cuda"):
        import torch

        if isinstance(x, list | tuple | int):
            return torch.as_tensor(x, dtype=torch.int64 if x in ([], ()) else None)
        return torch.tensor(as_numpy(x, label).copy())
    # A Dask array stays lazy only beside lazy scores.
    must_compute = hasattr(x, "dask") and backend_of(x) is not backend_of(scores)
    if backend_of(x) is not backend_of(None) and not must_compute:
        return x
    array = as_numpy(x, label)
    return array if array.size else array.astype(int)
