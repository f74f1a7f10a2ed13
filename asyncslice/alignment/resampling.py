"""Bringing a file from another grid onto the stored one, and noticing what that loses."""

import itertools

import numpy as np

from asyncslice.checks import listing
from asyncslice.formats.scan import Padding, Scan
from asyncslice.grid import Array, Geometry
from asyncslice.read import resample
from asyncslice.statistics import value_counts, within

_POOR_OVERLAP = 0.5
_PROBES_PER_AXIS = 20


def resample_image(values: Array, scan: Scan, geometry: Geometry, padding: Padding | None) -> Array:
    """Interpolate (c, z, y, x) values linearly. Outside the scan, each channel has its lowest.

    Padding stays padding, and is not blended into its neighbours. `values` is overwritten.
    """
    parts = []
    for channel in values:
        is_measured = np.isfinite(channel)
        if padding:
            is_padding = within(channel, padding)
            is_measured &= ~is_padding
        lowest = float(channel.min(initial=np.inf, where=is_measured))
        fill = lowest if np.isfinite(lowest) else 0.0
        if padding:
            channel[is_padding] = fill
        parts.append(_resample(channel[None], scan, geometry, nearest=False, fill=fill))
        if padding:
            marks = resample_labels(is_padding.view(np.uint8)[None], scan, geometry)
            parts[-1][marks != 0] = padding[0]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def resample_labels(labels: Array, scan: Scan, geometry: Geometry) -> Array:
    """Take each voxel from the nearest of a (c, z, y, x) label map; outside that, it is 0."""
    return _resample(labels, scan, geometry, nearest=True, fill=0)


def overlap_warnings(scan: Scan, image: Scan, is_label: bool) -> dict[str, str]:
    """Warnings, from the headers alone, about resampling `scan` onto the grid of `image`."""
    warnings = {}
    share = _share_within(image, scan)
    if is_label:
        # A mask may well be small, as long as it lies in the image.
        share = max(share, _share_within(scan, image))
    if share < _POOR_OVERLAP:
        outside = "background" if is_label else "its lowest value"
        warnings["poor overlap"] = (
            f"{scan.path} and {image.path} overlap by only {share:.0%}. The rest of the grid is "
            f"filled with {outside}. Check with `asyncslice preview` that they belong together."
        )
    if scan.space and image.space and scan.space != image.space:
        warnings["not registered"] = (
            f"{scan.path} and {image.path} have different frames of reference, so their positions "
            "need not match. Resampling does not register them: check with `asyncslice preview`."
        )
    return warnings


def loss_warnings(
    before: Array, after: Array, scan: Scan, geometry: Geometry, names: dict[int, str]
) -> dict[str, str]:
    """Warnings about the classes and the voxels that resampling a label map has lost."""
    warnings = {}
    if lost := sorted(_classes(before) - _classes(after)):
        warnings["vanished"] = (
            f"Resampling {scan.path} leaves no voxel of the classes "
            f"{listing(names.get(value, value) for value in lost)}. They are smaller than the "
            "image's voxels, or lie outside it."
        )
    to_stored = np.linalg.solve(np.array(geometry.affine), scan.affine)
    labelled = outside = 0
    for z in range(before.shape[1]):
        y, x = np.nonzero(before[:, z].any(axis=0))
        points = np.stack([x, y, np.full_like(x, z), np.ones_like(x)])
        labelled += len(x)
        outside += len(x) - int(np.count_nonzero(_is_within(to_stored @ points, geometry.shape)))
    if outside and len(before) == 1:
        warnings["labels outside"] = (
            f"{outside:,} of the {labelled:,} labelled voxels of {scan.path} lie outside its "
            "patient's first image, and are left out."
        )
    return warnings


def _resample(voxels: Array, scan: Scan, geometry: Geometry, nearest: bool, fill: float) -> Array:
    matrix = np.linalg.solve(scan.affine, np.array(geometry.affine))
    return resample(voxels, matrix, geometry.shape[::-1], nearest=nearest, fill=fill)


def _classes(labels: Array) -> set[int]:
    """The values other than 0, or for a one-hot map the channels that are not empty."""
    if len(labels) > 1:
        return {number for number, channel in enumerate(labels) if channel.any()}
    return set(value_counts(labels)[0].tolist()) - {0}


def _share_within(scan: Scan, other: Scan) -> float:
    """How much of the volume of `scan` lies in `other`."""
    steps = (np.arange(_PROBES_PER_AXIS) + 0.5) / _PROBES_PER_AXIS
    points = np.array(list(itertools.product(*(steps * size - 0.5 for size in scan.shape), [1])))
    to_other = np.linalg.solve(other.affine, scan.affine)
    return float(_is_within(to_other @ points.T, other.shape).mean())


def _is_within(points: Array, shape: tuple[int, ...]) -> Array:
    limits = np.array(shape)[:, None] - 0.5
    return np.asarray(((points[:3] >= -0.5) & (points[:3] <= limits)).all(axis=0))
