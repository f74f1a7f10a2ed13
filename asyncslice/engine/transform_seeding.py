"""Finding and seeding the generators that a transform holds, however it is wrapped."""

import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
        found = [_generator(one) for one in objects if id(one) not in covered]
        self._generators = list({id(one): one for one in found if one is not None}.values())
        self._seeders += [functools.partial(_seed, one) for one in self._generators]

    def seed(self, key: bytes) -> None:
        """Give each its own seed, which follows from `key`."""
        for place, seed in enumerate(self._seeders):
            seed(int.from_bytes(digest(key.hex(), place)[:4]))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put them back as they were, since the caller may draw from them too."""
        states = [_get_state(one) for one in self._generators]
        try:
            yield
        finally:
            for one, state in zip(self._generators, states, strict=True):
                _set_state(one, state)


def _generator(one: Any) -> Any:
    """What holds the state, if `one` is a generator of `random`, NumPy or torch."""
    kind = type(one)
    if issubclass(kind, np.random.Generator):
        return one.bit_generator
    torchs = getattr(sys.modules.get("torch"), "Generator", ())
    known = issubclass(kind, (random.Random, np.random.RandomState, np.random.BitGenerator, torchs))
    return one if known and not issubclass(kind, random.SystemRandom) else None


def _seed(one: Any, seed: int) -> None:
    if isinstance(one, np.random.BitGenerator):
        one.state = type(one)(seed).state
    elif hasattr(one, "manual_seed"):
        one.manual_seed(seed)
    else:
        try:
            one.seed(seed)
        except TypeError:  # A RandomState can seed only its default kind of bits.
            bits = getattr(np.random, _get_state(one)["bit_generator"])(seed)
            one.set_state(_get_state(np.random.RandomState(bits)))


def _get_state(one: Any) -> Any:
    if isinstance(one, np.random.BitGenerator):
        return one.state
    if isinstance(one, np.random.RandomState):
        return one.get_state(legacy=False)
    return one.getstate() if isinstance(one, random.Random) else one.get_state()


def _set_state(one: Any, state: Any) -> None:
    if isinstance(one, np.random.BitGenerator):
        one.state = state
    else:
        (one.setstate if isinstance(one, random.Random) else one.set_state)(state)


def _reachable(roots: Iterable[Any]) -> list[Any]:
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue:
        one = queue.popleft()
        if not issubclass(type(one), _PLAIN) and id(one) not in seen:
            seen[id(one)] = one
            with suppress(Exception):  # Proxies and lazy objects may object to being looked at.
                queue.extend(_held(one))
    return list(seen.values())


def _held(one: Any) -> Iterable[Any]:
    kind = type(one)
    if issubclass(kind, dict | list | tuple | deque | set | frozenset):
        items = one.values() if isinstance(one, dict) else one
        return [*items, kind, *_members(one)] if _is_users(kind) else items
    if kind is types.BuiltinMethodType:
        return (one.__self__,)
    if kind is types.FunctionType:
        return _held_by_function(one) if _is_users(one) else ()
    if kind is types.MethodType:
        return one.__self__, one.__func__
    if issubclass(kind, functools.partial):
        return one.func, one.args, one.keywords
    if issubclass(kind, type):
        return [*_members(one), *one.__bases__] if _is_users(one) else ()
    return [kind, *_members(one)]


def _members(one: Any) -> list[Any]:
    """By name, because pickling may change the order, and each generator's seed follows from it."""
    if issubclass(type(one), type):
        members = dict(vars(one))
    else:  # The plain state, slots included, without running any of the object's own code.
        members = {}
        with suppress(AttributeError):
            members |= object.__getattribute__(one, "__dict__")
        for cls in filter(_is_users, type(one).__mro__):
            for name, slot in vars(cls).items():
                if type(slot) is types.MemberDescriptorType:
                    with suppress(AttributeError):
                        members[name] = slot.__get__(one)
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
    inner = (_names(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_users(one: Any) -> bool:
    return str(one.__module__).split(".")[0] not in _LIBRARIES
