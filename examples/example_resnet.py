"""A small ResNet with BatchNorm and dropout, and square images that are augmented at random."""

import math
import random

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


class Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.shortcut = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return (self.body(images) + self.shortcut(images)).relu()


def resnet(width: int = 16) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, width, 3, 1, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        Block(width, width, 1),
        Block(width, 2 * width, 2),
        Block(2 * width, 4 * width, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(4 * width, 10),
    )


def as_images(pixels: Tensor) -> Tensor:
    side = math.isqrt(pixels.shape[1])
    return pixels.view(-1, 1, side, side)


class Augmented(Dataset[tuple[Tensor, Tensor]]):
    """Shifts each image by up to a pixel, and adds noise."""

    def __init__(self, pixels: Tensor, labels: Tensor) -> None:
        self.images, self.labels = as_images(pixels), labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        shifted = self.images[index].roll([random.randint(-1, 1) for _ in "yx"], [1, 2])
        return shifted + 0.05 * torch.randn_like(shifted), self.labels[index]
