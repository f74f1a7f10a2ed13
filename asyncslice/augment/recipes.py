"""Whole recipes."""

from asyncslice.augment.intensity import Blur, Brightness, Contrast, Gamma, LowResolution, Noise
from asyncslice.augment.spatial import Crop, Flip, Rotate, Scale
from asyncslice.augment.step import Step


def nnunet(foreground: float = 0.33) -> tuple[Step, ...]:
    """The steps of nnU-Net's default training, for slices or patches of the dataset's `size`.

    Args:
        foreground: For `Crop`. Use 1 with a `ForegroundSampler`, which then alone decides the share
            of foreground, and 0 without labels.

    Example:
        >>> dataset.with_options(size=(256, 256), normalize="zscore").augment(*nnunet())
    """
    return (
        Crop(foreground),
        Rotate("auto", p=0.2, in_plane="auto"),
        Scale(0.7, 1.4, p=0.2, in_plane="auto"),
        Noise(0, 0.1, p=0.1),
        Blur(0.5, 1, p=0.2, per_channel=0.5),
        Brightness(0.75, 1.25, p=0.15),
        Contrast(0.75, 1.25, p=0.15),
        LowResolution(0.5, 1, p=0.25, per_channel=0.5, in_plane="auto"),
        Gamma(0.7, 1.5, p=0.1, invert=True),
        Gamma(0.7, 1.5, p=0.3),
        Flip(0.5),
    )
