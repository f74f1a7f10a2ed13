"""Train a small U-Net on made-up CT scans, write its predictions as NIfTI, and score them.

Usage: python train_unet.py FOLDER
"""

import argparse
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncslice import AsyncSliceLoader, ForegroundSampler, SliceDataset, VolumeWriter, convert
from asyncslice.cli.synthetic import CLASS_NAMES, write_cohort

EPOCHS, STEPS_PER_EPOCH, BATCH_SIZE = 5, 50, 8


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """Four levels. Height and width must be multiples of 8."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.first = block(1, 8)
        self.down = nn.ModuleList([block(8, 16, 2), block(16, 24, 2), block(24, 32, 2)])
        self.up = nn.ModuleList([block(32 + 24, 24), block(24 + 16, 16), block(16 + 8, 8)])
        self.last = nn.Conv2d(8, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = self.first(images), []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            features = functional.interpolate(features, scale_factor=2)
            features = up(torch.cat([features, skips.pop()], dim=1))
        return self.last(features)


def dice_and_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    truth = torch.zeros_like(logits).scatter_(1, labels, 1)
    chances, axes = logits.softmax(1), (0, 2, 3)
    dice = 2 * (chances * truth).sum(axes) / ((chances + truth).sum(axes) + 1)
    return 1 - dice[1:].mean() + functional.cross_entropy(logits, labels[:, 0])


def train(model: nn.Module, dataset: SliceDataset) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=0.02, total_steps=EPOCHS * STEPS_PER_EPOCH
    )
    sampler = ForegroundSampler(dataset, 0.75, num_samples=STEPS_PER_EPOCH * BATCH_SIZE)
    started = time.perf_counter()
    with AsyncSliceLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=1, seed=0) as loader:
        for epoch in range(EPOCHS):
            total = 0.0
            for batch in loader:
                loss = dice_and_cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                total += loss.item()
            print(f"Epoch {epoch}: loss {total / len(loader):.3f}")
        seconds = time.perf_counter() - started
        waiting = loader.stats["wait_seconds"] / seconds
    print(f"Trained for {seconds:.0f} s, {waiting:.1%} of it waiting for data")


@torch.inference_mode()
def predict(model: nn.Module, dataset: SliceDataset, folder: Path) -> dict[str, Path]:
    model.eval()
    with AsyncSliceLoader(dataset, 16) as loader, VolumeWriter(dataset, folder) as writer:
        for batch in loader:
            writer.write(batch, model(batch["image"]).argmax(1))
    return writer.written


def report_dice(predictions: dict[str, Path], labels: Path) -> None:
    """Compare files with files, as a challenge's scoring script would."""
    scores: dict[int, list[float]] = {value: [] for value in CLASS_NAMES}
    for path in predictions.values():
        found, truth = (np.asarray(nib.load(file).dataobj) for file in (path, labels / path.name))
        for value, dice in scores.items():
            ours, theirs = found == value, truth == value
            dice.append(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()))
    print(f"Held out: {', '.join(predictions)}")
    for value, dice in scores.items():
        print(f"Dice {CLASS_NAMES[value]}: {np.mean(dice):.3f}")


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # A model this small gains little from more.
    scans = write_cohort(folder / "scans", patients=12, shape=(62, 58, 32))
    convert(scans, folder / "scans.zarr")
    dataset = SliceDataset(
        folder / "scans.zarr", size=(64, 64), normalize=(-160, 240), dtypes={"label": "int64"}
    )
    training, held_out = dataset.split((0.75, 0.25), seed=0)
    print(f"Training on: {', '.join(training.patients)}")
    model = UNet(classes=1 + len(CLASS_NAMES))
    train(model, training)
    report_dice(predict(model, held_out, folder / "predictions"), scans / "labels")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for scans, store and predictions")
    main(parser.parse_args().folder)
