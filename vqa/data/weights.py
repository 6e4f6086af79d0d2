"""Finding and identifying a backbone's weights."""

import re
from pathlib import Path

from vqa.data.recipe import Recipe
from vqa.runtime.errors import VqaError
from vqa.runtime.hub import hub_file, sha256

RANDOM = "random"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_HUB_FILES = (
    "model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "open_clip_pytorch_model.bin",
)


def _names_weights(weights: str) -> bool:
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) and not weights.endswith(_FILE_SUFFIXES)
    return bool(weights == RANDOM or Path(weights).is_file() or on_hub)


def require_name(weights: str) -> None:
    if not _names_weights(weights):
        raise VqaError(
            f"The weights {weights} were not found. Give --weights a file, "
            "a Hugging Face name such as timm/resnet152.tv_in1k, or `random`."
        )


def locate(weights: str, paired: bool = False) -> Path | None:
    """The file behind a path or a Hub name; None for random weights. `paired` asks for one with both towers."""
    require_name(weights)
    if weights == RANDOM:
        return None
    if Path(weights).is_file():
        return Path(weights).absolute()
    files = [name for name in _HUB_FILES if name.startswith("open_clip") or not paired]
    return hub_file(weights, files, "pass it as --weights FILE")


def identity(file: Path | None) -> str:
    return sha256(file) if file else RANDOM


def locate_for(recipe: Recipe, weights: str | None = None) -> Path | None:
    """The recipe's weights, by their recorded name or at `weights`, checked against its hash."""
    name = weights or recipe.weights
    remedy = f"Give --weights a copy of {recipe.weights} whose SHA-256 hash is {recipe.weights_sha256}."
    if not _names_weights(name):
        raise VqaError(f"There is no file of weights at {name}. {remedy}")
    if identity(file := locate(name, bool(recipe.towers))) != recipe.weights_sha256:
        raise VqaError(f"The weights {name} are not those that made the features. {remedy}")
    return file
