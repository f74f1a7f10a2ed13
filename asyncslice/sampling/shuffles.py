"""The orders behind the loader's `shuffle`."""

from typing import Any

import numpy as np

from asyncslice.dataset.dataset import SliceDataset
from asyncslice.order.epoch import Epoch, exact_order, window_order
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler


class Unshuffled(SeededSampler):
    """The dataset's own order. Each rank takes one unbroken run."""

    _description = "shuffle=False"

    def items(self, epoch: Epoch) -> Indices:
        return epoch.ranks.block(np.arange(self.total))


class ExactShuffle(SeededSampler):
    """A full permutation, of which each rank takes every `world_size`th sample."""

    elastic = True
    _description = "shuffle='exact'"

    def items(self, epoch: Epoch) -> Indices:
        return self.items_from(epoch, 0)

    def items_from(self, epoch: Epoch, position: int) -> Indices:
        return exact_order(self.total, epoch, position)


class WindowShuffle(SeededSampler):
    """Slices mixed among `window` patients at a time."""

    def __init__(self, dataset: SliceDataset, window: int, *sharing: Any) -> None:
        super().__init__(dataset, *sharing)
        self.window = window
        self._description = f"shuffle='window', patients_in_memory={window}"

    def items(self, epoch: Epoch) -> Indices:
        return window_order(self.dataset.windows.patient_ranks(), self.window, epoch)
