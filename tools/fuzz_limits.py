"""What the fuzzers that Hypothesis drives have in common.

pytest runs them, as in `FUZZ_EXAMPLES=1000 pytest tools/fuzz_tables.py --hypothesis-seed=1`.
"""

import os
import resource
import signal
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

CPU_SECONDS, MORE_MEMORY = 10, 2**30

fuzzed = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "200")),
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Examples are small, and shrinking them would take minutes.
    suppress_health_check=list(HealthCheck),
)


@contextmanager
def bounded_folder():
    """Give an empty folder, and fail if the block takes too much time or memory."""
    usual = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"It took over {CPU_SECONDS} s."))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Ours and pydicom's, but not NumPy's.
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MORE_MEMORY, usual[1]))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            yield Path(folder)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, usual)
