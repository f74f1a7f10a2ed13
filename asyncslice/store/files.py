"""Reading a store's files on this machine, whatever has been put in their place."""

import errno
import os
import stat


def open_regular(path: str | os.PathLike[str]) -> int:
    """A descriptor for reading. A pipe or a device, which might block for ever, is an OSError."""
    descriptor = os.open(
        path, os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
    )
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return descriptor


def read_regular(path: str | os.PathLike[str], limit: int) -> bytes:
    """A whole file. One of over `limit` bytes is an OSError, and is not read."""
    with os.fdopen(open_regular(path), "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(errno.EFBIG, f"Over the limit of {limit:,} bytes", os.fspath(path))
        return file.read()
