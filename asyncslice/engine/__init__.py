"""The scheduler, its workers, and the shared memory between them."""
