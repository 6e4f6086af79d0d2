"""Any timm model that yields a grid, convolutional or transformer."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from vqa.data.recipe import Recipe
from vqa.runtime.backends import Backend
from vqa.runtime.checkpoint import Misfit, State
from vqa.runtime.errors import VqaError, out_of_memory, some

# Parts of a training checkpoint that come after the grid, or beside the network.
_SPARE = ("head", "fc.", "classif", "last_linear", "aux", "mask_token", "decoder", "loss", "criterion")


@cache
def _skeleton(architecture: str) -> nn.Module:
    with torch.device("meta"):
        return timm.create_model(architecture)


def landmark(architecture: str) -> str:
    """The name of one weight that every checkpoint of this architecture has."""
    return next(name for name, weight in _skeleton(architecture).named_parameters() if "." in name)


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def create(architecture: str, size: int, state: State | None, strict: bool = True) -> nn.Module:
    """With `strict`, each weight of the model comes from `state`, and none is left over."""
    options: dict[str, Any] = {"num_classes": 0}
    if "img_size" in inspect.signature(type(_skeleton(architecture))).parameters:
        options["img_size"] = size
    if state is not None:
        if not state:
            raise Misfit("it holds no tensors")
        # Through timm's own loader, which converts other libraries' keys and resamples position embeddings.
        overlay = {"state_dict": dict(state), "custom_load": False}
        options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    reports = []  # that loader keeps to itself which keys did not match

    def listen(parent: nn.Module, *_: object) -> None:
        parent.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys))

    with _quiet(), torch.random.fork_rng([]), register_module_module_registration_hook(listen):
        torch.default_generator.manual_seed(0)
        try:
            model = timm.create_model(architecture, **options).eval()
        except Exception as error:  # timm's converters raise many kinds on keys that they do not expect
            if state is None or out_of_memory(error):
                raise
            raise Misfit(" ".join(str(error).split())[:200].rstrip(".")) from error
    if state is not None and strict:
        whole = _skeleton(architecture).state_dict()
        missing = reports[-1].missing_keys
        spare = [
            k for k in reports[-1].unexpected_keys if k not in whole and not k.lower().startswith(_SPARE)
        ]
        if missing or spare:
            raise Misfit(f"it lacks {some(missing, 3)}" if missing else f"it also has {some(spare, 3)}")
    return model


def _from_features(model: Any, pixels: Tensor) -> Tensor:
    x = model.forward_features(pixels)
    x = x[-1] if isinstance(x, list | tuple) else x  # of several stages or branches, the last
    if x.ndim == 4:
        return x.permute(0, 3, 1, 2) if getattr(model, "output_fmt", None) == "NHWC" else x
    tokens = x.shape[1]  # class and register tokens come first; some models have one without saying so
    declared = getattr(model, "num_prefix_tokens", None)
    side = math.isqrt(tokens - (declared or 0))
    if tokens - side**2 not in ((0, 1) if declared is None else (declared,)) or (
        declared is None and side < 2
    ):
        raise ValueError(f"its {tokens} tokens make no square")
    return x[:, -(side**2) :].unflatten(1, (side, side)).permute(0, 3, 1, 2)


def _from_intermediates(model: Any, pixels: Tensor) -> Tensor:
    """For models whose features are only their class tokens."""
    return model.forward_intermediates(pixels, indices=1, norm=True, intermediates_only=True)[0]


def _from_class_token(model: Any, pixels: Tensor) -> Tensor:
    return model.forward_features(pixels).transpose(1, 2)[..., None]


READOUTS = {"features": _from_features, "intermediates": _from_intermediates}


@torch.no_grad()
def measure(architecture: str, size: int) -> tuple[str, int, int]:
    """How the grid is read out, its side and its channels."""
    problem = None
    for name, readout in READOUTS.items():
        try:
            _, channels, *sides = readout(
                create(architecture, size, None), torch.zeros(1, 3, size, size)
            ).shape
            if len(sides) == 2 and sides[0] == sides[1]:
                return name, sides[0], channels
        except (RuntimeError, AssertionError, ValueError, AttributeError, TypeError) as error:
            if out_of_memory(error):
                raise
            problem = problem or error
    raise VqaError(
        f"{architecture} gives no grid at {size} px ({problem}). Try the --size it was trained at."
    ) from problem


def build(
    recipe: Recipe, state: State | None, backend: Backend, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """A recipe of format 1 gives what it gave, though weights did not load or its one cell is a class token."""
    model = (
        create(recipe.backbone, recipe.size, state, recipe.checked).to(backend.device).requires_grad_(False)
    )

    def forward(pixels: Tensor) -> Tensor:
        with backend.autocast(dtype):
            if recipe.checked:
                return READOUTS[recipe.readout](model, pixels)
            with suppress(ValueError):
                return _from_features(model, pixels)
            return _from_class_token(model, pixels)

    return forward
