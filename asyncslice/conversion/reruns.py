"""What a run without --overwrite must leave as it is: the options, and what the data means."""

from dataclasses import replace
from pathlib import Path

from asyncslice.conversion.options import Options
from asyncslice.conversion.planning import Plan
from asyncslice.discovery import Cohort
from asyncslice.errors import ConversionError
from asyncslice.store.catalog import StoreSettings
from asyncslice.store.encoding import from_json
from asyncslice.store.recovery import Existing


def continued_options(existing: Existing, options: Options, keep_chunks: bool) -> Options:
    """Return the options for a rerun. Refuse those that would change the store's patients."""
    conversion = existing.settings.conversion
    # Receipts alone do not tell how the files were paired, so that is taken to be as it is now.
    unknown = {} if "source" in conversion else options.pairing()
    stored = from_json(Options, unknown | conversion.get("options", {}))
    if options.label in (None, sorted(existing.settings.labels)):
        stored = replace(stored, label=options.label)  # Either way, the fields keep their roles.
    if keep_chunks:
        options = replace(options, chunks=stored.chunks)
    if options.attributes is None and stored.attributes and Path(stored.attributes).is_file():
        options = replace(options, attributes=stored.attributes)
    options.check_continues(stored, existing.root)
    return options


def check_source(existing: Existing, plan: Plan, source: Path) -> None:
    """Refuse another dataset in place of the store's, while letting a source move."""
    stored = existing.settings.conversion.get("source", "other scans")
    if stored != str(source) and not plan.recognised:
        raise ConversionError(
            f"{existing.root} was converted from {stored}, and has none of the files of {source}. "
            "Pass --overwrite to replace it, or choose another STORE."
        )


def with_known_classes(cohort: Cohort, known: StoreSettings) -> Cohort:
    """Add the store's class names, since one may stand only in a file that has just failed."""
    names = dict(cohort.class_names)
    for field, old in known.class_names.items():
        both = old | names.get(field, {})
        names[field] = {value: both[value] for value in sorted(both, key=int)}
    return replace(cohort, class_names=names)


def check_meanings(existing: Existing, plan: Plan, cohort: Cohort) -> None:
    """Refuse a source that has lost a field, a channel or a class, or gives one another sense."""
    known = existing.settings
    for name in known.fields:
        if change := (
            _field_change(known, cohort, name)
            or _channel_change(existing, plan, cohort, name)
            or _class_change(known, cohort, name)
        ):
            raise ConversionError(
                f"{existing.root} {change}. A model trained on the store would misread it. Restore "
                "the source, or pass --overwrite to convert it anew as it is."
            )


def _field_change(known: StoreSettings, cohort: Cohort, name: str) -> str:
    if name not in cohort.fields:
        return f"has the field {name!r}, but the source does not"
    before, now = ("a label map" if name in side.labels else "an image" for side in (known, cohort))
    return "" if before == now else f"has {name!r} as {before}, but this run makes it {now}"


def _channel_change(existing: Existing, plan: Plan, cohort: Cohort, name: str) -> str:
    count = plan.channels.get(name, existing.channels[name])
    before, now = existing.settings.channel_names.get(name), cohort.channel_names.get(name)
    if count == existing.channels[name]:
        if not before or not now or before == now:
            return ""
        # BIDS channels of older stores lack entities: their ce-gad_T1w is called T1w.
        if plan.earlier and [text.rpartition("_")[2] for text in now] == before:
            return ""
    stored = ", ".join(before or []) or existing.channels[name]
    return (
        f"has other channels of {name!r} ({stored}) than the source "
        f"({', '.join(now or []) or count})"
    )


def _class_change(known: StoreSettings, cohort: Cohort, name: str) -> str:
    names, ignore = cohort.class_names.get(name, {}), cohort.ignore_values.get(name)
    for value, text in known.class_names.get(name, {}).items():
        if value not in names and value != str(ignore):
            return f"has the class {text!r} of {name!r} (value {value}), but the source does not"
        if names.get(value, text) != text:
            return f"has {text!r} as value {value} of {name!r}, but the source has {names[value]!r}"
    for stored_regions, regions in (
        (known.regions, cohort.regions),
        (known.regions_class_order, cohort.regions_class_order),
    ):
        # Their order is that of a model's outputs, and dicts are equal in any order.
        if name in stored_regions and repr(stored_regions[name]) != repr(regions.get(name)):
            return f"has other regions of {name!r} than the source's dataset.json"
    stored = known.ignore_values.get(name)
    if stored is not None and stored != ignore and (ignore is not None or str(stored) in names):
        return f"has {stored} as the ignore value of {name!r}, but the source does not"
    return ""


def reinterpretations(known: StoreSettings, now: StoreSettings, cohort: Cohort) -> list[str]:
    """Warn of the label fields whose voxels stay, but give samplers other classes."""
    return [
        f"The channels of {name!r} now count as its classes, since it is one-hot in every patient. "
        "Samplers and filters see other classes and another foreground than before."
        for name in sorted(now.one_hot.keys() - known.one_hot.keys())
    ] + [
        f"The source marks the value {value} of {name!r} as `ignore`, so it no longer counts as a "
        "class or as foreground."
        for name, value in cohort.ignore_values.items()
        if name in known.labels and name not in known.ignore_values
    ]
