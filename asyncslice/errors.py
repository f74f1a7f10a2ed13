"""The errors and the warning that this package raises on purpose."""

import re

# What a terminal acts on or cannot encode: control codes, line and paragraph separators, the marks
# that reorder text, and the surrogates that stand for the undecodable bytes of a path.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, lines: bool = False) -> str:
    """`text` with its control characters written as escapes. `lines` keeps its line breaks."""
    parts = text.split("\n") if lines else [text]
    return "\n".join(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], part) for part in parts)


class _Printable(Exception):
    """Messages quote ids, class names and paths, and end up in a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__(), lines=True)


class AsyncSliceError(_Printable):
    """Base of every error of this package."""


class ConversionError(AsyncSliceError):
    """Source files cannot be found, read, aligned or written to a store."""


class StoreError(AsyncSliceError):
    """A store is missing, unreachable, unfinished, damaged or too new."""


class WorkerError(AsyncSliceError, RuntimeError):
    """A worker could not start, kept dying or did not answer in time."""


class UsageError(AsyncSliceError, ValueError):
    """An argument, a saved state or a batch's content cannot be honoured."""


class AsyncSliceWarning(_Printable, UserWarning):
    """The result is right, but something deserves attention."""
