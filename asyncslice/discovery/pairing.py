"""Collecting files by patient, and finding what is missing or doubled."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.cases import Attributes, Case, Cohort, FieldSource
from asyncslice.discovery.description import Description
from asyncslice.discovery.walk import unusable, unwrapped
from asyncslice.errors import ConversionError
from asyncslice.formats.names import format_name
from asyncslice.formats.scan import Scan


class Pairing:
    """What a layout, patterns or a list of files say about a source, on the way to a `Cohort`.

    Attributes:
        description: The dataset.json or datalist by which the files were paired.
        labels: The fields that the source itself declares to be label maps.
        frames: By patient, the time frame that it stands for.
        accounted: The scans that are in use, or that a warning names.
    """

    def __init__(self, root: Path, layout: str, description: Description | None = None) -> None:
        self.root = root
        self.layout = layout
        self.description = description
        self.notes = list(description.notes) if description else []
        self.warnings: list[str] = []
        self.listing: list[str] = []
        self.failures: dict[str, str] = {}
        self.attributes: dict[str, Attributes] = {}
        self.frames: dict[str, int] = {}
        self.labels: set[str] = set()
        self.channel_names: dict[str, list[str]] = {}
        self.accounted: set[Path] = set()
        self._channels: dict[str, dict[str, str]] = {}
        self._classes: dict[str, set[str]] = defaultdict(set)
        self._files: dict[str, dict[str, dict[str, list[Path]]]] = defaultdict(dict)
        self._scans: dict[tuple[str, str], tuple[Scan, ...]] = {}
        self._gaps: dict[tuple[str, str], str] = {}

    @property
    def fields(self) -> list[str]:
        """The expected fields."""
        return list(self._channels)

    @property
    def patients(self) -> list[str]:
        """Everyone who has a file or a failure."""
        return sorted(self._files.keys() | self.failures.keys())

    def files(self, name: str, patient: str | None = None) -> list[Path]:
        """Return the files for a field, of one patient or of all."""
        owners = self._files.values() if patient is None else [self._files.get(patient, {})]
        channels = (fields.get(name, {}) for fields in owners)
        return [path for found in channels for paths in found.values() for path in paths]

    def expect(self, name: str, hint: str, channel: str = "") -> None:
        """Require a file of every patient. `hint` says where, with `{patient}` for the id."""
        self._channels.setdefault(name, {})[channel] = hint

    def add(self, patient: str, name: str, path: Path, channel: str = "") -> None:
        """Give a patient a file for an expected field and channel."""
        path = unwrapped(self.root / path)
        self.accounted.add(path)
        self._files[patient].setdefault(name, {}).setdefault(channel, []).append(path)

    def add_mask(self, patient: str, name: str, path: Path, class_name: str) -> None:
        """Give a patient the binary mask of one class."""
        self.labels.add(name)
        self._classes[name].add(class_name)
        self.add(patient, name, path, class_name)

    def add_scans(self, patient: str, name: str, scans: Sequence[Scan]) -> None:
        """Give a patient the whole of an expected field, as any number of inspected scans."""
        self._scans[patient, name] = tuple(scans)
        self._files[patient][name] = {"": [scan.path for scan in scans]}

    def leave_empty(self, patient: str, name: str, problem: str) -> None:
        """Record where a list names no file for a patient's field."""
        self._files.setdefault(patient, {})
        self._gaps[patient, name] = problem

    def has_complete_patient(self) -> bool:
        """Tell whether anyone has a file for every field."""
        return any(fields.keys() == self._channels.keys() for fields in self._files.values())

    def finish(self, labels: Collection[str], allow_unlabelled: bool = False) -> Cohort:
        """Make the cohort, in which the fields named by `labels` are label maps."""
        labels = [name for name in self._channels if name in labels or name in self._classes]
        fields = sorted(self._channels, key=labels.__contains__)
        values = {
            name: {class_name: value for value, class_name in enumerate(sorted(names), 1)}
            for name, names in self._classes.items()
        }
        class_names = {
            name: {str(value): text for text, value in numbered.items()}
            for name, numbered in values.items()
        }
        self._drop_copies()
        cases, failures = [], dict(self.failures)
        optional = labels if allow_unlabelled and len(labels) < len(fields) else []
        for patient in sorted(self._files.keys() - failures.keys()):
            try:
                sources = {
                    name: self._source(patient, name, name in labels, values.get(name))
                    for name in fields
                    if name in self._files[patient] or name not in optional
                }
            except ConversionError as error:
                failures[patient] = str(error)
            else:
                attributes = dict(self.attributes.get(patient, {}))
                cases.append(Case(patient, sources, attributes, self.frames.get(patient)))
        return Cohort(
            root=str(self.root),
            layout=self.layout,
            fields=fields,
            labels=labels,
            cases=cases,
            class_names=class_names,
            channel_names=self.channel_names,
            failures=dict(sorted(failures.items())),
            notes=list(self.notes),
            warnings=list(self.warnings),
            listing=self.listing,
        )

    def _drop_copies(self) -> None:
        """Keep only the NIfTI file of a scan in several formats."""
        dropped = []
        for patient, fields in self._files.items():
            for paths in (paths for found in fields.values() for paths in found.values()):
                if len(paths) < 2 or patient in self.failures:
                    continue
                nifti = [path for path in paths if format_name(path.name) == "nifti"]
                if len(nifti) == 1:
                    dropped += [path for path in paths if path != nifti[0]]
                    paths[:] = nifti
        if copies := abridged(dropped, 1):
            self.warnings.append(
                f"Left out {copies}, since a NIfTI file has the same patient and role."
            )

    def _source(
        self, patient: str, name: str, is_label: bool, values: dict[str, int] | None
    ) -> FieldSource:
        if scans := self._scans.get((patient, name)):
            return FieldSource(tuple(str(scan.path) for scan in scans), is_label, scans=scans)
        found = self._files[patient].get(name, {})
        channels = sorted(found) if values and found else list(self._channels[name])
        for channel in channels:
            if channel not in found:
                raise self._missing(patient, name, channel, is_label and not found)
            if len(paths := found[channel]) > 1:
                raise ConversionError(
                    f"Duplicate id: {' and '.join(map(str, paths[:4]))} are each its {name!r}. "
                    "Remove or rename all but one."
                )
            if problem := unusable(paths[0]):
                raise ConversionError(problem)
        files = tuple(str(found[channel][0]) for channel in channels)
        classes = tuple(values[channel] for channel in channels) if values else ()
        return FieldSource(files, is_label, classes)

    def _missing(self, patient: str, name: str, channel: str, unlabelled: bool) -> ConversionError:
        remedy = "pass --allow-unlabelled to keep" if unlabelled else "remove"
        if gap := self._gaps.get((patient, name)):
            return ConversionError(f"{gap} Fill it in, or {remedy} the patient.")
        present = next(iter(next(iter(self._files[patient].values())).values()))[0]
        hint = self._channels[name][channel].replace("{patient}", patient)
        what = "a channel of its" if len(self._channels[name]) > 1 else "its"
        return ConversionError(
            f"{present} is there, but {what} {name!r} is missing (expected {hint}). Add that "
            f"file, or {remedy} the patient."
        )
