"""Seeding the generators that users' code draws from."""

import os
import random
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SEEDS = struct.Struct("<QIQ")
_lock = threading.RLock()


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(key: bytes) -> None:
    """Seed `random`, NumPy and torch's CPU generator, each from its own part of `key`."""
    for_python, for_numpy, for_torch = _SEEDS.unpack_from(key)
    random.seed(for_python)
    np.random.seed(for_numpy)
    if generator := _torch_generator():
        generator.manual_seed(for_torch)


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Have the caller's global generators to ourselves, and then give them back as they were."""
    with _lock:
        generator = _torch_generator()
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        torch = generator and generator.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            if generator:
                generator.set_state(torch)


def wait_for_borrower(seconds: float) -> None:
    """Return when the caller has its generators back, or after `seconds`."""
    if (lock := _lock).acquire(timeout=seconds):
        lock.release()


def forget_borrower() -> None:
    """Stop waiting for a thread that is stuck, or that a fork has left behind."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_borrower)
