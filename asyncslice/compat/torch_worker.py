"""Making a process look like one of a torch DataLoader's workers."""

from typing import Any


def become_worker() -> None:
    import torch

    def plain_memory(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        return cls(size, device=device)

    torch.set_num_threads(1)
    # In a worker, default_collate stacks into /dev/shm. Our batches have shared memory of their
    # own, so that would only cost time, and fail in a container with a small /dev/shm.
    torch.UntypedStorage._new_shared = classmethod(plain_memory)  # type: ignore[assignment]


def set_worker_info(number: int, workers: int, seed: int, dataset: Any) -> None:
    """Set what `torch.utils.data.get_worker_info()` answers."""
    from torch.utils.data._utils import worker

    worker._worker_info = worker.WorkerInfo(
        id=number, num_workers=workers, seed=seed, dataset=dataset
    )
