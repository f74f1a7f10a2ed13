"""What the scheduler and a worker tell each other, and how it is framed on a socket."""

import pickle
import struct
from typing import Any, NamedTuple

from asyncslice.dataset.dataset import SliceDataset
from asyncslice.engine.collate import Stacked
from asyncslice.engine.failure import Failure
from asyncslice.engine.pickling import Packed
from asyncslice.engine.segments import SegmentName

# A worker's status is one int64 per thread: the sample it is working on, or IDLE. The scheduler
# reads it from shared memory, and so can name the culprit of a crash or a stall.
IDLE = -1
LOADER_THREAD, MAIN_THREAD, FIRST_READER = range(3)


class Task(NamedTuple):
    """Make `rows` of a batch of `size`. Tasks of an earlier `batch` go first.

    Attributes:
        samples: The dataset's index for each row.
        positions: Each row's place in the epoch, from which its randomness comes.
        leases: For each row, the lease that holds its volumes, if patients have one owner.
        uncollated: Instead of rows to read: the rows and pickled samples of all parts, to collate.
    """

    id: int
    batch: int
    segment: SegmentName
    size: int
    rows: list[int]
    samples: list[int]
    positions: list[int]
    seed: int
    epoch: int
    leases: list[int] | None = None
    uncollated: list[tuple[list[int], bytes]] | None = None


class Load(NamedTuple):
    """Open the patient of `sample`, and keep it until the `Drop`."""

    lease: int
    sample: int


class Drop(NamedTuple):
    """The worker sends it back when the memory is free."""

    lease: int


class Cancel(NamedTuple):
    """Drop all leases, and answer all tasks so far without doing them."""


class Ready(NamedTuple):
    """The worker has started and imported what it needs; or it has failed to, or to initialise."""

    failed: bool = False


class Done(NamedTuple):
    """A task's answer. Bytes are samples for a later `collate_fn`; None means cancelled."""

    task: int
    result: Stacked | Packed | bytes | Failure | None
    bytes_read: int = 0
    seconds: float = 0.0


class Loaded(NamedTuple):
    """The answer to a `Load`."""

    lease: int
    failure: Failure | None
    bytes_read: int = 0


class WantVolume(NamedTuple):
    """A transform waits for a whole field. The reply is a `SharedArray` or a `Failure`."""

    patient: int
    field: str


class SharedArray(NamedTuple):
    """An array that fills the start of a segment."""

    segment: SegmentName
    shape: tuple[int, ...]
    dtype: str


Command = Task | Load | Drop | Cancel | SharedArray | Failure
Answer = Ready | Done | Loaded | Drop | WantVolume

_LENGTH = struct.Struct("<Q")


def frame(message: Command | Answer) -> bytes:
    """Return a message as it goes over a socket."""
    pickled = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(pickled)) + pickled


class Frames:
    """A parser of a socket's bytes into messages. Receive into `inbox`, then call `received`."""

    def __init__(self) -> None:
        self.inbox = memoryview(bytearray(1 << 16))
        self._pending = bytearray()

    def received(self, count: int) -> list[Any]:
        pending = self._pending
        pending += self.inbox[:count]
        messages = []
        while len(pending) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(pending)[0]
            if len(pending) < end:
                break
            messages.append(pickle.loads(pending[_LENGTH.size : end]))
            del pending[:end]
        return messages


def describe(dataset: SliceDataset, sample: int, *, whole: bool = False) -> str:
    """Return the words for a sample, or for its whole patient, in a message."""
    windows = dataset.windows
    patient = f"patient {dataset.source.patients[windows.patients[sample]]!r}"
    whole = whole or windows.selection is not None
    return patient if whole else f"{patient}, slice {windows.slices[sample]}"
