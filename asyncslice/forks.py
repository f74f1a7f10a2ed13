"""The one place that notices forks. A child gets its parent's objects, but none of its threads."""

import os
from collections.abc import Callable

# How often this process has forked.
made = 0
# How many forks lie between the program's start and this process. An object that noted another
# generation was inherited.
generation = 0


def watch(before: Callable[[], None] = lambda: None, *, in_child: Callable[[], None]) -> None:
    """Have functions called at each fork, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=in_child)


def _count_fork() -> None:
    global made
    made += 1


def _count_generation() -> None:
    global generation
    generation += 1


watch(_count_fork, in_child=_count_generation)
