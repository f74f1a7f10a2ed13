"""What all steps share: their probability, and the checks of their arguments."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from asyncslice.checks import as_tuple
from asyncslice.errors import UsageError
from asyncslice.grid import Array

InPlane = bool | Literal["auto"]


class Step:
    """The base of the built-in steps. For augmentation of your own, use `SliceDataset.map`."""

    p: float
    chooses_window = False

    def __post_init__(self) -> None:
        self._require("p", 0, 1)
        if getattr(self, "in_plane", False) not in (True, False, "auto"):
            raise UsageError(f'{self!r}: in_plane must be True, False or "auto".')

    def _require(self, name: str, least: float, most: float) -> None:
        self._require_value(name, getattr(self, name), least, most)

    def _require_extent(self, name: str, most: float) -> None:
        """Check an argument that says how far either way, or is a (low, high) range."""
        if len(ends := as_tuple(getattr(self, name))) == 2:
            object.__setattr__(self, name, ends)
            self._require_range(-most, most, ends)
        else:
            self._require(name, 0, most)

    def _require_value(self, name: str, value: Any, least: float, most: float) -> None:
        if not isinstance(value, Real) or not least <= float(value) <= most:
            raise UsageError(f"{self!r}: {name} must be a number from {least:g} to {most:g}.")

    def _require_range(self, least: float, most: float, ends: tuple[Any, ...]) -> None:
        for name, value in zip(("low", "high"), ends, strict=True):
            self._require_value(name, value, least, most)
        if ends[0] > ends[1]:
            raise UsageError(f"{self!r}: the range is reversed. Give the lower end first.")


@dataclass(frozen=True, init=False)
class OneOf(Step):
    """One of several steps, each as likely. The chosen one then happens with its own `p`.

    Example:
        >>> dataset.augment(OneOf(Blur(), Noise(), LowResolution(), p=0.5))
    """

    steps: tuple[Step, ...]
    p: float

    def __init__(self, *steps: Step, p: float = 1.0) -> None:
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "p", p)
        self.__post_init__()
        require_steps(steps, "OneOf")
        if not steps or any(step.chooses_window for step in steps):
            raise UsageError(f"{self!r} needs steps to choose from, and Crop cannot be among them.")


def require_steps(steps: Iterable[Any], taker: str) -> None:
    """Refuse anything but built-in steps."""
    for step in steps:
        if not isinstance(step, Step) or type(step) is Step:
            shown = f"a {type(step).__name__}" if isinstance(step, tuple | list) else repr(step)
            raise UsageError(
                f"{taker} takes steps from asyncslice.augment, such as Flip(), not {shown:.80}. "
                "Unpack a list of them with *, and pass a function of your own to dataset.map."
            )


def stays_in_plane(in_plane: InPlane, size: tuple[int, ...]) -> bool:
    """Whether a step leaves depth alone. "auto" does for patches that nnU-Net counts as flat."""
    return len(size) < 3 or (max(size) > 3 * size[0] if in_plane == "auto" else bool(in_plane))


def between(low: float, high: float, uniform: Array) -> Array:
    """Return uniform draws from [0, 1) as draws from a range."""
    return low + (high - low) * uniform
