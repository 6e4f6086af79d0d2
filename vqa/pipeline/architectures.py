"""The ResNets that have a tuned path, as plain data. Names are those of torchvision's state dicts."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Conv:
    """A convolution and the BatchNorm after it."""

    name: str
    norm: str
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.outputs, self.inputs // self.groups, self.kernel, self.kernel


@dataclass(frozen=True)
class Block:
    path: list[Conv]
    shortcut: Conv | None


STEM = Conv("conv1", "bn1", 3, 64, 7, 2)
STRIDE = 32


@dataclass(frozen=True)
class ResNet:
    depths: tuple[int, int, int, int]
    bottleneck: bool = True
    groups: int = 1
    width: int = 64  # inside the first stage's bottlenecks

    @property
    def channels(self) -> int:
        return 2048 if self.bottleneck else 512

    def blocks(self) -> Iterator[Block]:
        inputs = STEM.outputs
        for stage, depth in enumerate(self.depths):
            inner, outputs = self.width << stage, self.channels >> (3 - stage)
            for index in range(depth):
                at, stride = f"layer{stage + 1}.{index}.", 2 if stage and not index else 1
                sizes = (
                    [(inputs, inner, 1), (inner, inner, 3, stride, self.groups), (inner, outputs, 1)]
                    if self.bottleneck
                    else [(inputs, outputs, 3, stride), (outputs, outputs, 3)]
                )
                shortcut = Conv(f"{at}downsample.0", f"{at}downsample.1", inputs, outputs, 1, stride)
                yield Block(
                    [Conv(f"{at}conv{n}", f"{at}bn{n}", *size) for n, size in enumerate(sizes, 1)],
                    shortcut if stride > 1 or inputs != outputs else None,
                )
                inputs = outputs

    def convs(self) -> list[Conv]:
        return [STEM, *(conv for block in self.blocks() for conv in [*block.path, block.shortcut] if conv)]


RESNETS = {
    "resnet18": ResNet((2, 2, 2, 2), bottleneck=False),
    "resnet34": ResNet((3, 4, 6, 3), bottleneck=False),
    "resnet50": ResNet((3, 4, 6, 3)),
    "resnet101": ResNet((3, 4, 23, 3)),
    "resnet152": ResNet((3, 8, 36, 3)),
    "resnext50_32x4d": ResNet((3, 4, 6, 3), groups=32, width=128),
    "resnext101_32x8d": ResNet((3, 4, 23, 3), groups=32, width=256),
    "resnext101_64x4d": ResNet((3, 4, 23, 3), groups=64, width=256),
    "wide_resnet50_2": ResNet((3, 4, 6, 3), width=128),
    "wide_resnet101_2": ResNet((3, 4, 23, 3), width=128),
}
