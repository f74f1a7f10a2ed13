"""Keeping a forked child from holding on to, or acting on, what belongs to its parent."""

import multiprocessing.process
import os
import socket
import weakref

WORKER_NAME = "asyncslice-worker"

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()
_count = 0


def count() -> int:
    """How often this process has forked."""
    return _count


def close_in_children(*sockets: socket.socket) -> None:
    """A child's copy of a socket would hide this process's death from the other end."""
    _sockets.update(sockets)


def _before_fork() -> None:
    global _count
    _count += 1


def _in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()
    # At its exit, the child of a bare os.fork would terminate the parent's daemon processes.
    children: set[multiprocessing.process.BaseProcess]
    children = getattr(multiprocessing.process, "_children", set())
    children -= {child for child in children if child.name.startswith(WORKER_NAME)}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
