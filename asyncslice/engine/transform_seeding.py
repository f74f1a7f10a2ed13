"""What a transform holds, however it is wrapped in lambdas, partials and objects."""

import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

# Their code is not followed, but what their objects hold is.
_LIBRARIES = {"albumentations", "asyncslice", "monai", "numpy", "scipy", "skimage", "torch"}
_LIBRARIES |= sys.stdlib_module_names
_PLAIN = (str, bytes, int, float, type(None), types.ModuleType)
_MOST_OBJECTS = 5000
_LONGEST_CONTAINER = 256


def own_generators(transforms: Iterable[Any]) -> list[Callable[[int], Any]]:
    """How to seed each object with a generator of its own, which global seeds miss."""
    found = [(one, seed) for one in _reachable(transforms) if (seed := _seeder(one))]
    # A composition seeds those inside it, so seeding these as well would only cost time.
    inner = {id(one) for outer, _ in found for one in _composed(outer)}
    return [seed for one, seed in found if id(one) not in inner]


def _seeder(one: Any) -> Callable[[int], Any] | None:
    if not hasattr(type(one), "set_random_state"):
        return None
    libraries = set(map(_library, type(one).__mro__))
    if "monai" in libraries:
        return lambda seed: one.set_random_state(seed=seed)
    if "albumentations" in libraries:
        return lambda seed: one.set_random_state(np.random.default_rng(seed), random.Random(seed))
    return None


def asks_for_volumes(transforms: Iterable[Any]) -> bool:
    """Whether their code has `get_sample_info` and `.volume`. A wrong guess costs only speed."""
    functions = [one for one in _reachable(transforms) if type(one) is types.FunctionType]
    words = {one.__name__ for one in functions}
    words = words.union(*(_names(one.__code__) for one in functions if _is_users(one)))
    return {"get_sample_info", "volume"} <= words


def _composed(transform: Any) -> Iterable[Any]:
    compose = getattr(sys.modules.get("monai.transforms"), "Compose", ())
    return transform.transforms if isinstance(transform, compose) else ()


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        one = queue.popleft()
        if id(one) not in seen and not issubclass(type(one), _PLAIN):
            seen[id(one)] = one
            yield one
            with suppress(Exception):  # Proxies and lazy objects may object to being looked at.
                queue.extend(_held(one))


def _held(one: Any) -> Iterable[Any]:
    kind = type(one)
    if issubclass(kind, dict | list | tuple):
        items = one.values() if isinstance(one, dict) else one
        return items if len(items) <= _LONGEST_CONTAINER else ()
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
    return _library(one) not in _LIBRARIES


def _library(one: Any) -> str:
    return str(one.__module__).split(".")[0]
