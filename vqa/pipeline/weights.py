"""Finding, identifying and loading a backbone's weights."""

import re
from pathlib import Path

lazy import torch
lazy from safetensors.torch import load_file
lazy from torch import Tensor

from vqa.data.recipe import Recipe
from vqa.errors import VqaError
from vqa.hub import hub_file, sha256

RANDOM = "random"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")


def locate(weights: str) -> Path | None:
    """The file behind a path or a Hub name; None for random weights."""
    if weights == RANDOM:
        return None
    if Path(weights).is_file():
        return Path(weights).absolute()
    if weights.endswith(_FILE_SUFFIXES) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights):
        raise VqaError(
            f"The weights {weights} were not found. Give --weights a file, "
            "a Hugging Face name such as timm/resnet152.tv_in1k, or `random`."
        )
    return hub_file(weights, "model.safetensors", "pass it as --weights FILE")


def identity(file: Path | None) -> str:
    return sha256(file) if file else RANDOM


def locate_for(recipe: Recipe, weights: str | None = None) -> Path | None:
    """The recipe's weights, by their recorded name or at `weights`, checked against its hash."""
    file = locate(weights or recipe.weights)
    if identity(file) != recipe.weights_sha256:
        raise VqaError(
            f"The weights {weights or recipe.weights} are not those that made the features. Give --weights "
            f"a copy of {recipe.weights} whose SHA-256 hash is {recipe.weights_sha256}."
        )
    return file


def load(file: Path) -> dict[str, Tensor]:
    """A state dict from safetensors or a PyTorch file, without running any code in it."""
    try:
        if file.suffix in _FILE_SUFFIXES[1:]:
            state = torch.load(file, map_location="cpu", weights_only=True)
        else:
            state = load_file(file)
        return {key.removeprefix("module."): value for key, value in state.get("state_dict", state).items()}
    except Exception as error:  # each loader has its own family
        raise VqaError(
            f"{file} is not a file of plain weights ({type(error).__name__}). "
            "Give --weights a .safetensors file, or a .pth file that holds only a state dict."
        ) from error
