"""The options that decide what a store holds, and whether a rerun may change them."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from asyncslice.alignment import ReadOptions
from asyncslice.discovery import FieldPatterns
from asyncslice.discovery.discover import parse_labels
from asyncslice.discovery.patterns import parse_patterns
from asyncslice.errors import ConversionError, UsageError
from asyncslice.store.codec import COMPRESSIONS


@dataclass(frozen=True)
class Options:
    """The converter's arguments, in one spelling and as plain JSON values."""

    planes: list[str]
    orient: str
    compression: str
    field: list[str]
    label: list[str] | None
    nan: float | None
    trust_voxel_order: bool

    @classmethod
    def parse(
        cls,
        plane: str | Sequence[str],
        orient: str,
        compression: str,
        field: FieldPatterns | None,
        label: str | Sequence[str] | None,
        nan: float | None,
        trust_voxel_order: bool,
    ) -> Self:
        """Check what a user passed."""
        planes = [plane] if isinstance(plane, str) else plane
        options = cls(
            planes=list(dict.fromkeys(name.lower() for name in planes)),
            orient="keep" if orient.lower() == "keep" else orient.upper(),
            compression=compression.lower(),
            field=[str(pattern) for pattern in parse_patterns(field)],
            label=parse_labels(label),
            nan=None if nan is None else float(nan),
            trust_voxel_order=bool(trust_voxel_order),
        )
        if options.compression not in COMPRESSIONS:
            raise UsageError(
                f"compression is one of {', '.join(COMPRESSIONS)}; got {compression!r}."
            )
        options.reading()
        return options

    def reading(self) -> ReadOptions:
        """The part that concerns the NIfTI files."""
        return ReadOptions(tuple(self.planes), self.orient, self.nan, self.trust_voxel_order)

    def per_patient(self) -> dict[str, Any]:
        """What must be unchanged for a patient's folder to be kept, beside its source files."""
        values = {**asdict(self), "planes": [self.planes[0], *sorted(self.planes[1:])]}
        return {name: value for name, value in values.items() if name not in ("field", "label")}

    def arguments(self) -> list[str]:
        """The command-line arguments that give these options, without the planes."""
        arguments = []
        if self.orient != "RAS":
            arguments += ["--orient", self.orient]
        if self.compression != "lz4":
            arguments += ["--compression", self.compression]
        for pattern in self.field:
            arguments += ["--field", pattern]
        if self.label is not None:
            for name in self.label or ["none"]:
                arguments += ["--label", name]
        if self.nan is not None:
            arguments += [f"--nan={self.nan!r}"]
        if self.trust_voxel_order:
            arguments += ["--trust-voxel-order"]
        return arguments

    def check_continues(self, stored: Self, store: Path) -> None:
        """Refuse any change but further planes."""
        same_planes = self.planes[0] == stored.planes[0] and set(stored.planes) <= set(self.planes)
        if same_planes and self._without_planes() == stored._without_planes():
            return
        remedy = "Pass --overwrite to convert everything anew, or choose another STORE."
        if not same_planes:
            planes = _plane_arguments(list(dict.fromkeys(stored.planes + self.planes)))
            remedy += f" To keep the stored planes and add to them, pass {shlex.join(planes)}."
        raise ConversionError(
            f"{store} was converted with other options.\n"
            f"  stored: {shlex.join(_plane_arguments(stored.planes) + stored.arguments())}\n"
            f"  now:    {shlex.join(_plane_arguments(self.planes) + self.arguments())}\n{remedy}"
        )

    def _without_planes(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "planes": None,
            "label": ["label"] if self.label is None else self.label,
        }


def _plane_arguments(planes: list[str]) -> list[str]:
    return [word for plane in planes for word in ("--plane", plane)]
