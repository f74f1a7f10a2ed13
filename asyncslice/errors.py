"""The errors and the warning that this package raises on purpose."""


class AsyncSliceError(Exception):
    """Base of every error of this package."""


class ConversionError(AsyncSliceError):
    """Source files cannot be found, read, aligned or written to a store."""


class StoreError(AsyncSliceError):
    """A store is missing, unreachable, unfinished, damaged or too new."""


class WorkerError(AsyncSliceError, RuntimeError):
    """A worker could not start, kept dying or did not answer in time."""


class UsageError(AsyncSliceError, ValueError):
    """An argument, a saved state or a batch's content cannot be honoured."""


class AsyncSliceWarning(UserWarning):
    """The result is right, but something deserves attention."""
