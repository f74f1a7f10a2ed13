"""Starting and disowning processes of multiprocessing and loky."""

import multiprocessing.process
import signal
from typing import Any


def start_deaf_to_interrupts(child: Any) -> None:
    """Start a process with Ctrl-C blocked, which would print a traceback while it is starting."""
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        from loky.backend import resource_tracker as loky_tracker

        # Starting these unblocks the signal again, so they come first.
        if child._start_method is not None:
            resource_tracker.ensure_running()
        if child._start_method == "loky":
            loky_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    child.start()


def disown_children(name: str) -> None:
    """Forget daemon processes, which the child of a bare os.fork would terminate at its exit."""
    children: set[multiprocessing.process.BaseProcess]
    children = getattr(multiprocessing.process, "_children", set())
    children -= {child for child in children if child.name.startswith(name)}
