"""How a patient's stored voxels lie in space, and in the source file."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PLANES = ("axial", "coronal", "sagittal", "native", "i", "j")


@dataclass(frozen=True)
class Geometry:
    """One patient's grid. Axes count in NIfTI's order: 0 is x, 1 is y and 2 is z.

    Attributes:
        shape: Size of the stored grid, (x, y, z).
        affine: Stored voxel index to world, four rows of four.
        orientation: For each axis of the source image, the stored axis that it became, and -1
            if it was flipped or else 1. This is nibabel's "ornt".
        planes: For each plane, the stored axis that it cuts.
        header: The source image's NIfTI-1 or NIfTI-2 header, as it stands in the file.
    """

    shape: tuple[int, int, int]
    affine: tuple[tuple[float, ...], ...]
    orientation: tuple[tuple[int, int], ...]
    planes: dict[str, int]
    header: bytes

    @property
    def spacing(self) -> tuple[float, ...]:
        """Voxel size along each stored axis."""
        return tuple(np.linalg.norm(np.array(self.affine)[:3, :3], axis=0).tolist())

    def stack_shape(self, plane: str) -> tuple[int, int, int]:
        """The number of slices in `plane`, and their height and width."""
        cut = self.planes[plane]
        width, height = (size for axis, size in enumerate(self.shape) if axis != cut)
        return self.shape[cut], height, width

    def stack_affine(self, plane: str) -> Array:
        """From a slice's (column, row, position, 1) in `plane` to the world."""
        cut = self.planes[plane]
        return np.array(self.affine)[:, [*(axis for axis in range(3) if axis != cut), cut, 3]]

    def from_source(self) -> Array:
        """From the source file's voxel index to the stored one, as a 4 x 4 matrix."""
        matrix = np.diag([0.0, 0, 0, 1])
        for source, (axis, sign) in enumerate(self.orientation):
            matrix[axis, [source, 3]] = sign, self.shape[axis] - 1 if sign < 0 else 0
        return matrix

    def is_flipped(self, plane: str) -> bool:
        """Whether stored slices run against the source file's, so that the last is its first."""
        return (self.planes[plane], -1) in self.orientation

    def is_native(self, plane: str) -> bool:
        """Whether a plane's slices are the source file's own, across its third axis."""
        return self.planes[plane] == self.orientation[2][0]

    def stack(self, voxels: Array, plane: str) -> Array:
        """View stored (c, z, y, x) voxels as (c, slices, height, width), in stored order."""
        return np.moveaxis(voxels, 3 - self.planes[plane], 1)


def index_matrix(matrix: Array) -> Array:
    """A 4 x 4 matrix over (x, y, z, 1) as the kernel takes it: 3 x 4, over (z, y, x, 1)."""
    return matrix[..., 2::-1, :][..., [2, 1, 0, 3]]
