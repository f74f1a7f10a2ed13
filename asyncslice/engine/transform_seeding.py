"""Finding and seeding the generators that a transform holds, however it is wrapped."""

import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from asyncslice.compat.augmenters import find_seeders
from asyncslice.engine.seeding import global_generators
from asyncslice.order.keyed_random import digest

# Their code is not followed, but what their objects hold is.
_LIBRARIES = {"albumentations", "asyncslice", "monai", "numpy", "scipy", "skimage", "torch"}
_LIBRARIES |= sys.stdlib_module_names
_PLAIN = (str, bytes, int, float, type(None), types.ModuleType, np.ndarray, np.generic)


class OwnGenerators:
    """The generators within reach of `functions`, which seeding the global ones would miss."""

    def __init__(self, functions: Iterable[Any]) -> None:
        objects = _reachable(functions)
        self._seeders, covered = find_seeders(objects)
        covered.update(map(id, global_generators().values()))
        found = [_generator(item) for item in objects if id(item) not in covered]
        self.generators = list({id(item): item for item in found if item is not None}.values())
        self._seeders += [functools.partial(_seed, item) for item in self.generators]

    def seed(self, key: bytes) -> None:
        """Give each its own seed, which follows from `key`."""
        for place, seed in enumerate(self._seeders):
            seed(int.from_bytes(digest(key.hex(), place)[:4]))


def _generator(item: Any) -> Any:
    """Return what holds the state, if `item` is a generator of `random`, NumPy or torch."""
    kind = type(item)
    if issubclass(kind, np.random.Generator):
        return item.bit_generator
    torchs = getattr(sys.modules.get("torch"), "Generator", ())
    known = issubclass(kind, (random.Random, np.random.RandomState, np.random.BitGenerator, torchs))
    return item if known and not issubclass(kind, random.SystemRandom) else None


def _seed(item: Any, seed: int) -> None:
    if isinstance(item, np.random.BitGenerator):
        item.state = type(item)(seed).state
    elif hasattr(item, "manual_seed"):
        item.manual_seed(seed)
    else:
        try:
            item.seed(seed)
        except TypeError:  # A RandomState can seed only its default kind of bits.
            bits = getattr(np.random, item.get_state(legacy=False)["bit_generator"])(seed)
            item.set_state(np.random.RandomState(bits).get_state(legacy=False))


def _reachable(roots: Iterable[Any]) -> list[Any]:
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue:
        item = queue.popleft()
        if not issubclass(type(item), _PLAIN) and id(item) not in seen:
            seen[id(item)] = item
            with suppress(Exception):  # Proxies and lazy objects may object to being looked at.
                queue.extend(_held(item))
    return list(seen.values())


def _held(item: Any) -> Iterable[Any]:
    kind = type(item)
    if issubclass(kind, dict | list | tuple | deque | set | frozenset):
        items = item.values() if isinstance(item, dict) else item
        return [*items, kind, *_members(item)] if _is_users(kind) else items
    if kind is types.BuiltinMethodType:
        return (item.__self__,)
    if kind is types.FunctionType:
        return _held_by_function(item) if _is_users(item) else ()
    if kind is types.MethodType:
        return item.__self__, item.__func__
    if issubclass(kind, functools.partial):
        return item.func, item.args, item.keywords
    if issubclass(kind, type):
        return [*_members(item), *item.__bases__] if _is_users(item) else ()
    return [kind, *_members(item)]


def _members(item: Any) -> list[Any]:
    """Return an object's members, sorted by name, since their order decides their seeds."""
    if issubclass(type(item), type):
        members = dict(vars(item))
    else:  # The plain state, slots included, without running any of the object's own code.
        members = {}
        with suppress(AttributeError):
            members |= object.__getattribute__(item, "__dict__")
        for cls in filter(_is_users, type(item).__mro__):
            for name, slot in vars(cls).items():
                if type(slot) is types.MemberDescriptorType:
                    with suppress(AttributeError):
                        members[name] = slot.__get__(item)
    return [members[name] for name in sorted(members, key=str)]


def _held_by_function(function: Any) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    names = sorted(_names(function.__code__))
    for value in map(function.__globals__.get, names):
        yield value
        if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] not in _LIBRARIES:
            yield from map(vars(value).get, names)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_users(item: Any) -> bool:
    return str(item.__module__).split(".")[0] not in _LIBRARIES
