"""Seeding the generators that users' code draws from."""

import random
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from asyncslice import forks

_SEEDS = struct.Struct("<QIQ")
_MODULES = ("random", "numpy.random")
_lock = threading.RLock()


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def global_generators() -> dict[str, Any]:
    """Return the generators of `random`, `numpy.random` and torch, if those are imported."""
    # Another thread may be half-way through an import.
    functions = {name: getattr(sys.modules.get(name), "random", None) for name in _MODULES}
    found = {name: function.__self__ for name, function in functions.items() if function}
    return found | ({"torch": generator} if (generator := _torch_generator()) else {})


def seed_globals(key: bytes) -> None:
    """Seed `random`, NumPy and torch's CPU generator, each from its own part of `key`."""
    for_python, for_numpy, _ = _SEEDS.unpack_from(key)
    random.seed(for_python)
    np.random.seed(for_numpy)
    seed_torch(key)


def seed_torch(key: bytes) -> None:
    """Seed torch's CPU generator, if torch is imported."""
    if generator := _torch_generator():
        generator.manual_seed(_SEEDS.unpack_from(key)[2])


@contextmanager
def borrowed_globals(others: Iterable[Any] = ()) -> Iterator[None]:
    """Have the caller's global generators and `others` to ourselves, and then put them back."""
    import numpy.random  # noqa: F401  NumPy would load it only when it is seeded.

    with _lock, ExitStack() as afterwards:
        for generator in (*global_generators().values(), *others):
            if hasattr(generator, "manual_seed"):
                afterwards.callback(generator.set_state, generator.get_state())
            else:
                afterwards.callback(generator.__setstate__, generator.__getstate__())
        yield


def wait_for_borrower(seconds: float) -> None:
    """Return when the caller has its generators back, or after `seconds`."""
    if (lock := _lock).acquire(timeout=seconds):
        lock.release()


def forget_borrower() -> None:
    """Stop waiting for a thread that is stuck, or that a fork has left behind."""
    global _lock
    _lock = threading.RLock()


forks.watch(in_child=forget_borrower)
