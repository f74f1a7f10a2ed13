"""Refusing a cohort that is too large for one catalog, before any of it is converted."""

import json
from collections.abc import Mapping

from asyncslice.conversion.planning import Plan
from asyncslice.store.catalog import StoreSettings, check_size

# Generous sizes, in bytes of catalog.
_PATIENT = 900
_CHANNEL = 350
_SHARD = 200
_CLASS_IN_SLICE = 2
_HEAD_PER_PLANE = 20
# What a slice of a whole-body atlas holds on average.
_CLASSES_IN_SLICE = 16


def check_capacity(plan: Plan, settings: StoreSettings, channels: Mapping[str, int]) -> None:
    """Estimate the catalog from the scans' headers, and raise if it would pass a limit."""
    patients = [(job.case.id, job.case.attributes, job.sources) for job in plan.inspected.values()]
    grids = [job.info.geometry for job in plan.inspected.values()]
    slices = [sum(grid.stack_shape(plane)[0] for grid in grids) for plane in settings.planes]
    planes = len(settings.planes)
    each = _PATIENT + _CHANNEL * sum(channels.values()) + _SHARD * planes * len(settings.fields)
    size = sum(each + len(json.dumps(patient)) for patient in patients)
    for name in settings.labels:
        named = len(settings.class_names.get(name, ())) or _CLASSES_IN_SLICE
        size += sum(slices) * min(named, _CLASSES_IN_SLICE) * _CLASS_IN_SLICE
    head = len(json.dumps([*plan.inspected])) + len(patients) * _HEAD_PER_PLANE * (planes + 1)
    check_size(size + head, head, max(slices))
