"""Which files make up which patient."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from asyncslice.discovery.names import is_label_name, unwrapped
from asyncslice.errors import ConversionError, UsageError

Attributes = dict[str, str | int | float | bool | None]
_SAMPLE_KEYS = ("patient", "slice")
_LISTED_FAILURES = 20


@dataclass(frozen=True)
class FieldSource:
    """The files of one field of one patient.

    Attributes:
        files: Absolute paths. Their channels are stacked in this order.
        classes: If not empty, each file is the binary mask of the class with this value, and
            together they make one label map.
    """

    files: tuple[str, ...]
    is_label: bool = False
    classes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Case:
    """One patient: named fields on one grid.

    Attributes:
        fields: Under `allow_unlabelled`, label fields may be absent.
        frame: If set, a file with several time frames gives only this one, counted from 0. A file
            with one frame is taken whole.
    """

    id: str
    fields: dict[str, FieldSource]
    attributes: Attributes = field(default_factory=dict)
    frame: int | None = None

    @property
    def reference(self) -> str:
        """The file whose grid all others must share: the first image."""
        return min(self.fields.values(), key=lambda source: source.is_label).files[0]


@dataclass(frozen=True)
class Cohort:
    """What a source holds.

    Attributes:
        root: The folder that the source's paths are relative to.
        layout: In words, how the files were paired.
        cases: The complete patients, in the order of their ids.
        class_names: By label field, the name of each value, keyed by the value as text.
        channel_names: By field, where the source names them.
        failures: By patient id, why that patient is not among the cases.
        notes: Remarks that change nothing about the data.
        warnings: What was left out or assumed, and what to do about it.
        ignore_values: By label field, the value that the source gives to unannotated voxels.
    """

    root: str
    layout: str
    fields: list[str]
    labels: list[str]
    cases: list[Case]
    class_names: dict[str, dict[str, str]]
    channel_names: dict[str, list[str]]
    failures: dict[str, str]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    ignore_values: dict[str, int] = field(default_factory=dict)


class Pairing:
    """Collects files by patient, field and channel, then finds what is missing or doubled."""

    def __init__(self, root: Path, layout: str) -> None:
        self.root = root
        self.layout = layout
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.ignore_values: dict[str, int] = {}
        self.failures: dict[str, str] = {}
        self.attributes: dict[str, Attributes] = {}
        self.class_names: dict[str, dict[str, str]] = {}
        self.channel_names: dict[str, list[str]] = {}
        self._channels: dict[str, dict[str, str]] = {}
        self._classes: dict[str, set[str]] = defaultdict(set)
        self._files: dict[str, dict[tuple[str, str], list[Path]]] = defaultdict(dict)

    def expect(self, name: str, hint: str, channel: str = "") -> None:
        """Require a file of every patient. `hint` says where, with `{patient}` for the id."""
        self._channels.setdefault(name, {})[channel] = hint

    def add(self, patient: str, name: str, path: Path, channel: str = "") -> None:
        """Give a patient a file for an expected field and channel."""
        self._files[patient].setdefault((name, channel), []).append(unwrapped(self.root / path))

    def add_mask(self, patient: str, name: str, path: Path, class_name: str) -> None:
        """Give a patient the binary mask of one class."""
        self._classes[name].add(class_name)
        self.add(patient, name, path, class_name)

    def finish(
        self,
        labels: list[str] | None,
        allow_unlabelled: bool,
        known_roles: Mapping[str, bool],
        known_classes: Mapping[str, Mapping[str, str]],
    ) -> Cohort:
        """The cohort. `labels` names the label fields; None means `label`, if there is one."""
        fields = list(self._channels)
        labels = self._choose_labels(fields, labels, known_roles)
        fields.sort(key=labels.__contains__)
        values = {
            name: _number_classes(names, known_classes.get(name, {}))
            for name, names in self._classes.items()
        }
        for name, numbered in values.items():
            self.class_names[name] = {str(value): text for text, value in numbered.items()}
        cases = []
        for patient in sorted(self._files.keys() - self.failures.keys()):
            try:
                sources = {
                    name: self._masks(patient, name, values[name])
                    if name in values
                    else FieldSource(self._stack(patient, name), name in labels)
                    for name in fields
                    if not (allow_unlabelled and name in labels and self._lacks(patient, name))
                }
            except ConversionError as error:
                self.failures[patient] = str(error)
            else:
                cases.append(Case(patient, sources, self.attributes.get(patient, {})))
        self._note_absent_masks(cases)
        return Cohort(
            root=str(self.root),
            layout=self.layout,
            fields=fields,
            labels=labels,
            cases=cases,
            class_names={name: text for name, text in self.class_names.items() if name in labels},
            channel_names=self.channel_names,
            failures=dict(sorted(self.failures.items())),
            notes=self.notes,
            warnings=self.warnings,
            ignore_values={name: v for name, v in self.ignore_values.items() if name in labels},
        )

    def _lacks(self, patient: str, name: str) -> bool:
        return all(found != name for found, _ in self._files[patient])

    def _choose_labels(
        self, fields: list[str], wanted: list[str] | None, known: Mapping[str, bool]
    ) -> list[str]:
        for name in fields:
            if name in _SAMPLE_KEYS:
                raise UsageError(f"Every sample has the key {name!r}, so rename that field.")
        for name in wanted or []:
            if name not in fields:
                raise UsageError(f"--label {name}: the fields are only {', '.join(fields)}.")
        chosen = set(wanted or [])
        if wanted is None:
            chosen = {name for name in fields if known.get(name, name == "label")}
        labels = [name for name in fields if name in chosen or name in self._classes]
        self.notes += [
            f"The field {name!r} is read as an image. If it is a label map, add --label {name}."
            for name in fields
            if wanted is None and name not in labels and is_label_name(name)
        ]
        return labels

    def _stack(self, patient: str, name: str) -> tuple[str, ...]:
        return tuple(self._one_file(patient, name, channel) for channel in self._channels[name])

    def _masks(self, patient: str, name: str, values: dict[str, int]) -> FieldSource:
        present = [text for text in values if (name, text) in self._files[patient]]
        files = tuple(self._one_file(patient, name, text) for text in present or [""])
        return FieldSource(files, True, tuple(values[text] for text in present))

    def _one_file(self, patient: str, name: str, channel: str) -> str:
        files = self._files[patient]
        paths = files.get((name, channel), [])
        if len(paths) > 1:
            raise ConversionError(
                f"Duplicate id: {' and '.join(map(str, paths))} are each its {name!r}. Remove or "
                "rename all but one."
            )
        if not paths:
            hint = self._channels[name][channel].replace("{patient}", patient)
            what = "a channel of its" if len(self._channels[name]) > 1 else "its"
            raise ConversionError(
                f"{next(iter(files.values()))[0]} is there, but {what} {name!r} is missing "
                f"(expected {hint}). Add that file, or remove the patient."
            )
        return str(paths[0])

    def _note_absent_masks(self, cases: list[Case]) -> None:
        for name, classes in self._classes.items():
            having = [case for case in cases if name in case.fields]
            short = [case.id for case in having if len(case.fields[name].classes) < len(classes)]
            if short:
                absent = sorted(classes - {channel for _, channel in self._files[short[0]]})
                self.notes.append(
                    f"Masks are missing for {len(short)} of the patients: {short[0]!r} has none "
                    f"for {', '.join(absent[:5])}. Such classes count as absent from the scan."
                )


def _number_classes(names: set[str], known: Mapping[str, str]) -> dict[str, int]:
    values = {name: int(value) for value, name in known.items() if name in names}
    first = max(map(int, known), default=0) + 1
    values |= {name: value for value, name in enumerate(sorted(names - values.keys()), first)}
    return dict(sorted(values.items(), key=lambda entry: entry[1]))


def failure_error(failures: Mapping[str, str], remedy: str = "") -> ConversionError:
    """One error that lists the patients that cannot be read."""
    lines = [f"  {patient}: {problem}" for patient, problem in sorted(failures.items())]
    if len(lines) > _LISTED_FAILURES:
        lines[_LISTED_FAILURES:] = [f"  ... and {len(lines) - _LISTED_FAILURES} more."]
    count = "1 patient" if len(failures) == 1 else f"{len(failures)} patients"
    return ConversionError("\n".join([f"{count} cannot be read:", *lines, remedy]).rstrip())
