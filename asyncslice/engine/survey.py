"""What a transform holds, however it is wrapped in lambdas, partials and objects."""

import functools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

# Their code is not followed, but what their objects hold is.
_LIBRARIES = {*sys.stdlib_module_names, "asyncslice", "monai", "numpy", "scipy", "skimage", "torch"}
_PLAIN = (str, bytes, int, float, type(None), types.ModuleType)
_MOST_OBJECTS = 5000
_LONGEST_CONTAINER = 256


def own_generators(transforms: Iterable[Any]) -> list[Any]:
    """The objects with a generator of their own, which global seeds miss: MONAI's transforms."""
    found = [one for one in _reachable(transforms) if hasattr(type(one), "set_random_state")]
    # Each seeds those inside it, so seeding these as well would only cost time.
    inner = {id(one) for outer in found for one in _composed(outer)}
    return [one for one in found if id(one) not in inner]


def asks_for_volumes(transforms: Iterable[Any]) -> bool:
    """Whether the transforms' code mentions `.volume`. A wrong guess costs only speed."""
    return any(
        "volume" in _names(one.__code__)
        for one in _reachable(transforms)
        if isinstance(one, types.FunctionType) and _is_users(one)
    )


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
    # By name, because pickling may change the order, and each generator's seed follows from it.
    members = getattr(one, "__dict__", {})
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
