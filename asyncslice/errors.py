"""The errors and the warning that this package raises on purpose."""

import re
import sys
import warnings

# What a terminal acts on or cannot encode: control codes, line and paragraph separators, the marks
# that reorder text, and the surrogates that stand for the undecodable bytes of a path.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Lines(str):
    """A message whose line breaks are its own, and not those of a path or an id in it."""

    __slots__ = ()

    @classmethod
    def of(cls, *lines: str) -> "Lines":
        """Join texts as lines. Only a text that is `Lines` itself may make several."""
        return cls("\n".join(map(printable, lines)))

    @classmethod
    def headed(cls, heading: str, message: str) -> "Lines":
        """`heading: message`. An f-string would give a plain string, whose breaks are escaped."""
        return cls(f"{printable(heading)}: {printable(message)}")


def printable(text: str) -> str:
    """`text` with its control characters written as escapes."""
    if isinstance(text, Lines):
        return text
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class _Printable(Exception):
    """Messages quote ids, class names and paths, and end up in a terminal."""

    def __str__(self) -> str:
        if len(self.args) == 1 and isinstance(self.args[0], Lines):
            return self.args[0]
        return printable(super().__str__())


class AsyncSliceError(_Printable):
    """Base of every error of this package."""


class ConversionError(AsyncSliceError):
    """Source files cannot be found, read, aligned or written to a store."""


class StoreError(AsyncSliceError):
    """A store is missing, unreachable, unfinished, damaged or too new."""


class WorkerError(AsyncSliceError, RuntimeError):
    """A worker could not start, kept dying or did not answer in time."""

    def __str__(self) -> str:
        # It may quote a traceback.
        return Lines.of(*Exception.__str__(self).split("\n"))


class UsageError(AsyncSliceError, ValueError):
    """An argument, a saved state or a batch's content cannot be honoured."""


class AsyncSliceWarning(_Printable, UserWarning):
    """The result is right, but something deserves attention."""


def warn(message: str) -> None:
    """Issue an `AsyncSliceWarning` at the line that called this package, however deep it is."""
    level, frame = 1, sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, AsyncSliceWarning, stacklevel=level)
