"""Any timm model that yields a grid, convolutional or transformer."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from vqa.errors import VqaError, suggest
from vqa.pipeline import weights as weights_files


def published(backbone: str, weights: str | None) -> tuple[str, str, tuple[float, ...], tuple[float, ...]]:
    """The architecture's name, its weights, and the mean and deviation that they were trained with."""
    name = backbone.removeprefix("timm/")
    architecture = _known(name.partition(".")[0])
    if weights and weights.startswith(f"timm/{architecture}."):
        name = weights.removeprefix("timm/")
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise VqaError(f"timm has no weights called {name}. Check the part after the dot.") from error
    weights = weights or config.hf_hub_id
    if not weights:
        raise VqaError(f"timm publishes no weights for {architecture}. Give --weights a file, or `random`.")
    return architecture, weights, tuple(config.mean), tuple(config.std)


def _known(architecture: str) -> str:
    if ":" in architecture or not timm.is_model(architecture):
        hint = suggest(architecture, timm.list_models())
        raise VqaError(f"--backbone {architecture} is neither a ResNet nor a timm model.{hint}")
    return architecture


def _create(architecture: str, size: int, file: Path | None) -> nn.Module:
    options: dict[str, object] = {"num_classes": 0}
    if file:
        # Through timm's own loader, which resamples position embeddings to the image size.
        options |= {
            "pretrained": True,
            "pretrained_cfg_overlay": {"state_dict": weights_files.load(file), "custom_load": False},
        }
    with torch.device("meta"):
        kind = type(timm.create_model(_known(architecture)))
    if "img_size" in inspect.signature(kind).parameters:
        options["img_size"] = size
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return timm.create_model(architecture, **options).eval()


def _grid(model: nn.Module, pixels: Tensor) -> Tensor:
    x = model.forward_features(pixels)  # type: ignore[operator]
    if x.ndim == 3:  # n x tokens x c, with class and register tokens first
        x = x[:, getattr(model, "num_prefix_tokens", 0) :]
        side = math.isqrt(x.shape[1])
        return x.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return x.permute(0, 3, 1, 2) if getattr(model, "output_fmt", None) == "NHWC" else x


@torch.no_grad()
def measure(architecture: str, size: int) -> tuple[int, int]:
    """The grid's side and channels."""
    try:
        _, channels, side, _ = _grid(_create(architecture, size, None), torch.zeros(1, 3, size, size)).shape
    except (RuntimeError, AssertionError, ValueError) as error:
        raise VqaError(
            f"{architecture} gives no grid at {size} px ({error}). Try the --size it was trained at."
        ) from error
    return side, channels


def build(
    architecture: str, size: int, file: Path | None, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    try:
        model = _create(architecture, size, file).to(device).requires_grad_(False)
    except (RuntimeError, KeyError) as error:
        raise VqaError(f"{file} does not hold {architecture} weights. Pass their --backbone.") from error

    def forward(pixels: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return _grid(model, pixels)

    return forward
