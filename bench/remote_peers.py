"""Map-style datasets over zarr-python, for torch's DataLoader.

Both use zarr's obstore backend, and open every array once, up front, rather than per sample.
"""

import asyncio
from functools import cache
from typing import Any

import zarr
from obstore.store import HTTPStore
from zarr.storage import ObjectStore

# A patient, the index of a slice in its source file, and its position in the stored arrays.
Item = tuple[str, int, int]
Sample = dict[str, Any]


class ZarrSlices:
    """The usual dataset: `__getitem__` indexes one array per field."""

    def __init__(self, url: str, keys: dict[str, dict[str, str]], items: list[Item]) -> None:
        store = ObjectStore(HTTPStore(url, client_options={"allow_http": True}), read_only=True)
        self.items = items
        self.arrays = {
            patient: {
                field: zarr.open_array(store, path=key, mode="r", zarr_format=3)
                for field, key in fields.items()
            }
            for patient, fields in keys.items()
        }

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, number: int) -> Sample:
        patient, index, position = self.items[number]
        fields = {name: array[..., position, :, :] for name, array in self.arrays[patient].items()}
        return {**fields, "patient": patient, "slice": index}


class GatheredZarrSlices(ZarrSlices):
    """Written for latency: `__getitems__` awaits a whole batch's reads at once."""

    def __getitems__(self, numbers: list[int]) -> list[Sample]:
        async def batch() -> list[Sample]:
            return await asyncio.gather(*map(self._read, numbers))

        return _loop().run_until_complete(batch())

    async def _read(self, number: int) -> Sample:
        patient, index, position = self.items[number]
        arrays, where = self.arrays[patient], (..., position, slice(None), slice(None))
        values = await asyncio.gather(*(one.async_array.getitem(where) for one in arrays.values()))
        return {**dict(zip(arrays, values, strict=True)), "patient": patient, "slice": index}


@cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()
