"""From pictures to stored rows. Extraction and prediction both go through here."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vqa.data.recipe import Recipe
from vqa.pipeline import resnet
from vqa.pipeline.architectures import RESNETS
from vqa.pipeline.decode import strips
from vqa.runtime import checkpoint
from vqa.runtime.backends import Backend
from vqa.runtime.backends.graphs import GRAPH, Replay
from vqa.runtime.errors import VqaError, out_of_memory
from vqa.runtime.machine import keep_freed_memory
lazy from vqa.pipeline import image_tower, timm_models

NOT_FINITE = (
    "its features are not finite; check the weights and, if the store's --dtype is float16, use uint8"
)
Network = Callable[
    [Tensor], list[Tensor]
]  # the grid; then, with a text tower, the pooled vector and aligned cells
Row = list[np.ndarray]


def _scaled(pixels: np.ndarray, height: int, width: int, mode: str) -> np.ndarray:
    """torchvision's kernel, called without that library's slow import."""
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, (height, width), mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()


def resize(picture: Image.Image, size: int, mode: str = "bilinear") -> np.ndarray:
    """uint8, `size x size x 3`. A large picture is narrowed in strips: exact, as the kernel does rows first."""
    boxes = list(strips(picture))
    if len(boxes) == 1:
        return _scaled(np.array(picture), size, size, mode)
    narrowed = [_scaled(np.array(picture.crop(box)), box[3] - box[1], size, mode) for box in boxes]
    return _scaled(np.concatenate(narrowed), size, size, mode)


def _cells(x: Tensor, side: int) -> Tensor:
    """`n x c x h x w` to float32 `n x side x side x c`."""
    x = x.float() if x.shape[-1] == side else F.adaptive_avg_pool2d(x.float(), side)
    return x.permute(0, 2, 3, 1).contiguous()


def quantise(grids: Tensor) -> list[Tensor]:
    """float32 `n x h x w x c` to uint8, with a scale and an offset for each image and channel."""
    offset = grids.amin((1, 2))
    scale = (grids.amax((1, 2)) - offset) / 255
    steps = (grids - offset[:, None, None]).div_(torch.where(scale > 0, scale, 1)[:, None, None])
    return [steps.round_().clamp_(0, 255).to(torch.uint8), scale, offset]


class Encoder:
    """Safe to call from several threads: their copies overlap, and one thread does all the arithmetic."""

    def __init__(self, recipe: Recipe, file: Path | None, backend: Backend, threads: int) -> None:
        keep_freed_memory()
        self.recipe, self.backend = recipe, backend
        self.batch = max(1, min(32, backend.batch_pixels // recipe.size**2))
        self._compute = ThreadPoolExecutor(1, initializer=self._enter, initargs=(threads,))
        self._shift = 255 * torch.tensor(recipe.mean, device=backend.device)
        self._gain = 1 / (255 * torch.tensor(recipe.std, device=backend.device))
        self.network, self._wider = self._compute.submit(self._choose, file).result()
        # Some timm models wait for the device, which a graph cannot record.
        recordable = recipe.backbone in RESNETS and GRAPH.works(backend)
        self._replayed = Replay(partial(self._encode_batch, self.network), backend) if recordable else None

    def _enter(self, threads: int) -> None:
        self.backend.enter()
        torch.set_num_threads(threads)

    def _build(self, file: Path | None, dtype: torch.dtype) -> Network:
        if self.recipe.towers:
            return image_tower.ImageTower(self.recipe, file, self.backend, dtype)
        grid = self._grid_alone(file, dtype)
        return lambda pixels: [grid(pixels)]

    def _grid_alone(self, file: Path | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        name = self.recipe.backbone
        state = checkpoint.select(checkpoint.read(file), self.recipe.weights_at) if file else None
        try:
            if name not in RESNETS:
                return timm_models.build(self.recipe, state, self.backend, dtype)
            state = resnet.random_weights(name) if state is None else resnet.require_fit(name, state)
        except checkpoint.Misfit as error:
            raise checkpoint.refusal(self.recipe.weights, name, error) from error
        return resnet.FusedResNet(name, state, self.backend, dtype)

    @torch.no_grad()
    def _choose(self, file: Path | None) -> tuple[Network, Network | None]:
        """The network to use and, if that can overflow, one that cannot."""
        if self.recipe.precision == "fp32" or not (dtype := self.backend.inference_half):
            return self._build(file, torch.float32), None
        half, narrow = self._build(file, dtype), dtype == torch.float16
        if not narrow and self.recipe.backbone in RESNETS:
            return half, None
        # float16 can overflow, and some timm models lose too many digits: compare on a made-up picture.
        full = self._build(file, torch.float32)
        blotches = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        probe = F.interpolate(blotches, self.recipe.size, mode="bicubic")
        probe = probe.to(self.backend.device, memory_format=torch.channels_last)
        agreement = F.cosine_similarity(
            half(probe)[0].double().flatten(), full(probe)[0].double().flatten(), 0
        )
        return (half, full if narrow else None) if agreement >= 0.9995 else (full, None)

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[Row | None]:
        """For each resized picture, its row in each of the store's arrays; None if that is not finite."""
        self.backend.enter()
        rows = self._rows(self.network, pictures)
        return [
            row or (self._rows(self._wider, [p])[0] if self._wider else None)
            for row, p in zip(rows, pictures, strict=True)
        ]

    def _rows(self, network: Network, pictures: Sequence[np.ndarray]) -> list[Row | None]:
        arrived = self._compute.submit(self._encode, network, self.backend.upload_rows(pictures)).result()
        *parts, finite = (tensor.numpy() for tensor in arrived())
        return [[part[index] for part in parts] if good else None for index, good in enumerate(finite)]

    @torch.no_grad()
    def _encode(self, network: Network, pixels: Tensor) -> Callable[[], list[Tensor]]:
        while True:
            replayed = self._replayed if network is self.network and len(pixels) == self.batch else None
            try:
                with self.backend.repeatable(exact=self.recipe.precision == "fp32"):
                    encoded = list(
                        map(replayed or partial(self._encode_batch, network), pixels.split(self.batch))
                    )
                return self.backend.download([torch.cat(part) for part in zip(*encoded, strict=True)])
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if self.batch == 1:
                    raise VqaError(
                        "One image does not fit on the device. Free it, or lower --size."
                    ) from None
                self.batch, self._replayed = self.batch // 2, None

    def _encode_batch(self, network: Network, pixels: Tensor) -> list[Tensor]:
        x, *shared = network(pixels.float().sub_(self._shift).mul_(self._gain).permute(0, 3, 1, 2))
        grids = _cells(x, self.recipe.grid)
        parts = (
            quantise(grids) if self.recipe.dtype == "uint8" else [grids.to(getattr(torch, self.recipe.dtype))]
        )
        if shared:
            windows = F.avg_pool2d(F.adaptive_avg_pool2d(shared[1], self.recipe.grid), 2, ceil_mode=True)
            parts += [shared[0].float(), _cells(windows, self.recipe.aligned).half()]
        # A channel's scale is finite only if all of its values are.
        finite = [part.isfinite().flatten(1).all(1) for part in parts if part.is_floating_point()]
        return [*parts, torch.stack(finite).all(0)]
