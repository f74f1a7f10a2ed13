"""RTSTRUCT: closed contours, filled on the slices of an image."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from pydicom.dataset import Dataset

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.annotation import OFF_SLICE, Annotation, SliceMatch, match_slices
from asyncslice.formats.dicom.contours import TooIntricateError, fill_contours, step_limit
from asyncslice.formats.dicom.elements import code, items, numbers, text
from asyncslice.formats.dicom.instance import Instance, changed, read_header
from asyncslice.formats.grids import LPS_TO_RAS, MAX_MILLIMETRES, is_regular, rounding_step
from asyncslice.formats.refusals import invalid_header, parsing
from asyncslice.formats.scan import Scan, Segment
from asyncslice.formats.stream import Stamp, file_stamp
from asyncslice.grid import Array

# How far, in pixels, a vertex may miss a centre because of the image's own rounding, and at most.
_LEAST_ROUNDING, _MOST_ROUNDING = 0.01, 0.2


class _Region(NamedTuple):
    """The closed contours of one ROI.

    Attributes:
        points: All contours' vertices in LPS, as (n, 3).
        starts: The index of each contour's first vertex.
        is_xor: Whether their type asks for an exclusive or.
    """

    points: Array
    starts: Array
    is_xor: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class RtStructScan(Annotation):
    """An RTSTRUCT file on the grid of its image, turned so that the contours lie across z.

    Attributes:
        places: For each segment, the z of each contour.
    """

    places: Sequence[Array] = ()

    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]:
        to_index = np.linalg.solve(self.affine, LPS_TO_RAS)
        for segment, value, places in zip(self.segments, values, self.places, strict=True):
            region = self._region(segment)
            if len(region.starts) != len(places):
                raise changed(self.path)
            slices = defaultdict(list)
            for contour, z in zip(_in_pixels(region, to_index), places.tolist(), strict=True):
                if 0 <= z < self.shape[2]:
                    slices[z].append(contour)
            for z, own in slices.items():
                try:
                    inside = fill_contours(own, *self.shape[:2], xor=region.is_xor)
                except TooIntricateError:
                    raise self._too_intricate(segment, z) from None
                yield z, inside.view(np.uint8) * np.min_scalar_type(value).type(value)

    def _on_slices_of(self, image: Scan | None) -> Self:
        if image is None or not is_regular(image.affine):
            raise ConversionError(
                f"{self.path} is an RTSTRUCT, whose contours need the grid of an image. Pair it "
                "with the series that it was drawn on."
            )
        regions = [self._region(segment) for segment in self.segments]
        lows, highs = _extents(regions, image.affine)
        axes = (2,) if image.uneven else (2, 1, 0)
        matches = {axis: _match(lows[:, axis], highs[:, axis], image, axis) for axis in axes}
        # Only contours without any area fit several axes.
        cut = min(matches, key=lambda axis: max(matches[axis].distances.max(), OFF_SLICE))
        match = matches[cut]
        if match.distances.max() > OFF_SLICE:
            raise ConversionError(
                f"The contours of {self.path} do not lie on the slices of {image.path}, but up to "
                f"{match.distances.max():.2g} slices off. Pair it with the series that it was "
                "drawn on."
            )
        plane = [axis for axis in range(3) if axis != cut]
        size = np.array(image.shape)[plane]
        is_beside = (highs[:, plane] < -0.5) | (lows[:, plane] > size - 0.5)
        is_outside = is_beside.any(axis=1) | (match.places < 0) | (match.places >= match.depth)
        counts = [len(region.starts) for region in regions]
        return replace(
            self,
            shape=(image.shape[plane[0]], image.shape[plane[1]], match.depth),
            affine=image.affine[:, [*plane, cut, 3]],
            uneven=match.uneven,
            places=np.split(match.places, np.cumsum(counts[:-1], dtype=int)),
            warnings=self._check_outside(is_outside, image),
        )

    def _check_outside(self, is_outside: Array, image: Scan) -> dict[str, str]:
        if is_outside.all():
            raise ConversionError(
                f"All contours of {self.path} lie outside {image.path}. Pair it with the series "
                "that it was drawn on."
            )
        warning = (
            f"{np.count_nonzero(is_outside)} of the {len(is_outside)} contours of {self.path} lie "
            f"outside {image.path}, and are left out. Check that no slices are missing at its ends."
        )
        return {"contours outside": warning} if is_outside.any() else {}

    def _region(self, segment: Segment) -> _Region:
        regions = _read_regions(self.path, file_stamp(self.path))
        if segment not in regions:
            raise changed(self.path)
        return regions[segment]

    def _too_intricate(self, segment: Segment, z: int) -> ConversionError:
        limit = step_limit(*self.shape[:2])
        return ConversionError(
            f"{self.path} has contours of {segment.name!r} on slice {z} that are too long or too "
            f"many: filling them passes the limit of {limit:,} steps, each an edge against a row "
            "or a point. Simplify them, or export the region as a SEG."
        )


def _in_pixels(region: _Region, to_index: Array) -> list[Array]:
    """A region's contours as x and y on their slices, with their rounding undone.

    A coordinate that is as near to a half pixel as rounding explains moves there, if a neighbour's
    does too or its vertex is at a centre. Contours that were drawn freely stay, but for chance.
    """
    errors = [rounding_step(coordinates) / 2 for coordinates in region.points.T]
    tolerance = np.minimum(np.abs(to_index[:2, :3]) @ errors + _LEAST_ROUNDING, _MOST_ROUNDING)
    points = region.points @ to_index[:2, :3].T + to_index[:2, 3]
    lattice = np.rint(points * 2) / 2
    is_near = np.abs(points - lattice) <= tolerance
    is_whole = is_near & (lattice == np.rint(points))
    lasts = np.append(region.starts[1:], len(points)) - 1
    before, after = np.roll(is_near, 1, axis=0), np.roll(is_near, -1, axis=0)
    before[region.starts], after[lasts] = is_near[lasts], is_near[region.starts]
    moves = (is_near & (before | after)) | (is_whole & is_whole[:, ::-1])
    return np.split(np.where(moves, lattice, points), region.starts[1:])


def _extents(regions: Sequence[_Region], affine: Array) -> Array:
    """The least and the greatest voxel indices of each contour, as (2, n, 3)."""
    to_index = np.linalg.solve(affine, LPS_TO_RAS)
    lows, highs = [], []
    for region in regions:
        indices = region.points @ to_index[:3, :3].T + to_index[:3, 3]
        lows.append(np.minimum.reduceat(indices, region.starts))
        highs.append(np.maximum.reduceat(indices, region.starts))
    return np.array([np.concatenate(lows), np.concatenate(highs)])


def _match(lows: Array, highs: Array, image: Scan, axis: int) -> SliceMatch:
    """The slices across an axis that the contours lie on, and how far any vertex strays."""
    match = match_slices((lows + highs) / 2, image, axis)
    return match._replace(distances=match.distances + (highs - lows) / 2)


def inspect_rtstruct(instance: Instance) -> RtStructScan:
    """An RTSTRUCT that still lacks its grid. Points and open lines are no segments."""
    segments = tuple(_read_regions(instance.path, file_stamp(instance.path)))
    if not segments:
        raise ConversionError(
            f"{instance.path} is an RTSTRUCT without any closed contour. Leave it out."
        )
    return RtStructScan(
        path=instance.path,
        instance=instance,
        shape=(1, 1, 1),
        dtype=np.min_scalar_type(len(segments)),
        affine=np.eye(4),
        segments=segments,
        person=instance.person,
        space=instance.space,
    )


@lru_cache(maxsize=4)
def _read_regions(path: Path, stamp: Stamp) -> dict[Segment, _Region]:
    """The ROIs that have closed contours."""
    dataset = read_header(path)
    with parsing(path):
        contours: dict[tuple[float, ...], list[Dataset]] = defaultdict(list)
        for item in items(dataset, "ROIContourSequence"):
            contours[numbers(item, "ReferencedROINumber")] += items(item, "ContourSequence")
        rois = items(dataset, "StructureSetROISequence")
        listed = [numbers(item, "ROINumber") for item in rois]
        if any(uses > 1 and contours[number] for number, uses in Counter(listed).items()):
            raise ValueError("two regions have the same number")
        named = [
            (text(item, "ROIName") or f"ROI {code(item, 'ROINumber')}", region)
            for item, number in zip(rois, listed, strict=True)
            if (region := _read_region(contours[number]))
        ]
    if not all(np.abs(region.points).max() < MAX_MILLIMETRES for _, region in named):
        raise invalid_header(path, "a contour has a point that is not finite")
    return {Segment(name, value): region for value, (name, region) in enumerate(named, 1)}


def _read_region(contours: Sequence[Dataset]) -> _Region | None:
    """An ROI's closed contours. Those of one or two points count: tracers make them of specks."""
    kinds = [code(contour, "ContourGeometricType") for contour in contours]
    closed = [
        data
        for contour, kind in zip(contours, kinds, strict=True)
        if kind.startswith("CLOSED") and (data := code(contour, "ContourData"))
    ]
    if not closed:
        return None
    counts, surplus = np.divmod([data.count("\\") + 1 for data in closed], 3)
    if surplus.any():
        raise ValueError("a contour has an incomplete point")
    points = np.loadtxt(["\\".join(closed)], delimiter="\\", comments=None).reshape(-1, 3)
    return _Region(points, counts.cumsum() - counts, any(kind.endswith("XOR") for kind in kinds))
