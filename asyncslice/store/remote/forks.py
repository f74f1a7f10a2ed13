"""Refusing to use obstore where it would hang.

Its first request starts threads that all later ones depend on, time-outs included. A forked child
has none of them, and obstore cannot start them again.
"""

import sys
from contextlib import suppress
from pathlib import Path

from asyncslice import forks
from asyncslice.errors import UsageError

_started = False
_lost = False


def claim_obstore(location: str) -> None:
    """Call before each request."""
    global _started
    if _lost:
        raise UsageError(
            f"{location} cannot be read in this process: it was forked from one that had already "
            "used obstore, which does not survive a fork. Start processes afresh: give torch's "
            'DataLoader multiprocessing_context="spawn", or use AsyncSliceLoader without a '
            "multiprocessing_context."
        )
    _started = True


def _before_fork() -> None:
    """Notice requests that the user's own code made, where the system lists threads by name."""
    global _started
    if not _started and "obstore" in sys.modules:
        for name in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):
                _started |= name.read_bytes().startswith(b"tokio-")


def _in_child() -> None:
    global _lost
    _lost = _started


forks.watch(_before_fork, in_child=_in_child)
