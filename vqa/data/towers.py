"""The image and text towers of CLIP and its relatives, as open_clip builds them from one file of weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
lazy import open_clip

from vqa.data.recipe import Recipe
from vqa.runtime import checkpoint
from vqa.runtime.backends import Backend, Cpu
from vqa.runtime.checkpoint import Misfit, State
from vqa.runtime.errors import VqaError, optional, out_of_memory, some
from vqa.runtime.linear import LINEAR, Everywhere

Side = Literal["visual", "text"]
LANDMARK = "logit_scale"
_EARLY = ("conv1", "transformer.resblocks.0", "trunk.patch_embed", "trunk.blocks.0")
# open_clip builds both towers or neither, so the one that is not wanted is made tiny.
_UNUSED: dict[Side, dict[str, Any]] = {
    "visual": {"text_cfg": {"layers": 1, "width": 8, "heads": 1, "vocab_size": 2, "context_length": 2}},
    "text": {"vision_cfg": {"layers": 1, "width": 64, "patch_size": 1, "image_size": 1}},
}


class _Undrawn(TorchFunctionMode):
    """Random weights take seconds to draw, and a file is about to replace them all."""

    def __torch_function__(self, call: Callable[..., Any], _: Any, given: Any = (), named: Any = None) -> Any:
        if call.__name__ in ("normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "erfinv_"):
            return given[0] if given else named["tensor"]
        return call(*given, **named or {})


def _untrained(recipe: Recipe, side: Side) -> Any:
    """Of a configuration, only what shapes the towers is heeded: it can fetch no weights and run no code."""
    config = json.loads(recipe.towers)
    if not config["vision_cfg"].get("timm_model_name"):  # timm resamples its positions after loading them
        config["vision_cfg"]["image_size"] = recipe.size
    config |= _UNUSED[side]
    vision = config["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
    text = config["text_cfg"] | {"hf_model_pretrained": False, "output_tokens": True}
    if text.get("hf_model_name"):
        optional("transformers", "text")
    try:
        return open_clip.CustomTextCLIP(config["embed_dim"], vision, text, config.get("quick_gelu", False))
    except Exception as error:  # a configuration may be of any age, or of another kind of model
        if out_of_memory(error):
            raise
        raise VqaError(f"open_clip cannot build this {side} tower: {error}. Choose other weights.") from error


def loaded(recipe: Recipe, side: Side, state: State | None) -> Any:
    """Each of the tower's weights comes from `state`, and none of its own is left over. Without `state`, a fixed draw."""
    if state is None:
        with Cpu().seeded(0):
            return getattr(_untrained(recipe, side), side)
    with Cpu().seeded(0), _Undrawn():
        model = _untrained(recipe, side)
    tower, state = getattr(model, side), open_clip.model.convert_to_custom_text_state_dict(dict(state))
    try:
        open_clip.model.resize_pos_embed(state if side == "visual" else {}, model)
        own = {
            key.removeprefix(f"{side}."): value for key, value in state.items() if key.startswith(f"{side}.")
        }
        missing, spare = tower.load_state_dict(own, strict=False, assign=True)
    except RuntimeError as error:
        raise Misfit(shorten(str(error).partition("\n")[2] or str(error), 200).rstrip(".")) from error
    if missing or (spare := [key for key in spare if not key.endswith("position_ids")]):
        raise Misfit(f"its {side} tower {'lacks' if missing else 'also has'} {some(missing or spare, 3)}")
    return tower


def _in_float32(backend: Backend, forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
    with backend.autocast(None):
        return forward(*given, **named)


class Tower:
    """One of the two, frozen. Call its `network` inside `running()`."""

    def __init__(
        self, recipe: Recipe, side: Side, file: Path | None, backend: Backend, half: torch.dtype | None
    ) -> None:
        state = checkpoint.select(checkpoint.read(file), recipe.weights_at) if file else None
        try:
            network = loaded(recipe, side, state)
        except Misfit as error:
            raise checkpoint.refusal(recipe.weights, recipe.backbone, error) from error
        if hasattr(network, "trunk") and tuple(network.image_size) != (recipe.size, recipe.size):
            network.set_input_size((recipe.size, recipe.size))
        self.network = network.to(backend.device, torch.float32).eval().requires_grad_(False)
        self._backend, self._half, self._fast = backend, half, LINEAR.works(backend)
        # bfloat16 has too few digits for the stem and first block, and for the residual stream that they start.
        early = _EARLY if half == torch.bfloat16 else ()
        for name, module in network.named_modules():
            if name in early:
                module.forward = partial(_in_float32, backend, module.forward)
            for key, weight in module.named_parameters(recurse=False):
                if (key == "in_proj_weight" or isinstance(module, nn.Linear)) and not name.startswith(early):
                    weight.data = weight.data.to(half or torch.float32)  # as autocast would, but once

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._backend.autocast(self._half), Everywhere() if self._fast else nullcontext():
            yield
