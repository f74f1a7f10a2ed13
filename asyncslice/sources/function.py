"""A user's own loading function as a source."""

import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncslice import forks
from asyncslice.checks import require_known
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import PatientFacts, Source
from asyncslice.sources.labels import LabelField, Masks
from asyncslice.sources.stack import ArrayStack, Stack
from asyncslice.store.counts import ClassCounts

if TYPE_CHECKING:
    import asyncio

Load = Callable[[Any], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]


class FunctionSource(Source):
    """Patients whose volumes `load(key)` returns. A patient's id is `str(key)`."""

    loads_volumes = True

    def __init__(self, load: Load, keys: Sequence[Any], labels: tuple[str, ...] | None) -> None:
        if not callable(load):
            raise UsageError(f"load must be a function of a patient, not {load!r}.")
        name = f"the function {getattr(load, '__name__', type(load).__name__)}"
        super().__init__(name, f"{name} at {id(load)}", [str(key) for key in keys])
        self.load, self._keys, self._required = load, keys, labels or ()
        self.labels = {
            field: LoadedLabels(field, self) for field in (("label",) if labels is None else labels)
        }

    def facts(self, patient: int) -> PatientFacts:
        return PatientFacts(bool(self.labels))

    def stacks(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        loaded = self.load(self._keys[patient])
        volumes = _wait_for(loaded) if inspect.isawaitable(loaded) else loaded
        where = f"what {self.name} returned for patient {self.patients[patient]!r}"
        if not isinstance(volumes, Mapping) or not volumes:
            raise UsageError(
                f"Expected a dict of arrays, such as {{'image': volume}}, but {where} is "
                f"{'empty' if isinstance(volumes, Mapping) else 'a ' + type(volumes).__name__}."
            )
        for name in self._required:
            require_known("label field", name, volumes, where)
        stacks: dict[str, Stack] = {}
        for name in fields or volumes:
            require_known("field", name, volumes, where)
            stacks[name] = ArrayStack(_volume(volumes[name], f"Field {name!r} of {where}"))
        grids = {name: stack.shape[1:] for name, stack in stacks.items()}
        if len(set(grids.values())) > 1:
            raise UsageError(f"The fields of {where} must share one (Z, H, W), but have {grids}.")
        return stacks


class LoadedLabels(LabelField):
    """A label field of which only its loaded volumes tell."""

    def __init__(self, name: str, source: Source, **description: Any) -> None:
        super().__init__(name, source.name, **description, loads_volumes=True)
        self._source, self._patients = source, range(len(source.patients))
        self._values: frozenset[int] | None = None

    def values(self) -> frozenset[int]:
        if self._values is None:
            self._values = frozenset().union(*map(self._values_in, self._patients))
        return self._values

    def may_hold(self, value: int) -> bool:
        if self._values is not None:
            return value in self._values
        return any(value in self._values_in(patient) for patient in self._patients)

    def dtype(self) -> np.dtype[Any] | None:
        return None

    def counts(self, patient: int) -> ClassCounts:
        raise UsageError(
            f"Which slices hold a label is known only after conversion, and {self.where} is not "
            "converted. Run `asyncslice-convert SOURCE STORE` and open the store, or look at the "
            "samples themselves with dataset.filter(fn, load=True)."
        )

    def annotated(self, patient: int) -> Masks:
        return None

    def mask_sets(self) -> Counter[Masks]:
        return Counter(map(self.annotated, self._patients))

    def _stack(self, patient: int) -> Stack:
        return self._source.stacks(patient, [self.name])[self.name]

    def _values_in(self, patient: int) -> list[int]:
        return self._stack(patient).distinct_values()


def _volume(value: Any, what: str) -> Array:
    array = np.asarray(value)
    if array.ndim not in (3, 4) or array.dtype.kind not in "biuf" or not array.size:
        raise UsageError(
            f"{what} must be a (Z, H, W) or (C, Z, H, W) array of real numbers, but has shape "
            f"{array.shape} and type {array.dtype}."
        )
    array = array.view(np.uint8) if array.dtype.kind == "b" else array
    return array[np.newaxis] if array.ndim == 3 else array


def _wait_for(loading: Awaitable[Mapping[str, Any]]) -> Mapping[str, Any]:
    import asyncio

    async def wait() -> Mapping[str, Any] | BaseException:
        try:
            return await loading
        except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop for good.
            return error

    outcome = asyncio.run_coroutine_threadsafe(wait(), _loop(forks.generation)).result()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


@cache
def _loop(generation: int) -> "asyncio.AbstractEventLoop":
    """Return this process's loop, so that a session made in one call serves the next."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="asyncslice-load", daemon=True).start()
    return loop
