"""Checking the loader's arguments, which exclude each other as torch's DataLoader's do."""

import multiprocessing
from numbers import Real
from typing import Any

import loky.backend

from asyncslice.checks import listing, whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.engine.segments import memfd_is_usable
from asyncslice.errors import UsageError, warn
from asyncslice.loader.user_sampler import UserSampler
from asyncslice.sampling.base import EpochSampler, SeededSampler
from asyncslice.sampling.shuffles import ExactShuffle, Unshuffled, WindowShuffle

# The seed, rank, world size and even_ranks.
Sharing = tuple[int | None, int | None, int | None, bool]


def warn_of_own_getitem(dataset: SliceDataset) -> None:
    if type(dataset).__getitem__ is not SliceDataset.__getitem__:
        warn(
            f"AsyncSliceLoader reads whole batches and never calls {type(dataset).__name__}."
            "__getitem__, so its changes to samples are left out. Make them with dataset.map."
        )


def check_exclusions(
    batch_size: int | None, shuffle: Any, sampler: Any, batch_sampler: Any, drop_last: bool
) -> None:
    if sampler is not None and shuffle:
        raise UsageError("sampler is mutually exclusive with shuffle: let the sampler shuffle.")
    if batch_sampler is not None and (
        batch_size != 1 or shuffle or sampler is not None or drop_last
    ):
        raise UsageError(
            "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last: "
            "it decides all of them."
        )
    if batch_size is None and drop_last:
        raise UsageError(
            "batch_size=None is mutually exclusive with drop_last: there are no batches."
        )


def choose_sampler(
    dataset: SliceDataset,
    shuffle: Any,
    window: int,
    sampler: Any,
    batch_sampler: Any,
    sharing: Sharing,
) -> EpochSampler:
    """Return the sampler that decides the order."""
    batched = batch_sampler is not None
    given = batch_sampler if batched else sampler
    if isinstance(given, SeededSampler):
        name = type(given).__name__
        if given.batched != batched:
            raise UsageError(f"Pass {name} as {'batch_sampler' if given.batched else 'sampler'}=.")
        if not _same_slices(given.dataset, dataset):
            raise UsageError(
                f"This {name} was made for other slices than the loader's: {given.dataset!r} and "
                f"{dataset!r}. Make it after any split, filter or select."
            )
        return given
    if given is not None:
        return UserSampler(given, batched, len(dataset))
    if shuffle not in (None, False, True, "exact", "window"):
        raise UsageError(f'shuffle must be False, True, "exact" or "window", not {shuffle!r}.')
    if not shuffle:
        return Unshuffled(dataset, *sharing)
    if shuffle == "window" or (shuffle != "exact" and dataset.source.loads_volumes):
        return WindowShuffle(dataset, window, *sharing)
    return ExactShuffle(dataset, *sharing)


def _same_slices(first: SliceDataset, second: SliceDataset) -> bool:
    return first.windows is second.windows or (
        first.windows.fingerprint(first.source) == second.windows.fingerprint(second.source)
    )


def find_context(context: Any, num_workers: int | str) -> Any:
    """Return what starts the workers: by default fresh interpreters that need no main guard."""
    if context is None and memfd_is_usable():
        from asyncslice.compat.lean_spawn import LeanContext  # It needs POSIX.

        return LeanContext
    if context is None:
        return loky.backend.get_context("loky")
    if num_workers == 0:
        raise UsageError("multiprocessing_context needs processes, but num_workers is 0.")
    if isinstance(context, multiprocessing.context.BaseContext):
        return context
    methods = ["loky", *multiprocessing.get_all_start_methods()]
    if context not in methods:
        raise UsageError(
            f"multiprocessing_context must be a context or one of {listing(methods)}, not "
            f"{context!r}."
        )
    return multiprocessing.get_context(context)


def check_timeout(timeout: Any) -> float:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise UsageError(f"timeout must be seconds, or 0 to wait for ever, not {timeout!r}.")
    return float(timeout) if float(timeout) < 1e9 else 0.0


def check_function(name: str, function: Any) -> None:
    if function is not None and not callable(function):
        raise UsageError(f"{name} must be a function, not {function!r}.")


def check_output(output: str, pin_memory: bool, device: Any) -> None:
    if output not in ("torch", "numpy"):
        raise UsageError(f'output must be "torch" or "numpy", not {output!r}.')
    if output == "numpy" and (pin_memory or device is not None):
        raise UsageError('pin_memory and device are for tensors, so they need output="torch".')


def check_device(device: Any) -> Any:
    if device is None:
        return None
    from asyncslice.loader.device import check_device  # It imports torch.

    return check_device(device)


def number_or_auto(name: str, value: Any, least: int) -> int | None:
    return None if value == "auto" else whole_number(f'{name}, unless "auto",', value, least)


def find_seed(seed: Any, generator: Any) -> int | None:
    if generator is None:
        return None if seed is None else whole_number("seed", seed, None)
    if seed is not None:
        raise UsageError("generator is mutually exclusive with seed, for which it stands in.")
    if not hasattr(generator, "initial_seed"):
        raise UsageError(f"generator must be a torch.Generator, not {generator!r}. Use seed=.")
    return int(generator.initial_seed())
