"""Running one contender in a process tree of its own. Only one is ever alive."""

import gc
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import psutil

from bench import machine
from bench.contenders import CONTENDERS
from bench.job import Job

# Takes the loader, its job, and the time at which its construction began.
Task = Callable[[Any, Job, float], dict[str, Any]]
_TIMEOUT = 600

# Trials are forked from a server that has only imported torch, which saves seconds on each.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


def run_trial(name: str, job: Job, task: Task, watch_memory: bool = False) -> dict[str, Any]:
    """Set the page cache, build the loader, and give it to `task`."""
    if "format" in job.settings:
        files = job.cohort.files(job.settings["format"])
        (machine.make_cold if job.workload.cold else machine.make_warm)(files)
    receiver, sender = _context.Pipe(duplex=False)
    process = _context.Process(target=_inside, args=(name, job, task, watch_memory, sender))
    process.start()
    sender.close()
    try:
        # The server holds a share of the trial's pages, so it counts as part of the tree.
        server, peak = psutil.Process(process.pid).ppid(), 0.0
        deadline = time.monotonic() + _TIMEOUT
        while not receiver.poll(0.03 if watch_memory else _TIMEOUT):
            if time.monotonic() >= deadline:
                raise SystemExit(f"{name} with {job.settings} took over {_TIMEOUT} seconds.")
            peak = max(peak, machine.pss_mb(server))
        result = receiver.recv()
        process.join(10)
    except EOFError:
        raise SystemExit(f"The process of {name} with {job.settings} died.") from None
    finally:
        receiver.close()
        for leftover in machine.tree(process.pid) if process.is_alive() else []:
            with suppress(psutil.NoSuchProcess):
                leftover.kill()
        process.join()
    if isinstance(result, str):
        raise SystemExit(f"{name} with {job.settings} failed:\n{result}")
    if watch_memory:
        result["pss_mb"] = max(peak, result["pss_mb"])
        result["loader_pss_mb"] = result["pss_mb"] - result.pop("idle_pss_mb")
    return result


def _inside(name: str, job: Job, task: Task, watch_memory: bool, sender: Connection) -> None:
    loader = None
    try:
        gc.freeze()  # Or the collector would copy the server's pages.
        multiprocessing.set_start_method("fork", force=True)  # DataLoader's quickest.
        warnings.filterwarnings(
            "ignore", "This DataLoader will create|The given NumPy array is not"
        )
        for module in CONTENDERS[name].imports:
            import_module(module)
        idle = machine.pss_mb(os.getppid()) if watch_memory else 0
        started = time.perf_counter()
        loader = CONTENDERS[name].build(job)
        result = task(loader, job, started)
        if watch_memory:
            result |= {"idle_pss_mb": idle, "pss_mb": machine.pss_mb(os.getppid())}
        sender.send(result)
    except Exception:
        sender.send(traceback.format_exc())
    if hasattr(loader, "close"):
        loader.close()
