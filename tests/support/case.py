"""One loss under test: its settings, its textbook definition, and data from its domains."""

import dataclasses
from collections.abc import Callable

import numpy as np

import xploss

ABILITIES = {
    "bound": "be within 8 (1 + κ) eps of mpmath",
    "hessian": "give second derivatives in closed form",
    "derive": "have its derivatives derived from its formula",
    "any shape": "take inputs of any shape that are made up from its declarations",
    "kernel": "run as one plan of kernels",
    "dask": "take Dask arrays",
    "independence": "give each sample a loss that does not depend on the others",
    "adapter": "have a torch class and functions with its name and fields",
    "one rounding": "round its gradient to half precision only once",
    "limit": "give the limit for an infinite input",
    "one weight": "give `sum_and_weight`",
}
"""What a test may need of a case. A case lists those that it lacks, each with the reason."""


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """
    `reference(settings, *inputs)` is the loss of one unit in mpmath, written from the textbook and
    not from the source. An input or a parameter is a list if it runs along the unit's row and a
    number otherwise. Labels reach it as a one-hot target.

    A loss that is promised no bound in eps has a `definition(loss, *tensors)` instead, which gives
    the loss of every unit in plain torch.
    """

    loss: xploss.Loss
    reference: Callable | None
    variant: str = ""
    labels: bool = False
    """Whether the class target is given as integer labels."""
    shape: tuple[int, ...] = (3, 2, 4)
    adjust: Callable | None = None
    """Maps the sampled inputs to others, where the declared domains do not say enough."""
    landmarks: tuple[Callable, ...] = ()
    """Each maps `(loss, *dense inputs)` to a prediction on a kink, a branch point or a minimum."""
    terms: Callable | None = None
    """For the losses whose derivatives may be off by 8 eps of the largest of terms that cancel.
    It takes what `reference` does, and gives those terms' sizes for each element of each input's
    gradient, and under "hessian" for each entry of that matrix."""
    smooth_at_zero: bool = True
    """Whether it has a second derivative where a whole sample's prediction is 0."""
    steep: bool = False
    """Whether ordinary inputs can give results of very different sizes, as exp(−exp(x)) does."""
    typical: bool = False
    """Whether it stands for its shape of loss in the tests of the core."""
    unusual: bool = False
    """Whether it runs so unlike those that it too meets the conventions on every route."""
    definition: Callable | None = None
    make: Callable | None = None
    """Maps `(rng, shape)` to all the inputs, where those do not follow from the first's shape."""
    shared: tuple[str, ...] = ()
    """The inputs that all samples share."""
    constant: tuple[str, ...] = ()
    """The real inputs that have no gradient."""
    cannot: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each of `ABILITIES` that it lacks, the reason."""

    def __post_init__(self):
        assert self.cannot.keys() <= ABILITIES.keys()
        assert (self.reference is None) == ("bound" in self.cannot) == bool(self.definition)

    def can(self, *abilities):
        assert {*abilities} <= ABILITIES.keys()
        return self.cannot.keys().isdisjoint(abilities)

    def __str__(self):
        return "-".join(filter(None, [type(self.loss).__name__, self.variant]))

    def row_axes(self, ndim):
        return tuple(axis for axis in range(ndim) if axis not in self.loss._spec.unit_axes(ndim))

    def unit_shape(self, shape=None):
        shape = shape or self.shape
        return tuple(n for axis, n in enumerate(shape) if axis not in self.row_axes(len(shape)))

    def class_axis(self, ndim):
        """Its position in the dense target."""
        of_row = self.row_axes(ndim)[0] if self.loss.inputs[1].as_class_target else -1
        return getattr(self.loss, "class_axis", of_row)

    @property
    def has_components(self):
        return any(item.components for item in self.loss.inputs)

    @property
    def real_inputs(self):
        """The names of the inputs that have a gradient."""
        labels = [x.name for x in self.inputs if x.integer or (x.classes and self.labels)]
        return tuple(x.name for x in self.inputs if x.name not in (*labels, *self.constant))

    @property
    def inputs(self):
        """The declarations of the inputs that it gives."""
        return [
            x
            for x in self.loss.inputs
            if not x.optional or x.name in (*self.shared, *self.constant)
        ]

    @property
    def real_indices(self):
        return tuple(i for i, x in enumerate(self.inputs) if x.name in self.real_inputs)

    def of_samples(self, change, arrays, names=None):
        """The inputs, or arrays for those of these names, with each that has samples changed."""
        pairs = zip(names or [x.name for x in self.inputs], arrays, strict=True)
        return [x if name in self.shared else change(x) for name, x in pairs]

    def sample(self, dtype="float32", shape=None, seed=0):
        """Ordinary inputs. They hold the same numbers in float32 and in float64."""
        inputs = self.draw(sample_domain, np.random.default_rng(seed), shape or self.shape)
        return [x.astype("float32").astype(dtype) if x.dtype.kind == "f" else x for x in inputs]

    def draw(self, sampler, rng, shape):
        if self.make:
            return list(self.make(rng, shape))
        inputs = []
        for item in self.inputs:
            size = list(self.unit_shape(shape) if item.per_row else shape)
            if item.classes and self.labels:
                count = size.pop(self.class_axis(len(shape))) + item.ordered
                inputs.append(rng.integers(count, size=size))
            else:
                inputs.append(sampler(item.domain, rng, size))
        return [np.asarray(x) for x in (self.adjust(*inputs) if self.adjust else inputs)]

    def dense(self, inputs):
        """The inputs, with labels as a one-hot target."""
        shape, result = inputs[0].shape, list(inputs)
        for index, item in enumerate(self.loss.inputs):
            if item.classes and self.labels:
                axis = self.class_axis(len(shape))
                count = (self.unit_shape(shape) if item.per_row else shape)[axis]
                order = np.sign(inputs[index][..., None] - np.arange(count))
                dense = order if item.ordered else order == 0
                result[index] = np.moveaxis(dense.astype(inputs[0].dtype), -1, axis)
        return result


def sample_domain(domain, rng, size):
    if domain.among:
        return rng.choice(np.array(domain.among, dtype=float), size)
    low, high = domain.bounds
    if np.isfinite(low) and np.isfinite(high):
        return low + (high - low) * rng.uniform(0.02, 0.98, size)
    if np.isfinite(low) or np.isfinite(high):
        return (
            low + rng.lognormal(size=size) if np.isfinite(low) else high - rng.lognormal(size=size)
        )
    return rng.normal(scale=1.5, size=size)
