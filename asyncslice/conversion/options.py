"""The options that decide what a store holds, and whether a rerun may change them."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from asyncslice.alignment import ReadOptions, number_classes
from asyncslice.discovery import Cohort, discover
from asyncslice.discovery.cases import Attributes
from asyncslice.discovery.frames import LabelFrame
from asyncslice.discovery.patterns import as_texts
from asyncslice.errors import ConversionError, Lines
from asyncslice.store.catalog import StoreSettings
from asyncslice.store.encoding import from_json
from asyncslice.store.tiles import DEFAULT_CHUNKS, OLD_CHUNKS

_PER_PATIENT = (
    *("planes", "orient", "compression", "chunks"),
    *("nan", "trust_voxel_order", "resample", "suv"),
)
_FLAGS = ("trust_voxel_order", "resample", "suv", "allow_unlabelled")


@dataclass(frozen=True)
class Options:
    """The converter's arguments, in one spelling and as plain JSON values.

    A store does not mention an option that is at its default here, so each default is what the
    releases without that option did.
    """

    planes: list[str]
    orient: str
    compression: str
    field: list[str]
    label: list[str] | None
    nan: float | None
    trust_voxel_order: bool
    resample: bool = False
    allow_unlabelled: bool = False
    attributes: str | None = None
    frames: str | None = None
    series: list[str] | None = None
    chunks: str = OLD_CHUNKS
    suv: bool = False
    label_frame: LabelFrame = None

    def to_json(self) -> dict[str, Any]:
        """Return the options as a store keeps them."""
        defaults = {entry.name: entry.default for entry in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def reading(self) -> ReadOptions:
        """Return the options that decide which voxels the files yield."""
        return from_json(ReadOptions, vars(self) | {"planes": tuple(self.planes)})

    def find_cohort(
        self,
        source: str | os.PathLike[str],
        known: StoreSettings | None,
        attributes: Mapping[str, Attributes],
    ) -> Cohort:
        """Find the source's patients, keeping a store's roles, class values and `attributes`."""
        try:
            cohort = discover(
                source,
                field=self.field,
                label=self.label,
                allow_unlabelled=self.allow_unlabelled,
                attributes=self.attributes,
                frames=self.frames,
                label_frame=self.label_frame,
                series=self.series,
                skip_errors=True,
                known_roles={name: name in known.labels for name in known.fields} if known else {},
                known_attributes=attributes,
            )
            return number_classes(cohort, known.class_names if known else {})
        except OSError as error:
            raise ConversionError(
                f"Cannot read the source {source}: {error}. Check its permissions, and that its "
                "disk is mounted."
            ) from error

    def per_patient(self) -> dict[str, Any]:
        """Return the options that decide what a patient's folder holds, beside its source files."""
        values = {**self.to_json(), "planes": [self.planes[0], *sorted(self.planes[1:])]}
        return {name: value for name, value in values.items() if name in _PER_PATIENT}

    def pairing(self) -> dict[str, Any]:
        """Return the options that decide which files make a patient."""
        return {name: value for name, value in self.to_json().items() if name not in _PER_PATIENT}

    def keeps(self, made_with: Mapping[str, Any]) -> bool:
        """Tell whether a patient made with those `per_patient` options would come out the same."""
        # Resampling touches only files that are refused without it, or paired by voxel order.
        plain = self if self.trust_voxel_order else replace(self, resample=False)
        known = {name: value for name, value in made_with.items() if name in _PER_PATIENT}
        return known in (self.per_patient(), plain.per_patient())

    def gives_same_voxels(self, made_with: Mapping[str, Any]) -> bool:
        """Tell whether a patient made with those options lacks no more than further planes."""
        planes = self.per_patient()["planes"]
        return made_with["planes"][0] == planes[0] and self.keeps({**made_with, "planes": planes})

    def arguments(self) -> list[str]:
        """Return the command-line arguments that give these options, without the planes."""
        arguments = []
        for name, usual in ("orient", "RAS"), ("compression", "lz4"), ("chunks", DEFAULT_CHUNKS):
            if getattr(self, name) != usual:
                arguments += [f"--{name}", getattr(self, name)]
        arguments += _repeated("--field", self.field)
        if self.label is not None:
            arguments += _repeated("--label", self.label or ["none"])
        if self.nan is not None:
            arguments += [f"--nan={self.nan!r}"]
        arguments += ["--" + name.replace("_", "-") for name in _FLAGS if getattr(self, name)]
        for name in ("attributes", "frames", "series"):
            arguments += _repeated(f"--{name}", as_texts(getattr(self, name)))
        if self.label_frame is not None:
            arguments += ["--label-frame", str(self.label_frame)]
        return arguments

    def check_continues(self, stored: Self, store: Path) -> None:
        """Refuse any change but further planes, another table and flags that admit more."""
        same_planes = self.planes[0] == stored.planes[0] and set(stored.planes) <= set(self.planes)
        allowed = replace(
            stored,
            planes=self.planes,
            resample=stored.resample or self.resample,
            allow_unlabelled=stored.allow_unlabelled or self.allow_unlabelled,
            attributes=self.attributes,
            label_frame=self.label_frame if stored.label_frame is None else stored.label_frame,
        )
        if same_planes and self == allowed:
            return
        remedy = (
            "Repeat the stored options, pass --overwrite to convert everything anew, or choose "
            "another STORE."
        )
        if not same_planes:
            planes = _repeated("--plane", list(dict.fromkeys(stored.planes + self.planes)))
            remedy += f" To keep the stored planes and add to them, pass {shlex.join(planes)}."
        raise ConversionError(
            Lines.of(
                f"{store} was converted with other options.",
                f"  stored: {stored._command()}",
                f"  now:    {self._command()}",
                remedy,
            )
        )

    def _command(self) -> str:
        return shlex.join(_repeated("--plane", self.planes) + self.arguments())


def _repeated(flag: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]
