"""Orders as pure functions of seed, epoch and position: no I/O, threads, torch or worker count."""
