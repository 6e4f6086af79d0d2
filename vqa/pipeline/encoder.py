"""From pictures to stored rows. Extraction and prediction both go through here."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vqa.data.recipe import Recipe
from vqa.errors import VqaError
from vqa.hardware import has_bf16, keep_freed_memory
from vqa.pipeline import checkpoint, resnet
from vqa.pipeline.architectures import RESNETS
from vqa.pipeline.decode import strips
from vqa.replay import Replay
from vqa.transfer import download, upload_rows
lazy from vqa.pipeline import timm_models

NOT_FINITE = "its features are not finite; check the weights, or use --dtype uint8 or float32"


def _scaled(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """torchvision's kernel, called without that library's slow import."""
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, (height, width), mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def resize(picture: Image.Image, size: int) -> np.ndarray:
    """uint8, `size x size x 3`. A large picture is narrowed in strips: exact, as the kernel does rows first."""
    boxes = list(strips(picture))
    if len(boxes) == 1:
        return _scaled(np.array(picture), size, size)
    narrowed = [_scaled(np.array(picture.crop(box)), box[3] - box[1], size) for box in boxes]
    return _scaled(np.concatenate(narrowed), size, size)


def quantise(grids: Tensor) -> list[Tensor]:
    """float32 `n x h x w x c` to uint8, with a scale and an offset for each image and channel."""
    offset = grids.amin((1, 2))
    scale = (grids.amax((1, 2)) - offset) / 255
    steps = (grids - offset[:, None, None]).div_(torch.where(scale > 0, scale, 1)[:, None, None])
    return [steps.round_().clamp_(0, 255).to(torch.uint8), scale, offset]


class Encoder:
    """Safe to call from several threads: their copies overlap, and one thread does all the arithmetic."""

    def __init__(self, recipe: Recipe, file: Path | None, device: torch.device, threads: int) -> None:
        keep_freed_memory()
        self.recipe, self.device = recipe, device
        # On a CPU, one 448 px image at a time keeps the activations in the cache.
        self.batch = 32 if device.type == "cuda" else max(1, min(32, 448**2 // recipe.size**2))
        self._compute = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
        self._shift = 255 * torch.tensor(recipe.mean, device=device)
        self._gain = 1 / (255 * torch.tensor(recipe.std, device=device))
        # Some timm models wait for the device, which a graph cannot record.
        self._replayed = Replay(self._encode_batch) if recipe.backbone in RESNETS else None
        self.network = self._compute.submit(self._choose, file).result()

    def _build(self, file: Path | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        name = self.recipe.backbone
        state = checkpoint.select(checkpoint.read(file), self.recipe.weights_at) if file else None
        try:
            if name not in RESNETS:
                return timm_models.build(self.recipe, state, self.device, dtype)
            state = resnet.random_weights(name) if state is None else resnet.require_fit(name, state)
        except checkpoint.Misfit as error:
            raise checkpoint.refusal(self.recipe.weights, name, error) from error
        return resnet.FusedResNet(name, state, self.device, dtype)

    @torch.no_grad()
    def _choose(self, file: Path | None) -> Callable[[Tensor], Tensor]:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = False  # its choice by timing would let reruns differ
            torch.backends.cudnn.allow_tf32 = self.recipe.precision != "fp32"
        if self.recipe.precision == "fp32" or not (on_gpu or has_bf16(self.device)):
            return self._build(file, torch.float32)
        half = self._build(file, torch.float16 if on_gpu else torch.bfloat16)
        if not on_gpu and self.recipe.backbone in RESNETS:
            return half
        # float16 can overflow, and some timm models lose too many digits: compare on a made-up picture.
        full = self._build(file, torch.float32)
        blotches = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        probe = F.interpolate(blotches, self.recipe.size, mode="bicubic").to(
            self.device, memory_format=torch.channels_last
        )
        agreement = F.cosine_similarity(half(probe).double().flatten(), full(probe).double().flatten(), 0)
        return half if agreement >= 0.9995 else full

    def __call__(self, pictures: Sequence[np.ndarray]) -> list[list[np.ndarray] | None]:
        """For each resized picture, its row in each of the store's arrays; None if that is not finite."""
        arrived = self._compute.submit(self._encode, upload_rows(pictures, self.device)).result()
        *parts, finite = (tensor.numpy() for tensor in arrived())
        return [[part[index] for part in parts] if good else None for index, good in enumerate(finite)]

    @torch.no_grad()
    def _encode(self, pixels: Tensor) -> Callable[[], list[Tensor]]:
        while True:
            try:
                encode = (
                    self._replayed if self._replayed and len(pixels) == self.batch else self._encode_batch
                )
                encoded = [encode(batch) for batch in pixels.split(self.batch)]
                return download([torch.cat(part) for part in zip(*encoded, strict=True)])
            except torch.OutOfMemoryError:
                if self.batch == 1:
                    raise VqaError(
                        "One image does not fit on the device. Free it, or lower --size."
                    ) from None
                self.batch, self._replayed = self.batch // 2, None

    def _encode_batch(self, pixels: Tensor) -> list[Tensor]:
        x = self.network(pixels.float().sub_(self._shift).mul_(self._gain).permute(0, 3, 1, 2)).float()
        if x.shape[-1] != self.recipe.grid:
            x = F.adaptive_avg_pool2d(x, self.recipe.grid)
        grids = x.permute(0, 2, 3, 1).contiguous()  # n x h x w x c
        parts = (
            quantise(grids) if self.recipe.dtype == "uint8" else [grids.to(getattr(torch, self.recipe.dtype))]
        )
        # A channel's scale is finite only if all of its values are.
        return [*parts, parts[1 if len(parts) > 1 else 0].isfinite().flatten(1).all(1)]
