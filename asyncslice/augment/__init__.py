"""Augmentation that runs inside the read. Pass the steps to `SliceDataset.augment`.

The spatial steps compose into one resampling that all fields share. The others then change the
normalised images, in the order given. Each step happens with the probability `p`.
"""

from asyncslice.augment.intensity import Blur, Brightness, Contrast, Gamma, LowResolution, Noise
from asyncslice.augment.recipes import nnunet
from asyncslice.augment.spatial import Crop, Elastic, Flip, Rotate, Scale
from asyncslice.augment.step import Step

__all__ = [
    "Blur",
    "Brightness",
    "Contrast",
    "Crop",
    "Elastic",
    "Flip",
    "Gamma",
    "LowResolution",
    "Noise",
    "Rotate",
    "Scale",
    "Step",
    "nnunet",
]
