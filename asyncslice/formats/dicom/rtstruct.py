"""RTSTRUCT: closed contours, filled on the slices of an image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.annotation import Annotation
from asyncslice.formats.dicom.elements import code, items, numbers, read_elements, text
from asyncslice.formats.dicom.instance import Instance, changed
from asyncslice.formats.grids import is_regular
from asyncslice.formats.scan import LPS_TO_RAS, Scan, Segment, invalid_header
from asyncslice.formats.stream import open_file
from asyncslice.grid import Array

# How far, in slices, a contour may lie from the middle of one.
_OFF_SLICE = 0.25


@dataclass(frozen=True, kw_only=True, eq=False)
class RtStructScan(Annotation):
    """Its grid is that of the image, turned so that the contours lie across z."""

    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]:
        for segment, value in zip(self.segments, values, strict=True):
            slices = defaultdict(list)
            for points in self._contours(segment, self.affine):
                slices[round(points[:, 2].mean())].append(points[:, :2])
            for z, polygons in slices.items():
                if 0 <= z < self.shape[2]:
                    inside = fill_polygons(polygons, *self.shape[:2])
                    yield z, inside * np.min_scalar_type(value).type(value)

    def _on_slices_of(self, image: Scan | None) -> Self:
        if image is None or not is_regular(image.affine):
            raise ConversionError(
                f"{self.path} is an RTSTRUCT, whose contours need the grid of an image. Pair it "
                "with the series that it was drawn on."
            )
        contours = [one for part in self.segments for one in self._contours(part, image.affine)]
        distances = np.max([np.abs(one - one.mean(0).round()).max(0) for one in contours], axis=0)
        # A tie needs contours without any area.
        cut = 2 - int(distances[::-1].argmin())
        if distances[cut] > _OFF_SLICE:
            raise ConversionError(
                f"The contours of {self.path} do not lie on the slices of {image.path}, but up to "
                f"{distances[cut]:.2g} slices off. Pair it with the series that it was drawn on."
            )
        x, y = (axis for axis in range(3) if axis != cut)
        limits = np.array(image.shape) - 0.5
        outside = sum(((one < -0.5).all(0) | (one > limits).all(0)).any() for one in contours)
        doubt = (
            f"{outside} of the {len(contours)} contours of {self.path} lie outside {image.path}, "
            "and are left out. Check that no slices are missing at its ends."
        )
        return replace(
            self,
            shape=(image.shape[x], image.shape[y], image.shape[cut]),
            affine=image.affine[:, [x, y, cut, 3]],
            warnings={"contours outside": doubt} if outside else {},
        )

    def _contours(self, segment: Segment, affine: Array) -> list[Array]:
        """A segment's contours, as (n, 3) indices of a grid."""
        regions = _regions(self.path)
        if segment not in regions:
            raise changed(self.path)
        to_index = np.linalg.solve(affine, LPS_TO_RAS)
        return [points @ to_index[:3, :3].T + to_index[:3, 3] for points in regions[segment]]


def inspect_rtstruct(instance: Instance) -> RtStructScan:
    """An RTSTRUCT that still lacks its grid. Points and open lines are no segments."""
    segments = tuple(_regions(instance.path))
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
        space=instance.space,
    )


def fill_polygons(polygons: Sequence[Array], width: int, height: int) -> Array:
    """The pixels whose centre lies within an odd number of (n, 2) polygons, so holes stay holes."""
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    # An edge crosses the rows from its lower end up to, but not including, its upper end.
    first, last = np.sort(np.ceil([starts[:, 1], ends[:, 1]]).clip(0, height), axis=0).astype(int)
    edges = np.repeat(np.arange(len(starts)), last - first)
    rows = first[edges] + np.arange(len(edges)) - np.searchsorted(edges, edges)
    (x0, y0), (x1, y1) = starts[edges].T, ends[edges].T
    columns = np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)).clip(0, width).astype(int)
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    used = slice(first.min(), last.max())
    np.logical_xor.accumulate(crossings[used], axis=1, out=crossings[used])
    return crossings[:, :width]


def _regions(path: Path) -> dict[Segment, list[Array]]:
    with open_file(path):
        status = path.stat()
    return _read_regions(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=4)
def _read_regions(path: Path, *stamp: int) -> dict[Segment, list[Array]]:
    """The closed contours of each region that has any, as (n, 3) points in LPS."""
    with open_file(path) as file:
        try:
            dataset, _ = read_elements(file)
            contours: dict[tuple[float, ...], list[Array]] = defaultdict(list)
            for region in items(dataset, "ROIContourSequence"):
                contours[numbers(region, "ReferencedROINumber")] += [
                    np.reshape(points, (-1, 3))
                    for contour in items(region, "ContourSequence")
                    if code(contour, "ContourGeometricType").startswith("CLOSED")
                    and len(points := numbers(contour, "ContourData")) >= 9
                ]
            named = [
                (text(item, "ROIName") or f"ROI {code(item, 'ROINumber')}", some)
                for item in items(dataset, "StructureSetROISequence")
                if (some := contours[numbers(item, "ROINumber")])
            ]
        except Exception as error:  # pydicom's parser has errors of many types.
            raise invalid_header(path, error) from error
    if not all(np.abs(points).max() < 1e9 for _, some in named for points in some):
        raise invalid_header(path, "a contour has a point that is not finite")
    return {Segment(name, value): some for value, (name, some) in enumerate(named, 1)}
