"""Carrying a worker's exception to the caller with its type intact."""

import pickle
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle

from asyncslice.errors import AsyncSliceError, WorkerError


class Failure:
    """An exception and the place where it happened. Pickling one never fails."""

    def __init__(self, error: BaseException, doing: str | None = None) -> None:
        # Raised in the caller, these would end its loop or its program without a word.
        if isinstance(error, StopIteration | StopAsyncIteration) or not isinstance(
            error, Exception
        ):
            cause, error = error, WorkerError(f"{error!r} was raised")
            error.__cause__ = cause
        if doing:
            _tell_place(error, doing)
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error))
        notes = [*getattr(error, "__notes__", ()), f"\nIn the worker:\n{trace}"]
        state = {name: _dumps(value) for name, value in vars(error).items()}
        classes = [_dumps(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)]
        return _restore, (_dumps(error), classes, _text(error), state, notes)


def _tell_place(error: Exception, doing: str) -> None:
    plain = (
        len(error.args) == 1
        and isinstance(error.args[0], str)
        and type(error).__str__ is BaseException.__str__
    )
    if plain and not isinstance(error, AsyncSliceError):  # Ours name the place themselves.
        error.args = (f"{error.args[0]} (while {doing})",)
    else:
        error.add_note(f"Raised while {doing}.")


def _restore(
    whole: bytes, classes: list[bytes], text: str, state: dict[str, bytes], notes: list[str]
) -> Failure:
    error = _loads(whole)
    if (
        not isinstance(error, Exception)
        or type(error) is not _loads(classes[0])
        or _text(error) != text
    ):
        rebuilt = (_rebuild(_loads(cls), text, state) for cls in classes)
        error = next(one for one in rebuilt if one is not None)
    error.__notes__ = notes
    return Failure(error)


def _rebuild(cls: Any, text: str, state: dict[str, bytes]) -> Exception | None:
    """An exception of `cls` made without its constructor, whose arguments are unknown."""
    with suppress(Exception):
        error: Exception = cls.__new__(cls)
        error.args = (text,)
        vars(error).update({name: _loads(value) for name, value in state.items()})
        str(error)
        return error
    return None


def _text(error: Exception) -> str:
    try:
        return str(error)
    except Exception:
        return f"<a {type(error).__name__} that cannot be shown>"


def _dumps(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return b""


def _loads(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return None
