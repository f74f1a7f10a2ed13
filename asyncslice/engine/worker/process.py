"""The entry point of a worker process."""

import ctypes
import gc
import io
import os
import select
import signal
import socket
import sys
import threading
import traceback
import weakref
from contextlib import suppress
from functools import partial

from asyncslice import forks
from asyncslice.compat.processes import disown_children
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.messages import Answer, Command, Frames, frame
from asyncslice.engine.pickling import Packed, load_config
from asyncslice.engine.segments import Segment, SegmentName
from asyncslice.engine.worker.channel import Channel
from asyncslice.engine.worker.serve import serve

WORKER_NAME = "asyncslice-worker"
# Every core has a worker already, so numerical libraries should not start a thread per core.
THREAD_LIMITS = {
    "OMP_NUM_THREADS": "openmp",
    "OPENBLAS_NUM_THREADS": "openblas",
    "MKL_NUM_THREADS": "mkl",
}
_PR_SET_PDEATHSIG = 1

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_in_children(*sockets: socket.socket) -> None:
    """Keep sockets from forked children, whose copies would hide this process's death."""
    _sockets.update(sockets)


def _in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()
    disown_children(WORKER_NAME)


forks.watch(in_child=_in_child)


def _receive(line: socket.socket, frames: Frames, block: bool) -> list[Command]:
    if not block and not _is_readable(line):
        return []
    count = line.recv_into(frames.inbox)
    if not count:
        raise EOFError
    return frames.received(count)


def _send(line: socket.socket, lock: threading.Lock, answer: Answer) -> None:
    data = frame(answer)
    with lock, suppress(ConnectionError):
        line.sendall(data)


def _is_readable(line: socket.socket) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([line], [], [], 0)[0])
    poll = select.poll()  # select.select fails on descriptors above 1023.
    poll.register(line, select.POLLIN)
    return bool(poll.poll(0))


def main(
    number: int,
    line: socket.socket,
    lifeline: socket.socket,
    status: tuple[SegmentName, int],
    config: tuple[SegmentName, Packed],
) -> None:
    """Serve the scheduler at the other end of `line`, and never outlive it."""

    def get_config() -> LoaderConfig:
        # The index and the catalog stay in shared pages, so a worker's own memory does not grow.
        name, packed = config
        memory = Segment(name).private_view(packed.size)
        unpacked: LoaderConfig = load_config(packed.pickled, packed.buffers(memory))
        return unpacked

    try:
        _leave_interrupts_to_parent()
        _die_with_parent(lifeline)
        _limit_threads()
        gc.freeze()  # What has been imported holds no garbage.
        gc.enable()  # The default start method turns it off for the imports.
        for end in (line, lifeline):
            end.set_inheritable(False)
            end.setblocking(True)
        close_in_children(line, lifeline)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A worker is killed, with no flush.
        name, size = status
        slots = Segment(name).view(size)[:size].data.cast("q")
        receive, send = partial(_receive, line, Frames()), partial(_send, line, threading.Lock())
        serve(get_config, number, Channel(receive, send, slots))
    except BaseException:
        if not _is_readable(lifeline):
            traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):  # It was blocked to cover the interpreter's start.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def _limit_threads() -> None:
    """Give numerical libraries one thread, even NumPy, which some start methods load first."""
    unset = [name for name in THREAD_LIMITS if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    if unset:
        from threadpoolctl import ThreadpoolController

        libraries = [THREAD_LIMITS[name] for name in unset]
        ThreadpoolController().select(internal_api=libraries).limit(limits=1)


def _die_with_parent(lifeline: socket.socket) -> None:
    def watch() -> None:
        with suppress(OSError):
            lifeline.recv(1)
        os._exit(0)

    threading.Thread(target=watch, name="asyncslice-lifeline", daemon=True).start()
    if sys.platform == "linux":  # This works even while a transform holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
