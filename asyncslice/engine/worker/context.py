"""What a worker's tasks share."""

from functools import cache

from asyncslice.dataset.patient import OpenPatients, Volumes
from asyncslice.engine import collate
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.messages import Task
from asyncslice.engine.segments import Segment
from asyncslice.engine.tree import Path
from asyncslice.engine.worker.channel import Channel
from asyncslice.engine.worker.readers import Readers
from asyncslice.engine.worker.user_code import UserCode
from asyncslice.grid import Array


class WorkerContext:
    """A worker's reader threads, open patients, leased volumes and batch buffers."""

    def __init__(self, config: LoaderConfig, channel: Channel, user_code: UserCode) -> None:
        self.config = config
        self.channel = channel
        self.user_code = user_code
        self.shared_volume = cache(channel.ask_for_volume)
        source = config.dataset.source
        self.readers = Readers(config.threads, source.latency_bound, channel.status)
        self.patients = OpenPatients(source, config.dataset.recipe)
        self.leases: dict[int, Volumes] = {}
        self._segments: dict[int, Segment] = {}

    def segment(self, task: Task) -> Segment:
        """Return the buffer of a task's batch."""
        name = task.segment
        segment = self._segments.get(name.slot)
        if segment is None or segment.name != name:
            segment = self._segments[name.slot] = Segment(name)
        return segment

    def columns(self, task: Task, layout: collate.Layout) -> tuple[int, dict[Path, Array]]:
        """Return the batch's size in bytes and its arrays, of which the task fills its rows."""
        placement = collate.place(layout, task.size)
        return placement.size, placement.views(self.segment(task).view(placement.size, grow=True))
