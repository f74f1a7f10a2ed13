"""Seeding the transforms of MONAI and Albumentations 2, without importing either."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Where they keep the generators that `set_random_state` replaces.
_GENERATORS = ("R", "random_generator", "py_random")


def find_seeders(objects: list[Any]) -> tuple[list[Callable[[int], Any]], set[int]]:
    """How to seed their transforms among `objects`, and the ids of the generators this covers."""
    found = [(one, seed) for one in objects if (seed := _seeder(one))]
    # A composition seeds those inside it, so seeding these as well would only cost time.
    inner = {id(one) for outer, _ in found for one in _composed(outer)}
    covered = {id(vars(one).get(name)) for one, _ in found for name in _GENERATORS}
    return [seed for one, seed in found if id(one) not in inner], covered


def _seeder(one: Any) -> Callable[[int], Any] | None:
    if not hasattr(type(one), "set_random_state"):
        return None
    libraries = {str(cls.__module__).split(".")[0] for cls in type(one).__mro__}
    if "monai" in libraries:
        return lambda seed: one.set_random_state(seed=seed)
    if "albumentations" in libraries:
        return lambda seed: one.set_random_state(np.random.default_rng(seed), random.Random(seed))
    return None


def _composed(transform: Any) -> Any:
    compose = getattr(sys.modules.get("monai.transforms"), "Compose", ())
    return transform.transforms if isinstance(transform, compose) else ()
