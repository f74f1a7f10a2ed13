"""Seeding the transforms of MONAI and Albumentations 2, without importing either."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Where they keep the generators that `set_random_state` replaces.
_GENERATORS = ("R", "random_generator", "py_random")


def find_seeders(objects: list[Any]) -> tuple[list[Callable[[int], Any]], set[int]]:
    """Return functions that seed their transforms in `objects`, and their generators' ids."""
    found = [(item, seed) for item in objects if (seed := _seeder(item))]
    # A composition seeds those inside it, so seeding these as well would only cost time.
    inner = {id(item) for outer, _ in found for item in _composed(outer)}
    covered = {id(vars(item).get(name)) for item, _ in found for name in _GENERATORS}
    return [seed for item, seed in found if id(item) not in inner], covered


def _seeder(item: Any) -> Callable[[int], Any] | None:
    if not hasattr(type(item), "set_random_state"):
        return None
    libraries = {str(cls.__module__).split(".")[0] for cls in type(item).__mro__}
    if "monai" in libraries:
        return lambda seed: item.set_random_state(seed=seed)
    if "albumentations" in libraries:
        return lambda seed: item.set_random_state(np.random.default_rng(seed), random.Random(seed))
    return None


def _composed(transform: Any) -> Any:
    compose = getattr(sys.modules.get("monai.transforms"), "Compose", ())
    return transform.transforms if isinstance(transform, compose) else ()
