"""Whether some predictions fit in memory, asked before any of it is taken."""

from collections import Counter
from collections.abc import Mapping

from asyncslice.checks import listing
from asyncslice.errors import UsageError
from asyncslice.memory import available_memory
from asyncslice.writer.devices import HOST, Device
from asyncslice.writer.volume import PartialVolume
from asyncslice.writer.windows import Key

# The rest is for the model, the loader's batches and arrays that live briefly.
_HOST_SHARE = 0.8
_DEVICE_SHARE = 0.5


def make_room(
    volumes: Mapping[str, PartialVolume], keys: Mapping[str, list[Key]], unfinished: int
) -> None:
    """Move to the host the patients whose next windows do not fit their device, or refuse them.

    Args:
        keys: By patient, those windows.
        unfinished: How many patients the writer would hold.
    """
    files = sum(volume.file_bytes_needed() for volume in volumes.values())
    on_host, too_large = 0, []
    on_devices: Counter[Device] = Counter()
    for patient, volume in volumes.items():
        needed = volume.blending_bytes_needed(keys[patient])
        free = volume.device.free_bytes() if needed else None
        if free is None:
            on_host += needed
        elif on_devices[volume.device] + needed <= _DEVICE_SHARE * free:
            on_devices[volume.device] += needed
        else:
            on_host += needed + volume.blending_bytes_held()
            too_large.append(volume)
    if files + on_host and files + on_host > _HOST_SHARE * (available := available_memory()):
        raise UsageError(
            f"The predictions for {listing(volumes)} need {_size(files + on_host)} more memory, "
            f"which is over {_HOST_SHARE:.0%} of the {_size(available)} that are free. "
            + _remedy(files > on_host, unfinished > len(volumes) or len(volumes) > 2)
        )
    for volume in too_large:
        volume.device = HOST


def _remedy(is_for_files: bool, is_shuffled: bool) -> str:
    if is_for_files:
        remedy = "Save one label map with argmax=True or threshold, or save fewer channels."
    else:
        remedy = "Choose tiles of less depth, a coarser spacing or fewer channels."
    order = "Turn off shuffling, since a patient stays in memory until its last sample comes. "
    return order + remedy if is_shuffled else remedy


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
