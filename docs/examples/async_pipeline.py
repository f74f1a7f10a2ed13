"""Load, infer and write at the same time, as three asyncio tasks.

Usage: python async_pipeline.py STORE FOLDER
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np

from asyncslice import AsyncSliceLoader, SliceDataset, VolumeWriter

BONE_HU = 300


async def find_bone(images: np.ndarray) -> np.ndarray:
    """The model. Any awaitable will do, such as a request to an inference server."""
    return await asyncio.to_thread(np.greater, images, BONE_HU)


async def load(loader: AsyncSliceLoader, batches: asyncio.Queue) -> None:
    async for batch in loader:
        await batches.put(batch)
    await batches.put(None)


async def infer(batches: asyncio.Queue, results: asyncio.Queue) -> None:
    while (batch := await batches.get()) is not None:
        await results.put((batch, await find_bone(batch["image"])))
    await results.put(None)


async def write(results: asyncio.Queue, writer: VolumeWriter) -> None:
    while (result := await results.get()) is not None:
        # Saving a volume takes a while, so it stays off the event loop.
        for path in await asyncio.to_thread(writer.write, *result):
            print(f"Wrote {path}")


async def main(store: str, folder: Path) -> None:
    dataset = await SliceDataset.aopen(store, fields=["image"], size="max")
    # Bounded queues make the slowest stage set the pace, and cap the memory.
    batches, results = asyncio.Queue(2), asyncio.Queue(2)
    with VolumeWriter(dataset, folder) as writer:
        async with (
            AsyncSliceLoader(dataset, batch_size=16, output="numpy") as loader,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(load(loader, batches))
            tasks.create_task(infer(batches, results))
            tasks.create_task(write(results, writer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a converted store of CT scans")
    parser.add_argument("folder", type=Path, help="where the masks go")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.store, arguments.folder))
