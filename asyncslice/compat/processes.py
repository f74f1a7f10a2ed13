"""Starting and disowning processes of multiprocessing and loky."""

import multiprocessing.process
import os
import signal
from contextlib import suppress
from typing import Any

_TRACKER_NICENESS = 10


def start_deaf_to_interrupts(child: Any) -> None:
    """Ctrl-C reaches the whole process group; a child still starting would print a traceback."""
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        from loky.backend import resource_tracker as loky_tracker

        # Starting these unblocks the signal again, so they come first.
        _start_tracker(resource_tracker._resource_tracker)
        if child._start_method == "loky":
            _start_tracker(loky_tracker._resource_tracker)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    child.start()


def _start_tracker(tracker: Any) -> None:
    """A tracker is a whole interpreter, with nothing to do yet. The workers' start goes first."""
    before = tracker._pid
    tracker.ensure_running()
    if tracker._pid and tracker._pid != before:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, tracker._pid, _TRACKER_NICENESS)


def disown_children(name: str) -> None:
    """At its exit, the child of a bare os.fork would terminate its parent's daemon processes."""
    children: set[multiprocessing.process.BaseProcess]
    children = getattr(multiprocessing.process, "_children", set())
    children -= {child for child in children if child.name.startswith(name)}
