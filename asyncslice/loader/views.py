"""What `loader.sampler` and `loader.batch_sampler` are where the user gave none."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from asyncslice.loader.order import Order


class TrainerSampler:
    """The loader's sampler, in a place where trainers look for `set_epoch` and users do not."""

    def __init__(self, order: Order) -> None:
        self._order = order

    @property
    def epoch(self) -> int:
        return self._order.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        self._order.set_trainer_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order.sampler)

    def __len__(self) -> int:
        return self._order.sampler.count(self._order.ranks)

    def __repr__(self) -> str:
        return self._order.sampler.describe()


class Batches:
    """The indices of a sampler, in batches."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self.sampler)
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return (
            len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)
        ) // self.batch_size
