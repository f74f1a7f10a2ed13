"""What a worker's tasks share."""

from collections.abc import Callable

from asyncslice.dataset.open_patients import OpenPatients
from asyncslice.dataset.volumes import Volumes
from asyncslice.engine import collate
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.messages import Task
from asyncslice.engine.segments import Segment
from asyncslice.engine.tree import Path
from asyncslice.engine.worker.readers import Readers
from asyncslice.engine.worker.user_code import UserCode
from asyncslice.grid import Array


class WorkerContext:
    """A worker's reader threads, open patients, leased volumes and batch buffers.

    Attributes:
        status: The sample that each thread is working on.
        is_cancelled: Whether the task in hand is known to be needless.
    """

    def __init__(
        self,
        config: LoaderConfig,
        status: memoryview,
        user_code: UserCode,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self.config = config
        self.status = status
        self.user_code = user_code
        self.is_cancelled = is_cancelled
        source = config.dataset.source
        self.readers = Readers(config.threads, source.latency_bound, status)
        self.patients = OpenPatients(source, config.dataset.recipe)
        self.leases: dict[int, Volumes] = {}
        self._segments: dict[int, Segment] = {}

    def open_volumes(self, sample: int) -> tuple[Volumes, int]:
        """What a lease on a sample's patient holds, and the bytes that opening it has loaded."""
        patient = self.patients.open_anew(self.config.dataset.index.patients.item(sample))
        return Volumes(patient), patient.held_bytes

    def segment(self, task: Task) -> Segment:
        """The buffer of a task's batch."""
        name = task.segment
        segment = self._segments.get(name.slot)
        if segment is None or segment.name != name:
            segment = self._segments[name.slot] = Segment(name)
        return segment

    def columns(self, task: Task, layout: collate.Layout) -> tuple[int, dict[Path, Array]]:
        """The batch's size in bytes and its arrays, of which the task fills `task.rows`."""
        placement = collate.place(layout, task.size)
        return placement.size, placement.views(self.segment(task).view(placement.size, grow=True))

    def close(self) -> None:
        self.readers.close()
