"""What a transform may ask about the sample in its hands."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np

from asyncslice.errors import UsageError
from asyncslice.grid import Array

Transform = Callable[[Any], Any]


class SampleInfo:
    """See `get_sample_info`.

    Attributes:
        epoch: The loader's epoch, or 0 outside an `AsyncSliceLoader`.
    """

    def __init__(self, epoch: int, seed: int | None, volume: Callable[[str], Array]) -> None:
        self.epoch = epoch
        self._seed = seed
        self._volume = volume

    @cached_property
    def rng(self) -> "np.random.Generator":
        """This sample's own generator, fixed by the loader's seed, the epoch and the position.

        Outside an `AsyncSliceLoader` it is seeded from NumPy's global generator.
        """
        seed = int.from_bytes(np.random.bytes(16)) if self._seed is None else self._seed
        return np.random.default_rng(seed)

    def volume(self, field: str) -> Array:
        """The patient's whole, read-only (C, Z, H, W) array.

        It is typed, normalised and sized like the sample, and `volume[:, sample["slice"]]` is the
        sample's own slice.
        """
        return self._volume(field)


_current: ContextVar[SampleInfo] = ContextVar("asyncslice_sample")


def get_sample_info() -> SampleInfo:
    """Inside a transform: the sample's `.rng`, `.epoch` and `.volume(field)`.

    Example:
        >>> def add_noise(sample):
        ...     sample["image"] += get_sample_info().rng.normal(size=sample["image"].shape)
        ...     return sample
    """
    try:
        return _current.get()
    except LookupError:
        raise UsageError(
            "get_sample_info() works only inside a transform, on the thread that called it. Pass "
            "your function to SliceDataset(transform=...) or dataset.map(...)."
        ) from None


def apply_transforms(transforms: Sequence[Transform], sample: Any, info: SampleInfo) -> Any:
    """Run the transforms in turn, with `info` in reach of them."""
    token = _current.set(info)
    try:
        for transform in transforms:
            sample = transform(sample)
            if sample is None:
                name = getattr(transform, "__name__", type(transform).__name__)
                raise UsageError(
                    f"The transform {name} returned None. It must return the sample; to leave "
                    "samples out, use dataset.filter."
                )
        return sample
    finally:
        _current.reset(token)
