"""What holds for a label field across patients: its ignore value, and whether it is one-hot."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from asyncslice.alignment import load_field
from asyncslice.conversion.planning import Job
from asyncslice.errors import ConversionError
from asyncslice.statistics import ignore_value, value_counts
from asyncslice.store.catalog import StoreSettings
from asyncslice.store.records import LabelRecord, PatientRecord


def choose_ignore_value(
    name: str, settings: StoreSettings, records: Sequence[PatientRecord], waiting: Sequence[Job]
) -> int:
    """Choose a value that no class of a field has, in converted or waiting patients."""
    used = {*map(int, settings.class_names.get(name, {}))}
    for label in _label_maps(name, records):
        used.update(label.present)
    for job in waiting:
        if name in job.case.fields:
            with suppress(ConversionError):  # Its conversion will report that.
                voxels = load_field(job.case, name, job.options.reading()).voxels
                used.update(value_counts(voxels)[0].tolist())
    return ignore_value(used)


def find_one_hot(
    settings: StoreSettings, records: Sequence[PatientRecord]
) -> dict[str, int | None]:
    """Find the fields that are one-hot in every patient, each with its background channel."""
    found: dict[str, int | None] = {}
    for name in settings.labels:
        labels = _label_maps(name, records)
        marks = {value for label in labels for value in label.present}
        if len(marks) == 1 and all(label.channels for label in labels):
            names = [text.lower() for text in settings.channel_names.get(name, [])]
            ((usual, _),) = Counter(label.background for label in labels).most_common(1)
            found[name] = names.index("background") if "background" in names else usual
    return found | settings.one_hot


def describe_settings(settings: StoreSettings, records: Sequence[PatientRecord]) -> list[str]:
    """Return notes on the ignore values and the one-hot fields."""
    notes = []
    for name, value in settings.ignore_values.items():
        missing = len(records) - len(_label_maps(name, records))
        unlabelled = f" It fills the maps that are missing, {missing} of {len(records)}."
        notes.append(f"The ignore value of {name!r} is {value}.{unlabelled if missing else ''}")
    for name, channel in settings.one_hot.items():
        background = "No channel" if channel is None else f"Channel {channel}"
        notes.append(
            f"The channels of {name!r} count as classes, from 1. {background} is the background."
        )
    return notes


def _label_maps(name: str, records: Sequence[PatientRecord]) -> list[LabelRecord]:
    """Return a field's label maps, without those that stand in for a missing one."""
    return [record.labels[name] for record in records if record.has_map(name)]
