"""Which `--backbone` and `--weights` name an image tower that is paired with a text tower, as CLIP's is."""

import json
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

lazy import open_clip
lazy import timm

from vqa.data.files import read_json
from vqa.data.weights import RANDOM
from vqa.pipeline.architectures import RESNETS
from vqa.pipeline.published import Colour, bare
from vqa.runtime.errors import VqaError, some, suggest
from vqa.runtime.hub import hub_file
lazy from vqa.runtime import checkpoint

SHORT_NAMES = {"clip": "ViT-B-16.openai", "siglip": "ViT-B-16-SigLIP2.webli"}
CONFIG = "open_clip_config.json"


@dataclass(frozen=True)
class Paired:
    architecture: str
    weights: str
    towers: str  # open_clip's configuration, as JSON
    mean: Colour
    std: Colour
    interpolation: str

    @staticmethod
    def of(name: str, weights: str, towers: dict[str, Any], pixels: dict[str, Any]) -> Paired:
        mean = tuple(pixels.get("mean") or open_clip.OPENAI_DATASET_MEAN)
        std = tuple(pixels.get("std") or open_clip.OPENAI_DATASET_STD)
        interpolation = "bilinear" if pixels.get("interpolation") == "bilinear" else "bicubic"
        return Paired(name, weights, json.dumps(towers, sort_keys=True), mean, std, interpolation)

    @property
    def size(self) -> int:
        size = json.loads(self.towers)["vision_cfg"].get("image_size", 224)
        return max(size) if isinstance(size, list) else size


@cache
def _registry() -> dict[str, Paired]:
    """By NAME.TAG. Weights that were trained with QuickGELU go with it under either of their names."""
    found = {}
    for name, tag in open_clip.list_pretrained():
        listed = open_clip.get_pretrained_cfg(name, tag)
        built = name.removesuffix("-quickgelu") + "-quickgelu" * listed.get("quick_gelu", False)
        if "vision_cfg" in (towers := open_clip.get_model_config(built) or {}) and listed.get("hf_hub"):
            found[f"{name}.{tag}"] = Paired.of(
                built, "/".join(listed["hf_hub"].split("/")[:2]), towers, listed
            )
    return found


def _from_config(file: Path, weights: str) -> Paired:
    described = read_json(file)
    try:
        towers = described["model_cfg"]
        if not isinstance(towers["embed_dim"], int) or {
            type(towers[k]) for k in ("vision_cfg", "text_cfg")
        } != {dict}:
            raise TypeError
        name = next(
            (e.architecture for e in _registry().values() if json.loads(e.towers) == towers), "open_clip"
        )
        return Paired.of(name, weights, towers, described.get("preprocess_cfg") or {})
    except (KeyError, TypeError, AttributeError) as error:
        raise VqaError(
            f"{file} does not describe an image and a text tower under model_cfg. Restore it from a good copy."
        ) from error


def _listed(repository: str) -> Paired | None:
    return next((entry for entry in _registry().values() if entry.weights == repository), None)


def _on_hub(repository: str) -> Paired:
    remedy = "put it beside the weights that you pass as --weights FILE"
    return _listed(repository) or _from_config(hub_file(repository, [CONFIG], remedy), repository)


def _by_name(name: str, weights: str | None) -> Paired:
    fitting = {
        k: entry
        for k, entry in _registry().items()
        if name.lower() in (k.lower(), k.lower().partition(".")[0])
    }
    if not fitting:
        hint = suggest(name, [*SHORT_NAMES, *map(str.lower, _registry()), *timm.list_models()])
        raise VqaError(
            f"--backbone {name} is neither a ResNet nor a timm model, nor a NAME.TAG of open_clip's.{hint}"
        )
    fitting = {k: entry for k, entry in fitting.items() if entry.weights == weights} or fitting
    if weights != RANDOM and len({replace(e, weights=weights or e.weights) for e in fitting.values()}) > 1:
        raise VqaError(f"--backbone {name} was trained in several ways. Pass one of: {some(fitting, 20)}.")
    return next(iter(fitting.values()))


def _has_text_tower(file: Path) -> bool:
    return any("text_projection" in key for key in checkpoint.select(checkpoint.read(file), ""))


def named(backbone: str | None, weights: str | None) -> Paired | None:
    """None for a backbone that has no text tower. That of a ResNet is known without importing anything."""
    name = re.sub(r"^(ViT-\w)/", r"\1-", (backbone or "").removeprefix("hf-hub:"))  # OpenAI writes ViT-B/32
    file = Path(weights) if weights and Path(weights).is_file() else None
    repository = weights if weights and "/" in weights and not (file or Path(weights).is_absolute()) else None
    architecture = (name or repository or "").removeprefix("timm/").partition(".")[0]
    if not name or name.lower() in SHORT_NAMES:  # the weights may say what they are
        if file and file.with_name(CONFIG).is_file() and (name or _has_text_tower(file)):
            return _from_config(file.with_name(CONFIG), str(file))
        if repository and (name or architecture not in RESNETS):
            return _on_hub(repository) if name else _listed(repository)
    if not name or architecture in RESNETS:
        return None
    if timm.is_model(architecture):  # some of timm's names are repositories of both towers
        found = _listed(repository or f"timm/{bare(name.removeprefix('timm/'))}") if "clip" in name else None
        misnamed = found and not found.weights.startswith(f"timm/{bare(name.removeprefix('timm/'))}")
        if not found or misnamed or weights == RANDOM or (file and not _has_text_tower(file)):
            return None
    else:
        found = _on_hub(name) if "/" in name else _by_name(SHORT_NAMES.get(name.lower(), name), weights)
        if repository and (listed := _listed(repository)) and listed != found:
            raise VqaError(f"--weights {weights} are not those of --backbone {name}. Leave one of them out.")
    return replace(found, weights=weights or found.weights)
