"""A POSIX start method like loky's, for workers whose shared memory needs no resource tracker.

loky starts two trackers, each a whole interpreter, and every worker imports all of loky. On two
cores that is a third of the wait for the first batch.
"""

import io
import os
import sys
from multiprocessing import context, popen_spawn_posix, process, reduction, util
from typing import Any

from loky.backend.fork_exec import fork_exec

# Collecting garbage would add a twentieth to the imports. The worker turns it on after them.
_PROGRAM = (
    "import gc, os; gc.disable(); from multiprocessing.spawn import _main; _main({0}, os.dup({0}))"
)


class _Popen(popen_spawn_posix.Popen):
    _fds: list[int]

    def _launch(self, child: Any) -> None:
        pickled = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            # With no main module named, a script is not run again and needs no guard.
            reduction.dump({"sys_path": sys.path, "sys_argv": sys.argv}, pickled)
            reduction.dump(child, pickled)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, childs_end = os.pipe()
        childs_input, output = os.pipe()
        self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel, output))  # type: ignore[attr-defined]
        try:
            command = [sys.executable, "-c", _PROGRAM.format(childs_input), child.name]
            self.pid = fork_exec(command, [*self._fds, childs_input, childs_end], child.env)
            with open(output, "wb", closefd=False) as pipe:
                pipe.write(pickled.getbuffer())
        finally:
            os.close(childs_input)
            os.close(childs_end)


class LeanContext:
    """A multiprocessing context with only the members that the engine uses."""

    class Process(process.BaseProcess):
        _start_method = None
        _Popen = staticmethod(_Popen)

        def __reduce__(self) -> tuple[Any, ...]:
            """Give the child a plain process, so that it need not import this module and loky."""
            return context.Process, (), vars(self)
