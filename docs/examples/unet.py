"""The model, the training loop and the scoring that the 2D and the 3D example share."""

import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncslice import AsyncSliceLoader
from asyncslice.cli.synthetic import CLASS_NAMES


class UNet(nn.Module):
    """Four levels, in 2 or 3 dimensions. Each side of the input must be a multiple of 8."""

    def __init__(self, dimensions: int, classes: int = 1 + len(CLASS_NAMES)) -> None:
        super().__init__()
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dimensions == 2 else (nn.Conv3d, nn.BatchNorm3d)

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layer = conv(inputs, outputs, 3, stride, padding=1, bias=False)
            return nn.Sequential(layer, norm(outputs), nn.ReLU(inplace=True))

        self.first = block(1, 8)
        self.down = nn.ModuleList([block(8, 16, 2), block(16, 24, 2), block(24, 32, 2)])
        self.up = nn.ModuleList([block(32 + 24, 24), block(24 + 16, 16), block(16 + 8, 8)])
        self.last = conv(8, classes, 1)
        self.last.bias.data[0] = 3  # Most voxels are background, which need not be learnt.
        # This layout suits a CPU's convolutions.
        self.to(memory_format=torch.channels_last if dimensions == 2 else torch.channels_last_3d)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = self.first(images), []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            features = functional.interpolate(features, scale_factor=2)
            features = up(torch.cat([features, skips.pop()], dim=1))
        return self.last(features).contiguous()


def dice_and_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    truth = torch.zeros_like(logits).scatter_(1, labels, 1)
    chances, axes = logits.softmax(1), (0, *range(2, logits.ndim))
    dice = 2 * (chances * truth).sum(axes) / ((chances + truth).sum(axes) + 1)
    return 1 - dice[1:].mean() + functional.cross_entropy(logits, labels[:, 0])


def train(model: nn.Module, loader: AsyncSliceLoader, epochs: int) -> None:
    """Fit the model, and leave it ready to predict."""
    print(f"Training on: {', '.join(loader.dataset.patients)}")
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * len(loader))
    started = time.perf_counter()
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            loss = dice_and_cross_entropy(model(batch["image"]), batch["label"].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"Epoch {epoch}: loss {total / len(loader):.3f}")
    seconds = time.perf_counter() - started
    waiting = loader.stats["wait_seconds"] / seconds
    print(f"Trained for {seconds:.0f} s, {waiting:.1%} of it waiting for data")
    model.eval().requires_grad_(False)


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
