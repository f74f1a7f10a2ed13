"""Train a small U-Net on made-up CT scans of mixed spacing, and score it on the scans' own grids.

Usage: python train_unet.py FOLDER
"""

import argparse
from pathlib import Path

import torch
from unet import UNet, report_dice, train

from asyncslice import (
    AsyncSliceLoader,
    ForegroundSampler,
    SliceDataset,
    VolumeWriter,
    augment,
    convert,
)
from asyncslice.cli.synthetic import write_cohort


def main(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # A model this small gains little from more.
    scans = write_cohort(folder / "scans", patients=12, shape=(64, 64, 32), mixed_spacing=True)
    convert(scans, folder / "scans.zarr", workers=0)
    dataset = SliceDataset(
        folder / "scans.zarr", spacing=(6, 6), size=(48, 56), normalize=(-160, 240)
    )
    training, held_out = dataset.split((0.75, 0.25), seed=0)
    training = training.augment(
        augment.Rotate(15, p=0.5),
        augment.Scale(0.85, 1.15, p=0.5),
        augment.Noise(0, 0.05, p=0.2),
        augment.Gamma(0.8, 1.25, p=0.2),
    )

    model = UNet(dimensions=2)
    sampler = ForegroundSampler(training, 0.75, num_samples=400)
    with AsyncSliceLoader(training, 8, sampler=sampler, num_workers=1, seed=0) as loader:
        train(model, loader, epochs)

    tiles = held_out.tiles(overlap=0.25)
    with (
        AsyncSliceLoader(tiles, 16, num_workers=1) as loader,
        VolumeWriter(tiles, folder / "predictions", argmax=True) as writer,
    ):
        for batch in loader:
            writer.write(batch, model(batch["image"]))
    report_dice(writer.written, scans / "labels")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for scans, store and predictions")
    parser.add_argument("--epochs", type=int, default=5, help="of 50 steps each")
    main(**vars(parser.parse_args()))
