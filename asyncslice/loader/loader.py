"""The public loader."""

import asyncio
import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, Self

from asyncslice.checks import whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.engine.config import LoaderConfig
from asyncslice.errors import UsageError
from asyncslice.loader import cores, options
from asyncslice.loader.iterators import AsyncBatchIterator, BatchIterator
from asyncslice.loader.order import Order
from asyncslice.loader.passes import Pass
from asyncslice.loader.runtime import Runtime
from asyncslice.loader.state import load_state, save_state
from asyncslice.loader.views import Batches, TrainerSampler
from asyncslice.order.epoch import Epoch
from asyncslice.sampling.base import require_dataset
from asyncslice.store.store import Location

_FIXED = {"dataset", "sampler", "batch_sampler", "batch_size", "drop_last"}
_FIXED |= {"pin_memory", "prefetch_factor", "timeout"}


class AsyncSliceLoader:
    """Batches of slices, through `for` or `async for`.

    The arguments that it shares with `torch.utils.data.DataLoader` mean the same. A batch belongs
    to the caller: it never changes after delivery, however long it is kept.

    Args:
        dataset_or_store: A `SliceDataset`, or the path or URL of a store.
        shuffle: "exact" is a full permutation. "window" mixes `patients_in_memory` patients at a
            time. True is "exact" on a store, and "window" where whole volumes are loaded.
        num_workers: Processes; "auto" follows the usable cores, and 0 starts none.
        timeout: The seconds to wait for a batch; 0 waits for ever.
        seed: Fixes orders and transforms. By default it is drawn from torch's generator, or
            across ranks counted from 0.
        patients_in_memory: The shuffle's window, and the most whole volumes in use at once.
        threads_per_worker: Threads that read and decode.
        rank: With `world_size`, which share to take. By default from torch.distributed.
        even_ranks: Repeat a few slices so that all ranks take equally many steps.
        device: Where to deliver batches. The next one is copied ahead.
        output: "torch" for tensors, or "numpy" for arrays, which needs no torch import.
        generator: A torch generator, whose initial seed stands in for `seed`.
        prefetch_factor: Tasks in flight per worker. A task is a batch, or where no user's code
            runs, several small ones.
        persistent_workers: False starts new workers for each pass.

    Example:
        >>> with AsyncSliceLoader("scans.zarr", batch_size=16, shuffle=True) as loader:
        ...     for batch in loader:
        ...         images, labels = batch["image"], batch["label"]
    """

    def __init__(
        self,
        dataset_or_store: SliceDataset | Location,
        batch_size: int | None = 1,
        shuffle: bool | Literal["exact", "window"] | None = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        num_workers: int | Literal["auto"] = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        *,
        seed: int | None = None,
        patients_in_memory: int = 8,
        threads_per_worker: int | Literal["auto"] = "auto",
        prefetch_factor: int | None = 2,
        in_order: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: bool = True,
        device: Any = None,
        output: Literal["torch", "numpy"] = "torch",
        generator: Any = None,
        persistent_workers: bool = True,
    ) -> None:
        options.check_exclusions(batch_size, shuffle, sampler, batch_sampler, drop_last)
        options.check_function("collate_fn", collate_fn)
        options.check_function("worker_init_fn", worker_init_fn)
        options.check_output(output, pin_memory, device)
        size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.batch_size = None if batch_size is None or batch_sampler is not None else size
        self.drop_last = bool(drop_last)
        self.collate_fn = collate_fn
        self.worker_init_fn = worker_init_fn
        self.pin_memory = bool(pin_memory)
        self.timeout = options.check_timeout(timeout)
        prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        self.prefetch_factor = whole_number("prefetch_factor", prefetch_factor, 1)
        window = whole_number("patients_in_memory", patients_in_memory, 1)
        self._workers = options.number_or_auto("num_workers", num_workers, 0)
        self._threads = options.number_or_auto("threads_per_worker", threads_per_worker, 1)
        self._usable_cores: dict[int, int] = {}
        self._device = options.check_device(device)
        if isinstance(dataset_or_store, str | os.PathLike):
            dataset_or_store = SliceDataset(dataset_or_store)
        self.dataset = require_dataset(dataset_or_store, "Without a path or URL, AsyncSliceLoader")
        self.dataset.recipe.check_readable(self.dataset.windows)
        options.warn_of_own_getitem(self.dataset)
        self._fixed: dict[str, Any] = {
            "batched": batch_size is not None,
            "context": options.find_context(multiprocessing_context, num_workers),
            "persistent": bool(persistent_workers),
            "patients_in_memory": window,
            "in_order": bool(in_order),
            "tensors": output == "torch",
        }
        sharing = options.find_seed(seed, generator), rank, world_size, bool(even_ranks)
        chosen = options.choose_sampler(
            self.dataset, shuffle, window, sampler, batch_sampler, sharing
        )
        self._order = Order(chosen, size, self.drop_last, *sharing)
        # Trainers set the epoch on `sampler` and then on `batch_sampler.sampler`.
        for_trainers = TrainerSampler(self._order)
        self.sampler: Any = for_trainers if self.batch_size is None else chosen
        if sampler is not None:
            self.sampler = sampler
        self.batch_sampler: Any = batch_sampler
        if self.batch_size is not None:
            self.batch_sampler = Batches(for_trainers, size, self.drop_last)
        self._runtime = Runtime()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and hasattr(self, "_runtime"):
            raise UsageError(f"{name} cannot be changed once the loader is made. Make a new one.")
        super().__setattr__(name, value)

    def __iter__(self) -> BatchIterator:
        """Return a pass. Its first batch ends any earlier pass, whose iterator then raises."""
        return BatchIterator(self._prepare, self._runtime.counts)

    def __aiter__(self) -> AsyncBatchIterator:
        return AsyncBatchIterator(self._prepare, self._runtime.counts)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return len(self._order)

    def __repr__(self) -> str:
        order = self._order.sampler.describe()
        return f"AsyncSliceLoader({self.dataset!r}, batch_size={self.batch_size}, {order})"

    @property
    def num_workers(self) -> int:
        """The number of processes, with "auto" worked out."""
        return cores.auto_workers(self._cores()) if self._workers is None else self._workers

    @property
    def threads_per_worker(self) -> int:
        """The number of reader threads, with "auto" worked out."""
        return self._threads or cores.auto_threads(self._cores(), self.num_workers, self.dataset)

    @property
    def stats(self) -> dict[str, float]:
        """Totals since the loader was made.

        `slices` and `batches` count what was delivered, and `wait_seconds` the time spent waiting
        for it. `bytes_read`, `volumes_loaded` and `worker_deaths` include work done ahead.
        """
        return dict(self._runtime.counts)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch number for the next iteration. A position loaded in that epoch holds."""
        self._order.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return a small JSON value that tells what has been delivered."""
        return save_state(self._order, self._data)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on where `state` was saved. Nothing before that is read."""
        load_state(self._order, self._data, state)
        self._runtime.end_pass("load_state_dict was called")

    def close(self) -> None:
        """Stop the workers. Batches stay valid. A later `with` opens the loader again."""
        self._runtime.close()

    async def aclose(self) -> None:
        """`close` without blocking the event loop."""
        await asyncio.shield(asyncio.to_thread(self.close))

    def __enter__(self) -> Self:
        self._runtime.closed = False
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @cached_property
    def _data(self) -> str:
        dataset = self.dataset
        fingerprint = dataset.windows.fingerprint(dataset.source)
        held = f"{len(dataset)} slices of {len(dataset.patients)} patients ({fingerprint})"
        return ", ".join([held, *dataset.options.describe(saved_only=True)])

    def _cores(self) -> int:
        """Return the usable cores, looked up once, since other workers would need a restart."""
        world_size = self._order.ranks.world_size
        if world_size not in self._usable_cores:
            self._usable_cores[world_size] = cores.usable_cores(world_size)
        return self._usable_cores[world_size]

    def _prepare(self) -> Callable[[], Pass]:
        world_size = self._order.ranks.world_size
        transfer = self._runtime.transfer(self.pin_memory, self._device, world_size)

        def begin() -> Pass:
            if self._fixed["tensors"]:
                importlib.import_module("torch")  # Before the seed is chosen, which is torch's.
            return self._runtime.begin(self._order, self._configure, transfer)

        return begin

    def _configure(self, epoch: Epoch) -> LoaderConfig:
        return LoaderConfig(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            workers=self.num_workers,
            threads=self.threads_per_worker,
            prefetch_factor=self.prefetch_factor,
            timeout=self.timeout,
            rank=epoch.ranks.rank,
            world_size=epoch.ranks.world_size,
            seed=epoch.seed,
            epoch=epoch.number,
            **self._fixed,
        )
